"""What a step through the replay stages costs beside a step of the stock pipeline, in one process."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import diffusers
import torch

from scripts.bench.comparing import OURS, Target, interleave
from scripts.bench.session import Session
from tests.support import zoo
from tests.support.stock import START, Ours

STOCK = "stock Diffusers"
CASES = ("sd3", "sdxl", "cogvideox")
STEP_S, STEPS = 0.05, 30
JOB = {"prompt": "a red fox", "seed": 1, "num_inference_steps": STEPS}


def hold_passes(cls: type, seconds: float) -> list[float]:
    """Each pass of the tiny model then takes this long, so that only the work between passes can differ."""
    plain, began = cls.forward, []

    def forward(*args: object, **kwargs: object) -> object:
        began.append(time.perf_counter())
        result = plain(*args, **kwargs)
        while time.perf_counter() < began[-1] + seconds:
            pass
        return result

    cls.forward = forward
    return began


def compare(session: Session, folder: Path, name: str) -> None:
    path, entry = zoo.tiny(folder, name), zoo.ZOO[name]
    parts = getattr(diffusers, entry.pipeline).from_pretrained(path).components
    began = hold_passes(type(parts.get("transformer") or parts["unet"]), STEP_S)
    ours = Ours(path, "diffusers", **zoo.overrides_for(name))

    def mean_step_s(job) -> float:
        """From the first pass to the last, so the trial of the short tape is in it."""
        began.clear()
        job()
        assert len(began) == STEPS
        return statistics.mean(later - earlier for earlier, later in itertools.pairwise(began))

    contenders = {
        OURS: lambda: mean_step_s(lambda: list(ours.runner.run(ours.jobs(**entry.fields | JOB), START))),
        STOCK: lambda: mean_step_s(lambda: zoo.stock(path, name, **JOB)),
    }
    figures = interleave(contenders, session.rounds_or(5))
    session.report.heading(f"A step of {entry.pipeline}, whose pass takes {1000 * STEP_S:g} ms")
    session.report.figures(figures, "ms", 1000)
    extra = [100 * (one / other - 1) for one, other in zip(figures[OURS], figures[STOCK], strict=True)]
    session.report.figure("ours over stock", extra, "%", Target("at most", 2))


def run(session: Session) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for name in CASES:
            compare(session, Path(folder), name)
