"""`stagepipe launch a.yaml b.yaml`: one gateway, and a pipeline for each."""

import json
import shlex
import subprocess
from pathlib import Path

import openai
import pytest

from stagepipe.cli.launch import apart, example, load_plans
from stagepipe.errors import ConfigError
from stagepipe.gateway.access import require_same_access
from stagepipe.gateway.registry import index_by_name
from tests.config.test_devices import machine  # noqa: F401
from tests.gateway.test_metrics import promtool
from tests.support.server import Server, is_gone, run_cli, wait_for
from tests.support.steering import Steering

STAGES = ["synthetic.encoder", "tests.support.stages:SyntheticDenoiser", "synthetic.decoder"]
SMALL, LARGE = "small", "acme/large one"


def write_config(folder, stem, **keys):
    stages = [{"name": "all", "uses": STAGES, "devices": "cpu", "threads": 1}]
    (path := folder / f"{stem}.yaml").write_text(json.dumps({"model": "synthetic", "stages": stages, **keys}))
    return str(path)


def plans_of(*configs, overrides=(), model=None, listen=()):
    return load_plans(configs, model, overrides, listen)


def test_a_name_that_two_configs_claim_is_refused(tmp_path):
    first, second = write_config(tmp_path, "a", aliases=["x"]), write_config(tmp_path, "b", served_name="x")
    with pytest.raises(ConfigError, match=r"b\.yaml:1: served_name: .*a\.yaml is also served as 'x'"):
        index_by_name(plans_of(first, second))


def test_a_served_name_beats_the_checkpoint_of_another_config(tmp_path):
    first, second = write_config(tmp_path, "a", served_name="fast"), write_config(tmp_path, "b")
    assert index_by_name(plans_of(first, second)) == {"fast": 0, "synthetic": 1}


@pytest.mark.parametrize("key", ["api_key_file", "admin_key_file", "allowed_origins"])
def test_configs_with_different_access_are_refused(tmp_path, key):
    (secret := tmp_path / "key").write_text("secret")
    value = ["https://a.example"] if key == "allowed_origins" else str(secret)
    configs = write_config(tmp_path, "a", access={key: value}), write_config(tmp_path, "b")
    with pytest.raises(ConfigError, match=rf"b\.yaml:1: access\.{key}: differs from"):
        require_same_access(plans_of(*configs))
    require_same_access(plans_of(*configs, overrides=[f"access.{key}={json.dumps(value)}"]))


def test_an_override_is_for_all_unless_it_names_a_config(tmp_path):
    configs = write_config(tmp_path, "a"), write_config(tmp_path, "b")
    overrides = ["limits.max_steps=7", "b:limits.max_steps=9", f"{configs[0]}:served_name=x:y"]
    plans = plans_of(*configs, overrides=overrides)
    assert [(plan.served_name, plan.config.limits.max_steps) for plan in plans] == [("x:y", 7), ("synthetic", 9)]
    with pytest.raises(ConfigError, match="c:limits"):
        plans_of(*configs, overrides=["c:limits.max_steps=9"])
    with pytest.raises(ConfigError, match="cannot tell which config"):
        plans_of(*configs, model="demo")
    with pytest.raises(ConfigError, match="at most once for each config"):
        plans_of(*configs, listen=["127.0.0.1:1"] * 3)


def test_control_ports_go_to_the_configs_in_order():
    plans = plans_of("synthetic", "demo", "wan_t2v", listen=["127.0.0.1:7001", "[::1]:7002"])
    assert [plan.listen for plan in plans] == [("127.0.0.1", 7001), ("::1", 7002), None]


@pytest.mark.parametrize(("cards", "expected"), [(2, ["001", "011"]), (4, ["203", "213"])])
def test_the_denoisers_of_two_pipelines_get_different_cards(machine, cards, expected):  # noqa: F811
    machine(cards)
    first, on_cpu, second = plans_of("wan_t2v", "synthetic", "wan_t2v_interpolated")
    placed = ["".join(pool.settings.device[-1] for pool in plan.pools[:3]) for plan in (first, second)]
    assert placed == expected and all(pool.devices == (pool.settings.device,) for pool in second.pools)
    assert {pool.devices for pool in on_cpu.pools} == {("cpu",)}


def test_a_state_folder_follows_the_model_and_not_its_place(tmp_path):
    plans = plans_of(write_config(tmp_path, "a", served_name="../x"), write_config(tmp_path, "b"))
    shared, own = [Path("s")] * 2, [Path("a-8000"), Path("b-8000")]
    assert apart(plans, shared) == [Path("s/models/%2E.%2Fx"), Path("s/models/synthetic")]
    assert apart(plans[::-1], shared) == apart(plans, shared)[::-1]
    assert apart(plans, own) == own
    assert apart(plans[:1], shared[:1]) == [Path("s")]


def test_the_line_to_try_suits_what_the_model_makes():
    video = "curl U/v1/videos/sync -F prompt='a red circle moving left' -o out.mp4"
    assert example("U", ["text-to-image", "text-to-video"], None) == video
    assert "input_reference=@" in example("U", ["image-to-video"], None)
    assert example("U", ["text-to-image"], None).startswith("curl U/v1/images/generations -F prompt=")
    assert example("U", ["text-to-audio"], None).startswith("curl U/v1/audio/generate -F input=")


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    """The first model that is listed works, and so does the second. The third cannot start."""
    folder = tmp_path_factory.mktemp("several")
    limits = {"max_upload_bytes": 2000, "max_queued_jobs": 2}
    small = write_config(folder, "small", served_name=SMALL, limits=limits, defaults={"size": "16x16"})
    large = write_config(folder, "large", served_name=LARGE, aliases=["sora-2"], defaults={"size": "64x64"})
    broken = write_config(folder, "broken", served_name="broken", stages=[{"name": "all", "uses": "no_such:Stage"}])
    server = Server(folder, small, flags=[large, broken])
    try:
        server.start()
        wait_for(lambda: server.health()["status"] == "degraded", 200)
        yield server
    finally:
        server.kill_all()


@pytest.fixture
def server(_server):
    _server.steering = Steering(_server.folder)
    yield _server
    _server.steering.clear()
    wait_for(lambda: (_server.health()["in_flight"], _server.health()["queue_depth"]) == (0, 0))


@pytest.fixture
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as client:
        yield client


@pytest.mark.slow
class TestOneGateway:
    def test_it_lists_the_models_and_routes_to_each(self, server, sdk):
        assert [model.id for model in sdk.models.list()] == [SMALL, LARGE, "broken"]
        assert sdk.models.retrieve("sora-2").id == sdk.models.retrieve(LARGE).id == LARGE
        sides = [server.frames(model=name).shape[1] for name in (None, SMALL, LARGE, "sora-2")]
        assert sides == [16, 16, 64, 64]
        assert server.frames(extra_params={"model": LARGE}).shape[1] == 64
        assert sdk.videos.create_and_poll(prompt="a", model="sora-2").size == "64x64"
        assert sdk.images.generate(prompt="a", model=LARGE).size == "64x64"
        assert sdk.chat.completions.create(model=LARGE, messages=[{"role": "user", "content": "a"}]).model == LARGE
        assert server.post("/v1/videos/sync", data={"prompt": "a", "model": LARGE}).status_code == 200

    def test_bad_requests_get_the_usual_errors(self, server):
        unknown = server.sync(model="nope")
        assert unknown.status_code == 404 and f"{SMALL}, {LARGE}" in unknown.json()["error"]["message"]
        assert server.sync(model=["a"]).json()["error"]["param"] == "model"
        assert server.post("/v1/audio/generate", json={"input": "a", "model": "broken"}).status_code == 503
        assert server.post("/v1/videos").json()["error"]["param"] == "prompt"
        assert server.post("/v1/videos", data="{").json()["error"]["code"] == "invalid_body"
        for job in ("(", f"video_{'0' * 38}"):
            assert server.get(f"/v1/videos/{job}").json()["error"]["code"] == "video_not_found"
        assert server.get("/admin/status?model=nope").status_code == 404

    def test_each_model_has_its_own_upload_limit(self, server):
        for name, status in ((SMALL, 413), (LARGE, 200)):
            body = json.dumps({"prompt": "a", "model": name, "user": "x" * 3000}).encode()
            for data in (body, iter([body])):  # With a length, and in chunks.
                assert server.post("/v1/videos/sync", data=data).status_code == status

    def test_a_job_is_found_by_its_id_alone(self, server, sdk):
        job = server.submit(model=LARGE)
        assert server.content(job) == server.generate(model=LARGE)
        assert "[DONE]" in server.get(f"/v1/videos/{job}/events").text
        assert server.finish(sdk.videos.remix(job, prompt="b").id)["model"] == LARGE
        assert sdk.videos.delete(job).deleted and server.get(f"/v1/videos/{job}").status_code == 404

        server.steering.hold("denoiser", 5)
        assert server.post(f"/v1/videos/{server.submit(model=LARGE, seed=5)}/cancel").json()["status"] == "failed"
        server.steering.clear()
        url = sdk.images.generate(prompt="a", model=LARGE, response_format="url").data[0].url
        assert server.get(url.removeprefix(server.url)).content.startswith(b"\x89PNG")

    def test_the_list_pages_through_every_model_in_order(self, server, sdk):
        for video in list(sdk.videos.list()):
            sdk.videos.delete(video.id)
        jobs = [server.finish(server.submit(model=name))["id"] for name in (SMALL, LARGE, LARGE, LARGE, SMALL)]
        for limit in (1, 2, 4, 5):
            assert [video.id for video in sdk.videos.list(limit=limit)] == jobs[::-1]
            assert [video.id for video in sdk.videos.list(limit=limit, order="asc")] == jobs
        assert [video.id for video in sdk.videos.list(extra_query={"model": "sora-2"}, order="asc")] == jobs[1:4]

    def test_a_full_queue_leaves_the_other_model_alone(self, server):
        server.steering.hold("denoiser", 6)
        wait_for(lambda: server.post("/v1/videos", json={"prompt": "a", "seed": 6}).status_code == 429)
        assert server.sync(model=LARGE).status_code == 200
        assert server.metric("rejections_total", model=SMALL) > server.metric("rejections_total", model=LARGE) == 0

    def test_a_model_that_could_not_start_leaves_the_others_alone(self, server):
        refusal = server.sync(model="broken")
        assert refusal.status_code == 503 and "no_such" in refusal.text
        health = server.health()
        assert health["models"] == {SMALL: "healthy", LARGE: "healthy", "broken": "unhealthy"}
        assert health["detail"].startswith("broken: ") and health["stages"][0]["name"] == "small/all"
        for probe in ("/health", "/ready", "/liveness"):
            statuses = [server.get(probe, params={"model": name}).status_code for name in (None, LARGE, "broken")]
            assert statuses == [200, 200, 503]
        assert len(server.worker_processes()) == 2

    def test_metrics_carry_the_model(self, server):
        assert [server.metric("serving", model=name) for name in (SMALL, LARGE, "broken")] == [1, 1, 0]
        text = server.get("/metrics").text
        assert text.count("# TYPE stagepipe_jobs_total ") == text.count("\nstagepipe_process_open_fds ") == 1
        promtool("check", "metrics", text=text)

    def test_the_page_shows_a_model_that_could_not_start_beside_the_others(self, server, page):
        page.expected_complaints = "503"
        page.open(server.url, "operate")
        page.wait_for_text("#trouble", "broken: ")
        assert page.each(".pipeline .health", "it.innerText") == ["healthy", "healthy", "unhealthy"]
        page.click("nav [data-view=create]")
        page.choose("[name=model]", "broken")
        page.wait_until_shown(".not-ready")
        page.generate("a red circle")
        page.wait_for_text("#composer .error", "no_such")

    def test_the_card_describes_every_model(self, server):
        server.generate(model=LARGE)
        small, large, broken = server.get("/admin/card").json()["models"]
        assert (small["capacity"]["limits"]["max_queued_jobs"], large["aliases"]) == (2, ["sora-2"])
        assert large["capacity"]["jobs_per_s"] > 0 and large["cost_model"]["defaults"]["size"] == "64x64"
        assert (broken["health"], broken["cost_model"], broken["pools"][0]["ready"]) == ("unhealthy", None, 0)

    def test_the_contract_says_where_a_model_is_named(self, server):
        paths = server.get("/openapi.json").json()["paths"]
        assert [one["name"] for one in paths["/admin/stages/{name}/scale"]["post"]["parameters"]] == ["name", "model"]
        assert [one["name"] for one in paths["/v1/videos/{id}"]["get"]["parameters"]] == ["id"]

    def test_the_printed_lines_work(self, server, tmp_path):
        lines = [line.strip() for line in server.log.splitlines() if line.startswith("  curl")]
        names = set()
        for line in [*lines, example(server.url, ["text-to-image"], LARGE)]:
            command = [*shlex.split(line), "--fail", "--write-out", "%header{x-model}"]
            names.add(subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout)
        assert names == {SMALL, "acme/large%20one"} and (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")

    def test_bench_and_plan_take_a_model(self, server):
        before, flags = server.metric("jobs_total", model=LARGE), ("--url", server.url, "--model", "sora-2")
        assert run_cli("bench", *flags, "--jobs", 3).returncode == 0
        assert server.metric("jobs_total", model=LARGE) == before + 3
        assert f"Profile: {LARGE}," in run_cli("plan", *flags, "--gpus", 1).stdout

    def test_the_command_line_acts_on_one_model(self, server):
        shown = run_cli("status", "--url", server.url).stdout
        assert all(f"Model: {name}\n" in shown for name in (SMALL, LARGE, "broken"))
        assert f"Model: {LARGE}" in run_cli("scale", "all", 0, "--model", "sora-2", "--url", server.url).stdout
        wait_for(lambda: len(server.worker_processes()) == 1)
        assert server.health()["models"] == {SMALL: "healthy", LARGE: "degraded", "broken": "unhealthy"}
        assert server.sync().status_code == 200
        assert f'an operator asked model="{LARGE}" stage=all' in server.log
        assert f'has retired model="{LARGE}"' in server.log and "model=broken stage=all" in server.log
        assert [line for line in server.log.splitlines() if "worker=" in line and "model=" not in line] == []
        assert f"ready at {server.url} model={SMALL}" in server.log
        server.post("/admin/stages/all/scale", params={"model": LARGE}, json={"replicas": 1})

    def test_jobs_carry_on_after_a_restart_in_another_order(self, server):
        expected = server.generate(model=LARGE, seed=7)
        server.steering.hold("denoiser", 7)
        job, workers = server.submit(model=LARGE, seed=7), server.descendants()
        server.kill_all()
        server.steering.clear()
        server.config, server.flags = server.flags[0], [server.config]
        server.start().wait_healthy()
        assert server.content(job) == expected and all(map(is_gone, workers))
        assert server.frames().shape[1] == 64


@pytest.mark.slow
def test_it_exits_if_no_model_can_start(tmp_path):
    configs = [write_config(tmp_path, x, served_name=x, stages=[{"name": x, "uses": f"no_{x}:Stage"}]) for x in "ab"]
    Server(tmp_path, configs[0], flags=configs[1:]).assert_fails_to_start("no model could start", "no_a", "no_b")
