"""What every diffusion family must pass, through real pools."""

import asyncio
import io
import os
import signal

import numpy as np
import pytest

import stagepipe
from stagepipe.config.plan import load_plan
from stagepipe.engine.telemetry.status import JobCounts
from tests.support.steering import Steering

_HELD_STEP = 2


def read_npy(result):
    return np.load(io.BytesIO(result.data))


def check_family(
    folder, preset, checkpoint, stock, case, more_cases=(), read=read_npy, overrides=None, then=None, steps=None
):
    """In `reference` mode the preset equals stock, and a job can be cancelled, preempted and killed.

    `case` holds a request's fields, among them a prompt, a seed and at least four steps. `stock(**case)` and
    `read(result)` must give the same array, or the same tuple of arrays, each of which depends on prompt and seed.
    `steps` is how many the denoiser takes, if that differs. It has one replica.
    `then` is awaited last, with the pipeline.
    Returns our result for each of `case` and `more_cases`.
    """
    varied = [case | {"seed": case["seed"] + 1}, case | {"prompt": "something else altogether"}]
    cases = [case, *more_cases, *varied]
    expected = [stock(**fields) for fields in cases]
    for other, what in zip(expected[-2:], ("seed", "prompt"), strict=True):
        for first, second in zip(_parts(expected[0]), _parts(other), strict=True):
            change = np.abs(first.astype(float) - second.astype(float)).max()
            assert change > 0.01 * np.ptp(first.astype(float)) > 0, f"the {what} must matter"

    settings = {"numerics": "reference", "recovery.checkpoint_interval_s": 0}
    for pool in load_plan(preset, str(checkpoint)).pools:
        (uses,) = pool.settings.uses
        settings |= {f"stages.{pool.name}.{key}": value for key, value in (("devices", "cpu"), ("threads", 1))}
        if uses.endswith(".denoiser"):
            settings[f"stages.{pool.name}.uses"] = f"tests.support.steerable:{uses.replace('.', '__')}"

    async def check():
        async with stagepipe.AsyncPipeline(preset, model=checkpoint, overrides=settings | (overrides or {})) as pools:
            results = await asyncio.gather(*(pools.generate(**fields) for fields in cases))
            for result, wanted, fields in zip(results, expected, cases, strict=True):
                np.testing.assert_equal(_parts(read(result)), _parts(wanted), err_msg=str(fields))
            interruptions = _Interruptions(pools, Steering(folder), case, steps or case["num_inference_steps"])
            for interrupted in (interruptions.cancelled, interruptions.preempted, interruptions.killed):
                result = await interrupted()
                np.testing.assert_equal(_parts(read(result)), _parts(expected[0]), err_msg=interrupted.__name__)
                assert result.data == results[0].data
            if then:
                await then(pools)
            return results[: -len(varied)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAGEPIPE_TEST_FOLDER", str(folder))
        return asyncio.run(check())


class _Interruptions:
    """Each holds a job in mid-denoise, does something to it, and returns a result of the same request."""

    def __init__(self, pools, steering, case, steps):
        self._pools, self._steering, self._case = pools, steering, case
        self._all_steps = list(range(steps))
        assert len(self._all_steps) > _HELD_STEP + 1

    async def cancelled(self):
        task, job = await self._held()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        await self._until(lambda: self._status().jobs == JobCounts(0, 0))
        await self._let_the_worker_hear()
        result = await self._pools.generate(**self._case)
        assert self._steering.steps("denoiser", job) == self._all_steps[: _HELD_STEP + 1]
        return result

    async def preempted(self):
        task, job = await self._held()
        urgent = asyncio.create_task(self._pools.generate(**self._case | {"seed": 77, "priority": -1}))
        await self._until(lambda: any(stage.paused for stage in self._status().stages))
        await self._let_the_worker_hear()
        passing, result = await urgent, await task
        rows = [line.split() for line in (self._steering.folder / "steps").read_text().splitlines()]
        assert [row[1] for row in rows if row[1] in (job, passing.job_id)][-1] == job
        assert self._steering.steps("denoiser", job) == self._all_steps
        return result

    async def killed(self):
        task, job = await self._held()
        saved = self._pools._running().state_folder / "checkpoints"
        await self._until(lambda: any(saved.glob(f"{job}*")))
        os.kill(int((self._steering.folder / "pid.denoiser").read_text()), signal.SIGKILL)
        self._steering.clear()
        result = await task
        again = self._steering.steps("denoiser", job)[_HELD_STEP + 1 :]
        assert 0 < again[0] <= _HELD_STEP and again == self._all_steps[again[0] :], "it must resume, not restart"
        return result

    async def _held(self):
        async def result_of(events):
            return [event async for event in events][-1].result

        self._steering.hold("denoiser", self._case["seed"], _HELD_STEP)
        events = self._pools.stream(**self._case)
        job = (await anext(events)).job_id
        task = asyncio.create_task(result_of(events))
        await self._until(lambda: _HELD_STEP in self._steering.steps("denoiser", job))
        return task, job

    async def _let_the_worker_hear(self):
        """Nothing outside a worker shows that a message has reached it."""
        await asyncio.sleep(0.5)
        self._steering.clear()

    def _status(self):
        return self._pools._running().status()

    async def _until(self, condition):
        async with asyncio.timeout(90):
            while not condition():
                await asyncio.sleep(0.02)


def _parts(value):
    return value if isinstance(value, tuple) else (value,)
