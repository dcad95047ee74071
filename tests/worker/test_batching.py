"""Step-level batching, with real workers."""

import pytest

from tests.cli.test_cli import invoke
from tests.support.server import Server, wait_for
from tests.support.steering import Steering, steered


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    settings = [*steered("synthetic"), "stages.denoiser.max_batch=3", "scheduling.order=fifo"]
    with Server(tmp_path_factory.mktemp("batching"), "synthetic", *settings) as server:
        server.steering = Steering(server.folder)
        yield server


@pytest.fixture
def server(_server):
    yield _server
    _server.steering.clear()
    _server.assert_at_rest()


def start_together(server, *requests):
    """The first is held in its step 1 until the denoiser has them all. Returns the jobs."""
    server.steering.hold("denoiser", requests[0]["seed"], step=1)
    jobs = [server.submit(**requests[0])]
    server.steering.wait_until_at("denoiser", jobs[0], 1)
    jobs += [server.submit(**request) for request in requests[1:]]
    wait_for(lambda: server.workers("denoiser")[0]["jobs"] == jobs)
    server.steering.plant("spin 0.1", "denoiser", requests[0]["seed"], step=1)  # Time to fetch their inputs.
    return jobs


def batches(server, jobs):
    """For each round, the places in `jobs` of those that took part."""
    rows = [line.split() for line in (server.folder / "batches").read_text().splitlines()]
    return ["".join(str(jobs.index(job)) for job in row) for row in rows if row[0] in jobs]


def test_jobs_join_and_leave_at_any_step_and_keep_their_bytes(server):
    requests = [{"seed": seed, "num_inference_steps": steps} for seed, steps in enumerate((6, 2, 3, 3))]
    expected = [server.generate(**request) for request in requests]
    jobs = start_together(server, *requests)
    assert [server.content(job) for job in jobs] == expected
    assert batches(server, jobs) == ["0", "0", "012", "012", "023", "03", "3"]


def test_a_job_of_another_shape_waits_while_one_that_fits_joins(server):
    jobs = start_together(server, {"seed": 1}, {"seed": 2, "size": "64x64"}, {"seed": 3})
    assert all(map(server.content, jobs))
    assert batches(server, jobs) == ["0", "0", "02", "02", "2", "2", "1", "1", "1", "1"]


def test_a_failure_or_a_cancellation_takes_no_other_job_of_the_batch(server):
    expected = server.generate(seed=1, num_inference_steps=8)
    server.steering.plant("raise", "denoiser", seed=2, step=1)
    server.steering.plant("raise", "batch", seed=1, step=2)
    server.steering.hold("denoiser", seed=1, step=5)
    jobs = start_together(server, *({"seed": seed, "num_inference_steps": 8} for seed in (1, 2, 3)))
    server.steering.wait_until_at("denoiser", jobs[0], 5)
    assert server.post(f"/v1/videos/{jobs[2]}/cancel").ok
    server.steering.plant("spin 0.1", "denoiser", seed=1, step=5)
    assert server.content(jobs[0]) == expected and server.job(jobs[1])["error"]["code"] == "stage_error"
    assert len(server.steering.steps("denoiser", jobs[2])) <= 4
    assert "3 jobs take this step one by one" in server.log


def test_a_stage_that_cannot_batch_says_so():
    refused = invoke("check", "synthetic", "--set", "stages.decoder.max_batch=2")
    assert refused.exit_code == 2 and "max_batch: synthetic.decoder cannot batch" in refused.stderr
