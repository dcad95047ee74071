"""Local workers are forked from one process that has done the imports, or spawned where that is unsafe."""

import asyncio
import contextlib

import psutil
import pytest

from stagepipe.config.plan import load_plan
from stagepipe.engine.replicas import local_launcher
from stagepipe.engine.replicas.launcher import ControlTarget
from stagepipe.engine.replicas.local_launcher import LocalLauncher
from stagepipe.logs import LogSettings
from tests.support.server import ROOT, Server, is_gone, wait_for

MONOLITH = "stages=[{name: all, uses: [synthetic.encoder, synthetic.denoiser, synthetic.decoder]}]"
WITH_A_CHILD = MONOLITH.replace("synthetic.decoder", "'tests.support.stages:DecoderWithAChild'")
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
    with Server(tmp_path, "synthetic", WITH_A_CHILD, cold=True) as server:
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


async def test_a_launch_that_is_given_up_ends_only_a_fork_server_that_is_stuck(tmp_path, monkeypatch):
    async def forked():
        process = launcher.launch("a-0", plan.pools[0], "cpu", exits.put_nowait)
        while not process.pid:
            await asyncio.sleep(0.01)
        parent = psutil.Process(process.pid).parent()
        process.kill()
        assert await exits.get() == "was killed by SIGKILL"
        return parent

    async def give_one_up():
        launcher.launch("a-1", plan.pools[0], "cpu", exits.put_nowait).kill()
        assert await exits.get() == "was stopped"

    monkeypatch.setenv("STAGEPIPE_START_METHOD", "spawn")
    plan, exits = load_plan("synthetic"), asyncio.Queue()
    with contextlib.closing(LocalLauncher(plan, LogSettings())) as launcher:
        launcher.target = ControlTarget(tmp_path, f"ipc://{tmp_path}/control")
        first = await forked()
        await give_one_up()
        assert await forked() == first
        first.suspend()
        monkeypatch.setattr(local_launcher, "_STUCK_AFTER_S", 0)
        await give_one_up()
        assert is_gone(first) and await forked() != first


def test_a_fork_server_that_hangs_in_an_import_follows_the_front_process(tmp_path):
    (tmp_path / "torch.py").write_text(f"import time\nopen({str(tmp_path / 'hung')!r}, 'w')\ntime.sleep(1000)")
    server = Server(tmp_path, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"}).start()
    try:
        wait_for((tmp_path / "hung").exists)
        (fork_server,) = server.descendants()
    finally:
        server.kill_all()
    assert is_gone(fork_server)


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
