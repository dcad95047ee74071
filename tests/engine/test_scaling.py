"""Changing a running pipeline's workers."""

import pytest

from stagepipe.config import devices
from stagepipe.config.plan import load_plan
from stagepipe.engine.engine import Engine
from stagepipe.engine.replicas.autoscaling import AutoscalingLoop
from stagepipe.logs import LogSettings
from tests.cli.test_cli import invoke
from tests.support.fake_launcher import FakeLauncher, settled
from tests.support.server import Server, is_gone, wait_for
from tests.support.steering import Steering, steered


def scale(server, replicas, stage="denoiser"):
    assert invoke("scale", stage, replicas, "--url", server.url).exit_code == 0


def states(server, stage="denoiser"):
    return sorted(worker["state"] for worker in server.workers(stage))


def test_scaling_up_and_down_under_load_repeats_no_step_and_survives_a_restart(tmp_path):
    steering = Steering(tmp_path)
    with Server(tmp_path, "synthetic", *steered("synthetic")) as server:
        expected, footprint = (
            [server.generate(seed=seed, num_inference_steps=20) for seed in range(6)],
            server.footprint(),
        )
        scale(server, 3)
        wait_for(lambda: states(server) == ["ready"] * 3)
        for seed in range(6):
            steering.hold("denoiser", seed, step=5)
        jobs = [server.submit(seed=seed, num_inference_steps=20) for seed in range(6)]
        wait_for(lambda: sum(5 in steering.steps("denoiser", job) for job in jobs) == 3)
        scale(server, 1)
        assert states(server) == ["draining", "draining", "ready"]
        for seed in range(6):
            steering.hold("denoiser", seed, step=6)
            steering.plant("spin 0.1", "denoiser", seed, step=5)
        wait_for(lambda: states(server) == ["ready"])  # So they left at the very next step.
        steering.clear()
        assert [server.content(job) for job in jobs] == expected
        assert [steering.steps("denoiser", job) for job in jobs] == [list(range(20))] * 6
        assert {server.job(job)["metrics"]["attempts"] for job in jobs} == {1}
        server.assert_at_rest(footprint)

        scale(server, 0)
        waiting = server.submit(seed=0, num_inference_steps=20)
        server.kill_all()
        server.start()
        health = wait_for(lambda: (health := server.health())["status"] == "degraded" and health)
        assert health["stages"][1]["status"] == "scaled_to_zero" and server.get("/ready").ok
        wait_for(lambda: states(server) == [])
        scale(server, 1)
        assert server.content(waiting) == expected[0]


def test_the_autoscaler_wakes_a_pool_from_zero_grows_it_and_lets_it_go(tmp_path):
    rule = "stages.denoiser.autoscale={min: 0, max: 2, target_wait_s: 0.2, scale_down_s: 1}"
    with Server(tmp_path, "synthetic", rule, "stages.denoiser.options.step_ms=50") as server:
        wait_for(lambda: states(server) == [])
        jobs = [server.submit(num_inference_steps=1000) for _ in range(3)]
        wait_for(lambda: [len(worker["jobs"]) > 0 for worker in server.workers("denoiser")] == [True, True])
        refused = invoke("scale", "denoiser", 3, "--url", server.url)
        assert refused.exit_code == 2 and "autoscaled between 0 and 2" in refused.stderr
        assert all(server.delete(f"/v1/videos/{job}").ok for job in jobs)
        wait_for(lambda: states(server) == [])
        assert server.metric("autoscalings_total", direction="up") == 2 and not server.metric("worker_restarts_total")
    assert "scaling from 1 to 2 replicas: 3 jobs are in it or on their way" in server.log
    assert "to 0 replicas: the load of the last 1 s needs at most 0.0 replicas" in server.log


def test_a_stage_that_cannot_be_saved_finishes_its_job_before_it_is_replaced(synthetic):
    synthetic.steering.hold("decoder", seed=1)
    jobs = [synthetic.submit(seed=seed) for seed in (1, 2)]
    wait_for(lambda: synthetic.workers("decoder")[0]["jobs"] == jobs)
    synthetic.steering.wait_until_at("decoder", jobs[0])
    old = synthetic.worker("decoder")
    assert "draining" in invoke("drain", synthetic.workers("decoder")[0]["id"], "--url", synthetic.url).stdout
    wait_for(lambda: synthetic.workers("decoder")[0]["jobs"] == jobs[:1])
    synthetic.steering.clear()
    assert all(synthetic.content(job) for job in jobs) and is_gone(old)
    assert [synthetic.steering.steps("decoder", job) for job in jobs] == [[0], [0]]


def test_a_worker_that_dies_while_it_drains_is_reported_as_a_failure(synthetic):
    synthetic.steering.hold("decoder", seed=1)
    synthetic.steering.wait_until_at("decoder", job := synthetic.submit())
    worker, before = synthetic.workers("decoder")[0]["id"], synthetic.metric("worker_restarts_total", stage="decoder")
    invoke("drain", worker, "--url", synthetic.url)
    synthetic.kill_worker("decoder")
    synthetic.steering.clear()
    assert synthetic.content(job) and f"worker {worker} was killed by SIGKILL while it was draining" in synthetic.log
    assert synthetic.metric("worker_restarts_total", stage="decoder") == before + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("scale", "denoizer", 2), "did you mean 'denoiser'?"),
        (("scale", "denoiser", 5000), "replicas: expected an integer"),
        (("drain", "no/such"), "there is no worker 'no/such'"),
        (("cordon", "cpu"), "only a GPU can be cordoned"),
        (("uncordon", "cuda:99"), "does not name one visible GPU"),
    ],
)
def test_a_bad_change_is_refused_with_its_cause(synthetic, arguments, message):
    result = invoke(*arguments, "--url", synthetic.url)
    assert result.exit_code == 2 and message in result.stderr


class TestPlacementOnGpus:
    """No process is started: only where each would go is looked at."""

    @pytest.fixture
    async def launch(self, tmp_path, monkeypatch):
        async def launch(**overrides):
            if engines:
                await engines.pop().close()
            plan = load_plan("wan_t2v", overrides=overrides)
            engines.append(engine := Engine(plan, tmp_path, LogSettings(), FakeLauncher()))
            await engine.open()
            engine.at_start = engine.status().stages[1].replicas
            await engine.start()
            return await settled(engine)

        engines = []
        monkeypatch.setattr(devices, "visible_cards", lambda: [devices.Gpu(str(n), f"GPU-{n}") for n in range(5)])
        monkeypatch.setattr(devices, "why_no_gpu", lambda cards: None)
        yield launch
        await engines.pop().close()

    @staticmethod
    async def cards(engine):
        return sorted(worker.device for worker in (await settled(engine)).status().stages[1].workers)

    async def test_new_replicas_take_free_cards_until_the_config_says_otherwise(self, launch):
        engine = await launch()
        await engine.scale("denoiser", 3)
        cards, engine = await self.cards(engine), await launch()
        assert cards == await self.cards(engine) == ["cuda:0", "cuda:3", "cuda:4"]
        assert engine.at_start == 1  # A count that does not fit must not prevent every later start.
        assert len(await self.cards(await launch(**{"stages.denoiser.replicas": 2}))) == 2
        assert len(await self.cards(await launch())) == 1

    async def test_the_autoscaler_moves_a_card_from_an_idle_pool_when_none_is_free(self, launch):
        rules = {f"stages.{pool}.autoscale": {"max": 5} for pool in ("encoder", "denoiser")}
        engine = await launch(**rules)
        await engine.scale("encoder", 3)
        autoscaling = AutoscalingLoop(engine.plan, engine._manager, engine._scheduler, engine._scaling)
        denoiser = engine._scheduler.pools[1]
        denoiser.jobs_ahead, denoiser.backlog_s = 100, 1000.0
        for _ in range(10):
            await autoscaling.decide()
            await settled(engine)
        replicas = engine._manager.replicas.values()
        assert (
            len(await self.cards(engine)) == 3 and len(replicas) == len({replica.device for replica in replicas}) == 5
        )

    async def test_a_cordon_keeps_replacements_off_a_card_also_after_a_restart(self, launch):
        engine = await launch()
        await engine.drain_worker("denoiser-0", cordon=True)
        assert await self.cards(engine) == ["cuda:3"]
        engine = await launch()
        assert await self.cards(engine) == ["cuda:3"]
        await engine.cordon("GPU-0", False)
        await engine.drain_worker("denoiser-0", cordon=False)
        assert await self.cards(engine) == ["cuda:0"]
