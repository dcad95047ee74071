"""Replicas of several ranks, through real pools."""

import signal

import numpy as np
import pytest
import safetensors.torch
import torch

import stagepipe
from stagepipe.config.plan import load_plan
from stagepipe.worker.inline import InlinePipeline, stages_of
from tests.cli.test_cli import invoke
from tests.stages.test_wan_trajectories import record
from tests.support.checkpoints import build_lora, tiny
from tests.support.clips import load_npy
from tests.support.rank_cases import EVEN, TOKENS, generate, one_pool
from tests.support.server import Server, is_gone, wait_for
from tests.support.steering import POOLS, Steering
from tests.support.stock import SMALL, Ours, Stock, levels_apart, save_picture

STEPS = EVEN["num_inference_steps"]


@pytest.fixture(scope="module")
def wan22(tmp_path_factory):
    return tiny(tmp_path_factory, "wan22")


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    build_lora(folder / "a.safetensors")
    build_lora(folder / "b.safetensors", "original")
    (folder / "broken.safetensors").write_bytes(b"no tensors")
    return folder


@pytest.fixture(scope="module")
def alone(wan22, loras):
    return Ours(wan22, **{"lora.folders": [str(loras)]})


@pytest.fixture(scope="module", params=["guidance", "ulysses"])
def _server(request, tmp_path_factory, wan22, loras):
    settings = [f"model={wan22}", "numerics=reference", f"lora.folders=[{loras}]", "recovery.checkpoint_interval_s=0"]
    settings += [f"stages.denoiser.parallel.{request.param}=2", "stages.denoiser.uses=tests.support.ranks:Denoiser"]
    settings += [f"stages.{pool}.{setting}" for pool in POOLS for setting in ("threads=1", "devices=cpu")]
    settings += ["timeouts.step_s=20"]
    server = Server(tmp_path_factory.mktemp(request.param), "wan22_t2v", *settings).start()
    server.kind, server.steering = request.param, Steering(server.folder)
    try:
        wait_for(lambda: server.health()["status"] == "healthy", 400, "health")
        yield server
    finally:
        server.kill_all()


@pytest.fixture
def server(_server):
    _server.wait_healthy()
    yield _server
    _server.steering.clear()
    _server.assert_at_rest()
    assert len(_server.worker_processes()) == len(POOLS) + 1
    follower = ranks_of(_server)[1]
    wait_for(lambda: not list(_server.folder.glob("held.*")), 15, f"{follower} to let go of the job's prompts")


def ranks_of(server):
    leader = server.worker("denoiser")
    return [leader, *leader.children()]


def wait_until_replaced(server, ranks):
    wait_for(lambda: all(map(is_gone, ranks)), what="every rank to end")
    for mark in server.folder.glob("held.*"):
        mark.unlink()
    old = ranks[0].pid
    wait_for(lambda: any(w["pid"] != old and w["state"] == "ready" for w in server.workers("denoiser")), 300)


@pytest.mark.slow
@pytest.mark.timeout(600)
class TestTwoRanks:
    def test_they_equal_one_rank_and_stock(self, server, alone, wan22):
        stock = Stock(wan22)
        for case in (*TOKENS.values(), EVEN | {"guidance_scale": 1.0}, EVEN | {"guidance_scale_2": 2.0}):
            frames = server.frames(**case)
            np.testing.assert_equal(frames, alone.frames(**case))
            np.testing.assert_equal(frames, stock.frames(**case))

    def test_their_latents_are_equal_too(self, server, alone, tmp_path):
        for tokens, case in TOKENS.items():
            job = server.submit(**case, return_trajectory_latents=True)
            server.content(job)
            theirs = safetensors.torch.load(server.get(f"/v1/videos/{job}/content?variant=trajectory").content)
            (tmp_path / str(tokens)).mkdir()
            assert torch.equal(theirs["latents"], record(alone, tmp_path / str(tokens), **case)[1]["latents"]), tokens

    def test_adapters_reach_every_rank_and_a_bad_one_fails_alone(self, server, alone):
        ranks = ranks_of(server)
        case = EVEN | {"lora": [{"name": "a", "scale": 0.8, "expert": "high_noise"}, {"name": "b"}]}
        assert levels_apart(alone.frames(**case), alone.frames(**EVEN)) > 10, "the adapters must matter"
        assert "'broken' cannot be read" in server.sync(**EVEN, lora=[{"name": "broken"}]).json()["error"]["message"]
        for fields in (case, case, EVEN):
            np.testing.assert_equal(server.frames(**fields), alone.frames(**fields))
        assert ranks_of(server) == ranks

    def test_a_failure_that_leaves_no_rank_waiting_costs_only_the_job(self, server, alone):
        ranks = ranks_of(server)
        for failing in ([0], [1], [0, 1]) if server.kind == "guidance" else ([0, 1],):
            for fault, cause in (("raise", "planted failure"), ("oom", "out of memory")):
                for rank in failing:
                    server.steering.plant(fault, f"rank{rank}", "block", 1)
                assert cause in server.finish(server.submit(**EVEN))["error"]["message"]
                server.steering.clear()
                np.testing.assert_equal(server.frames(**EVEN), alone.frames(**EVEN))
        assert ranks_of(server) == ranks

    def test_they_listen_on_loopback_only(self, server):
        addresses = {link.laddr.ip for rank in ranks_of(server) for link in rank.net_connections("tcp")}
        assert addresses and addresses <= {"127.0.0.1", "::1"}

    def test_losing_a_rank_resumes_the_job(self, server, alone):
        blows = {"guidance": [(0, signal.SIGKILL), (1, signal.SIGSTOP)], "ulysses": [(1, signal.SIGKILL)]}
        for victim, blow in blows[server.kind]:
            ranks = ranks_of(server.wait_healthy())
            server.steering.hold("denoiser", EVEN["seed"], 2)
            job = server.submit(**EVEN)
            server.steering.wait_until_at("denoiser", job, 2)
            wait_for(lambda: list(server.state.glob("checkpoints/*")))
            server.steering.hold("rank1", "block", 1)  # So the blow falls in the middle of a pass.
            (server.folder / f"fault.denoiser.{EVEN['seed']}.2").unlink()
            wait_for((server.folder / "fault.reached").exists)
            ranks[victim].send_signal(blow)
            server.steering.clear()
            wait_until_replaced(server, ranks)
            np.testing.assert_equal(load_npy(server.content(job)), alone.frames(**EVEN))
            steps = server.steering.steps("denoiser", job)
            assert steps.count(0) == 1 and len(steps) > STEPS

    def test_they_restart_as_one_when_idle_or_left_waiting(self, server, alone):
        ranks = ranks_of(server)
        if server.kind == "guidance":
            ranks[1].kill()
            wait_until_replaced(server, ranks)
            job = server.submit(**EVEN)
        else:
            server.steering.plant("oom once", "rank1", "block", 1)
            job = server.submit(**EVEN)
            wait_until_replaced(server, ranks)
            assert "rank 1 failed, and the others are left waiting for it: OutOfMemoryError" in server.log
        np.testing.assert_equal(load_npy(server.content(job)), alone.frames(**EVEN))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "numerics", "parallel"),
    [
        ("wan_i2v", "112x80", "fast", {"guidance": 2, "ulysses": 2}),
        ("wan_ti2v", "224x160", "reference", {"ulysses": 2}),
    ],
)
def test_image_to_video_in_a_chain(tmp_path_factory, tmp_path, name, size, numerics, parallel):
    model, picture = tiny(tmp_path_factory, name), save_picture(tmp_path / "picture.png")
    case = EVEN | {"size": size, "num_frames": 9, "image": picture}
    alone = Ours(model, numerics=numerics)
    with stagepipe.Pipeline(
        "demo", model=model, overrides={"numerics": numerics, "stages": one_pool(parallel)}
    ) as pipe:
        for fields in (case, case | {"guidance_scale": 1.0, "num_frames": 5}):
            assert levels_apart(generate(pipe, fields), alone.frames(**fields)) <= (numerics == "fast")


@pytest.mark.slow
def test_a_follower_that_cannot_load_fails_the_start(tmp_path, wan21):
    Steering(tmp_path).plant("raise", "rank1", "load")
    stages = "[{name: all, uses: [wan.encoder, 'tests.support.ranks:Denoiser', wan.decoder], parallel: {ulysses: 2}}]"
    server = Server(tmp_path, "demo", f"model={wan21}", f"stages={stages}", "stages.all.devices=cpu")
    server.assert_fails_to_start("rank 1 could not load", "planted failure")


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("wan21", {"decoder.parallel.guidance": 2}, r"decoder\.parallel: wan\.decoder cannot use several ranks"),
        ("wan21", {"denoiser.parallel.ulysses": 3}, "must divide the model's 2 heads, got 3"),
        ("fastwan", {"denoiser.parallel.guidance": 2}, "runs without guidance"),
        ("wan21", {"denoiser.max_batch": 2}, "max_batch: cannot be used with `parallel`"),
        ("wan21", {"denoiser.options.step_cache": {"method": "first_block", "threshold": 0.1}}, "first_block cannot"),
        ("wan21", {"denoiser.options.compile": ["64x64x5"]}, "compile: cannot be used with parallel"),
        ("wan21", {"denoiser.options.offload": True}, "offload: cannot be used with parallel"),
        ("wan21", {"denoiser.options.attention_backend": "flex"}, "cannot use 'flex' with parallel"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(tmp_path_factory, model, settings, cause):
    settings = {"denoiser.devices": "cpu", "decoder.devices": "cpu", "denoiser.parallel.ulysses": 2} | settings
    overrides = {f"stages.{key}": value for key, value in settings.items()}
    plan = load_plan("wan_t2v", str(tiny(tmp_path_factory, model)), overrides)
    with pytest.raises(stagepipe.ConfigError, match=cause):
        [stages_of(plan, pool) for pool in plan.pools]


def test_an_inline_run_computes_alone(wan21):
    plan = load_plan("demo", str(wan21), {"numerics": "reference", "stages": one_pool({"guidance": 2})})
    result = InlinePipeline(plan).generate(stagepipe.GenerationRequest(**SMALL, output_format="npy"))
    np.testing.assert_equal(load_npy(result.data), Ours(wan21).frames(**SMALL))


def test_check_counts_the_transformer_on_every_card():
    arguments = ["check", "wan22_t2v_parallel", "--model", "demo", "--set", "stages.denoiser.devices=cuda:1"]
    result = invoke(*arguments, env={"CUDA_VISIBLE_DEVICES": "3,4,5,6,7"})
    assert result.exit_code == 0, result.output
    rows = [line.split() for line in result.output.splitlines() if line.startswith("cuda:")]
    assert [row[0] for row in rows] == ["cuda:1", "cuda:2", "cuda:3", "cuda:4"]
    assert len({row[4] for row in rows}) == 1 and float(rows[0][4]) > 0
