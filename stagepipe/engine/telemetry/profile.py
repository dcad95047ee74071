"""Turns what a running server has measured into a profile for `stagepipe plan`."""

from stagepipe.config.plan import Plan
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.telemetry.snapshot import Snapshot
from stagepipe.planner.profile import FORMAT_VERSION, DefaultJob, Profile, StageProfile, Timing
from stagepipe.planner.sources import portable_config
from stagepipe.scheduler.costs import CostModel, Shape


def profile_of(snapshot: Snapshot, model: ServedModel) -> Profile:
    plan = snapshot.plan
    usual = model.admission.default_job
    passes_per_step = Shape.of(usual).passes // usual.num_inference_steps
    # The planner knows only pictures. To it, sound is a strip with a pixel for each millisecond.
    size = f"{usual.width}x{usual.height}" if usual.width else f"{usual.volume}x1"
    stages = []
    for pool in snapshot.pools:
        name = pool.plan.name
        only_if = model.facts[name].only_if
        times = [Timing()] if only_if and not usual.value_of(only_if) else _times(pool.costs, passes_per_step)
        # Where every stage is kept off GPUs, as in the synthetic preset, the CPU stands in for them.
        gpu = pool.plan.may_use_gpu or not any(other.may_use_gpu for other in plan.pools)
        memory_gb = round(snapshot.peak_memory_bytes[name] / 2**30, 3) or None
        stages.append(StageProfile(name=name, gpu=gpu, memory_gb=memory_gb, times=times))
    return Profile(
        version=FORMAT_VERSION,
        source=f"{plan.served_name}, measured by a server on {_hardware(plan)}",
        defaults=DefaultJob(steps=usual.num_inference_steps, size=size, frames=usual.num_frames or 1),
        stages=stages,
        config=portable_config(plan),
    )


def _times(costs: CostModel, passes_per_step: int) -> list[Timing]:
    return [
        Timing(volume=volume, once_s=costs.once.at(volume), step_s=costs.per_pass.at(volume) * passes_per_step)
        for volume in sorted(costs.per_pass.points or costs.once.points)
    ]


def _hardware(plan: Plan) -> str:
    used = {int(device.removeprefix("cuda:")) for pool in plan.pools for device in pool.devices if device != "cpu"}
    return " and ".join(sorted({plan.cards[index].name or "a GPU" for index in used})) or "a CPU"
