"""Puts the layers of settings together: the model's, the config's, the adapters' and the request's."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from stagepipe.errors import RequestError
from stagepipe.protocol.request import RANDOM_SEED, Settings

WIDEST_ASPECT = 4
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
        if layer.width or layer.height or size:
            values.pop("aspect_ratio", None)
        if size or (layer.width and layer.height):
            given.pop("aspect_ratio", None)
        if layer.fps:
            given["fps"] = round(layer.fps)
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
    if values.get("seed") == RANDOM_SEED:
        del values["seed"]
    return values


def size_of(settings: Settings) -> list[int]:
    return [int(side) for side in re.findall(r"[0-9]+", settings.size or "")]


def aspect_of(ratio: str | None) -> float | None:
    if not (sides := [float(side) for side in re.findall(r"[0-9.]+", ratio or "")]):
        return None
    if not 0 < max(sides) <= WIDEST_ASPECT * min(sides):
        message = f"aspect_ratio: must lie between 1:{WIDEST_ASPECT} and {WIDEST_ASPECT}:1; for any other, give a size"
        raise RequestError(message, param="aspect_ratio")
    return sides[0] / sides[1]


def with_aspect(values: dict[str, Any], asked: Settings, multiple: int) -> dict[str, Any]:
    """Turns `aspect_ratio` into a size, which keeps the one side that was asked for, or else the area."""
    values = dict(values)
    if not (aspect := aspect_of(values.pop("aspect_ratio", None))) or not values.get("width"):
        return values
    if asked.width:
        return values | {"height": max(round(asked.width / aspect / multiple), 1) * multiple}
    if asked.height:
        return values | {"width": max(round(asked.height * aspect / multiple), 1) * multiple}
    values["width"], values["height"] = size_with_aspect(aspect, values["width"], values["height"], multiple)
    return values


def size_with_aspect(aspect: float, usual_width: int, usual_height: int, multiple: int) -> tuple[int, int]:
    """The usual size's area, in other proportions."""
    height = math.sqrt((usual_width // multiple) * (usual_height // multiple) * multiple**2 / aspect)
    width, height = (max(round(side) // multiple, 1) * multiple for side in (height * aspect, height))
    return width, height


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
