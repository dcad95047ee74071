"""A real `stagepipe launch` on loopback."""

import contextlib
import io
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from functools import partialmethod
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support import preloaded

ROOT = Path(__file__).resolve().parents[2]
STAGEPIPE = [sys.executable, "-m", "stagepipe"]
OF_JOBS = ("checkpoints/*", "inputs/*", "trajectories/*", "crashes/*", "unfinished/*/*")


def wait_for(condition, timeout_s=90, what=None):
    """The longer it has waited, the less often it looks, since each look takes time from what it waits for."""
    began = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < timeout_s, f"timed out waiting for {what or condition}"
        time.sleep(min(max(waited_s / 10, 0.02), 0.1))
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_cli(*arguments, env=None, cwd=ROOT):
    command = [*STAGEPIPE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | (env or {}), timeout=180)


def in_namespace(kind, setup):
    """A command prefix that makes a namespace for that command alone, and runs `setup` in it first."""
    prefix = ["unshare", "--map-root-user", kind, "sh", "-c", f'{setup} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a namespace")
    return prefix


def in_mount_namespace(folder, size):
    """The server's command, under which `folder` is a tmpfs of `size`."""
    return [*in_namespace("--mount", f"mount -t tmpfs -o size={size} none {shlex.quote(str(folder))}"), *STAGEPIPE]


class Server:
    """`folder` holds its state, its log, and the files through which the stages in `stages.py` are steered.

    Under pytest its fork servers are preloaded, unless it is `cold` or has a command or variables of its own.
    """

    def __init__(
        self,
        folder,
        config="synthetic",
        *settings,
        flags=(),
        env=None,
        command=STAGEPIPE,
        cwd=ROOT,
        key=None,
        cold=False,
    ):
        self.folder = Path(folder)
        self.state = self.folder / "state"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.config, self.settings, self.flags = str(config), list(settings), list(flags)
        self.env = os.environ | {"STAGEPIPE_TEST_FOLDER": str(self.folder)} | (env or {})
        if os.environ.get("STAGEPIPE_TEST_STORE") == "shared":
            from tests.support.shared_store import SharedStore

            store = SharedStore.of(self.state)
            self.settings, self.env = [*store.settings, *self.settings], self.env | store.env
        self.command, self.cwd, self.cold = list(command), cwd, cold
        self.key = key
        self.process = None

    def __enter__(self):
        try:
            return self.start().wait_healthy()
        except BaseException:
            self.kill_all()
            raise

    def __exit__(self, *exception):
        self.kill_all()

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        arguments = ["launch", self.config, "--port", str(self.port), "--state-dir", str(self.state), *self.flags]
        arguments += [part for setting in self.settings for part in ("--set", setting)]
        with (self.folder / "log").open("ab") as log:
            self.process = self._launch(arguments, log)
        return self

    def _launch(self, arguments, log):
        config = ROOT / self.config
        is_synthetic = self.config == "synthetic" or (config.is_file() and b"synthetic" in config.read_bytes())
        model = str(ROOT / "stagepipe/demo_model")
        if is_synthetic or not preloaded.suits(self.env, model):
            model = ""
        is_usual = (self.command, self.cwd) == (STAGEPIPE, ROOT) and preloaded.suits(self.env, model)
        if self.cold or not is_usual or "PYTEST_CURRENT_TEST" not in os.environ:
            return psutil.Popen([*self.command, *arguments], stdout=log, stderr=log, env=self.env, cwd=self.cwd)
        configs = 1 + sum(str(flag).endswith(".yaml") for flag in self.flags)
        return preloaded.FrontProcess(arguments, log, self.env, self.cwd, model, fork_servers=configs)

    def restart(self):
        self.kill_all()
        return self.start().wait_healthy()

    def descendants(self):
        return self.process.children(recursive=True)

    def worker_processes(self):
        """All below the front process but the fork servers, which are its only children."""
        children = self.process.children()
        return [process for process in self.descendants() if process not in children]

    def kill_all(self):
        if self.process and self.process.poll() is None:
            processes = [self.process, *self.descendants()]
            self.process.kill()
            self.process.wait()
            wait_for(lambda: all(map(is_gone, processes)), 10, "the workers to follow the front process")

    def assert_fails_to_start(self, *causes):
        """It exits by itself, names the causes, has tried each worker once, and leaves no child."""
        self.start()
        children = set()

        def has_exited():
            with contextlib.suppress(psutil.NoSuchProcess):
                children.update(self.descendants())
            return self.process.poll() is not None

        try:
            wait_for(has_exited)
        finally:
            self.kill_all()
        last_line = self.log.strip().rpartition("\nError: ")[2]
        assert self.process.returncode in (1, 2), self.log
        assert all(cause in last_line for cause in causes), self.log
        assert "starting another" not in self.log
        assert all(map(is_gone, children))

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def request(self, method, path, headers=None, **options):
        headers = {"Authorization": self.key and f"Bearer {self.key}", **(headers or {})}
        return requests.request(method, self.url + path, headers=headers, timeout=120, **options)

    get = partialmethod(request, "GET")
    post = partialmethod(request, "POST")
    delete = partialmethod(request, "DELETE")

    def health(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log[-4000:]}"
        with contextlib.suppress(requests.ConnectionError):
            return self.get("/health").json()
        return {"status": None}

    def wait_healthy(self):
        wait_for(lambda: self.health()["status"] == "healthy", 180, "health")
        return self

    def status(self):
        return self.get("/admin/status").json()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        samples = [s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples]
        values = [s.value for s in samples if s.name == f"stagepipe_{name}" and s.labels.items() >= labels.items()]
        assert values, f"there is no {name} with {labels}"
        return sum(values)

    def workers(self, stage):
        return next(entry["workers"] for entry in self.status()["stages"] if entry["name"] == stage)

    def worker(self, stage, holding=None):
        found = (w for w in self.workers(stage) if holding is None or holding in w["jobs"])
        return psutil.Process(next(found)["pid"])

    def kill_worker(self, stage, holding=None):
        """Returns once the server has noticed."""
        process = self.worker(stage, holding)
        process.kill()
        wait_for(lambda: process.pid not in [worker["pid"] for worker in self.workers(stage)])

    def submit(self, prompt="a red circle moving left", **fields):
        reply = self.post("/v1/videos", json={"prompt": prompt, "seed": 1, "output_format": "npy", **fields})
        assert reply.status_code == 200, reply.text
        return reply.json()["id"]

    def job(self, job):
        return self.get(f"/v1/videos/{job}").json()

    def finish(self, job):
        wait_for(lambda: self.job(job)["status"] in ("completed", "failed"), what=f"the end of {job}")
        return self.job(job)

    def content(self, job):
        assert self.finish(job)["status"] == "completed", json.dumps(self.job(job))
        return self.get(f"/v1/videos/{job}/content").content

    def sync(self, prompt="a red circle moving left", **fields):
        return self.post("/v1/videos/sync", json={"prompt": prompt, "seed": 1, "output_format": "npy", **fields})

    def generate(self, prompt="a red circle moving left", **fields):
        reply = self.sync(prompt, **fields)
        assert reply.status_code == 200, reply.text
        return reply.content

    def frames(self, prompt="a red circle moving left", **fields):
        return np.load(io.BytesIO(self.generate(prompt, **fields)))

    def leftovers(self):
        """All that jobs own. Empty when the server is at rest."""
        status = self.status()
        found = [edge for edge in status["edges"] if edge["credits_in_use"] or edge["bytes_in_use"]]
        found += [status["jobs"]] if any(status["jobs"].values()) else []
        return [*found, *(path for pattern in OF_JOBS for path in self.state.glob(pattern))]

    def footprint(self):
        """Child processes, and the shared memory and other descriptors that each process holds."""
        processes = [self.process, *self.descendants()]
        return sorted((len(arenas_of(process)), _count_descriptors(process)) for process in processes)

    def assert_at_rest(self, footprint=None):
        self.wait_healthy()
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not self.leftovers() and footprint in (None, self.footprint()), 15)
        assert self.leftovers() == []
        assert footprint in (None, self.footprint()), f"{footprint} became {self.footprint()}"


def arenas_of(process):
    mapped = [
        line.split()[5] for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines() if "memfd:" in line
    ]
    return {name for name in [*mapped, *_descriptors(process)] if "memfd:stagepipe" in name}


def _descriptors(process):
    targets = []
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(str(link.readlink()).removesuffix(" (deleted)"))
    return targets


def _count_descriptors(process):
    """The test's own connections come and go, so sockets are counted only where they are Unix ones."""
    others = [target for target in _descriptors(process) if not target.startswith("socket:")]
    return len(others) + len(process.net_connections("unix"))
