"""Refuses what the served pipeline cannot do, and names the fields that have no effect on a job."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from stagepipe import schema
from stagepipe.admission.defaults import size_of
from stagepipe.admission.inputs import mode_for
from stagepipe.errors import RequestError
from stagepipe.protocol.request import GenerationRequest, ResolvedRequest, Sampling, Settings
from stagepipe.protocol.rules import InputMode, ModelRules

_NEUTRAL_VALUES = {"negative_prompt": "", "guidance_scale": 1, "true_cfg_scale": 1}
"""These ask for nothing, so even a model without the field takes them."""
_COMES_WITH = {"guidance_scale_2": "boundary_ratio"}
"""A model supports the first field if it has a default for the second."""
_GUIDANCE_FIELDS = ("guidance_scale", "true_cfg_scale", "guidance_scale_2", "boundary_ratio")
"""Clients that were written for other servers send these to every model."""


def with_models_guidance(
    asked: GenerationRequest, rules: ModelRules, mode: InputMode, warnings: list[str]
) -> GenerationRequest:
    """The request without the guidance fields that the model lacks. A config that sets one is still refused."""
    lacking = [name for name in _GUIDANCE_FIELDS if getattr(asked, name) is not None and not _takes(rules, mode, name)]
    changes: dict[str, Any] = dict.fromkeys(lacking)
    for name in lacking:
        is_neutral = getattr(asked, name) == _NEUTRAL_VALUES.get(name)
        if name != "guidance_scale" or not _takes(rules, mode, "true_cfg_scale"):
            warnings += [] if is_neutral else [f"{name} was ignored because this model has no use for it"]
        elif is_neutral or asked.true_cfg_scale is not None:  # A 1 is what such clients send when nobody chose.
            warnings.append("guidance_scale was ignored because this model's guidance is true_cfg_scale")
        else:
            changes["true_cfg_scale"] = asked.guidance_scale
            warnings.append("guidance_scale was used as true_cfg_scale, which is this model's guidance")
    return replace(asked, **changes) if changes else asked


def drop_neutral_sampling_fields(
    values: dict[str, object], rules: ModelRules, mode: InputMode, asked: Settings
) -> None:
    if values.get("guidance_scale_2") == values.get("guidance_scale"):
        values.pop("guidance_scale_2", None)  # That is its default.
    for name in Sampling.__struct_fields__:
        key, neutral = _COMES_WITH.get(name, name), _NEUTRAL_VALUES.get(name)
        if _takes(rules, mode, name):
            continue
        value = values.pop(name, neutral)
        is_of_other_modes = any(getattr(other.defaults, key) is not None for other in rules.modes)
        # A default from the config is meant for the modes that have the field.
        if value != neutral and not (is_of_other_modes and getattr(asked, name) is None):
            whom = "this model with these inputs" if is_of_other_modes else "this model"
            raise _unsupported(name, f"{schema.show(value)} is not supported by {whom}; leave the field out")


def check_supported(job: ResolvedRequest, rules: ModelRules, offers: Mapping[str, Sequence[str]]) -> None:
    if job.modality not in rules.modalities:
        raise _unsupported("modality", f"this model cannot make {job.modality}; it does {', '.join(rules.tasks)}")
    mode_for(rules, job.modality, job.input_kinds)
    if job.sampler is not None:
        _choose("sampler", job.sampler, rules.samplers)
    if rules.fixed_steps not in (None, job.num_inference_steps):
        problem = f"this model was distilled for exactly {rules.fixed_steps} steps, got {job.num_inference_steps}"
        raise _unsupported("sigmas" if job.sigmas else "num_inference_steps", problem)
    for lora in job.loras:
        if not rules.takes_lora:
            raise _unsupported("lora", "this model takes no adapters")
        if lora.expert is not None:
            _choose("lora", lora.expert, rules.experts, "expert ")
    if job.enhance_prompt and "enhance_prompt" not in offers:
        raise _unsupported("enhance_prompt", "this server's config has no rewriter stage")
    if job.enable_frame_interpolation:
        if "enable_frame_interpolation" not in offers:
            raise _unsupported("enable_frame_interpolation", "this server's config has no interpolator stage")
        if (model := job.frame_interpolation_model_path) is not None:
            _choose("frame_interpolation_model_path", model, offers.get("frame_interpolation_model_path", ()))
    for name in Settings.__struct_fields__ if job.wants_trajectory else ():
        if name.startswith("return_trajectory") and getattr(job, name) and rules.trajectory_step is None:
            raise _unsupported(name, "this model cannot record its trajectory")
    if job.return_trajectory_log_probs and job.sampler not in rules.stochastic_samplers:
        problem = f"needs a stochastic sampler; set sampler to one of: {', '.join(rules.stochastic_samplers)}"
        raise _unsupported("return_trajectory_log_probs", problem)


def ignored_fields(asked: Settings, job: ResolvedRequest) -> list[str]:
    is_off, off = not job.enable_frame_interpolation, "enable_frame_interpolation is not set"
    scale, least = ("guidance_scale", job.guided_above) if job.true_cfg_scale is None else ("true_cfg_scale", 1)
    unguided = "this model has no use for it" if least is None else f"{scale} is not above {least:g}"
    reasons = [
        (("width", "height"), "size was given", (asked.size or "auto").strip() != "auto"),
        (("aspect_ratio",), "the size was given", bool(size_of(asked) or (asked.width and asked.height))),
        (("aspect_ratio",), "the output is sound", job.modality == "audio"),
        (("seconds",), "num_frames was given", asked.num_frames is not None),
        (("num_inference_steps",), "sigmas was given", asked.num_inference_steps != job.num_inference_steps),
        (("flow_shift",), "sigmas are used as given", asked.sigmas is not None),
        (("negative_prompt", "guidance_scale_2"), unguided, not job.is_guided),
        (("frame_interpolation_model_path",), off, is_off),
        (("frame_interpolation_exp",), off, is_off and job.frame_interpolation_exp > 1),
        (("max_tokens",), "enhance_prompt is not set", not job.enhance_prompt),
        (("fps",), "the output is an image", job.modality == "image"),
        (("video_codec_options",), "the output is no MP4", job.output_format != "mp4"),
        (("output_compression",), "the output is neither JPEG nor WebP", job.output_format not in ("jpeg", "webp")),
    ]
    return [
        f"{name} was ignored because {reason}"
        for names, reason, applies in reasons
        for name in names
        if applies and getattr(asked, name)
    ]


def _takes(rules: ModelRules, mode: InputMode, name: str) -> bool:
    key = _COMES_WITH.get(name, name)
    return name in rules.optional or any(getattr(layer, key) is not None for layer in (rules.defaults, mode.defaults))


def _choose(field: str, value: str, choices: Sequence[str], kind: str = "") -> None:
    if value not in choices:
        raise _unsupported(
            field, f"{kind}{schema.show(value)} is not available; there is: {', '.join(choices) or 'none'}"
        )


def _unsupported(field: str, problem: str) -> RequestError:
    return RequestError(f"{field}: {problem}", param=field, code="unsupported_parameter")
