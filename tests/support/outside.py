"""Real `stagepipe worker` processes."""

import contextlib
import os
import secrets

import psutil
import requests

from tests.support.server import ROOT, STAGEPIPE, wait_for
from tests.support.steering import POOLS

KEY = secrets.token_hex(32)
WITH_KEY = {"STAGEPIPE_CLUSTER_KEY": KEY}
ALL_OUTSIDE = [f"stages.{pool}.replicas=0" for pool in POOLS]


class Worker:
    """It is steered through `folder`, like a server's own workers."""

    def __init__(self, folder, address, stage, *flags, env=WITH_KEY, prefix=()):
        folder.mkdir(parents=True, exist_ok=True)
        self._log = folder / f"{stage}-{secrets.token_hex(2)}.log"
        self.stage = stage
        command = [*prefix, *STAGEPIPE, "worker", "--connect", address, "--stage", stage, *map(str, flags)]
        env = os.environ | {"STAGEPIPE_TEST_FOLDER": str(folder)} | env
        with self._log.open("wb") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=log, env=env, cwd=ROOT)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def entry(self, server):
        """What the server's status says about it, if it is ready."""
        listed = server.workers(self.stage)
        return next((one for one in listed if (one["pid"], one["state"]) == (self.process.pid, "ready")), None)

    def wait_joined(self, server):
        def has_joined():
            assert self.process.poll() is None, self.log
            return server.health()["status"] and self.entry(server)

        return wait_for(has_joined, 180, f"the {self.stage} to join")

    def exit_status(self):
        return self.process.wait(180)


def probe(port, route):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"http://127.0.0.1:{port}/{route}", timeout=60).status_code
    return None
