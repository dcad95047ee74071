"""Editing through the real SDK, and through vLLM-Omni's forms, on one real server."""

import base64
import io
import json
from functools import partial

import av
import numpy as np
import openai
import pytest

from tests.support import clips
from tests.support.clips import decode_mp4, decode_picture, load_npy
from tests.support.editing import STAGES, encode_clip, png, ramp
from tests.support.server import Server
from tests.support.steering import POOLS

RED, GREEN, BLUE = (200, 0, 0), (0, 200, 0), (0, 0, 200)
SEED = {"seed": 1}
NPY = SEED | {"output_format": "npy"}
CLIP = encode_clip(ramp(14))
data_url = partial(clips.data_url, media_type="application/octet-stream")


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    settings = [f"stages.{pool}.uses={uses}" for pool, uses in zip(POOLS, STAGES, strict=True)]
    limits = "limits={max_video_frames: 24, max_video_pixels: 10000}"
    with Server(
        tmp_path_factory.mktemp("editing"), "synthetic", *settings, limits, "stages.denoiser.options.step_ms=10"
    ) as server:
        yield server


@pytest.fixture
def server(_server):
    yield _server
    _server.assert_at_rest()


@pytest.fixture
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as client:
        yield client


def edited(sdk, **fields):
    return decode_picture(base64.b64decode(sdk.images.edit(prompt="a", extra_body=SEED, **fields).data[0].b64_json))


def by_id(job):
    """The SDK's own check refuses `video={"id": ...}` before it sends anything, although its types allow that."""
    return {"video": openai.omit, "extra_body": NPY | {"video": {"id": job}}}


def stripes_of(picture, count):
    return [tuple(picture[0, picture.shape[1] * (2 * index + 1) // (2 * count)]) for index in range(count)]


def test_several_images_keep_their_order_however_they_are_sent(server, sdk):
    files = [png(colour) for colour in (RED, GREEN, BLUE)]
    expected, urls = edited(sdk, image=files), [data_url(file) for file in files]
    assert stripes_of(expected, 3) == [RED, GREEN, BLUE]
    np.testing.assert_equal(edited(sdk, images=[{"image_url": url} for url in urls]), expected)
    form = [("prompt", "a"), ("size", "auto"), ("response_format", "file")]
    for fields, uploads in (
        ([], [("image", file) for file in files]),
        ([("url", url) for url in urls], []),
        ([("url[]", urls[1])], [("reference_image", files[2]), ("image", files[0])]),
    ):
        reply = server.post("/v1/images/edits", data=form + fields, files=uploads)
        np.testing.assert_equal(decode_picture(reply.content), expected)
    parts = [{"type": "text", "text": "a"}, *({"type": "image_url", "image_url": {"url": url}} for url in urls)]
    chat = sdk.chat.completions.create(
        model="synthetic", messages=[{"role": "user", "content": parts}], modalities=["image"]
    )
    answer = chat.choices[0].message.content[0]["image_url"]["url"]
    np.testing.assert_equal(decode_picture(base64.b64decode(answer.partition(",")[2])), expected)


def test_every_kind_of_mask_repaints_the_same_half(server, sdk):
    size = (64, 16)
    image, holed = png(RED, size), png((*RED, 255), size, "RGBA", left_half=(0, 0, 0, 0))
    expected = edited(sdk, image=image, mask=holed)
    assert expected.shape == (16, 64, 3)
    assert (expected[:, 32:] == RED).all() and not (expected[:, :32] == RED).all(axis=-1).any()
    np.testing.assert_equal(edited(sdk, image=holed), expected)
    for opaque in (png(0, size, "L", left_half=255), png("black", size, "RGBA", left_half="white")):
        form = {"prompt": "a", "response_format": "file", **SEED}
        reply = server.post("/v1/images/edits", data=form, files={"image": image, "mask_image": opaque})
        np.testing.assert_equal(decode_picture(reply.content), expected)
    assert (edited(sdk, image=png((*RED, 255), mode="RGBA")) == RED).all(), "an unused alpha channel is no mask"


def test_an_edit_streams_under_its_own_event_names(sdk):
    slow = SEED | {"num_inference_steps": 30}
    *partial, last = sdk.images.edit(image=png(RED), prompt="a", stream=True, partial_images=1, extra_body=slow)
    assert [event.type for event in (*partial, last)] == ["image_edit.partial_image", "image_edit.completed"]
    assert (decode_picture(base64.b64decode(last.b64_json)) == RED).all()


def test_a_last_frame_and_the_aliases_reach_the_stage_and_a_remix(server, sdk):
    job = server.submit(reference_url=data_url(png(RED)), last_image=data_url(png(BLUE)))
    frames = load_npy(server.content(job))
    assert (frames[0] == RED).all() and (frames[-1] == BLUE).all()
    remixed = load_npy(server.content(sdk.videos.remix(job, prompt="another").id))
    assert (remixed[[0, -1]] == frames[[0, -1]]).all() and (remixed[1] != frames[1]).any()


def test_a_video_edit_takes_its_shape_from_the_clip(server, sdk):
    slightly = {"strength": 0.01, "num_inference_steps": 100}
    video = sdk.videos.edit(prompt="a", video=("a.mp4", CLIP), extra_body=NPY | slightly)
    assert (video.size, video.num_frames, video.fps, video.strength) == ("48x32", 13, 12, 0.01)
    assert video.warnings == ["only the first 13 of the video's 14 frames were used"]
    frames = load_npy(server.content(video.id))
    np.testing.assert_allclose(frames, ramp(13), atol=2 + 0.01 * 255)
    again = sdk.videos.edit(prompt="b", **by_id(video.id))
    assert (again.fps, again.strength, again.warnings) == (12, 0.5, [])
    assert (load_npy(server.content(again.id)) != frames).mean() > 0.9


def test_a_clip_as_the_mask_repaints_frame_by_frame(server):
    mask = np.zeros_like(ramp(5))
    mask[2] = 255
    inputs = {
        "video_reference": {"video_url": data_url(CLIP)},
        "mask": data_url(encode_clip(mask)),
    }
    changes = np.abs(server.frames(**inputs, strength=1).astype(int) - ramp(5)).max(axis=(1, 2, 3))
    assert list(changes > 10) == [False, False, True, False, False]


def test_an_extension_is_the_clip_and_then_the_new_frames(server, sdk):
    source = server.submit(size="48x32", fps=4)
    before = load_npy(server.content(source))
    video = sdk.videos.extend(prompt="b", seconds="4", **by_id(source))
    joined = load_npy(server.content(video.id))
    assert (video.num_frames, video.seconds, server.job(video.id)["num_frames"]) == (25, "6.25", 25)
    np.testing.assert_equal(joined[:9], before)
    np.testing.assert_equal(joined[9:], server.frames("b", size="48x32", num_frames=17)[1:])
    assert server.content(sdk.videos.remix(video.id, prompt="b").id) == server.content(video.id)


def test_an_extension_keeps_the_sound_of_an_upload(server, sdk):
    video = sdk.videos.extend(prompt="b", seconds="4", video=encode_clip(ramp(12), tone_hz=440), extra_body=SEED)
    frames, fps = decode_mp4(data := server.content(video.id))
    assert (len(frames), fps, video.warnings) == (60, 12, [])
    np.testing.assert_allclose(frames[:12], ramp(12), atol=5)
    with av.open(io.BytesIO(data)) as container:
        sound = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert np.abs(np.fft.rfft(sound[:16000])).argmax() == 440
    assert len(sound) >= 5 * 16000 and np.abs(sound[20000:]).max() < 0.01


def test_an_idempotency_key_covers_every_input(server):
    def send(last):
        fields = {"prompt": "a", "image": [data_url(png(RED)), data_url(png(last))], **SEED}
        return server.post("/v1/videos", json=fields, headers={"Idempotency-Key": "two images"}).json()

    server.finish(job := send(GREEN)["id"])
    assert (send(GREEN)["id"], send(BLUE)["error"]["code"]) == (job, "idempotency_key_reused")


@pytest.mark.parametrize(
    ("route", "fields", "files", "param", "problem"),
    [
        ("images/edits", {}, [], "image", "is required"),
        ("images/edits", {}, [("image", png(RED))] * 4, "image", "at most 3"),
        ("images/edits", {}, [("image", png(RED))] * 17, "image", "at most 16"),
        ("images/edits", {}, [("image", png(RED)), ("mask", png(RED)[:60])], "mask", "truncated"),
        ("images/edits", {}, [("image", png(RED)), ("markup", png(RED))], "markup", "can use this input"),
        ("images/edits", {}, [("image", png(RED)), ("last_image", png(RED))], "last_image", "only for making a video"),
        ("images/edits", {"strength": 0.5}, [("image", png(RED))], "strength", "with these inputs"),
        ("videos", {}, [("last_frame", png(RED))], "input_reference", "needs a reference image with a last frame"),
        ("videos", {}, [("mask", png(RED)), ("mask_image", png(RED))], "mask_image", "only one file"),
        ("videos", {}, [("image", png(RED)), ("video_reference", CLIP)], "video_reference", "at once"),
        ("videos/edits", {}, [], "video", "is required"),
        ("videos/edits", {"seconds": 2}, [("video", CLIP)], "video", "14 frames, fewer than the 24"),
        ("videos/edits", {}, [("video", CLIP[:600])], "video", "truncated"),
        ("videos/edits", {}, [("video", encode_clip(ramp(25)))], "video", "max_video_frames"),
        ("videos/edits", {}, [("video", encode_clip(ramp(1, (128, 96))))], "video", "max_video_pixels"),
        ("videos/extensions", {}, [("video", png(RED))], "video", "is not an MP4"),
        ("videos/extensions", {}, [("video", CLIP), ("image", png(RED))], "input_reference", "cannot use this input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_input_that_cannot_be_used_is_a_400_that_names_it(server, route, fields, files, param, problem):
    reply = server.post(f"/v1/{route}", data={"prompt": "a", **fields}, files=files)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert error["message"].startswith(f"{param}: ") and problem in error["message"]


def test_a_source_must_exist_and_have_a_clip(server, sdk):
    with pytest.raises(openai.NotFoundError):
        sdk.videos.edit(prompt="a", **by_id("video_0"))
    job = server.submit(num_inference_steps=1000)
    reply = server.post("/v1/videos/extensions", data={"prompt": "a", "video": json.dumps({"id": job})})
    assert (reply.status_code, "is not completed yet" in reply.text) == (400, True)
    server.delete(f"/v1/videos/{job}")


def test_the_listing_says_which_inputs_the_model_takes(sdk):
    video, plain, *_ = sdk.models.retrieve("synthetic").inputs
    assert video == {"needs": ["video"], "may_have": ["mask"], "max_images": 0, "defaults": {"strength": 0.5}}
    assert (plain["needs"], plain["may_have"]) == ([], [])
