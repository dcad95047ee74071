"""What one run of the benchmarks was asked for, and the servers that it starts."""

import contextlib
import importlib.util
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from scripts.bench import isolation
from scripts.bench.comparing import Report
from stagepipe.config.plan import Plan, load_plan
from tests.support.server import Server, wait_for

STAGES = ("encoder", "denoiser", "decoder")
STOCK = "stock Diffusers"
SYNC = "/v1/videos/sync"
NO_CACHE = "cache.max_bytes=0"
SMALLEST_JOB = {
    "prompt": "a",
    "seed": 1,
    "size": "16x16",
    "num_frames": 1,
    "num_inference_steps": 1,
    "guidance_scale": 1,
}
_START_UP_S = 1800


@dataclass(frozen=True)
class Session:
    device: str = "cpu"
    with_peers: bool = True
    rounds: int | None = None
    settings: Sequence[str] = ()
    json_file: Path | None = None
    report: Report = field(default_factory=Report)

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def rounds_or(self, usual: int) -> int:
        return self.rounds or usual

    def can_run(self, peer: str, package: str) -> bool:
        """Says why not, unless the peers were left out on purpose."""
        if not self.with_peers:
            return False
        if not importlib.util.find_spec(package):
            self.report.skip(peer, f"{package} is not installed; it is in the extra 'bench'")
            return False
        if package == "ray" and not isolation.is_isolated():
            self.report.skip(peer, "Ray is run only in a network namespace, and `unshare` cannot make one here")
            return False
        return True

    def plan(self, config: str, *settings: str, model: str | None = None) -> Plan:
        """What `server` would run."""
        return load_plan(config, model, self._all_settings(settings))

    def server(self, config: str, *settings: str, model: str | None = None) -> AbstractContextManager[Server]:
        return serving(config, self._all_settings(settings), ["--model", model] if model else [])

    def _all_settings(self, settings: Sequence[str]) -> list[str]:
        return [*(f"stages.{stage}.devices={self.device}" for stage in STAGES), *settings, *self.settings]


@contextlib.contextmanager
def serving(
    config: str, settings: Sequence[str], flags: Sequence[str], env: dict[str, str] | None = None
) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, config, *settings, flags=flags, env=env)
        try:
            server.start()
            wait_for(lambda: time.sleep(0.2) or server.health()["status"] == "healthy", _START_UP_S, "health")
            yield server
        finally:
            server.kill_all()


def peak_mb(server: Server, stage: str) -> float:
    """The most that any job has used so far: resident on a CPU, allocated on a GPU."""
    return server.metric("peak_memory_bytes", stage=stage) / 2**20
