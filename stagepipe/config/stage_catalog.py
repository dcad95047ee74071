"""Lists the built-in stages, and finds out the role of any other, without importing torch here."""

import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from stagepipe.config.environment import environment_without_keys
from stagepipe.config.keys import StageConfig
from stagepipe.protocol.rules import Role

_IMPORT_LIMIT_S = 300


class BuiltInStage(NamedTuple):
    """Says where a built-in stage's class is, and repeats its `role` for the front process."""

    target: str
    role: Role


_REPLAY_FAMILIES = ("diffusers", "flux", "qwen_image", "z_image", "ltx2", "stable_audio", "cosmos")
"""All but the first are older names for the same stages."""
_REPLAY = "stagepipe.stages.replay"
_FAMILY_ROLES: tuple[Role, ...] = ("encoder", "denoiser", "decoder")

BUILT_IN_STAGES = {
    **{
        f"{family}.{role}": BuiltInStage(f"{_REPLAY}.{role}:Replay{role.title()}", role)
        for family in _REPLAY_FAMILIES
        for role in _FAMILY_ROLES
    },
    **{f"wan.{role}": BuiltInStage(f"stagepipe.stages.wan.{role}:Wan{role.title()}", role) for role in _FAMILY_ROLES},
    **{
        f"synthetic.{role}": BuiltInStage(f"stagepipe.stages.extra.synthetic:Synthetic{role.title()}", role)
        for role in _FAMILY_ROLES
    },
    "text.rewriter": BuiltInStage("stagepipe.stages.extra.rewriter:Rewriter", "other"),
    "video.interpolator": BuiltInStage("stagepipe.stages.extra.interpolator:Interpolator", "other"),
}


def is_replay(name: str) -> bool:
    return name in BUILT_IN_STAGES and BUILT_IN_STAGES[name].target.startswith(_REPLAY)


def denoiser_pools(pools: Sequence[StageConfig], import_paths: Iterable[str] | None) -> frozenset[str]:
    """The pools that get cards of their own.

    Other people's stages are asked for their role in a child process, unless `import_paths` is None. Configs from
    before stages had roles rely on "denoiser" in a name, so that decides for a stage whose role is not known.
    """
    roles: dict[str, Role | None] = {name: stage.role for name, stage in BUILT_IN_STAGES.items()}
    others = sorted({name for pool in pools for name in pool.stage_names} - roles.keys())
    if others and import_paths is not None:
        roles |= _ask_for_roles(others, import_paths)

    def is_denoiser(pool: StageConfig, name: str) -> bool:
        role = roles.get(name)
        return role == "denoiser" if role else "denoiser" in f"{pool.name} {name}".lower()

    return frozenset(
        pool.name
        for pool in pools
        if pool.parallel.ranks > 1 or any(is_denoiser(pool, name) for name in pool.stage_names)
    )


def _ask_for_roles(names: Sequence[str], import_paths: Iterable[str]) -> dict[str, Role | None]:
    """A stage that cannot be imported here is left to its worker, which may be on another host."""
    command = [sys.executable, "-P", "-m", "stagepipe.stages.registry"]
    question = msgspec.json.encode([names, list(import_paths)])
    try:
        answer = subprocess.run(
            command, input=question, capture_output=True, env=environment_without_keys(), timeout=_IMPORT_LIMIT_S
        )
        return msgspec.json.decode(answer.stdout.strip().rpartition(b"\n")[2], type=dict[str, Role | None])
    except (subprocess.SubprocessError, msgspec.DecodeError):
        return {}
