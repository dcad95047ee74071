"""Requests as other servers' clients and benchmarks send them."""

import base64
import io
import json
from types import SimpleNamespace

import pytest
from PIL import Image

from stagepipe.gateway.routes import videos
from stagepipe.protocol.jobs import JobState
from tests.support.server import Server


def test_the_calls_of_sglangs_benchmark_count_every_output(synthetic):
    model = synthetic.get("/v1/model_info").json()["model_path"]
    assert model == "synthetic"
    for name in (model, "default"):
        job = synthetic.submit(model=name, size="32x32", num_outputs_per_prompt=2, num_inference_steps=2)
        assert synthetic.finish(job)["num_outputs"] == 2
    body = {"model": model, "prompt": "a cat", "n": 1, "response_format": "b64_json"}
    assert len(synthetic.post("/v1/images/generations", json=body).json()["data"]) == 1
    assert synthetic.sync(model="another").status_code == 404


def test_the_list_of_videos_is_filtered_by_status(synthetic):
    def listed(query):
        page = synthetic.get(f"/v1/videos?order=asc&{query}").json()
        return [job["id"] for job in page["data"]], page["has_more"]

    synthetic.steering.plant("raise", "denoiser", seed=2)
    start, first, done, second = (synthetic.finish(synthetic.submit(seed=seed))["id"] for seed in (1, 2, 1, 2))
    assert listed(f"status=failed&after={start}") == ([first, second], False)
    assert listed(f"status=failed&after={start}&limit=1") == ([first], True)
    assert listed(f"status=completed&after={start}") == ([done], False)
    assert listed("status=queued") == ([], False)
    assert synthetic.get("/v1/videos?status=lost").json()["error"]["param"] == "status"


async def test_a_rare_status_is_found_beyond_the_first_records_read():
    states = {700: JobState.RUNNING}
    records = [SimpleNamespace(id=index, state=states.get(index, JobState.COMPLETED)) for index in range(1, 1000)]

    async def page(query):
        return records[query.after or 0 :][: query.limit]

    engine = SimpleNamespace(jobs=SimpleNamespace(page=page))
    found = await videos._listed(engine, videos.ListQuery(status="in_progress"), "video", None)
    assert [record.id for record in found] == [700]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"fps": 23.976}, {"fps": 24, "warnings": ["fps 23.976 was rounded to 24: frame rates are whole numbers"]}),
        ({"fps": 24.0}, {"fps": 24}),
        ({"size": "", "num_frames": " ", "sampler": "", "n": "", "model": ""}, {"size": "32x32", "num_frames": 5}),
        ({"size": "64\u00d732"}, {"size": "64x32"}),
        ({"output_format": "MP4"}, {"output_format": "mp4"}),
        ({"steps": 3}, {"num_inference_steps": 3}),
        ({"duration": 2, "fps": 4}, {"num_frames": 8}),
        ({"duration": "2s", "fps": 4}, {"num_frames": 8}),
        ({"duration": "auto", "aspect_ratio": "auto"}, {"num_frames": 5, "size": "32x32"}),
        ({"aspect_ratio": "16:9"}, {"size": "42x24"}),
        ({"aspect_ratio": "1:2", "width": 20}, {"size": "20x40"}),
        (
            {"aspect_ratio": "16:9", "size": "8x8"},
            {"size": "8x8", "warnings": ["aspect_ratio was ignored because the size was given"]},
        ),
        (
            {"steps": 3, "num_inference_steps": 2},
            {"num_inference_steps": 2, "warnings": ["'num_inference_steps' was given twice, and 3 was ignored"]},
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("encoding", ["json", "data"])
def test_a_field_is_taken_as_its_client_means_it(synthetic, fields, expected, encoding):
    reply = synthetic.post("/v1/videos", **{encoding: {"prompt": "a cat", **fields}})
    assert reply.ok, reply.text
    job = synthetic.finish(reply.json()["id"])
    job["warnings"] = [warning.replace("'3'", "3") for warning in job["warnings"]]
    assert job.items() >= ({"status": "completed", "warnings": []} | expected).items()


def test_the_guidance_that_vllm_omnis_clients_always_send_is_ignored_with_a_warning(synthetic):
    fields = {"guidance_scale": 4, "true_cfg_scale": 4, "guidance_scale_2": 4, "boundary_ratio": 0.875}
    reply = synthetic.sync(**fields)
    assert reply.content == synthetic.generate()
    assert [warning.split()[0] for warning in json.loads(reply.headers["X-Warnings"])] == list(fields)


def test_seed_minus_one_draws_a_seed_and_can_be_sent_again(synthetic):
    def submit(key):
        body, headers = {"prompt": "a cat", "seed": -1}, {"Idempotency-Key": key}
        return synthetic.finish(synthetic.post("/v1/videos", json=body, headers=headers).json()["id"])["seed"]

    assert 0 <= submit("minus one") == submit("minus one") != submit("minus one again")


def test_jpg_is_jpeg_and_an_image_has_no_duration(synthetic):
    reply = synthetic.post("/v1/images/generations", json={"prompt": "a cat", "output_format": "jpg", "duration": 4})
    assert Image.open(io.BytesIO(base64.b64decode(reply.json()["data"][0]["b64_json"]))).format == "JPEG"
    assert reply.json()["warnings"] == ["unknown field 'duration' was ignored"]


@pytest.mark.parametrize("ratio", ["wide", "0:9", "0:0", "9:1"])
def test_an_aspect_ratio_that_cannot_be_made_is_refused(synthetic, ratio):
    assert synthetic.sync(aspect_ratio=ratio).json()["error"]["param"] == "aspect_ratio"


def test_a_chat_answer_can_be_markdown(tmp_path):
    monolith = "stages=[{name: all, uses: [synthetic.encoder, synthetic.denoiser, synthetic.decoder]}]"
    with Server(tmp_path, "synthetic", monolith, "chat.content=markdown") as server:

        def chat(**fields):
            body = {"messages": [{"role": "user", "content": "a cat"}], "seed": 1, **fields}
            return server.post("/v1/chat/completions", json=body)

        pictures = server.post("/v1/images/generations", json={"prompt": "a cat", "seed": 1, "n": 2}).json()["data"]
        expected = "\n\n".join(f"![image](data:image/png;base64,{item['b64_json']})" for item in pictures)
        assert chat(modalities=["image"], n=2).json()["choices"][0]["message"]["content"] == expected
        lines = chat(modalities=["image"], n=2, stream=True).text.splitlines()
        deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines if line.startswith("data: {")]
        assert "".join(delta.get("content", "") for delta in deltas) == expected
        clip = base64.b64encode(server.generate("a cat", output_format="mp4", seconds=1)).decode()
        assert chat(duration=1).json()["choices"][0]["message"]["content"] == f"[video](data:video/mp4;base64,{clip})"
