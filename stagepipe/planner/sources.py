"""Reads a profile as strictly as a config, from a file, the package or a server's reply."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stagepipe import schema
from stagepipe.config.document import Document
from stagepipe.config.fitting import Fit
from stagepipe.config.keys import Config, StageConfig
from stagepipe.config.plan import Plan
from stagepipe.config.presets import expand, presets
from stagepipe.errors import ConfigError
from stagepipe.planner.profile import FORMAT_VERSION, DefaultJob, Profile, StageProfile, Timing
from stagepipe.protocol.memory import shape_of
from stagepipe.schema import FieldError, KeyPath

_MOST_STAGES = 8
"""Every way to share cards among the stages is tried, and eight have 4,140."""


def published() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).with_name("published").glob("*.yaml"))}


def load_profile(name: str) -> Profile:
    """`name` is a file or a published profile."""
    path, known = expand(name), published()
    if not os.path.exists(path) or path.is_dir():  # noqa: PTH110 - Path.exists raises on a name that is too long
        if name not in known:
            raise ConfigError(f"{name}: no such file or published profile; choose from {', '.join(known)}")
        path = known[name]
    document = Document(path)
    return _checked(document.data, document.error)


def parse_profile(data: dict[str, Any], origin: str) -> Profile:
    return _checked(data, lambda key, problem: ConfigError(f"{origin}: {FieldError(key, problem)}"))


def config_data(profile: Profile) -> dict[str, Any]:
    """Empty if the profile says nothing about how the model is served."""
    return (Document(presets()[profile.preset]).data if profile.preset else {}) | profile.config


def config_of(profile: Profile) -> Config:
    if data := config_data(profile):
        return schema.parse(Config, data, ("config",))
    return Config(stages=[StageConfig(name=stage.name, uses=stage.name) for stage in profile.stages])


def _checked(data: dict[str, Any], error: Callable[[KeyPath, str], ConfigError]) -> Profile:
    try:
        _check_version(data.get("version"))
        profile = schema.parse(Profile, data)
        _check_stages(profile)
        _check_config(profile)
    except FieldError as problem:
        raise error(problem.path, problem.problem) from None
    return profile


def _check_version(version: object) -> None:
    """It comes first, because a later format's keys would be reported as typos."""
    if version is None:
        raise FieldError(("version",), "is required; is this a config, and not a profile?")
    if str(version) != str(FORMAT_VERSION):
        raise FieldError(("version",), f"this release reads version {FORMAT_VERSION}, not {schema.show(version)}")


def _check_stages(profile: Profile) -> None:
    stages, defaults = profile.stages, profile.defaults
    if (defaults.size is None) != (defaults.frames is None):
        raise FieldError(("defaults",), "give both size and frames, or neither")
    if len(stages) > _MOST_STAGES:
        raise FieldError(("stages",), f"the planner takes at most {_MOST_STAGES}")
    for index, stage in enumerate(stages):
        if stage.name in [earlier.name for earlier in stages[:index]]:
            raise FieldError(("stages", index, "name"), f"there is already a stage named '{stage.name}'")
        if not stage.times:
            problem = (
                f"'{stage.name}' has not been measured; send the server some jobs first, as `stagepipe bench` does"
            )
            raise FieldError(("stages", index, "times"), problem)
        if not defaults.size and any(timing.volume for timing in stage.times):
            raise FieldError(("stages", index, "times"), "a volume needs defaults.size and defaults.frames")
        if len(profile.costs_of(stage).once.points) < len(stage.times):
            raise FieldError(("stages", index, "times"), "give each volume once, and at most 64 of them")
    if not any(timing.once_s or timing.step_s for stage in stages if stage.gpu for timing in stage.times):
        raise FieldError(("stages",), "none takes any time on a GPU, so there is nothing to plan")


def _check_config(profile: Profile) -> None:
    if profile.preset and profile.preset not in presets():
        raise FieldError(("preset",), f"there is no '{profile.preset}'; {schema.suggest(profile.preset, presets())}")
    configured = [stage.name for stage in config_of(profile).stages]
    if configured != [stage.name for stage in profile.stages]:
        raise FieldError(("stages",), f"they must be those of the preset or config: {', '.join(configured)}")


def counted_profile(fit: Fit) -> Profile:
    """Its times are only each stage's usual share of a job, so they give proportions and no speed."""
    plan, job, stages = fit.plan, fit.job, []
    for pool in plan.pools:
        facts, gigabytes = fit.counts[pool.name].facts, round(fit.alone_bytes(pool) / 2**30, 2)
        is_skipped = facts.only_if and not job.value_of(facts.only_if)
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
        config=portable_config(plan),
    )


def portable_config(plan: Plan) -> dict[str, Any]:
    """The plan's config with absolute paths, so that it works from any folder."""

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
    for name in ("api_key_file", "admin_key_file", "tenants_file"):
        if getattr(plan.config.access, name):
            data["access"][name] = absolute(data["access"][name], ("access", name))
    if plan.config.webhooks.secret_file:
        data["webhooks"]["secret_file"] = absolute(data["webhooks"]["secret_file"], ("webhooks", "secret_file"))
    return data
