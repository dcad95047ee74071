import base64
import io
import json

import openai
import pytest
import requests
from PIL import Image

from tests.support import clips
from tests.support.events import read_events

PROMPT = "a red circle moving left"
QUICK = {"seed": 1, "num_inference_steps": 4}


def picture(b64_json):
    return clips.decode_picture(base64.b64decode(b64_json))


def data_of(part):
    url = part[part["type"]]["url"]
    return url.partition(";")[0], base64.b64decode(url.partition(",")[2])


def test_an_image_is_the_one_frame_clip(demo, sdk):
    reply = sdk.images.generate(prompt=PROMPT, n=2, size="48x32", extra_body=QUICK)
    assert (reply.size, reply.output_format, reply.metrics["image_num"]) == ("48x32", "png", 2)
    for seed, item in enumerate(reply.data, start=1):
        assert (picture(item.b64_json) == demo.frames(size="48x32", num_frames=1, **QUICK | {"seed": seed})[0]).all()
    as_npy = demo.post(
        "/v1/images/generations", data={"prompt": PROMPT, "output_format": "npy", "response_format": "file"}
    )
    assert clips.load_npy(as_npy.content).shape == (64, 64, 3)


@pytest.mark.parametrize("output_format", ["jpeg", "webp"])
def test_lossy_formats_follow_output_compression(sdk, output_format):
    small, large = (
        base64.b64decode(
            sdk.images.generate(prompt=PROMPT, output_format=output_format, output_compression=level, extra_body=QUICK)
            .data[0]
            .b64_json
        )
        for level in (5, 100)
    )
    assert Image.open(io.BytesIO(small)).format == output_format.upper() and len(small) < len(large)


def test_a_url_is_absolute_and_its_job_is_no_video(demo, sdk):
    by_url = sdk.images.generate(prompt=PROMPT, n=2, response_format="url", extra_body=QUICK).data
    inline = sdk.images.generate(prompt=PROMPT, n=2, extra_body=QUICK).data
    assert by_url[0].url.startswith(demo.url)
    assert [requests.get(item.url).content for item in by_url] == [base64.b64decode(item.b64_json) for item in inline]
    assert all(video["id"].startswith("video_") for video in demo.get("/v1/videos").json()["data"])


def test_partial_images_come_before_the_image(demo, sdk):
    for step in range(20):
        demo.steering.plant("spin 0.01", "denoiser", seed=1, step=step)
    *partials, done = sdk.images.generate(prompt=PROMPT, stream=True, partial_images=3, extra_body={"seed": 1})
    assert [(event.type, event.partial_image_index) for event in partials] == [
        ("image_generation.partial_image", index) for index in range(3)
    ]
    assert picture(partials[1].b64_json).shape == (64, 64, 3)
    assert done.type == "image_generation.completed"
    assert done.b64_json == sdk.images.generate(prompt=PROMPT, extra_body={"seed": 1}).data[0].b64_json


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/images/generations", {"output_format": "mp4"}, "output_format"),
        ("/v1/images/generations", {"num_frames": 9}, "num_frames"),
        ("/v1/images/generations", {"n": 11}, "n"),
        ("/v1/images/generations", {"background": "transparent"}, "background"),
        ("/v1/images/generations", {"partial_images": 4}, "partial_images"),
        ("/v1/videos", {"output_format": "png"}, "output_format"),
        ("/v1/videos", {"sampler": "ddim"}, "sampler"),
        ("/v1/videos", {"strength": 0.5}, "strength"),
        ("/v1/videos", {"enable_frame_interpolation": True}, "enable_frame_interpolation"),
        ("/v1/chat/completions", {"messages": []}, "messages"),
        ("/v1/chat/completions", {"messages": [{"role": "system", "content": "a"}]}, "messages"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}], "modalities": ["audio"]},
            "modalities",
        ),
    ],
)
def test_what_cannot_be_made_is_refused_by_name(demo, path, fields, param):
    reply = demo.post(path, json={"prompt": PROMPT, **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


MESSAGES = [
    {"role": "user", "content": "a blue square moving up"},
    {"role": "assistant", "content": None},
    {"role": "user", "content": [{"type": "text", "text": PROMPT}]},
]


def test_chat_answers_the_last_user_message_with_media(demo, sdk):
    clip = demo.generate(**QUICK, output_format="mp4")
    (part,) = sdk.chat.completions.create(model="demo", messages=MESSAGES, extra_body=QUICK).choices[0].message.content
    assert data_of(part) == ("data:video/mp4", clip)
    nested = demo.post(
        "/v1/chat/completions", json={"messages": MESSAGES, "extra_body": QUICK | {"modalities": ["image"], "n": 2}}
    )
    assert [data_of(part)[0] for part in nested.json()["choices"][0]["message"]["content"]] == ["data:image/png"] * 2
    as_form = demo.post("/v1/chat/completions", data={"messages": json.dumps(MESSAGES), **QUICK})
    assert data_of(as_form.json()["choices"][0]["message"]["content"][0])[1] == clip


def test_a_chat_stream_survives_the_sdks_helper(demo, sdk):
    reply = demo.post("/v1/chat/completions", json={"messages": MESSAGES, "stream": True, **QUICK}, stream=True)
    first, *progress, media, last = read_events(reply)
    assert first["choices"][0]["delta"] == {"role": "assistant"}
    assert progress and all(chunk["choices"][0]["delta"] == {} and "progress" in chunk for chunk in progress)
    assert (media["modality"], last["choices"][0]["finish_reason"]) == ("video", "stop")
    with sdk.chat.completions.stream(model="demo", messages=MESSAGES, extra_body=QUICK) as stream:
        (part,) = stream.get_final_completion().choices[0].message.content
    assert data_of(part) == data_of(media["choices"][0]["delta"]["content"][0])


def test_a_late_failure_reaches_the_sdk_as_an_error(demo, sdk):
    demo.steering.plant("raise", "decoder", seed=1)
    with pytest.raises(openai.APIError, match="planted failure"):
        list(sdk.chat.completions.create(model="demo", messages=MESSAGES, stream=True, extra_body=QUICK))
    with pytest.raises(openai.APIError, match="planted failure"):
        list(sdk.images.generate(prompt=PROMPT, stream=True, extra_body=QUICK))


async def test_every_route_with_the_async_sdk(demo):
    async with openai.AsyncOpenAI(base_url=f"{demo.url}/v1", api_key="any", max_retries=0) as client:
        image = await client.images.generate(prompt=PROMPT, extra_body=QUICK)
        streamed = [event async for event in await client.images.generate(prompt=PROMPT, stream=True, extra_body=QUICK)]
        assert [event.b64_json for event in streamed] == [image.data[0].b64_json]

        asked = {"model": "demo", "messages": MESSAGES, "modalities": ["image"], "extra_body": QUICK}
        content = (await client.chat.completions.create(**asked)).choices[0].message.content
        assert data_of(content[0])[1] == base64.b64decode(image.data[0].b64_json)
        deltas = [chunk.choices[0].delta async for chunk in await client.chat.completions.create(**asked, stream=True)]
        assert [delta.content for delta in deltas if delta.content] == [content]

        video = await client.videos.create(prompt=PROMPT, extra_body=QUICK)
        remix = await client.videos.poll((await client.videos.remix(video.id, prompt="a white circle")).id)
        assert (await client.videos.download_content(remix.id, variant="thumbnail")).content[8:12] == b"WEBP"
        assert [listed.id for listed in (await client.videos.list(limit=2)).data] == [remix.id, video.id]
        assert (await client.post(f"/videos/{remix.id}/cancel", cast_to=object))["status"] == "completed"
        assert [model.id async for model in client.models.list()] == [(await client.models.retrieve("sora-2")).id]

        events = await client.get(
            f"/videos/{remix.id}/events", cast_to=object, stream=True, stream_cls=openai.AsyncStream[object]
        )
        assert [event["type"] async for event in events] == ["chunk", "completed"]
        body = {"prompt": PROMPT, "response_format": "b64_json", **QUICK}
        assert (await client.post("/videos/sync", body=body, cast_to=object))["data"][0]["seed"] == 1


def test_the_routes_that_the_sdk_has_no_method_for(sdk):
    body = {"prompt": PROMPT, **QUICK}
    *_, done = sdk.post(
        "/videos", body=body | {"stream": True}, cast_to=object, stream=True, stream_cls=openai.Stream[object]
    )
    *_, again = sdk.get(f"/videos/{done['id']}/events", cast_to=object, stream=True, stream_cls=openai.Stream[object])
    assert again == done and sdk.post(f"/videos/{done['id']}/cancel", cast_to=object)["status"] == "completed"
    assert sdk.post("/videos/sync", body=body, cast_to=bytes) == sdk.videos.download_content(done["id"]).read()
