"""Fills in a request's defaults, rounds it to what the model can do, and holds it to the limits."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from stagepipe import schema
from stagepipe.errors import RequestError, StartupError
from stagepipe.protocol.request import GenerationRequest, Limits, ResolvedRequest, Settings
from stagepipe.protocol.rules import ModelRules, PoolFacts

_MODEL_DEPENDENT = ("negative_prompt", "guidance_scale", "flow_shift")
_LARGEST_SEED = 2**64 - 1
_WARM_UP_STEPS = 2
_WARM_UP_SIDE = 32


def parse_fields(cls: type[schema.T], fields: Mapping[str, object], unknown: list[str] | None = None) -> schema.T:
    try:
        return schema.parse(cls, fields, unknown=unknown)
    except schema.FieldError as error:
        raise RequestError(str(error), param=schema.dotted(error.path)) from None


def minimal_request(rules: ModelRules) -> ResolvedRequest:
    """The cheapest job that still takes a second step and decodes a second chunk."""
    side = -(-_WARM_UP_SIDE // rules.side_multiple) * rules.side_multiple
    shape = {"width": side, "height": side, "num_frames": rules.frame_multiple + 1}
    values = _merge([rules.defaults]) | shape | {"num_inference_steps": _WARM_UP_STEPS}
    return _build(values | {"prompt": "warm-up", "seed": 0})


class Admission:
    def __init__(self, pools: Mapping[str, PoolFacts], defaults: Settings, limits: Limits) -> None:
        rules = next((facts.rules for facts in pools.values() if facts.rules), None)
        if rules is None:
            raise StartupError("no stage describes the model's sizes and defaults: a pipeline needs a denoiser")
        self.rules = rules
        self.limits = limits
        self._layers = [rules.defaults, rules.checkpoint_defaults, defaults]
        self._edges = list(pools.items())[:-1]
        try:
            self._refuse_unsupported(defaults)
            self.defaults = self._shape(_merge(self._layers), [])
            self._check_edges(minimal_request(rules))
        except RequestError as error:
            raise StartupError(f"this pipeline cannot run its own defaults. {error}") from None

    def resolve(self, request: GenerationRequest) -> tuple[ResolvedRequest, list[str]]:
        """The request as it will run, and a warning for each thing that was rounded or ignored."""
        self._check_text(request)
        self._refuse_unsupported(request)
        warnings: list[str] = []
        values = self._shape(_merge([*self._layers, request]), warnings)
        values.setdefault("seed", secrets.randbits(32))
        if values["seed"] > _LARGEST_SEED:
            raise _invalid("seed", f"{schema.show(values['seed'])} is above the largest seed, {_LARGEST_SEED}")
        resolved = _build(values)
        self._check_limits(resolved, request)
        self._check_edges(resolved)
        if _size_of(request) and (request.width or request.height):
            warnings.append("width and height were ignored because size was given")
        if request.negative_prompt and (resolved.guidance_scale or 0) <= 1:
            warnings.append("negative_prompt was ignored because guidance_scale is not above 1")
        return resolved, warnings

    def _check_text(self, request: GenerationRequest) -> None:
        if not request.prompt.strip():
            raise _invalid("prompt", "is blank; describe what to generate")
        limit = self.limits.max_prompt_chars
        for name, text in (("prompt", request.prompt), ("negative_prompt", request.negative_prompt or "")):
            if len(text) > limit:
                raise _invalid(name, f"has {len(text)} characters; the limit is {limit}")

    def _refuse_unsupported(self, settings: Settings) -> None:
        for name in _MODEL_DEPENDENT:
            if getattr(settings, name) not in (None, "") and getattr(self.rules.defaults, name) is None:
                message = f"{name}: this model does not support it; leave it out"
                raise RequestError(message, param=name, code="unsupported_parameter")

    def _shape(self, values: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
        multiple = self.rules.side_multiple
        width, height = values["width"], values["height"]
        size_field = "size" if values.pop("size", None) else "width" if width < multiple else "height"
        if min(width, height) < multiple:
            raise _invalid(size_field, f"{width}x{height} is too small; each side must be at least {multiple}")
        values["width"], values["height"] = width // multiple * multiple, height // multiple * multiple
        if (values["width"], values["height"]) != (width, height):
            used = f"{values['width']}x{values['height']}"
            warnings.append(f"size {width}x{height} was rounded down to {used}: sides are multiples of {multiple}")

        step = self.rules.frame_multiple
        seconds = values.pop("seconds", None)
        asked = values.get("num_frames") or max(1, round(seconds * values["fps"]))
        values["num_frames"] = asked if (asked - 1) % step == 0 else asked // step * step + 1
        if values["num_frames"] != asked:
            warnings.append(f"num_frames {asked} was rounded to {values['num_frames']}: lengths are {step}k+1")
        return values

    def _check_limits(self, job: ResolvedRequest, asked: Settings) -> None:
        limits = self.limits
        if job.width * job.height > limits.max_pixels or max(job.width, job.height) > self.rules.max_side:
            field = "size" if _size_of(asked) else "width" if asked.width else "height" if asked.height else "size"
            allowed = f"{limits.max_pixels} pixels a frame and {self.rules.max_side} a side"
            raise _invalid(field, f"{job.width}x{job.height} is too large; the limits are {allowed}")
        if job.num_frames > limits.max_frames:
            field = "seconds" if asked.seconds and not asked.num_frames else "num_frames"
            raise _invalid(field, f"{job.num_frames} frames are too many; the limit is {limits.max_frames}")
        if job.num_inference_steps > limits.max_steps:
            raise _invalid("num_inference_steps", f"{job.num_inference_steps} is above the limit, {limits.max_steps}")

    def _check_edges(self, job: ResolvedRequest) -> None:
        for name, facts in self._edges:
            needed = facts.output_size.bytes_for(job.width * job.height, job.num_frames)
            if needed > facts.slot_bytes:
                message = (
                    f"size: at {job.width}x{job.height} and {job.num_frames} frames the output of '{name}' needs "
                    f"{needed} bytes, but only {facts.slot_bytes} are available (input.max_bytes of the next stage)"
                )
                raise RequestError(message, param="size", code="payload_too_large")


def _merge(layers: Sequence[Settings]) -> dict[str, Any]:
    """Later layers win. A length in seconds also beats an earlier layer's frame count."""
    values: dict[str, Any] = {}
    for layer in layers:
        given = {name: value for name, value in msgspec.structs.asdict(layer).items() if value is not None}
        if size := _size_of(layer):
            given["width"], given["height"] = size
        else:
            given["size"] = None
        if "seconds" in given:
            values.pop("num_frames", None)
        values |= given
    return values


def _size_of(settings: Settings) -> list[int]:
    return [int(side) for side in re.findall(r"[0-9]+", settings.size or "")]


def _build(values: Mapping[str, Any]) -> ResolvedRequest:
    return ResolvedRequest(**{name: values[name] for name in ResolvedRequest.__struct_fields__ if name in values})


def _invalid(field: str, problem: str) -> RequestError:
    return RequestError(f"{field}: {problem}", param=field)
