"""What a running server has measured, or what was counted for a config, as a profile for `stagepipe plan`."""

import copy
from typing import Any

from stagepipe.config.fitting import Fit
from stagepipe.config.plan import Plan
from stagepipe.engine.engine import Engine
from stagepipe.planner.profile import FORMAT_VERSION, DefaultJob, Profile, StageProfile, Timing
from stagepipe.protocol.memory import shape_of
from stagepipe.scheduler.costs import CostModel, Shape
from stagepipe.schema import KeyPath


def profile_of(engine: Engine) -> Profile:
    plan, model = engine.plan, engine.require_ready()
    usual = model.admission.default_job
    passes_per_step = Shape.of(usual).passes // usual.num_inference_steps
    # The planner knows only pictures. To it, sound is a strip with a pixel for each millisecond.
    size = f"{usual.width}x{usual.height}" if usual.width else f"{usual.volume}x1"
    is_kept_off_gpus = [_is_only_cpu(stage.devices) for stage in plan.config.stages]
    stages = []
    for pool, off_gpus in zip(engine.orchestrator.scheduler.pools, is_kept_off_gpus, strict=True):
        only_if = model.facts[pool.name].only_if
        times = [Timing()] if only_if and not getattr(usual, only_if) else _times(pool.costs, passes_per_step)
        # Where every stage is kept off GPUs, as in the synthetic preset, the CPU stands in for them.
        gpu = not off_gpus or all(is_kept_off_gpus)
        memory_gb = round(engine.metrics.peak_memory_bytes[pool.name] / 2**30, 3) or None
        stages.append(StageProfile(name=pool.name, gpu=gpu, memory_gb=memory_gb, times=times))
    return Profile(
        version=FORMAT_VERSION,
        source=f"{plan.served_name}, measured by a server on {_hardware(plan)}",
        defaults=DefaultJob(steps=usual.num_inference_steps, size=size, frames=usual.num_frames or 1),
        stages=stages,
        config=_portable_config(plan),
    )


def counted_profile(fit: Fit) -> Profile:
    """Its times are only each stage's usual share of a job, so they give proportions and no speed."""
    plan, job, stages = fit.plan, fit.job, []
    for pool in plan.pools:
        facts, gigabytes = fit.counts[pool.name].facts, round(fit.alone_bytes(pool) / 2**30, 2)
        is_skipped = facts.only_if and not getattr(job, facts.only_if)
        stages.append(
            StageProfile(
                name=pool.name,
                gpu=pool.may_use_gpu or not any(other.may_use_gpu for other in plan.pools),
                memory_gb=gigabytes if set(fit.untraced).isdisjoint(pool.settings.uses) else None,
                weights_gb=gigabytes,
                times=[Timing(once_s=0 if is_skipped else facts.time_share)],
            )
        )
    return Profile(
        version=FORMAT_VERSION,
        source=f"{plan.served_name}, with its memory counted at {shape_of(job)}",
        defaults=DefaultJob(steps=job.num_inference_steps),
        stages=stages,
        config=_portable_config(plan),
    )


def _is_only_cpu(devices: str | list[str]) -> bool:
    return set([devices] if isinstance(devices, str) else devices) == {"cpu"}


def _times(costs: CostModel, passes_per_step: int) -> list[Timing]:
    return [
        Timing(volume=volume, once_s=costs.once.at(volume), step_s=costs.per_pass.at(volume) * passes_per_step)
        for volume in sorted(costs.per_pass.points or costs.once.points)
    ]


def _hardware(plan: Plan) -> str:
    used = {int(device.removeprefix("cuda:")) for pool in plan.pools for device in pool.devices if device != "cpu"}
    return " and ".join(sorted({plan.cards[index].name or "a GPU" for index in used})) or "a CPU"


def _portable_config(plan: Plan) -> dict[str, Any]:
    """With absolute paths, so that it works from any folder."""

    def absolute(value: object, key: KeyPath) -> object:
        if isinstance(value, dict):
            return {name: absolute(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [absolute(item, (*key, index)) for index, item in enumerate(value)]
        return str(plan.document.find(value, key) or value) if isinstance(value, str) else value

    data = copy.deepcopy(plan.document.data)
    if plan.config.model not in (None, "demo"):
        data["model"] = plan.pools[0].settings.model
    if data.get("weights"):
        data["weights"] = dict(plan.pools[0].settings.weights)
    if data.get("lora"):
        data["lora"] = absolute(data["lora"], ("lora",))
    for name in ("api_key_file", "admin_key_file"):
        if getattr(plan.config.access, name):
            data["access"][name] = absolute(data["access"][name], ("access", name))
    return data
