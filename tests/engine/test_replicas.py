"""A replica's life, from the transition table to start-up, replacement and scaling. No process is started."""

import asyncio
import itertools

import pytest
from msgspec.structs import replace

from stagepipe import StartupError
from stagepipe.config.plan import load_plan
from stagepipe.engine import Engine
from stagepipe.engine.replicas.state import TRANSITIONS, Replica, ReplicaEvent, ReplicaSlot, ReplicaState
from stagepipe.logs import LogSettings
from stagepipe.protocol import from_worker
from tests.admission.test_admission import pool
from tests.support.fake_launcher import RULES, FakeLauncher, settled, states

START_UP = [ReplicaEvent[name] for name in ("DESCRIBE", "APPROVE", "DOWNLOAD", "LOAD", "WARM_UP", "BECOME_READY")]


def test_every_state_can_end_and_none_leads_back():
    order = list(ReplicaState)
    assert TRANSITIONS.keys() == set(order)
    for state in order[:-1]:
        assert TRANSITIONS[state][ReplicaEvent.KILL] is ReplicaState.STOPPING
        assert TRANSITIONS[state][ReplicaEvent.EXIT] is ReplicaState.EXITED
        assert all(order.index(after) >= order.index(state) for after in TRANSITIONS[state].values())


def test_load_time_leaves_out_downloading_and_waiting_for_other_pools():
    replica = Replica("a-0", None, "cpu", entered_at=0)
    for event, now in zip(START_UP, itertools.accumulate([1, 10, 100, 1000, 2, 4]), strict=True):
        replica.apply(event, now)
    assert (replica.state, replica.load_s, replica.ready_at) == (ReplicaState.READY, 7, 1117)
    with pytest.raises(KeyError):
        replica.apply(ReplicaEvent.LOAD, 2000)


def test_back_off_doubles_up_to_a_bound_and_only_idle_deaths_make_a_crash_loop():
    slot = ReplicaSlot(None, "cpu")
    assert [slot.record_failure("died", had_work=True) for _ in range(9)] == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert not slot.in_crash_loop
    for _ in range(3):
        slot.record_failure("died", had_work=False)
    assert slot.in_crash_loop


@pytest.fixture
async def open_engine():
    async def open_engine(launcher, **overrides):
        engines.append(engine := Engine(load_plan("synthetic", overrides=overrides), None, LogSettings(), launcher))
        await engine.open()
        return engine

    engines = []
    yield open_engine
    for engine in engines:
        await engine.close()


async def test_nobody_loads_until_every_pool_is_described_and_a_death_then_fails_the_start(open_engine):
    engine = await open_engine(launcher := FakeLauncher(stop_before={"decoder-0": from_worker.Described}))
    starting, replicas = asyncio.create_task(engine.start()), engine._manager.replicas.values()
    await engine.wait_until(lambda: [one.state for one in replicas] == ["waiting", "waiting", "importing"])
    launcher.processes["decoder-0"].report_exit("exited with status 3")
    with pytest.raises(
        StartupError, match="'decoder' could not start: worker decoder-0 exited with status 3 while imp"
    ):
        await starting
    assert launcher.told_to_load == [] and len(launcher.processes) == 3


async def test_the_warm_up_runs_under_the_time_limit_of_loading(open_engine):
    engine = await open_engine(FakeLauncher(stop_before={"denoiser-0": from_worker.Loaded}), **{"timeouts.load_s": 1})
    with pytest.raises(StartupError, match=r"'denoiser' could not start: was not done loading after 1 s"):
        await engine.start()


async def test_a_dead_worker_is_replaced_past_a_failed_launch_and_one_with_other_weights(open_engine, caplog):
    launcher = FakeLauncher(refuses=["denoiser-1"], facts={"denoiser-2": replace(pool(RULES), weights=("other",))})
    await (engine := await open_engine(launcher)).start()
    launcher.processes["denoiser-0"].report_exit("was killed by SIGKILL")
    await engine.wait_until(lambda: states(engine).get("denoiser-3") == "ready")
    assert "could not be started: no more processes" in caplog.text and "weights are not the pipeline's" in caplog.text
    assert "denoiser-2" not in launcher.told_to_load and engine.health().status == "healthy"


async def test_scaling_down_stops_a_starting_worker_before_a_ready_one(open_engine):
    await (engine := await open_engine(FakeLauncher(stop_before={"denoiser-1": from_worker.Loaded}))).start()
    await engine.scale("denoiser", 3)
    await engine.wait_until(lambda: states(engine)["denoiser-2"] == "ready")
    await engine.scale("denoiser", 2)
    assert states(await settled(engine)).keys() == {"encoder-0", "denoiser-0", "denoiser-2", "decoder-0"}
    assert engine.metrics.get_sample_value("stagepipe_worker_restarts_total", {"stage": "denoiser"}) == 0
