"""Runs the self-test's jobs through real worker processes."""

import io
import logging
import math
import os
import signal
from collections.abc import Mapping

import numpy as np
from PIL import Image

from stagepipe.admission.resolver import parse_fields
from stagepipe.config.plan import PoolPlan, load_plan
from stagepipe.engine import Engine, JobSubscription, Submission, running_engine
from stagepipe.logs import LogSettings
from stagepipe.protocol.events import ProgressEvent, Result
from stagepipe.protocol.request import GenerationRequest
from stagepipe.selftest.report import Check

logger = logging.getLogger(__name__)

Fields = Mapping[str, object]

_HAND_OFFS = 8
"""More than a producer has slots, so that slots are used again."""
_CPU_SIDE, _GPU_SIDE = 64, 256
_STEPS = 4
_KILL_AFTER_STEP = 2
"""A checkpoint is written while the next step runs, so only the first step's is sure to be on disk by then."""
_KILL_WINDOW_S = 0.5
_MOST_STEPS = 200
_KILL_TRIES = 3


async def generate(engine: Engine, fields: Fields) -> Result:
    async with engine.jobs.blocking(Submission(parse_fields(GenerationRequest, fields))) as job:
        return await job.result()


async def try_connector(name: str, connector: str, device: str, logs: LogSettings) -> Check:
    each = {"devices": device, "threads": 1}
    sender = {"name": "sender", "uses": "stagepipe.selftest.stages:Sender", **each}
    receiver = {"name": "receiver", "uses": "stagepipe.selftest.stages:Receiver", **each}
    plan = load_plan("synthetic", None, {"stages": [sender, receiver | {"input": {"connector": connector}}]})
    async with running_engine(plan, logs) as engine:
        for seed in range(_HAND_OFFS):
            await generate(engine, {"prompt": "noise", "seed": seed, "output_format": "npy"})
    return Check(name, "passed", f"{_HAND_OFFS} hand-offs of 6 MiB between two processes on {device} arrived intact")


def denoiser_of(engine: Engine) -> PoolPlan:
    """The first pool that describes the model."""
    facts = engine.require_ready().facts
    return next(pool for pool in engine.plan.pools if facts[pool.name].rules)


def small_job(engine: Engine) -> dict[str, object]:
    """The config's default job, cut down in size, length and steps."""
    admission = engine.require_ready().admission
    rules, usual = admission.rules, admission.default_job
    fields: dict[str, object] = {"prompt": "a red circle moving left", "seed": 1, "n": 1, "output_format": "npy"}
    fields |= {"enhance_prompt": False, "enable_frame_interpolation": False}
    if not rules.fixed_steps and not usual.sigmas:
        fields["num_inference_steps"] = min(_STEPS, admission.limits.max_steps)
    if usual.modality == "audio":
        return fields | {"audio_length": min(usual.duration_s, 1.0)}
    wanted = _CPU_SIDE if denoiser_of(engine).settings.device == "cpu" else _GPU_SIDE
    side = -(-min(wanted, usual.width, usual.height) // rules.side_multiple) * rules.side_multiple
    fields["size"] = f"{side}x{side}"
    if usual.modality == "video":
        chunks = max(2, math.ceil((rules.min_frames - 1) / rules.frame_multiple))
        fields["num_frames"] = frames = min(usual.num_frames, chunks * rules.frame_multiple + 1)
    inputs: dict[str, object] = dict.fromkeys(usual.input_kinds, _picture(side))
    if "video" in inputs:
        np.save(clip := io.BytesIO(), np.full((frames, side, side, 3), 128, np.uint8))
        inputs["video"] = clip.getvalue()
    return fields | inputs


async def try_recovery(name: str, engine: Engine, fields: Fields, first: Result) -> Check:
    """Kills the denoiser under a job. A small model can finish before the signal comes, so its job is lengthened."""
    pool, steps, undisturbed = denoiser_of(engine), first.request.num_inference_steps, first
    model = engine.require_ready()
    must_resume = engine.plan.config.recovery.checkpoints and model.facts[pool.name].can_checkpoint
    window_s, may_lengthen = _KILL_WINDOW_S, "num_inference_steps" in fields
    for _ in range(_KILL_TRIES):
        if may_lengthen and (took_s := undisturbed.stage_durations[pool.name]) < window_s:
            steps = min(math.ceil(steps * window_s / max(took_s, 1e-3)), _MOST_STEPS, model.admission.limits.max_steps)
            fields = {**fields, "num_inference_steps": steps}
            undisturbed = await generate(engine, fields)
        result, step = await _generate_with_kill(engine, fields, pool.name)
        killed = f"killed the {pool.name}'s worker after step {step} of {steps}"
        if result.data != undisturbed.data:
            cause = killed if step else "ran the same job twice"
            return Check(name, "failed", f"{cause}; the bytes differ from an undisturbed job's")
        if engine.metrics.get_sample_value("stagepipe_resumes_total", {"stage": pool.name}):
            return Check(name, "passed", f"{killed}; the job resumed from its checkpoint and gave the same bytes")
        if step and not must_resume:
            return Check(name, "passed", f"{killed}; with no checkpoints, the job began again and gave the same bytes")
        window_s *= 4
    if step and may_lengthen and steps > _STEPS:
        return Check(name, "failed", f"{killed}; the bytes are the same, but the job did not resume from a checkpoint")
    return Check(name, "skipped", f"the job's {steps} steps ended too soon for its worker to be killed among them")


async def _generate_with_kill(engine: Engine, fields: Fields, pool: str) -> tuple[Result, int | None]:
    """Also returns the last step that was reported before the kill."""
    killed_at = None
    async with engine.jobs.blocking(Submission(parse_fields(GenerationRequest, fields))) as job:
        async for event in JobSubscription(job, previews=False, chunks=False):
            if killed_at or not isinstance(event, ProgressEvent) or event.stage != pool:
                continue
            if _KILL_AFTER_STEP <= event.step < event.steps:
                (worker,) = next(stage.workers for stage in engine.status().stages if stage.name == pool)
                os.kill(worker.pid, signal.SIGKILL)
                logger.warning("killed %s on purpose; the error about it is part of the test", worker.id)
                killed_at = event.step
        return await job.result(), killed_at


def _picture(side: int) -> bytes:
    colours = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(colours).resize((side, side)).save(file := io.BytesIO(), "png")
    return file.getvalue()
