"""The video routes, through the official SDK and plain HTTP."""

import base64
import itertools
import json
from pathlib import Path

import openai
import pytest

from tests.support import clips

PROMPT = "a red circle moving left"
QUICK = {"num_inference_steps": 2, "num_frames": 5, "seed": 1}


def test_the_sdk_gets_a_playable_clip(sdk):
    video = sdk.videos.create_and_poll(prompt=PROMPT, model="demo", extra_body={"seed": 1})
    assert (video.status, video.progress, video.size, video.seconds) == ("completed", 100, "64x64", "1.0625")
    assert video.created_at <= video.completed_at < video.expires_at
    assert list(video.stage_durations) == ["encoder", "denoiser", "decoder"]
    assert video.peak_memory_mb > 0 and video.inference_time_s > 0 and video.metrics["attempts"] == 1
    frames, fps = clips.decode_mp4(sdk.videos.download_content(video.id).read())
    assert (frames.shape, fps) == ((17, 64, 64, 3), 16)


def test_nine_in_ten_demo_clips_show_what_was_asked_for(sdk):
    shapes = itertools.cycle(["circle", "square", "triangle"])
    asked = list(itertools.product(clips.COLOURS, clips.DIRECTIONS))
    videos = [
        sdk.videos.create(prompt=f"a {colour} {next(shapes)} moving {direction}", extra_body={"seed": seed})
        for seed, (colour, direction) in enumerate(asked)
    ]
    shown = []
    for video in videos:
        sdk.videos.poll(video.id)
        frames, _ = clips.decode_mp4(sdk.videos.download_content(video.id).read())
        shown.append((clips.colour_of(frames), clips.direction_of(frames)))
    right = sum(pair == wanted for pair, wanted in zip(shown, asked, strict=True))
    print(f"{right} of {len(asked)} clips are right")
    assert right >= 0.9 * len(asked)


async def test_the_async_sdk_works_too(demo):
    async with openai.AsyncOpenAI(base_url=f"{demo.url}/v1", api_key="any") as client:
        video = await client.videos.create_and_poll(prompt=PROMPT, model="sora-2", extra_body=QUICK)
        assert (await client.videos.download_content(video.id)).content == demo.generate(**QUICK, output_format="mp4")
        assert (await client.videos.delete(video.id)).deleted


def test_all_three_encodings_mean_the_same(demo):
    nested = {"video_params": {"width": 48, "height": 32}, "extra_params": {"video_codec_options": {"crf": 30}}}
    brackets = {"video_params[width]": 48, "video_params[height]": 32, "extra_params[video_codec_options][crf]": 30}
    as_text = {name: json.dumps(value) for name, value in nested.items()}
    base = {"prompt": PROMPT, **QUICK, "enable_frame_interpolation": False}
    replies = [
        demo.post("/v1/videos/sync", json=base | nested | {"negative_prompt": None}),
        demo.post("/v1/videos/sync", json={"prompt": PROMPT, "extra_body": QUICK | nested}),
        demo.post("/v1/videos/sync", data=base | brackets),
        demo.post("/v1/videos/sync", data=base | as_text),
        demo.post("/v1/videos/sync", files={name: (None, str(value)) for name, value in (base | brackets).items()}),
        demo.post("/v1/videos/sync", data="\ufeff".encode() + json.dumps(base | nested).encode()),
    ]
    assert [reply.headers["Content-Type"] for reply in replies] == ["video/mp4"] * len(replies)
    assert len({reply.content for reply in replies}) == 1
    assert clips.decode_mp4(replies[0].content)[0].shape == (5, 32, 48, 3)
    assert replies[0].content != demo.generate(**QUICK, size="48x32", output_format="mp4")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt", "a blue square moving up"),
        ("negative_prompt", "red"),
        ("size", "48x32"),
        ("num_frames", 9),
        ("fps", 8),
        ("num_inference_steps", 3),
        ("guidance_scale", 0),
        ("guidance_scale", 3.5),
        ("flow_shift", 3),
        ("sampler", "euler"),
        ("sampler", "euler_linear"),
        ("sigmas", [0.9, 0.2]),
        ("seed", 0),
    ],
)
def test_each_field_changes_the_output_and_is_reported(demo, field, value):
    base = QUICK | {"output_format": "mp4"}
    job = demo.submit(**base | {field: value})
    assert demo.content(job) != demo.generate(**base)
    assert demo.job(job)[field] == value


def test_sigmas_come_in_any_encoding_and_stay_in_a_remix(demo, sdk):
    base, sigmas = {"prompt": PROMPT, "num_frames": 5, "seed": 1}, [1, 0.8, 0.25]
    video = sdk.videos.create(prompt=PROMPT, extra_body=base | {"sigmas": sigmas})
    remix = sdk.videos.remix(video.id, prompt=PROMPT)
    assert (remix.sigmas, remix.num_inference_steps, remix.flow_shift, remix.warnings) == (sigmas, 3, None, [])
    forms = [{"sigmas": "[1, 0.8, 0.25]"}, {"sigmas": "1, 0.8,.25, 0"}, {"sigmas[]": sigmas}]
    made = {demo.post("/v1/videos/sync", data=base | form).content for form in forms}
    assert made == {demo.content(video.id)} == {demo.content(remix.id)}
    for bad in ("[]", "[1,", "1;0.5", "0.2,0.8"):
        reply = demo.post("/v1/videos", data=base | {"sigmas": bad})
        assert (reply.status_code, reply.json()["error"]["param"].partition(".")[0]) == (400, "sigmas")
    assert "sigmas" in demo.get("/openapi.json").json()["components"]["schemas"]["VideoBody"]["properties"]


def test_vllm_omnis_euler_is_the_linear_one(demo):
    asked = [{"sample_solver": "euler"}, {"extra_params": {"sample_solver": "euler"}}, {"sample_solver": "unipc"}]
    assert [demo.finish(demo.submit(**QUICK | fields))["sampler"] for fields in asked] == [
        *["euler_linear"] * 2,
        "unipc",
    ]


def test_an_omitted_field_equals_its_default(demo):
    defaults = demo.get("/v1/models/demo").json()["defaults"]
    assert defaults == {
        **{"width": 64, "height": 64, "num_frames": 17, "fps": 16, "num_inference_steps": 20},
        **{"guidance_scale": 2, "flow_shift": 1, "negative_prompt": "", "sampler": "unipc"},
    }
    assert demo.generate(**defaults) == demo.generate(size="auto")


def test_an_omitted_seed_is_drawn_once_and_reported(demo):
    jobs = [demo.submit(**QUICK | {"seed": None}) for _ in range(2)]
    seeds = [demo.job(job)["seed"] for job in jobs]
    assert seeds[0] != seeds[1]
    assert demo.content(jobs[0]) == demo.generate(**QUICK | {"seed": seeds[0]})


@pytest.mark.parametrize(
    ("fields", "shape", "warning"),
    [
        ({"num_frames": 15}, (13, 64, 64), "num_frames 15 was rounded to 13"),
        ({"num_frames": 80, "size": "32x32"}, (81, 32, 32), "num_frames 80 was rounded to 81"),
        ({"num_frames": None, "seconds": "1", "fps": 8}, (9, 64, 64), "num_frames 8 was rounded to 9"),
        ({"size": "70x50"}, (5, 48, 64), "size 70x50 was rounded down to 64x48"),
        ({"prompt": "red " * 600}, (5, 64, 64), "prompt was cut to the model's 512 tokens"),
        ({"seconds": 3}, (5, 64, 64), "seconds was ignored because num_frames was given"),
        ({"extra_body": {"extra_params": {"seed": 2}}}, (5, 64, 64), "'seed' was given twice, and 2 was ignored"),
        (
            {"prompt": "a" * 60 + " red", "extra_body": {"prompt": "a" * 60 + " blue"}},
            (5, 64, 64),
            f"'prompt' was given twice, and '{'a' * 56}... was ignored",
        ),
        ({"response_format": "url"}, (5, 64, 64), "response_format was ignored"),
        ({"input_reference": ""}, (5, 64, 64), "input_reference was empty, so it was ignored"),
        ({"colour": "red"}, (5, 64, 64), "unknown field 'colour' was ignored"),
    ],
)
def test_what_is_rounded_cut_or_ignored_is_reported(demo, fields, shape, warning):
    job = demo.submit(**QUICK | {"output_format": "mp4"} | fields)
    frames, fps = clips.decode_mp4(demo.content(job))
    video = demo.job(job)
    assert frames.shape[:3] == shape
    assert (video["num_frames"], video["size"], video["fps"]) == (shape[0], f"{shape[2]}x{shape[1]}", fps)
    assert [text.partition(":")[0] for text in video["warnings"]] == [warning]


def test_sync_answers_with_headers_or_base64(synthetic):
    raw = synthetic.sync(seed=7, **{"é\r\nX-Injected: 1": 0})
    assert (raw.headers["X-Model"], raw.headers["X-Seed"]) == ("synthetic", "7")
    assert list(json.loads(raw.headers["X-Stage-Durations"])) == ["encoder", "denoiser", "decoder"]
    assert float(raw.headers["X-Inference-Time-S"]) > 0 and float(raw.headers["X-Peak-Memory-MB"]) > 0
    assert "X-Injected" not in raw.headers and "é" in json.loads(raw.headers["X-Warnings"])[0]
    body = synthetic.sync(seed=7, response_format="b64_json").json()
    assert base64.b64decode(body["data"][0]["b64_json"]) == raw.content
    assert synthetic.frames(size="512x512").shape == (5, 512, 512, 3)


def test_a_large_result_in_base64_does_not_pass_through_memory(synthetic):
    def peak():
        return int(Path(f"/proc/{synthetic.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    Path(f"/proc/{synthetic.process.pid}/clear_refs").write_text("5")
    before, shape = peak(), {"size": "832x480", "num_frames": 41}
    encoded = synthetic.sync(**shape, response_format="b64_json").json()["data"][0]["b64_json"]
    assert base64.b64decode(encoded) == synthetic.generate(**shape)
    assert peak() - before < len(encoded) / 4


def test_a_workers_error_reaches_clients_without_the_servers_paths(synthetic):
    synthetic.steering.plant("open", "encoder", seed=1)
    for text in (synthetic.sync().text, json.dumps(synthetic.finish(synthetic.submit()))):
        assert ".../missing" in text and str(synthetic.folder) not in text


def test_a_step_that_fails_because_its_job_was_deleted_is_not_logged_as_an_error(synthetic):
    synthetic.steering.hold("decoder", seed=1)
    synthetic.steering.wait_until_at("decoder", job := synthetic.submit())
    synthetic.delete(f"/v1/videos/{job}").raise_for_status()
    synthetic.steering.wait_until_at("denoiser", later := synthetic.submit(seed=2), 3)
    synthetic.steering.plant("open", "decoder", seed=1)
    assert synthetic.finish(later)["status"] == "completed"
    assert not [line for line in synthetic.log.splitlines() if "FileNotFoundError" in line and job in line]


def test_text_stays_text(synthetic):
    prompt = '{"a": 1}\'); DROP TABLE jobs; --\n<b>\x00猫 🦊'
    for sent in ({"data": {"prompt": prompt}}, {"files": {"prompt": (None, prompt)}}, {"json": {"prompt": prompt}}):
        job = synthetic.post("/v1/videos", **sent).json()["id"]
        assert synthetic.finish(job)["prompt"] == prompt


def test_listing_pages_both_ways_and_past_a_deleted_cursor(demo, sdk):
    jobs = [demo.submit(**QUICK, size="16x16") for _ in range(5)]
    assert [video.id for video in itertools.islice(sdk.videos.list(limit=2), 5)] == jobs[::-1]
    assert sdk.videos.delete(jobs[1]).object == "video.deleted"
    page = demo.get("/v1/videos", params={"after": jobs[1], "order": "asc", "limit": 2}).json()
    assert (page["first_id"], page["last_id"], page["has_more"]) == (jobs[2], jobs[3], True)
    assert [video.id for video in sdk.videos.list(after=jobs[0], order="asc")] == jobs[2:]
    with pytest.raises(openai.NotFoundError):
        sdk.videos.retrieve(jobs[1])


def test_content_by_state_and_range(synthetic):
    synthetic.steering.hold("denoiser", seed=1, step=2)
    job = synthetic.submit()
    synthetic.steering.wait_until_at("denoiser", job, 2)
    reply = synthetic.get(f"/v1/videos/{job}")
    assert (reply.json()["status"], reply.json()["progress"]) == ("in_progress", 50)
    assert int(reply.headers["openai-poll-after-ms"]) > 0
    assert synthetic.get(f"/v1/videos/{job}/content").status_code == 404
    synthetic.steering.clear()
    whole = synthetic.content(job)
    part = synthetic.get(f"/v1/videos/{job}/content", headers={"Range": "bytes=10-19"})
    assert (part.status_code, part.content) == (206, whole[10:20])
    beyond = synthetic.get(f"/v1/videos/{job}/content", headers={"Range": f"bytes={len(whole)}-"})
    assert (beyond.status_code, beyond.json()["error"]["code"]) == (416, "invalid_range")

    synthetic.steering.plant("raise", "decoder", seed=1)
    failed = synthetic.finish(synthetic.submit())
    assert synthetic.get(f"/v1/videos/{failed['id']}/content").status_code == 422


def test_models(sdk):
    assert [model.id for model in sdk.models.list()] == ["demo"]
    assert sdk.models.retrieve("demo").tasks[0] == "text-to-video"
    with pytest.raises(openai.NotFoundError, match="acme/other"):
        sdk.models.retrieve("acme/other")
    with pytest.raises(openai.NotFoundError) as raised:
        sdk.videos.create(prompt=PROMPT, model="other")
    assert raised.value.code == "model_not_found"
