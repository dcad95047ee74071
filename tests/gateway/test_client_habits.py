"""Requests as other servers' clients and benchmarks send them."""

from types import SimpleNamespace

from stagepipe.gateway.routes import videos
from stagepipe.protocol.jobs import JobState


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

    async def page(modality, after, limit, *rest):
        return records[after or 0 :][:limit]

    engine = SimpleNamespace(jobs=SimpleNamespace(page=page))
    assert [record.id for record in await videos._listed(engine, videos.ListQuery(status="in_progress"))] == [700]
