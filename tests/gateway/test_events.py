"""Progress, previews and chunks of a video while it is being made."""

import base64
import socket

import numpy as np

from tests.support import clips
from tests.support.events import joined_chunks, read_events, read_until

MP4 = {"output_format": "mp4"}


def follow(server, job, cursor=None):
    return read_events(server.get(f"/v1/videos/{job}/events", stream=True, headers={"Last-Event-ID": cursor}))


def assert_plays_as(chunks, clip):
    np.testing.assert_equal(clips.decode_mp4(chunks), clips.decode_mp4(clip))


def test_a_chunk_comes_before_decoding_ends_and_the_chunks_play_as_the_clip(demo):
    demo.steering.hold("decoder", seed=1, step=3)
    events = read_events(
        demo.post("/v1/videos", json={"prompt": "a green square moving up", "seed": 1, "stream": True}, stream=True)
    )
    early = read_until(events, "chunk")
    job = early[0]["id"]
    assert early[0]["type"] == "queued" and demo.job(job)["status"] == "in_progress"
    assert len(clips.decode_mp4(joined_chunks(early))[0]) == 4
    demo.steering.clear()
    everything = [*early, *events]

    assert everything[-1] == demo.job(job) | {"type": "completed", "event_id": everything[-1]["event_id"]}
    progress = [event["progress"] for event in everything if event["type"] == "progress"]
    assert progress == sorted(progress) and len(set(progress)) > 5
    assert_plays_as(joined_chunks(everything), demo.content(job))
    assert demo.content(job) == demo.generate("a green square moving up", **MP4), "listening must change nothing"


def test_a_preview_halfway_shows_the_colour(demo):
    demo.steering.hold("denoiser", seed=1, step=9)
    demo.steering.hold("denoiser", seed=1, step=10)
    job = demo.submit("a blue circle moving right")
    demo.steering.wait_until_at("denoiser", job, 9)
    events = follow(demo, job)
    assert [event["type"] for event in (next(events), next(events))] == ["queued", "progress"], "none was made unheard"
    demo.steering.plant("spin 0.1", "denoiser", seed=1, step=9)
    preview = read_until(events, "preview")[-1]
    assert 40 < preview["progress"] < 60
    assert clips.colour_of(clips.decode_picture(base64.b64decode(preview["b64_json"]))) == "blue"


def test_a_listener_resumes_where_it_left_off_even_after_the_end(demo):
    demo.steering.hold("decoder", seed=1, step=2)
    job = demo.submit(**MP4, num_inference_steps=2)
    events = follow(demo, job)
    early = read_until(events, "chunk")
    events.close()
    demo.steering.clear()
    clip = demo.content(job)
    rest = list(follow(demo, job, early[-1]["event_id"]))
    assert "reset" not in [event["type"] for event in rest]
    assert_plays_as(joined_chunks(early + rest), clip)


def test_a_listener_that_comes_after_the_end_gets_the_file(synthetic):
    clip = synthetic.content(job := synthetic.submit(**MP4))
    assert joined_chunks(follow(synthetic, job)) == clip
    assert [event["type"] for event in follow(synthetic, job, "another-run:3")] == ["reset", "chunk", "completed"]


def test_a_late_failure_is_the_last_event(synthetic):
    synthetic.steering.plant("raise", "decoder", seed=1)
    *_, last = read_events(synthetic.post("/v1/videos", json={"prompt": "a", "seed": 1, "stream": True}, stream=True))
    assert (last["status"], last["error"]["code"], last["error"]["type"]) == ("failed", "stage_error", "server_error")


def test_leaving_a_streaming_post_cancels_the_job(synthetic):
    synthetic.steering.hold("denoiser", seed=1)
    with synthetic.post("/v1/videos", data={"prompt": "a", "seed": 1, "stream": "True"}, stream=True) as reply:
        job = next(read_events(reply))["id"]
    assert synthetic.finish(job)["error"]["code"] == "cancelled"


def test_listeners_that_read_nothing_hold_up_nothing_and_fill_no_buffer(synthetic):
    """Lossless noise makes a stream that is far more than the sockets can take."""
    synthetic.steering.hold("decoder", seed=1)
    job = synthetic.submit(size="320x320", num_frames=200, **MP4, video_codec_options={"crf": 0, "preset": "ultrafast"})
    memory, listeners = synthetic.process.memory_info().rss, [socket.socket() for _ in range(10)]
    for listener in listeners:
        listener.connect(("127.0.0.1", synthetic.port))
        listener.sendall(f"GET /v1/videos/{job}/events HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert listener.recv(12) == b"HTTP/1.1 200"
    synthetic.steering.plant("noise", "decoder", seed=1)
    size = len(synthetic.content(job))
    assert size > 30e6 > synthetic.process.memory_info().rss - memory
    for listener in listeners:
        listener.close()
    synthetic.delete(f"/v1/videos/{job}")
