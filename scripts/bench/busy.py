"""How much of its time a denoiser with a backlog spends in steps, with large latents and checkpoints on."""

import statistics
import time
from itertools import pairwise

from scripts.bench.comparing import Target, timed
from scripts.bench.load import Endpoint, drive
from scripts.bench.session import SYNC, Session
from tests.support.server import Server

STEP_S, LATENT_BYTES, CLIENTS = 0.05, 8 * 10**6, 4
LONG_JOB_STEPS, SHORT_JOB_STEPS = 50, 4
"""Only the long job lasts until a checkpoint is due. The short one shows the gap between two jobs."""


def run(session: Session) -> None:
    options = [f"step_ms={1000 * STEP_S}", f"output_bytes={LATENT_BYTES}"]
    settings = ["recovery.checkpoints=true", *(f"stages.denoiser.options.{option}" for option in options)]
    rounds = session.rounds_or(5)
    cases = [(LONG_JOB_STEPS, rounds, Target("at least", 99)), (SHORT_JOB_STEPS, 5 * rounds, None)]
    with session.server("synthetic", *settings) as server:
        _periods_s(server, 1, 4 * CLIENTS)  # The first use of a slot also maps its pages.
        step_s = statistics.median(timed(lambda: time.sleep(STEP_S)) for _ in range(20))
        session.report.heading(f"Steps done times {1000 * step_s:.2f} ms, over wall time")
        for steps, jobs, target in cases:
            periods = _periods_s(server, steps, jobs)
            busy = 100 * steps * step_s
            # Over the whole run, because a median would hide a stall.
            session.report.figure(f"{jobs} jobs of {steps} steps", [busy / statistics.mean(periods)], "%", target)
            session.report.figure("  job by job", [busy / period for period in periods], "%")


def _periods_s(server: Server, steps: int, jobs: int) -> list[float]:
    """From one result to the next. The first job only starts the clock, and the last only keeps up the backlog."""
    request = {"prompt": "a red circle moving left", "num_inference_steps": steps, "output_format": "npy"}
    outcome = drive(Endpoint(server.port, SYNC, request), CLIENTS, requests=jobs + 2)
    return [later - earlier for earlier, later in pairwise(outcome.replied_at_s[:-1])]
