"""Fills in a request's defaults, rounds it to what the model can do, and holds it to the limits."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from stagepipe import schema
from stagepipe.admission import capabilities
from stagepipe.admission.arguments import check_caps, resolve_arguments, with_stage_arguments
from stagepipe.admission.defaults import merge, size_of, with_aspect
from stagepipe.admission.inputs import InputShaper, kind_fields, match_inputs, modes_of
from stagepipe.admission.memory import check_fits
from stagepipe.admission.modalities import as_modality, as_text, choose_modality
from stagepipe.errors import RequestError, StartupError
from stagepipe.protocol.inputs import InputFacts
from stagepipe.protocol.memory import CardBudget
from stagepipe.protocol.request import GenerationRequest, Limits, Lora, LoraFile, Modality, ResolvedRequest, Settings
from stagepipe.protocol.rules import InputMode, ModelRules, PoolFacts

_LARGEST_SEED = 2**64 - 1
_WARM_UP_STEPS = 2
_WARM_UP_SIDE = 32
_WARM_UP_SOUND_S = 1.0


def parse_fields(cls: type[schema.T], fields: Mapping[str, object], unknown: list[str] | None = None) -> schema.T:
    try:
        return schema.parse(cls, fields, unknown=unknown)
    except schema.FieldError as error:
        raise RequestError(str(error), param=schema.dotted(error.path)) from None


def minimal_request(rules: ModelRules) -> ResolvedRequest:
    """The cheapest job that still takes a second step and decodes a second chunk."""
    side = -(-_WARM_UP_SIDE // rules.side_multiple) * rules.side_multiple
    shape = {"width": side, "height": side, "num_frames": rules.frame_multiple + 1}
    length = {"audio_length": min(_WARM_UP_SOUND_S, rules.max_audio_length or math.inf)}
    steps = Settings(num_inference_steps=rules.fixed_steps or _WARM_UP_STEPS)
    modality = rules.modalities[0]
    modes = modes_of(rules, modality)
    mode = modes[0] if rules.modes else next((mode for mode in modes if mode.needs), modes[0])
    values = as_modality(merge(rules.defaults, mode.defaults, steps) | shape | length, modality)
    if "strength" in values:
        values["strength"] = 1.0  # Any less would leave out some of the few steps.
    return _build(values | kind_fields(mode.needs) | {"prompt": "warm-up", "seed": 0}, rules)


class Admission:
    """Resolves requests for one pipeline, from its pools' rules and the config's defaults and limits."""

    def __init__(
        self,
        pools: Mapping[str, PoolFacts],
        defaults: Settings,
        limits: Limits,
        find_loras: Callable[[Sequence[Lora]], tuple[LoraFile, ...]],
        lora_defaults: Callable[[Sequence[Lora] | None], Mapping[str, Settings]] = lambda wanted: {},
        budgets: Sequence[CardBudget] = (),
    ) -> None:
        rules = next((facts.rules for facts in pools.values() if facts.rules), None)
        if rules is None:
            raise StartupError("no stage describes the model's sizes and defaults: a pipeline needs a denoiser")
        rules = self.rules = with_stage_arguments(rules, pools)
        self.limits = limits
        self.max_audio_length = min(limits.max_audio_length, rules.max_audio_length or math.inf)
        self._find_loras = find_loras
        self._lora_defaults = lora_defaults
        self._budgets = budgets
        self._layers = (rules.checkpoint_defaults, defaults)
        self._pools = pools
        self._offers = {field: values for facts in pools.values() for field, values in facts.offers.items()}
        self.modalities: tuple[Modality, ...] = rules.modalities
        if "enhance_prompt" in self._offers:
            self.modalities += ("text",)
        try:
            self.default_job, self.defaults = self._resolve_defaults(Settings())
            self._check_edges(minimal_request(rules))
        except RequestError as error:
            merged = "".join(f", with those of lora.adapters.{name}" for name in lora_defaults([]))
            raise StartupError(f"this pipeline cannot run its own defaults{merged}. {error}") from None
        self.notices: list[str] = []
        self._note_limits(self.default_job, defaults, "the defaults")
        self._check_adapters()

    @property
    def optional_fields(self) -> tuple[str, ...]:
        """Of the fields that only some pipelines take, those that this one takes with no default."""
        offered = [name for name in ("enhance_prompt", "enable_frame_interpolation") if name in self._offers]
        of_experts = ["guidance_scale_2"] if "boundary_ratio" in self.defaults else []
        return tuple(name for name in (*self.rules.optional, *of_experts, *offered) if name not in self.defaults)

    @property
    def minimal_job(self) -> ResolvedRequest:
        """It has the config's values for the model's own arguments, without which a model may not run at all."""
        return replace(minimal_request(self.rules), arguments=self.default_job.arguments)

    @property
    def heaviest_default_job(self) -> ResolvedRequest:
        """The default job as a warm-up takes it: with few steps, and with the warm-up's inputs."""
        least, usual = self.minimal_job, self.default_job
        kept = ("width", "height", "num_frames", "fps", "audio_length", "guidance_scale", "true_cfg_scale")
        # The two may be in different modes, of which only one has a field.
        shared = [name for name in kept if None not in (getattr(least, name), getattr(usual, name))]
        return replace(least, **{name: getattr(usual, name) for name in shared})

    def resolve(
        self, request: GenerationRequest, inputs: InputFacts | None = None
    ) -> tuple[ResolvedRequest, list[str]]:
        """The request as it will run, and a warning for each thing that was rounded or ignored."""
        self._check_text(request)
        warnings: list[str] = []
        modality = choose_modality(request, self.modalities, inputs := inputs or {})
        mode, kinds = (InputMode(), []) if modality == "text" else match_inputs(self.rules, modality, inputs)
        if modality != "text":
            request = capabilities.with_models_guidance(request, self.rules, mode, warnings)
        values: dict[str, Any] = self._layered(request, mode) | kind_fields(kinds)
        values.setdefault("seed", secrets.randbits(32))
        if values["seed"] + values.get("n", 1) - 1 > _LARGEST_SEED:
            raise _invalid("seed", f"{schema.show(values['seed'])} is too large; no output's may pass {_LARGEST_SEED}")
        if modality == "text":
            return as_text(values, request, self.default_job)
        capabilities.drop_neutral_sampling_fields(values, self.rules, mode, request)
        if request.fps and request.fps != values["fps"] and modality == "video":
            warnings.append(f"fps {request.fps:g} was rounded to {values['fps']}: frame rates are whole numbers")
        shaper = InputShaper(self.rules, self.limits, request, inputs, warnings)
        values = shaper.shaped(as_modality(values, modality), mode)
        values = self._shape(values, warnings) | {"loras": self._find_loras(values["lora"])}
        resolved = _build(values, self.rules)
        capabilities.check_supported(resolved, self.rules, self._offers)
        self._check_limits(resolved, request)
        if asked := request.extra_params:
            usual = self.default_job.arguments
            check_caps(self.rules, usual | {name: resolved.arguments[name] for name in asked}, usual)
        self._check_edges(resolved)
        check_fits(resolved, self.rules, self._budgets)
        return resolved, warnings + capabilities.ignored_fields(request, resolved)

    def recheck(self, job: ResolvedRequest) -> tuple[ResolvedRequest, list[str]]:
        """For a job that an earlier run accepted. It raises if today's stages cannot do what was asked."""
        kept = {name: value for name, value in job.arguments.items() if name in self.rules.arguments}
        gone = [name for name, value in job.arguments.items() if name not in kept and value is not False]
        for name in gone:
            if job.arguments[name] is True:
                raise _invalid(name, "no stage of this server's config takes it")
        job = replace(job, arguments=resolve_arguments(self.rules, kept))
        if job.modality == "text" and "text" not in self.modalities:
            raise _invalid("modalities", "this server's config has no rewriter stage")
        if job.modality != "text":
            capabilities.check_supported(job, self.rules, self._offers)
            self._check_edges(job)
        return job, [f"{name} was ignored: after a restart no stage takes it" for name in gone]

    def skipped_pools(self, job: ResolvedRequest) -> frozenset[str]:
        skipped, has_ended = set(), False
        for name, pool in self._pools.items():
            if has_ended or (pool.only_if and not job.value_of(pool.only_if)):
                skipped.add(name)
            has_ended |= job.modality == "text" and "enhance_prompt" in pool.offers
        return frozenset(skipped)

    def _layered(self, asked: Settings, mode: InputMode) -> dict[str, Any]:
        """The adapters' defaults go between the config's and what was asked for."""
        layers = (self.rules.defaults, mode.defaults, *self._layers)
        named = next((layer.lora for layer in (asked, *reversed(layers)) if layer.lora is not None), Lora())
        wanted = named if isinstance(named, list) else [] if named == Lora() else [named]
        if len(wanted) > self.limits.max_loras:
            raise _invalid("lora", f"{len(wanted)} adapters are too many; the limit is {self.limits.max_loras}")
        values = merge(*layers, *self._lora_defaults(wanted).values(), asked)
        return with_aspect(values, asked, self.rules.side_multiple) | {"lora": wanted}

    def _resolve_defaults(self, asked: Settings) -> tuple[ResolvedRequest, dict[str, Any]]:
        """The job of a request that sets nothing else, and its settings as clients are told them."""
        rules, modality = self.rules, self.modalities[0]
        mode = min(modes_of(rules, modality), key=lambda mode: bool(mode.needs))
        layered = self._layered(asked, mode)
        capabilities.drop_neutral_sampling_fields(layered, rules, mode, asked)
        values = self._shape(as_modality(layered, modality), [])
        blank = {"prompt": "", "seed": 0, **kind_fields(mode.needs)}
        job = _build(values | blank | {"loras": self._find_loras(values["lora"])}, rules)
        capabilities.check_supported(job, rules, self._offers)
        shown = {*layered, "num_frames"} if modality == "video" else layered
        listed = {name: value for name, value in values.items() if name in shown and value != []}
        return job, listed | ({"extra_params": job.arguments} if rules.arguments else {})

    def _check_adapters(self) -> None:
        merged = self._lora_defaults([])
        if merged and not self.rules.takes_lora:
            raise StartupError(f"lora.adapters.{next(iter(merged))} cannot be merged: this model takes no adapters")
        for name, defaults in self._lora_defaults(None).items():
            if name in merged or defaults == Settings():
                continue
            try:
                job, _ = self._resolve_defaults(Settings(lora=Lora(name=name)))
            except RequestError as error:
                raise StartupError(f"this pipeline cannot run the defaults of lora.adapters.{name}. {error}") from None
            self._note_limits(job, defaults, f"the defaults of lora.adapters.{name}")

    def _note_limits(self, job: ResolvedRequest, defaults: Settings, whose: str) -> None:
        try:
            self._check_limits(job, defaults)
            self._check_edges(job)
        except RequestError as error:
            self.notices.append(f"a request that relies on {whose} will be refused. {error}")

    def _check_text(self, request: GenerationRequest) -> None:
        if not request.prompt.strip():
            raise _invalid("prompt", "is blank; describe what to generate")
        limit = self.limits.max_prompt_chars
        for name, text in (("prompt", request.prompt), ("negative_prompt", request.negative_prompt or "")):
            if len(text) > limit:
                raise _invalid(name, f"has {len(text)} characters; the limit is {limit}")

    def _shape(self, values: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
        if values["modality"] == "audio":
            values.pop("size")
            return values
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
            field = "size" if size_of(asked) else "width" if asked.width else "height" if asked.height else "size"
            allowed = f"{limits.max_pixels} pixels a frame and {self.rules.max_side} a side"
            raise _invalid(field, f"{job.width}x{job.height} is too large; the limits are {allowed}")
        field = "seconds" if asked.seconds and not asked.num_frames else "num_frames"
        if job.num_frames > limits.max_frames:
            raise _invalid(field, f"{job.num_frames} frames are too many; the limit is {limits.max_frames}")
        if job.modality == "video" and job.num_frames < (fewest := self.rules.min_frames):
            raise _invalid(field, f"the clip is too short for this model; ask for {fewest} or more frames")
        if job.num_frames == 1 and (job.source_frames or "last_frame" in job.other_inputs):
            raise _invalid(field, f"no frame would follow the first; ask for {self.rules.frame_multiple + 1} or more")
        if job.audio_length and job.audio_length > (longest_s := self.max_audio_length):
            raise _invalid("audio_length", f"{job.audio_length:g} seconds is too long; the limit is {longest_s:g}")
        if job.num_inference_steps > limits.max_steps:
            field, noun = ("sigmas", " steps") if job.sigmas else ("num_inference_steps", "")
            raise _invalid(field, f"{job.num_inference_steps}{noun} is above the limit, {limits.max_steps}")
        if job.strength and job.strength * job.num_inference_steps < 1:
            problem = f"{job.strength:g} of {job.num_inference_steps} steps is less than one; raise either"
            raise _invalid("strength", problem)
        if job.wants_trajectory and self.rules.trajectory_step:
            step_bytes = self.rules.trajectory_step.bytes_of(job)
            step_bytes += 3 * job.width * job.height * job.num_frames * job.return_trajectory_decoded
            if (total := step_bytes * job.num_inference_steps * job.n) > limits.max_trajectory_bytes:
                field = "return_trajectory_decoded" if job.return_trajectory_decoded else "return_trajectory_latents"
                raise _invalid(field, f"it would take {total} bytes; the limit is {limits.max_trajectory_bytes}")

    def _check_edges(self, job: ResolvedRequest) -> None:
        skipped = self.skipped_pools(job)
        for name, facts in [pool for pool in self._pools.items() if pool[0] not in skipped][:-1]:
            if (needed := facts.output_size.bytes_of(job)) > facts.slot_bytes and not facts.output_size.is_generous:
                field, shape = "size", f"{job.width}x{job.height} and {job.num_frames} frames"
                if job.audio_length:
                    field, shape = "audio_length", f"{job.audio_length:g} seconds"
                message = (
                    f"{field}: at {shape} the output of '{name}' needs "
                    f"{needed} bytes, but only {facts.slot_bytes} are available (input.max_bytes of the next stage)"
                )
                raise RequestError(message, param=field, code="payload_too_large")


def _build(values: Mapping[str, Any], rules: ModelRules) -> ResolvedRequest:
    arguments = resolve_arguments(rules, values.get("extra_params", {}))
    values = {**values, "arguments": arguments, "guided_above": rules.guided_above, "guided_below": rules.guided_below}
    if "boundary_ratio" in values:
        values = {"guidance_scale_2": values.get("guidance_scale"), **values}
    return ResolvedRequest(**{name: values[name] for name in ResolvedRequest.__struct_fields__ if name in values})


def _invalid(field: str, problem: str) -> RequestError:
    return RequestError(f"{field}: {problem}", param=field)
