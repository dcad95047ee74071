"""Step-level scheduling with real workers. Steps are counted, not timed."""

import pytest

from tests.support.server import Server, wait_for
from tests.support.steering import POOLS, Steering, steered


@pytest.fixture(scope="module", params=["default credits", "one credit and no checkpoints"])
def server(request, tmp_path_factory):
    settings = [*steered("synthetic"), "stages.denoiser.options.step_ms=2"]
    if request.param != "default credits":
        settings += [*(f"stages.{pool}.input.credits=1" for pool in POOLS), "recovery.checkpoints=false"]
    with Server(tmp_path_factory.mktemp("preemption"), "synthetic", *settings) as server:
        server.steering = Steering(server.folder)
        yield server


def denoiser(server):
    return server.status()["stages"][1]


def denoised(server, jobs):
    """Whose step each was, in order."""
    rows = [line.split() for line in (server.folder / "steps").read_text().splitlines()]
    return [job for pool, job, _ in rows if pool == "denoiser" and job in jobs]


def test_a_short_job_passes_five_long_ones_and_their_bytes_do_not_change(server):
    expected = server.generate(seed=1, num_inference_steps=100)
    server.steering.hold("denoiser", seed=1, step=3)
    long = [server.submit(seed=1, num_inference_steps=100) for _ in range(5)]
    server.steering.wait_until_at("denoiser", long[0], 3)
    short = server.submit(seed=2, num_inference_steps=4)
    wait_for(lambda: denoiser(server)["paused"] == 1)
    server.steering.clear()
    assert [server.content(job) for job in long] == [expected] * 5
    assert denoised(server, [*long, short])[:9] == [long[0]] * 4 + [short] * 4 + [long[0]]
    assert [server.steering.steps("denoiser", job) for job in long] == [list(range(100))] * 5
    assert server.job(long[0])["metrics"]["attempts"] == 1

    timeline = next(job["timeline"] for job in server.get("/admin/jobs").json()["jobs"] if job["id"] == long[0])
    assert [span["stage"] for span in timeline] == ["encoder", "denoiser", "denoiser", "decoder"]
    moments = [moment for span in timeline for moment in (span["start"], span["end"])]
    assert moments == sorted(moments)
    assert server.job(long[0])["stage_durations"]["denoiser"] > 100 * 0.002  # Both stays count.
    server.assert_at_rest()


def test_nine_short_jobs_pass_a_long_one_which_is_not_starved_and_the_gauges_are_true(server):
    def counts():
        return [server.metric(f"{name}_total", stage="denoiser") for name in ("preemptions", "resumes")]

    before = counts()
    server.steering.hold("denoiser", seed=3, step=3)
    server.steering.hold("denoiser", seed=4, step=1)
    long = server.submit(seed=3, num_inference_steps=100)
    server.steering.wait_until_at("denoiser", long, 3)
    short = [server.submit(seed=4, num_inference_steps=2) for _ in range(9)]
    wait_for(lambda: denoiser(server)["paused"] == 1)
    server.steering.plant("none", "denoiser", seed=3, step=3)
    server.steering.wait_until_at("denoiser", short[0], 1)

    def is_accounted_for():
        status = server.status()
        held = [job for stage in status["stages"] for worker in stage["workers"] for job in worker["jobs"]]
        return set(held) <= set(short) and len(held) + sum(stage["queued"] for stage in status["stages"]) == 10

    wait_for(is_accounted_for)
    status = server.status()
    assert sum(status["jobs"].values()) == 10 and status["bottleneck"] == "denoiser"
    assert [stage["paused"] for stage in status["stages"]] == [0, 1, 0]
    for stage in status["stages"]:
        gauges = [server.metric(name, stage=stage["name"]) for name in ("queue_depth", "paused_jobs", "credits_in_use")]
        assert gauges == [stage["queued"], stage["paused"], len(stage["workers"][0]["jobs"])]
    assert server.metric("jobs_queued") + server.metric("jobs_running") == 10
    assert server.job(short[0])["eta_s"] < server.job(short[8])["eta_s"] < server.job(long)["eta_s"]

    server.steering.clear()
    assert all(server.finish(job)["status"] == "completed" for job in [long, *short])
    order = denoised(server, [long, *short])
    assert server.steering.steps("denoiser", long) == list(range(100)) and order[-50:] == [long] * 50
    server.assert_at_rest()
    assert denoiser(server).items() >= {"paused": 0, "queued": 0, "backlog_s": 0}.items()
    assert [server.metric(name) for name in ("jobs_queued", "jobs_running", "credits_in_use", "output_bytes")] == [
        0
    ] * 4
    assert counts() == [count + 1 for count in before]
    assert server.status()["bottleneck"] is None and server.job(long)["eta_s"] is None


def test_a_paused_job_can_be_deleted(server):
    server.steering.hold("denoiser", seed=5, step=1)
    server.steering.hold("denoiser", seed=6)
    paused = server.submit(seed=5)
    server.steering.wait_until_at("denoiser", paused, 1)
    urgent = server.submit(seed=6, priority=-1)
    wait_for(lambda: denoiser(server)["paused"] == 1)
    server.steering.plant("none", "denoiser", seed=5, step=1)
    server.steering.wait_until_at("denoiser", urgent)
    assert server.delete(f"/v1/videos/{paused}").ok
    server.steering.clear()
    server.assert_at_rest()
    assert paused not in server.get("/admin/jobs").text and server.steering.steps("denoiser", paused) == [0, 1]
