"""What one run of the benchmarks was asked for, and the servers that it starts."""

import contextlib
import importlib.util
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from scripts.bench import isolation
from scripts.bench.comparing import Report
from tests.support.server import Server

STAGES = ("encoder", "denoiser", "decoder")


@dataclass(frozen=True)
class Session:
    device: str = "cpu"
    with_peers: bool = True
    rounds: int | None = None
    settings: Sequence[str] = ()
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

    @contextlib.contextmanager
    def server(self, config: str, *settings: str, model: str | None = None) -> Iterator[Server]:
        devices = [f"stages.{stage}.devices={self.device}" for stage in STAGES]
        flags = ["--model", model] if model else []
        with (
            tempfile.TemporaryDirectory() as folder,
            Server(folder, config, *devices, *settings, *self.settings, flags=flags) as server,
        ):
            yield server
