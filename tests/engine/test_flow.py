"""Credits, overlap and streams, with real workers."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.server import Server, wait_for
from tests.support.steering import Steering, steered

PAYLOAD_BYTES = 2**20


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = [f"stages.{pool}.options.output_bytes={PAYLOAD_BYTES}" for pool in ("encoder", "denoiser")]
    settings = [*steered("synthetic"), *sizes, "stages.denoiser.replicas=4", "limits.max_queued_jobs=5"]
    with Server(tmp_path_factory.mktemp("wide"), "synthetic", *settings) as server:
        server.steering = Steering(server.folder)
        yield server


def test_a_stalled_decoder_bounds_the_bytes_and_ends_in_429(wide):
    # Two at the decoder, four outputs for each denoiser and for the encoder, and the queue.
    capacity = 2 + 4 * 4 + 4 + 5
    wide.steering.hold("decoder", seed=1)
    jobs = []
    while len(jobs) < capacity:
        wait_for(lambda: wide.status()["jobs"]["queued"] < 5)
        jobs.append(wide.submit())
    wait_for(lambda: [edge["bytes_in_use"] // PAYLOAD_BYTES for edge in wide.status()["edges"]] == [4, 18])
    for refused in (wide.post("/v1/videos", json={"prompt": "a"}), wide.sync()):
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
        assert 0 < int(refused.headers["Retry-After"]) <= 120
    assert wide.health()["queue_depth"] == 5
    wide.steering.clear()
    assert len({wide.content(job) for job in jobs}) == 1
    wide.assert_at_rest()


def test_four_denoisers_each_have_one_job_running_and_the_next_in_hand(wide):
    def held():
        return [worker["jobs"] for worker in wide.workers("denoiser")]

    jobs = {}
    for seed in range(100, 124):
        wide.steering.hold("denoiser", seed)
    for seed in range(100, 124):
        wait_for(lambda: wide.status()["jobs"]["queued"] < 5)
        jobs[wide.submit(seed=seed)] = seed
        if seed >= 107:
            wait_for(lambda: all(len(its) == 2 and wide.steering.steps("denoiser", its[0]) for its in held()))
            done = held()[seed % 4][0]
            wide.steering.plant("none", "denoiser", jobs[done])
            wide.finish(done)
    wide.steering.clear()
    assert all(wide.finish(job)["status"] == "completed" for job in jobs)
    wide.assert_at_rest()


def test_nothing_polls_when_idle(wide):
    def wake_ups():
        processes = [wide.process, *wide.descendants()]
        statuses = [path.read_text() for p in processes for path in Path(f"/proc/{p.pid}/task").glob("*/status")]
        return sum(int(line.split()[1]) for text in statuses for line in text.splitlines() if "ctxt_switches" in line)

    def is_silent():
        before = wake_ups()
        time.sleep(2.5)  # Longer than a heartbeat's period. Silence is the thing measured, so it must be waited out.
        return wake_ups() == before

    wide.generate()
    assert wait_for(is_silent, 15, "a stretch in which no thread wakes")


def test_health_answers_during_a_large_encode(synthetic):
    with ThreadPoolExecutor(1) as client:
        clip = client.submit(synthetic.generate, size="1280x720", num_frames=81, output_format="mp4")
        wait_for(lambda: any(synthetic.state.glob("unfinished/*/*.output")) or clip.done())
        in_flight = [synthetic.health()["in_flight"] for _ in range(3)]
        assert clip.result()[4:8] == b"ftyp"
    assert in_flight == [1, 1, 1]
