"""Finds the class that a `uses` entry names."""

import pkgutil
from importlib import metadata

from stagepipe import schema
from stagepipe.stages.base import Stage

ENTRY_POINT_GROUP = "stagepipe.stages"

_BUILT_IN = {
    "wan.encoder": "stagepipe.stages.wan.encoder:WanEncoder",
    "wan.denoiser": "stagepipe.stages.wan.denoiser:WanDenoiser",
    "wan.decoder": "stagepipe.stages.wan.decoder:WanDecoder",
    "video.interpolator": "stagepipe.stages.interpolator:Interpolator",
    "synthetic.encoder": "stagepipe.stages.synthetic:SyntheticEncoder",
    "synthetic.denoiser": "stagepipe.stages.synthetic:SyntheticDenoiser",
    "synthetic.decoder": "stagepipe.stages.synthetic:SyntheticDecoder",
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
