"""Chunks that flow on from the decoder: to the optional interpolator, then to a stage of the user's own."""

import numpy as np
import pytest

from tests.support import clips
from tests.support.events import joined_chunks, read_events, read_until
from tests.support.server import Server, wait_for
from tests.support.steering import Steering

STAGES = (
    "stages=["
    "{name: model, uses: [wan.encoder, 'tests.support.stages:WanDenoiser', 'tests.support.stages:WanDecoder'],"
    " threads: 1, devices: cpu},"
    "{name: interpolator, uses: video.interpolator, devices: cpu},"
    "{name: invert, uses: 'tests.support.stages:Invert', devices: cpu}]"
)
LONG = {"num_frames": 33, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("stream"), "demo", STAGES) as server:
        server.steering = Steering(server.folder)
        yield server


def test_chunks_flow_before_the_end_and_a_slow_reader_holds_the_writer(server, demo):
    server.steering.hold("invert", seed=1, step=1)
    job = server.submit(**LONG)
    server.steering.wait_until_at("decoder", job, 4)
    wait_for(lambda: server.status()["edges"][0]["bytes_in_use"] == 2 * 4 * 64 * 64 * 3)
    assert server.steering.steps("decoder", job) == [0, 1, 2, 3, 4]
    server.steering.clear()
    np.testing.assert_equal(clips.load_npy(server.content(job)), 255 - demo.frames(**LONG))
    assert list(server.job(job)["stage_durations"]) == ["model", "invert"]
    server.assert_at_rest()


@pytest.mark.parametrize("direction", clips.DIRECTIONS)
def test_interpolation_puts_the_shape_between_its_neighbours(server, direction):
    frames = 255 - server.frames(f"a white circle moving {direction}", enable_frame_interpolation=True)
    along = np.array([clips.centre_of(frame) @ clips.DIRECTIONS[direction] for frame in frames])
    assert len(along) == 33
    assert (along[:-2:2] < along[1::2]).all() and (along[1::2] < along[2::2]).all()


@pytest.mark.parametrize("victim", ["model", "interpolator"])
def test_a_broken_stream_restarts_from_the_kept_latents_and_listeners_get_reset(server, victim):
    fields = LONG | {"enable_frame_interpolation": True, "output_format": "mp4"}
    expected, footprint = server.generate(**fields), server.footprint()
    server.steering.hold("decoder", seed=1, step=5)
    job = server.submit(**fields)
    events = read_events(server.get(f"/v1/videos/{job}/events", stream=True))
    early = read_until(events, "chunk")
    wait_for(lambda: any(server.state.glob("checkpoints/*")))
    server.kill_worker(victim)
    server.steering.clear()
    rest = list(events)

    assert [event["type"] for event in rest].count("reset") == 1
    assert server.content(job) == expected
    np.testing.assert_equal(clips.decode_mp4(joined_chunks(early + rest)), clips.decode_mp4(expected))
    assert server.steering.steps("denoiser", job) == [0, 1]
    server.generate(**LONG)  # The new worker's arena is mapped by the pool after the next only once it is used.
    server.assert_at_rest(footprint)
