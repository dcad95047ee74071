"""Runs a pipeline up to its first denoising pass."""

import contextlib
import contextvars
import functools
import inspect
import re
from typing import Any

from msgspec import Struct

from stagepipe.admission.arguments import declared_arguments
from stagepipe.errors import RequestError, StagepipeError
from stagepipe.payload.types import OmniPayload
from stagepipe.protocol.caching import CacheEntry, CacheRules
from stagepipe.protocol.memory import OFFLOAD_ENCODER, Measure
from stagepipe.stages import lora
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.decoder import VaeDtype
from stagepipe.stages.diffusion.encoder import cut_warning
from stagepipe.stages.options.attention_plans import varying_lengths
from stagepipe.stages.replay import codec
from stagepipe.stages.replay.stage import JobPool, ReplayStage
from stagepipe.stages.replay.tape import PAYLOAD_KEY, Tape
from stagepipe.stages.replay.turn import ModelCall

_ENTRY = f"cache.{PAYLOAD_KEY}"
_CACHED_BY = (
    "prompt",
    "negative_prompt",
    "guidance_scale",
    "true_cfg_scale",
    "audio_length",
    "arguments",
    "input_kinds",
)
_IN_THE_KEY = re.compile(
    r"\w*(prompt|embed|mask|image|guidance|duration|kwargs)\w*|device|dtype|batch_size|lora_scale|max_sequence_length"
)
"""The parameters that a cache entry's key settles, besides the model's own arguments."""
_OTHER_PROMPT = re.compile(r"(negative_)?prompt_\d")
_MOST_CACHED_BYTES = 96 * 2**20
_LOADED_LORAS = 16
_CLIP = "text_encoder"

_TOKENIZED: contextvars.ContextVar[list[tuple[str, int, int]]] = contextvars.ContextVar("tokenized")
"""Each text that the job has had tokenized, with its limit and its whole length."""


class ReplayEncoderOptions(Struct, frozen=True):
    """Holds the encoder's options."""

    offload: bool = False
    vae_dtype: VaeDtype | None = None


class _UncachedError(Exception):
    """Carries a tape that depends on more than the cache's key covers."""


class ReplayEncoder(ReplayStage):
    """Encodes a job's prompts and inputs."""

    role = owner = "encoder"
    Options = ReplayEncoderOptions

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        layout = self.checkpoint.hints.text_layout
        cache = lora.AdapterCache(_LOADED_LORAS)
        self._adapters = layout and lora.Adapters(context, self.models.components[_CLIP], layout, cache)

    def cache_rules(self) -> CacheRules:
        entry = CacheEntry(depends_on=_CACHED_BY, max_bytes=_MOST_CACHED_BYTES)
        return CacheRules(entries={_ENTRY: entry}, is_whole_output=True, unless="input_kinds")

    def memory_measures(self) -> tuple[Measure, ...]:
        return (OFFLOAD_ENCODER,)

    def download(self) -> None:
        super().download()
        if self._adapters:
            self._adapters.download()

    def identities(self) -> tuple[str, ...]:
        return super().identities() + (self._adapters.identities() if self._adapters else ())

    def prepare(self, name: str, model: Any) -> None:
        if self._adapters and name == _CLIP:
            self._adapters.prepare(model)

    def load(self) -> None:
        super().load()
        for part in self.pipelines.parts.values():
            if hasattr(tokenizer := getattr(part, "tokenizer", part), "model_max_length"):
                tokenizer.__class__ = _watched(tokenizer.__class__, self.checkpoint.hints.skips_own_cut_check)

    def warm_up(self, job: Job) -> None:
        self.run(job, OmniPayload())

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        # An entry would outlast a change to an adapter's file.
        may_cache = not (job.request.input_kinds or (self._adapters and job.request.loras))
        try:
            value = job.cached(_ENTRY, lambda: self._encode(job)) if may_cache else self._encode(job)
        except _UncachedError as uncached:
            value = uncached.args[0]
        return OmniPayload(cache={PAYLOAD_KEY: value})

    def _encode(self, job: Job) -> tuple[Any, ...]:
        pool = _EncodingPool(self, job)
        clip: Any = self.models.models.get(_CLIP)
        try:
            with lora.applied(clip, self._adapters.select(job, clip) if self._adapters else ()):
                tape = self.begin_turn(pool, Tape(buffers=self.models.buffers)).advance().tape
        except (ValueError, TypeError, LookupError) as error:
            suspects = self._changed_arguments(job)
            is_its_own_check = isinstance(error, ValueError) and (job.request.input_kinds or not pool.has_computed)
            if isinstance(error, StagepipeError) or not (is_its_own_check or suspects):
                raise
            advice = "" if is_its_own_check else f" (check {', '.join(suspects)})"
            raise RequestError(f"the pipeline refuses this request: {error}{advice}") from None
        self._warn_of_cuts(job, pool.tokenized)
        if not pool.may_be_cached or any(call[3] for call in tape.conditions):
            raise _UncachedError(tape.as_value())
        return tape.as_value()

    def _changed_arguments(self, job: Job) -> list[str]:
        """Only their types have been checked, so they are the likely cause of a pipeline's error."""
        rules = declared_arguments(self.checkpoint.rules)
        return [name for name, rule in rules.items() if job.request.arguments[name] != rule.default]

    def _warn_of_cuts(self, job: Job, tokenized: list[tuple[str, int, int]]) -> None:
        """Of several text encoders, only the one that reads furthest counts."""
        request, opening = job.request, self.checkpoint.hints.opening_tokens
        for field in ("prompt", "negative_prompt", *filter(_OTHER_PROMPT.fullmatch, request.arguments)):
            words = str(request.value_of(field)).lower().split()
            uses = [use[1:] for use in tokenized if words and " ".join(words) in " ".join(use[0].lower().split())]
            limit, length = max(uses, default=(0, 0))
            if opening:
                limit, length = min(limit - opening, request.value_of("max_sequence_length")), length - opening
            if uses and length > limit:
                job.warn(cut_warning(field, limit))


class _EncodingPool(JobPool):
    """Notes whether a job's encoder calls depend on anything but its prompts."""

    def __init__(self, stage: ReplayEncoder, job: Job) -> None:
        super().__init__(stage, job)
        self.may_be_cached, self.has_computed = True, False
        self.tokenized: list[tuple[str, int, int]] = []
        self._hints, self._is_fast = stage.checkpoint.hints, stage.context.numerics == "fast"

    def compute(self, call: ModelCall, place_in_step: int) -> Any:
        if call.owner == self.owner:
            self.has_computed = True
            self.may_be_cached &= call.label in self._hints.cached_calls or self._reads_only_the_key(call)
        _TOKENIZED.set(self.tokenized)
        # Some pipelines pad a prompt only to its own length. The reference must use stock's kernels even so.
        with varying_lengths() if self._is_fast else contextlib.nullcontext():
            return super().compute(call, place_in_step)

    def for_tape(self, call: ModelCall, result: Any) -> codec.Encoded:
        if self._hints.connects_prompts and not call.component:
            return codec.blank(codec.encode(codec.map_tensors(result, lambda tensor: tensor[..., :1])))
        return codec.encode(result)

    def _reads_only_the_key(self, call: ModelCall) -> bool:
        if call.component:
            return False
        signature = inspect.signature(call.function)
        needed = {name for name, one in signature.parameters.items() if one.default is one.empty}
        given = needed | signature.bind_partial(*call.args, **call.kwargs).arguments.keys()
        return all(map(_IN_THE_KEY.fullmatch, given - {"self", *self.job.request.arguments}))


@functools.cache
def _watched(cls: Any, skips_own_cut_check: bool) -> Any:
    """Pipelines cut long prompts, and at most write that to the log."""

    def call(tokenizer: Any, text: Any = None, *args: Any, **kwargs: Any) -> Any:
        limit = kwargs.get("max_length") or tokenizer.model_max_length
        if kwargs.get("truncation") and (tokenized := _TOKENIZED.get(None)) is not None:
            for one in [text] if isinstance(text, str) else text or ():
                options = {"add_special_tokens": kwargs.get("add_special_tokens", True), "verbose": False}
                tokenized.append((one, limit, len(cls.__call__(tokenizer, one, **options).input_ids)))
        if skips_own_cut_check and kwargs.get("padding") == "longest":
            text = ""
        return cls.__call__(tokenizer, text, *args, **kwargs)

    return type(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__})
