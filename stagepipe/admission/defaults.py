"""Puts the layers of settings together: the model's, the config's, the adapters' and the request's."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from stagepipe.errors import RequestError
from stagepipe.protocol.request import Settings

_LEAST_SIGMA_GAP = 2e-6
"""Samplers work in float32, and UniPC divides by the distance between two levels."""


def merge(own: Settings, *above: Settings) -> dict[str, Any]:
    """`own` holds the model's defaults. Later layers win, also where they say the same thing with another field."""
    if any(layer.guidance_scale is not None for layer in above):
        own = msgspec.structs.replace(own, guidance_scale_2=None)  # It was chosen to go with the model's first scale.
    values: dict[str, Any] = {}
    for layer in (own, *above):
        given = {name: value for name, value in msgspec.structs.asdict(layer).items() if value is not None}
        if size := size_of(layer):
            given["width"], given["height"] = size
        else:
            given["size"] = None
        if "seconds" in given:
            values.pop("num_frames", None)
        if layer.extra_params is not None:
            given["extra_params"] = values.get("extra_params", {}) | layer.extra_params
        if layer.sigmas is not None:
            given["sigmas"] = _step_sigmas(layer.sigmas)
            given["num_inference_steps"] = len(given["sigmas"])
        elif layer.flow_shift or layer.num_inference_steps not in (None, values.get("num_inference_steps")):
            values.pop("sigmas", None)
        values |= given
    if "sigmas" in values:
        values.pop("flow_shift", None)
    return values


def size_of(settings: Settings) -> list[int]:
    return [int(side) for side in re.findall(r"[0-9]+", settings.size or "")]


def _step_sigmas(sigmas: Sequence[float]) -> tuple[float, ...]:
    """A last 0, which ComfyUI and Diffusers' schedulers print, is where the last step ends and no step of its own."""
    levels = tuple(sigmas[:-1] if sigmas and sigmas[-1] == 0 else sigmas)
    if not levels:
        raise RequestError("sigmas: give at least one noise level above 0", param="sigmas")
    for level, after in itertools.pairwise((*levels, 0)):
        if level - after < _LEAST_SIGMA_GAP:
            problem = f"noise levels must fall towards 0, each by {_LEAST_SIGMA_GAP:f} or more"
            raise RequestError(f"sigmas: {problem}, but {after} comes after {level}", param="sigmas")
    return levels
