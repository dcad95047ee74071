"""Local workers are forked from one process that has done the imports, or spawned where that is unsafe."""

import signal

import pytest

from tests.support.server import ROOT, Server, is_gone, wait_for

MONOLITH = "stages=[{name: all, uses: [synthetic.encoder, synthetic.denoiser, synthetic.decoder]}]"
THREAD_AT_IMPORT = """
import sys, threading

def on_event(event, arguments):
    if event == "import" and arguments[0] == "torch":
        threading.Thread(target=threading.Event().wait, daemon=True).start()

sys.addaudithook(on_event)
"""


def has_torch(process):
    return any("libtorch" in mapping.path for mapping in process.memory_maps())


def test_workers_outlive_their_fork_server_and_the_next_launch_starts_another(tmp_path):
    with Server(tmp_path, "synthetic", MONOLITH) as server:
        expected, worker = server.generate(), server.worker("all")
        first = worker.parent()
        assert first.parent() == server.process and has_torch(first) and worker.name() == "all-0"
        server.kill_worker("all")
        assert server.generate() == expected and "all-0 was killed by SIGKILL" in server.log
        orphan = server.worker("all")
        assert orphan.parent() == first

        first.kill()
        wait_for(lambda: is_gone(first))
        assert server.generate() == expected and server.worker("all") == orphan
        server.kill_worker("all")
        assert server.generate() == expected and server.worker("all").parent() != first


def test_a_frozen_fork_server_is_replaced(tmp_path):
    with Server(tmp_path, "synthetic", MONOLITH) as server:
        frozen = server.worker("all").parent()
        frozen.send_signal(signal.SIGSTOP)
        for replicas in (2, 1, 2):
            assert server.post("/admin/stages/all/scale", json={"replicas": replicas}).ok
        wait_for(lambda: [worker["state"] for worker in server.workers("all")] == ["ready", "ready"])
        assert is_gone(frozen)


@pytest.mark.parametrize("cause", ["asked for", "a thread"])
def test_workers_are_spawned_where_forking_is_unsafe(tmp_path, synthetic, cause):
    (tmp_path / "sitecustomize.py").write_text(THREAD_AT_IMPORT)
    env = {"STAGEPIPE_START_METHOD": "spawn"} if cause == "asked for" else {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    with Server(tmp_path, "synthetic", MONOLITH, env=env) as server:
        worker = server.worker("all")
        assert worker.cmdline()[-1] == "stagepipe.worker.local" and not has_torch(worker.parent())
        assert server.generate() == synthetic.generate()
        assert ("started a thread" in server.log) == (cause == "a thread")


def test_an_unknown_start_method_is_refused(tmp_path):
    Server(tmp_path, env={"STAGEPIPE_START_METHOD": "clone"}).assert_fails_to_start("expected 'fork' or 'spawn'")
