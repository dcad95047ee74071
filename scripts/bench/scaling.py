"""Throughput of the synthetic preset with one denoiser, and after scaling it to four on the running server."""

import time
from functools import partial

from scripts.bench.comparing import interleave
from scripts.bench.session import Session
from tests.support.server import Server, wait_for

STEP_MS, STEPS, JOBS_PER_DENOISER = 50, 10, 20


def throughput(server: Server, denoisers: int) -> float:
    """Jobs a second, from the first submission to the last result."""
    server.post("/admin/stages/denoiser/scale", json={"replicas": denoisers}).raise_for_status()
    wait_for(lambda: [worker["state"] for worker in server.workers("denoiser")] == ["ready"] * denoisers)
    began = time.perf_counter()
    jobs = [server.submit(num_inference_steps=STEPS) for _ in range(JOBS_PER_DENOISER * denoisers)]
    wait_for(lambda: not any(server.status()["jobs"].values()))
    elapsed = time.perf_counter() - began
    assert all(server.job(job)["status"] == "completed" for job in jobs)
    return len(jobs) / elapsed


def run(session: Session) -> None:
    with session.server("synthetic", f"stages.denoiser.options.step_ms={STEP_MS}") as server:
        measures = {f"{count} of them": partial(throughput, server, count) for count in (1, 4)}
        rates = interleave(measures, session.rounds_or(1))
    one, four = rates.values()
    session.report.heading("Throughput by the number of denoisers")
    session.report.figures(rates, "a second")
    session.report.ratio("4 / 1", four, one)
