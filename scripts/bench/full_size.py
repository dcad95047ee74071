"""The `wan_t2v` preset on a checkpoint of real size: its speed against stock Diffusers, and its workers' memory.

The two are never loaded at once, so each round loads each of them anew.
"""

import contextlib
import io
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import click
import numpy as np
import psutil
import requests
import torch

from scripts.bench import card_memory
from scripts.bench.comparing import OURS, Target, in_turns, timed
from scripts.bench.full_size_checkpoint import NEGATIVE_PROMPT, PROMPT, Checkpoint
from scripts.bench.load import Endpoint, drive
from scripts.bench.peers.stock import Request, dtypes_of, stock_like, threads_of
from scripts.bench.session import NO_CACHE, SMALLEST_JOB, STAGES, STOCK, SYNC, Session, peak_mb
from stagepipe.config.plan import Plan
from stagepipe.selftest.comparison import LEAST_PSNR_DB, distance
from stagepipe.stages.loading.components import cpu_has_bfloat16
from stagepipe.worker.stage_runner import build_stages
from tests.support.server import Server

CONFIG = "wan_t2v"
ON_CPU = {"size": "416x240", "num_frames": 17}
ON_GPU = {"size": "832x480", "num_frames": 81}
REQUEST = {
    "prompt": PROMPT,
    "negative_prompt": NEGATIVE_PROMPT,
    "seed": 1,
    "num_inference_steps": 4,
    "guidance_scale": 5.0,
    "flow_shift": 3.0,  # Our default for this model may be its authors', and stock's is the scheduler's.
    "output_format": "npy",
}
_SPARE_BYTES = 2 * 10**9
_MB = 2**20


@dataclass
class Rehearsal:
    session: Session
    folder: Path
    request: Request
    seconds: dict[str, list[float]] = field(default_factory=lambda: {OURS: [], STOCK: []})
    memory_mb: dict[str, list[float]] = field(default_factory=lambda: {stage: [] for stage in STAGES})
    stage_seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    card_mb: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    frames: dict[str, np.ndarray] = field(default_factory=dict)

    def run(self) -> None:
        session, report = self.session, self.session.report
        plan = session.plan(CONFIG, model=str(self.folder))
        dtypes = dtypes_of(plan)
        named = ", ".join(f"{name} {str(dtype).removeprefix('torch.')}" for name, dtype in dtypes.items())
        report.heading(f"{threads_of(plan)} threads; {named}")
        if not session.on_gpu and dtypes["transformer"] == torch.bfloat16 and not cpu_has_bfloat16():
            report.note("This CPU has no bf16 arithmetic, so a request may take over an hour.")
            report.note("Try --set stages.denoiser.dtype=float32, which stock follows, or a smaller --size.")

        for name in in_turns([OURS, STOCK] if session.with_peers else [OURS], session.rounds_or(1)):
            with card_memory.watching(session.device) as card_mb:
                self._serve() if name == OURS else self._run_stock(plan)
            if card_mb:
                self.card_mb[name].append(max(card_mb) - card_mb[0])

        report.heading("One request at {size}, {num_frames} frames, {num_inference_steps} steps".format(**self.request))
        report.figures({name: seconds for name, seconds in self.seconds.items() if seconds}, "s")
        report.figures(self.stage_seconds, "s")
        if session.with_peers:
            report.ratio("speed against stock", self.seconds[STOCK], self.seconds[OURS], Target("at least", 1.2))
            apart = distance(self.frames[OURS], self.frames[STOCK])
            report.figure("most levels off stock's frames", [apart.levels], "of 255")
            if apart.psnr_db is not None:
                report.figure("PSNR against them", [apart.psnr_db], "dB", Target("at least", LEAST_PSNR_DB))
        if self.card_mb:
            report.heading("The card's peak from loading to the last request, as the driver counts it")
            report.figures(self.card_mb, "MiB")
        else:
            report.skip("the card's memory", "the driver does not report it" if session.on_gpu else "no GPU is in use")
        self._report_memory(plan)

    @property
    def _repeats(self) -> int:
        return 2 if self.session.on_gpu else 1

    @property
    def _warm_up(self) -> Request:
        """A GPU chooses its kernels for each shape. A CPU only has to read the weights."""
        return {**self.request, "num_inference_steps": 1} if self.session.on_gpu else SMALLEST_JOB

    def _serve(self) -> None:
        report, began = self.session.report, time.perf_counter()
        with self.session.server(CONFIG, NO_CACHE, model=str(self.folder)) as server:
            report.note(f"{OURS} was healthy after {time.perf_counter() - began:.0f} s")
            for stage, megabytes in self._memory_after_loading(server).items():
                self.memory_mb[stage].append(megabytes)
                if not self.session.on_gpu:
                    report.note(f"{stage}: {_describe_memory(server.worker(stage))}")
            drive(Endpoint(server.port, SYNC, self._warm_up), 1, requests=1, timeout_s=None)
            for _ in range(self._repeats):
                self._time_request(server)
            report.note(f"{OURS} took {self.seconds[OURS][-1]:.1f} s")
            report.figures({f"{stage}'s peak": [peak_mb(server, stage)] for stage in STAGES}, "MiB")
            restarts = server.metric("worker_restarts_total") + server.metric("retries_total")
            assert not restarts, f"a worker or a job was started again:\n{server.log[-4000:]}"

    def _time_request(self, server: Server) -> None:
        def spent_s(stage: str) -> float:
            return server.metric("stage_duration_seconds_sum", stage=stage)

        before, began = {stage: spent_s(stage) for stage in STAGES}, time.perf_counter()
        reply = requests.post(server.url + SYNC, json=self.request, timeout=None)
        self.seconds[OURS].append(time.perf_counter() - began)
        assert reply.status_code == 200, reply.text
        self.frames[OURS] = np.load(io.BytesIO(reply.content))
        assert np.ptp(self.frames[OURS]) > 0, "the clip is blank"
        for stage in STAGES:
            self.stage_seconds[f"{OURS}, {stage}"].append(spent_s(stage) - before[stage])

    def _run_stock(self, plan: Plan) -> None:
        with stock_like(plan) as stock:
            # Padding to 512 tokens would make the warm-up take minutes on a CPU.
            stock.call("seconds", {**self._warm_up, **({} if self.session.on_gpu else {"max_sequence_length": 8})})
            for _ in range(self._repeats):
                self.frames[STOCK], by_stage = stock.call("frames_and_stage_seconds", self.request)
                self.seconds[STOCK].append(sum(by_stage.values()))
                for stage, seconds in by_stage.items():
                    self.stage_seconds[f"{STOCK}, {stage}"].append(seconds)
        self.session.report.note(f"{STOCK} took {self.seconds[STOCK][-1]:.1f} s")

    def _memory_after_loading(self, server: Server) -> dict[str, float]:
        if not self.session.on_gpu:
            return {stage: server.worker(stage).memory_info().rss / _MB for stage in STAGES}
        # Only a worker knows what it holds on a GPU, and it says so with each job.
        drive(Endpoint(server.port, SYNC, SMALLEST_JOB), 1, requests=1)
        return {stage: peak_mb(server, stage) for stage in STAGES}

    def _report_memory(self, plan: Plan) -> None:
        report = self.session.report
        with self.session.server(CONFIG, model="demo") as server:
            bare_mb = self._memory_after_loading(server)
        report.heading("Memory after loading, against a worker's weights plus the same worker on the 7 MB demo model")
        for pool in plan.pools:
            weights_mb = sum(bound.stage.weight_bytes() for bound in build_stages(pool.settings)) / _MB
            used_mb, runtime_mb = self.memory_mb[pool.name], bare_mb[pool.name]
            label = f"{pool.name}: {max(used_mb):,.0f} / ({weights_mb:,.0f} + {runtime_mb:,.0f}) MiB"
            report.ratio(label, used_mb, [weights_mb + runtime_mb] * len(used_mb), Target("at most", 1.2))


def run(session: Session) -> None:
    with prepared(session, Checkpoint(stored_as="bfloat16")) as folder:
        compare(session, folder, {})


def compare(session: Session, folder: Path, changes: Request) -> None:
    """`changes` replace fields of the request."""
    Rehearsal(session, folder, {**REQUEST, **(ON_GPU if session.on_gpu else ON_CPU), **changes}).run()


@contextlib.contextmanager
def prepared(session: Session, checkpoint: Checkpoint, keep: Path | None = None) -> Iterator[Path]:
    """Yields the checkpoint's folder. It is a temporary one, unless `keep` names a folder to build in or to reuse."""
    if not session.on_gpu:
        loaded_bytes = Checkpoint(checkpoint.shrunk, "bfloat16").size_bytes()
        _require("memory", loaded_bytes + _SPARE_BYTES, psutil.virtual_memory().available)
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        if not checkpoint.is_in(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise click.ClickException(f"{folder} holds something other than a finished {checkpoint}")
            _require(f"disk space in {folder}", checkpoint.size_bytes() + _SPARE_BYTES, shutil.disk_usage(folder).free)
            click.echo(f"Built the {checkpoint}, in {timed(lambda: checkpoint.build(folder)):.0f} s.")
        session.report.checkpoint = str(checkpoint)
        yield folder


def _require(what: str, needed: int, free: int) -> None:
    if free < needed:
        raise click.ClickException(f"this needs {needed / 1e9:.1f} GB of {what}, but {free / 1e9:.1f} GB are free")


def _describe_memory(process: psutil.Process) -> str:
    """Weights that are mapped but not yet read are not resident, and could hide a second copy of others."""
    maps = process.memory_maps()
    weights = [one for one in maps if one.path.endswith(".safetensors")]
    own, read, mapped = (
        sum(one.anonymous for one in maps) / _MB,
        sum(one.rss for one in weights) / _MB,
        sum(one.size for one in weights) / _MB,
    )
    return f"{own:,.0f} MiB of its own; {read:,.0f} MiB resident of {mapped:,.0f} MiB of mapped weight files"
