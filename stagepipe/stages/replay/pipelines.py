"""Builds each job a pipeline object of its own around the shared models, and the arguments to call it with."""

import copy
import functools
import inspect
import json
import re
from typing import Any

import torch
from PIL import Image

from stagepipe.errors import RequestError, StartupError
from stagepipe.media.uploads import crop_to_aspect
from stagepipe.protocol.rules import Argument
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.checkpoint import load_tokenizer
from stagepipe.stages.diffusion.solver import NO_RESPACING, fixed_shift
from stagepipe.stages.loading.components import library
from stagepipe.stages.options.no_waiting import no_waiting
from stagepipe.stages.replay.checkpoint import PipelineCheckpoint
from stagepipe.stages.replay.signature import CallSignature
from stagepipe.stages.replay.turn import CURRENT, Turn, route

PROMPT_METHODS = re.compile(r"_?encode_(prompt|image)\w*")
"""These are taped whole, because their results are far smaller than those of the models that they call."""

_TOKENIZER = re.compile(r"(text_)?tokenizer(_\d)?")
_STATEFUL = re.compile(r"(scheduler|guider)(_\d)?$")
_CLIP_TOKENS, _USUAL_TOKENS = 77, 512
_IN_A_WARM_UP = {"use_resolution_binning": False, "_auto_resize": False, "strength": 1.0}
"""Otherwise a tiny job would be enlarged, or left with no step."""


class PipelineFactory:
    """Holds a checkpoint's tokenizers, schedulers and other parts that have no weights."""

    def __init__(self, context: StageContext, checkpoint: PipelineCheckpoint, models: dict[str, Any]) -> None:
        self._checkpoint, self._context, self._models = checkpoint, context, models
        self._device = torch.device("cpu") if context.is_counting else context.device
        self.parts = {name: self._load(name) for name in checkpoint.classes.keys() - models.keys()}
        self.parts |= checkpoint.modular.made if checkpoint.modular else {}
        if context.is_counting:
            wanted = (
                checkpoint.modular.loads if checkpoint.modular else inspect.signature(checkpoint.main.cls).parameters
            )
            self.parts |= {name: _plain_tokenizer(name, checkpoint) for name in wanted if _TOKENIZER.fullmatch(name)}
        self._stateful = [name for name in self.parts if _STATEFUL.search(name)]
        self._prototypes: dict[str, Any] = {}
        self._prototype(checkpoint.main)

    def call(self, job: Job, turn: Turn) -> Any:
        signature = self._checkpoint.signature_for(job.request)
        pipeline = turn.pipeline = copy.copy(self._prototype(signature))
        vars(pipeline).update({name: self._own_copy(job, name) for name in self._stateful if name in vars(pipeline)})
        return pipeline(**self._arguments(job, signature, turn.generator))

    def _load(self, name: str) -> Any:
        cls, folder = self._checkpoint.classes[name], self._context.model.folder / name
        if hasattr(cls, "config_name"):
            return cls.from_config(self._context.model.read_json(f"{name}/{cls.config_name}"))
        if "Tokenizer" in cls.__name__:
            return None if self._context.is_counting else load_tokenizer(self._context, name)
        try:
            return cls.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise StartupError(f"cannot load {folder}: {' '.join(str(error).split())}") from None

    def _prototype(self, signature: CallSignature) -> Any:
        if signature.name not in self._prototypes:
            arguments = self._checkpoint.constructor_arguments(signature, self._models | self.parts)
            try:
                pipeline = _taped_class(signature.cls, self._device)(**arguments)
            except (ImportError, ValueError, TypeError, AttributeError) as error:
                raise StartupError(f"{signature.name} cannot be built from this checkpoint: {error}") from None
            for name in self._checkpoint.denoisers:
                if getattr(pipeline, name, None) is not self._models[name]:
                    raise StartupError(
                        f"{signature.name} cannot be served: it makes a new model out of '{name}'. "
                        "Save the pipeline after building it, and serve that folder"
                    )
            pipeline.set_progress_bar_config(disable=True)
            self._prototypes[signature.name] = pipeline
        return self._prototypes[signature.name]

    def _own_copy(self, job: Job, name: str) -> Any:
        """The checkpoint's own schedule, unless the request gives sigmas, a shift or the sampler."""
        part, request, checkpoint = self.parts[name], job.request, self._checkpoint
        is_the_guiders = name == "guider" and "guidance_scale" not in checkpoint.main.fields
        if is_the_guiders and request.guidance_scale not in (None, part.config.get("guidance_scale")):
            return part.new(guidance_scale=request.guidance_scale)
        if not hasattr(part, "step"):
            return copy.deepcopy(part)
        changes = dict(checkpoint.scheduler_changes) if name == "scheduler" else {}
        if name == "scheduler" and checkpoint.takes_flow_shift:
            changes |= NO_RESPACING if request.sampler else {}
            if request.sigmas:
                changes = fixed_shift(1.0)
            elif request.flow_shift and part.config.get("use_dynamic_shifting"):
                changes = fixed_shift(request.flow_shift)  # The terminal shift goes with the one that follows the size.
            elif request.flow_shift:
                changes["shift" if checkpoint.has_flow_euler else "flow_shift"] = request.flow_shift
        changes = {key: value for key, value in changes.items() if part.config.get(key, value) != value}
        scheduler = type(part).from_config(part.config, **changes) if changes else copy.deepcopy(part)
        scheduler.__class__ = _taped_scheduler(part.__class__, self._device)
        return scheduler

    def _arguments(self, job: Job, signature: CallSignature, generator: torch.Generator) -> dict[str, Any]:
        request, checkpoint = job.request, self._checkpoint
        values = {field: getattr(request, field) for field in signature.fields}
        values["negative_prompt"] = request.negative_prompt or (signature.default_of("negative_prompt") and "")
        values["sigmas"] = request.sigmas and list(request.sigmas)
        call = {name: values[field] for field, name in signature.fields.items() if values[field] is not None}
        for name, rule in checkpoint.rules.arguments.items():
            value, default = request.arguments[name], rule.default if isinstance(rule, Argument) else rule
            if name in checkpoint.hints.arguments or (value != default and name in signature.parameters):
                call[name] = (
                    _from_json(signature, name, value) if isinstance(rule, Argument) and rule.is_json else value
                )
            elif value != default:
                job.warn(f"{name} was ignored because {signature.name}, which these inputs call for, has no use for it")
        _check_against_the_job(job, call)
        call |= _inputs(job, signature, checkpoint.hints.needs_fitted_inputs or "width" not in signature.fields)
        offered = {"generator": generator, "output_type": "np"} | (_IN_A_WARM_UP if job.warm_up else {})
        if "max_area" not in call:  # Otherwise the size that was asked for would give only the proportions.
            offered["max_area"] = request.width * request.height
        call |= {name: value for name, value in offered.items() if name in signature.parameters}
        if "prompt" not in signature.fields:
            job.warn(f"prompt was ignored because {signature.name} reads no text")
        if checkpoint.hints.prepare:
            checkpoint.hints.prepare(job, call)
        scale = call.get("true_cfg_scale", 1)
        if scale > 1 and scale != signature.default_of("true_cfg_scale") and "negative_prompt" not in call:
            job.warn(f"true_cfg_scale was ignored because {signature.name} applies it only with a negative_prompt")
        return call


def _plain_tokenizer(name: str, checkpoint: PipelineCheckpoint) -> Any:
    """It makes a token of each word, so that counting memory needs no vocabulary."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<word>": 1}, unk_token="<word>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    positions = checkpoint.config(name.replace("tokenizer", "text_encoder")).get("max_position_embeddings")
    is_clip = "CLIP" in getattr(checkpoint.classes.get(name.replace("tokenizer", "text_encoder")), "__name__", "")
    return library("transformers").PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<word>",
        model_max_length=(positions or _CLIP_TOKENS) if is_clip else _USUAL_TOKENS,
        chat_template="{{ messages }}",
    )


def _check_against_the_job(job: Job, call: dict[str, Any]) -> None:
    """These take the place of the size and the steps, which are what the limits and the memory count have seen."""
    request, timesteps = job.request, call.get("timesteps")
    if job.warm_up:
        return
    if call.get("max_area", 0) > request.width * request.height:
        raise RequestError("max_area: it may not exceed the area of `size`", param="extra_params.max_area")
    if isinstance(timesteps, list) and len(timesteps) > request.num_inference_steps:
        problem = f"there are {len(timesteps)}, so set num_inference_steps to that"
        raise RequestError(f"timesteps: {problem}", param="extra_params.timesteps")


def _inputs(job: Job, signature: CallSignature, should_fit: bool) -> dict[str, Any]:
    request, kinds = job.request, job.request.input_kinds

    def fitted(picture: Any) -> Any:
        """A pipeline that takes no size makes one of its input's."""
        size = request.width, request.height
        if not should_fit or picture.size == size or not request.width:
            return picture
        return crop_to_aspect(picture, *size).resize(size, Image.Resampling.LANCZOS)

    found: dict[Any, Any] = {}
    if "image" in kinds:
        images = [fitted(image) for image in job.images()]
        found["image"] = images if len(images) > 1 or signature.inputs["image"].endswith("s") else images[0]
    if "mask" in kinds:
        found["mask"] = list(map(fitted, job.mask_frames() or ())) if "video" in kinds else fitted(job.mask())
    if "last_frame" in kinds:
        found["last_frame"] = fitted(job.last_frame())
    if "video" in kinds:
        found["video"] = list(map(fitted, job.video() or ()))
    return {signature.inputs[kind]: value for kind, value in found.items()}


def _from_json(signature: CallSignature, name: str, text: Any) -> Any:
    """Pipelines check for floats and join sizes with `+`, and JSON tells neither 1.0 from 1 nor tuples from lists."""
    kind = str(signature.parameters[name].annotation).lower()
    value = json.loads(text, parse_int=float if "float" in kind and not re.search(r"\bint\b", kind) else int)
    wants_tuple = "list" not in kind and "tuple" in kind
    return tuple(value) if wants_tuple and isinstance(value, list) else value


@functools.cache
def _taped_class(cls: Any, device: torch.device) -> Any:
    members: dict[str, Any] = {
        name: route("encoder", "", name, function)
        for name in filter(PROMPT_METHODS.fullmatch, dir(cls))
        if inspect.isfunction(function := inspect.getattr_static(cls, name))
    }
    members |= dict.fromkeys(("device", "_execution_device"), property(lambda pipeline: device))
    members["maybe_free_model_hooks"] = lambda pipeline: None  # It would reset what other jobs still use.
    return type(cls.__name__, (cls,), members | {"__module__": cls.__module__})


@functools.cache
def _taped_scheduler(cls: Any, device: torch.device) -> Any:
    """It is a subclass, and no wrapper on the object, so that the copies that a pipeline makes are taped too."""

    @functools.wraps(cls.step)
    def step(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(cls.step, scheduler)
        with no_waiting(device):
            turn = CURRENT.get()
            return turn.on_scheduler_step(scheduler, own, args, kwargs) if turn else own(*args, **kwargs)

    @functools.wraps(cls.set_timesteps)
    def set_timesteps(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if turn := CURRENT.get():
            turn.on_new_schedule()
        return cls.set_timesteps(scheduler, *args, **kwargs)

    return type(cls.__name__, (cls,), {"step": step, "set_timesteps": set_timesteps, "__module__": cls.__module__})
