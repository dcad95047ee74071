"""Finds the class that a `uses` entry names."""

import pkgutil
from importlib import metadata

from stagepipe import schema
from stagepipe.stages.base import Stage

ENTRY_POINT_GROUP = "stagepipe.stages"

_FAMILIES = ("wan", "flux", "qwen_image", "z_image", "ltx2", "stable_audio", "cosmos")
_ROLES = ("encoder", "denoiser", "decoder")
_BUILT_IN = {
    **{
        f"{family}.{role}": f"stagepipe.stages.{family}.{role}:{family.title().replace('_', '')}{role.title()}"
        for family in _FAMILIES
        for role in _ROLES
    },
    **{f"synthetic.{role}": f"stagepipe.stages.extra.synthetic:Synthetic{role.title()}" for role in _ROLES},
    "text.rewriter": "stagepipe.stages.extra.rewriter:Rewriter",
    "video.interpolator": "stagepipe.stages.extra.interpolator:Interpolator",
}


def find_stage(name: str) -> type[Stage]:
    target = name if ":" in name else _BUILT_IN.get(name) or _installed(name)
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise schema.FieldError(("uses",), f"cannot import {target}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Stage)):
        raise schema.FieldError(("uses",), f"{target} is not a subclass of stagepipe.Stage")
    return found


def _installed(name: str) -> str:
    installed = {entry.name: entry.value for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    if name not in installed:
        hint = schema.suggest(name, [*_BUILT_IN, *installed])
        raise schema.FieldError(("uses",), f"unknown stage '{name}'; {hint} (your own is written module:Class)")
    return installed[name]
