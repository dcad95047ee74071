"""The planner's predictions against `stagepipe bench` on real synthetic servers, each from its own profile."""

import json
from dataclasses import dataclass

from scripts.bench.comparing import Target
from scripts.bench.session import Session
from stagepipe.planner.advice import predict
from stagepipe.planner.placements import one_pool_each
from stagepipe.planner.sources import parse_profile
from stagepipe.planner.workload import JobShape, Workload
from tests.support.server import Server, run_cli

THROUGHPUT_TOLERANCE, P95_TOLERANCE = 0.05, 0.15


@dataclass
class Case:
    name: str
    step_ms: dict[str, int]
    replicas: dict[str, int]
    workload: Workload


MIX = (JobShape(steps=2, weight=3), JobShape(steps=16, size="64x64", frames=9))
CASES = [
    Case(
        "denoiser-bound, closed loop",
        {"encoder": 40, "denoiser": 50, "decoder": 60},
        {"denoiser": 2},
        Workload(jobs=60, clients=6, seed=1, shapes=(JobShape(steps=10),)),
    ),
    Case(
        "decoder-bound, closed loop",
        {"encoder": 60, "denoiser": 40, "decoder": 700},
        {"decoder": 3},
        Workload(jobs=60, clients=10, seed=2, shapes=(JobShape(steps=3),)),
    ),
    Case(
        "mixed shapes, open loop",
        {"encoder": 40, "denoiser": 50, "decoder": 80},
        {},
        Workload(jobs=100, rate=3, seed=3, shapes=MIX),
    ),
]


def bench(server: Server, workload: Workload) -> dict:
    flags = ["--rate", workload.rate] if workload.rate else ["--clients", workload.clients]
    flags += [part for shape in workload.shapes for part in ("--shape", f"{shape.label},weight={shape.weight}")]
    done = run_cli("bench", "--url", server.url, "--jobs", workload.jobs, "--seed", workload.seed, *flags, "--json")
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert not figures["errors"], figures
    return figures


def compare(session: Session, case: Case) -> list[tuple[str, float, float, float]]:
    """The prediction is made before the run, from a few other jobs sent one at a time."""
    settings = [f"stages.{name}.options.step_ms={ms}" for name, ms in case.step_ms.items()]
    settings += [f"stages.{name}.replicas={count}" for name, count in case.replicas.items()]
    with session.server("synthetic", *settings) as server:
        for shape in case.workload.shapes:
            bench(server, Workload(jobs=3, clients=1, shapes=(shape,)))
        profile = parse_profile(server.get("/admin/profile").json(), server.url)
        predicted = predict(profile, one_pool_each(profile, case.replicas), case.workload)
        measured = bench(server, case.workload)
    return [
        ("jobs/s", predicted.summary.jobs_per_s, measured["jobs_per_s"], THROUGHPUT_TOLERANCE),
        ("p95 s", predicted.latency_s.p95, measured["latency_s"]["p95"], P95_TOLERANCE),
    ]


def run(session: Session) -> None:
    for case in CASES:
        session.report.heading(case.name.capitalize())
        for figure, predicted, measured, tolerance in compare(session, case):
            label = f"{figure}: predicted {predicted:.3f}, measured {measured:.3f}; error"
            session.report.figure(label, [100 * abs(predicted / measured - 1)], "%", Target("at most", 100 * tolerance))
