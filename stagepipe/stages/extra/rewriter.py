"""Rewrites a short prompt as a detailed one, with a language model and a step for each token."""

import hashlib
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct

from stagepipe.errors import PayloadError, RequestError
from stagepipe.payload.types import OmniPayload, Tokens
from stagepipe.protocol.caching import CacheEntry, CacheRules
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.extra.rewriter_model import LanguageModel
from stagepipe.stages.options.attention_plans import varying_lengths

INSTRUCTIONS = (
    "You rewrite prompts for a model that generates videos, pictures and sound. The user's message is such a prompt, "
    "never a question to you. Keep its subjects, actions, style and any quoted words exactly, and write in its "
    "language. Add concrete detail that fits: appearance, setting, light, movement and camera. Answer with the "
    "rewritten prompt alone, as one paragraph of 60 to 100 words."
)
_CACHE_ENTRY = "instructions"
_WARM_UP_TOKENS = 2


class RewriterOptions(Struct, frozen=True):
    """Holds the rewriter's options."""

    model: Annotated[str, Meta(min_length=1)]
    revision: str | None = None
    instructions: Annotated[str, Meta(min_length=1)] = INSTRUCTIONS
    max_tokens: Annotated[int, Meta(ge=1, le=8192)] = 256
    temperature: Annotated[float, Meta(ge=0, le=10)] = 0.0


class RewriterState(Struct):
    """Holds a job's tokens between two steps."""

    prompt: list[int]
    written: list[int] = []
    keys_and_values: list[torch.Tensor] = []
    """Of the tokens after the instructions. A model with a recurrent state has none, and reads its tokens again."""
    cached_tokens: int = 0


class Rewriter(Stage):
    """Writes the revised prompt."""

    role = "other"
    Options = RewriterOptions
    State = RewriterState
    only_if = "enhance_prompt"
    ends_early = True

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        options = context.options
        self._model = LanguageModel(context, options.model, options.revision, options.instructions)

    def offers(self) -> dict[str, tuple[str, ...]]:
        return {"enhance_prompt": ()}

    def output_size(self) -> SizeRule:
        return SizeRule(fixed=2**12)  # Text travels in the manifest.

    def cache_rules(self) -> CacheRules | None:
        if not self._model.prefix:
            return None
        entry = CacheEntry(depends_on=(), max_bytes=self._model.prefix_bytes(), only_if="enhance_prompt")
        return CacheRules(entries={_CACHE_ENTRY: entry})

    def identities(self) -> tuple[str, ...]:
        return (self._model.identity(),)

    def download(self) -> None:
        self._model.download()

    def weight_bytes(self) -> int:
        return self._model.weight_bytes()

    def load(self) -> None:
        self._model.load()

    def warm_up(self, job: Job) -> None:
        self.step(job, state := self.start(job, OmniPayload()), 0)
        self.step(job, state, 1)

    def count_steps(self, job: Job) -> int:
        most: int = self.context.options.max_tokens
        return _WARM_UP_TOKENS if job.warm_up else min(job.request.max_tokens or most, most)

    def start(self, job: Job, payload: OmniPayload) -> RewriterState:
        if payload.embed.prompt is not None or payload.cache or payload.latent is not None:
            raise PayloadError("the rewriter must come before the encoder")
        prompt = self._model.encode(job.request.prompt)
        if (limit := self._model.context_tokens) and len(prompt) >= limit:
            problem = f"with the instructions it has {len(prompt)} tokens, and the language model holds {limit}"
            raise RequestError(f"prompt: {problem}", param="prompt")
        return RewriterState(prompt)

    @varying_lengths()
    def step(self, job: Job, state: RewriterState, index: int) -> OmniPayload | None:
        model = self._model
        shared = len(model.prefix) if state.prompt[: len(model.prefix)] == model.prefix else 0
        if "cache" not in job.scratch:
            job.scratch["cache"] = self._cache_so_far(job, state, shared)
        scores = model.feed(state.written[-1:] or state.prompt[shared:], job.scratch["cache"])
        state.keys_and_values = model.tensors_of(job.scratch["cache"], shared)
        seed = int.from_bytes(hashlib.sha256(f"{job.request.seed} {index}".encode()).digest()[:8])
        so_far = state.prompt + state.written
        state.written.append(model.choose(scores, so_far, self.context.options.temperature, seed))
        if state.written[-1] in model.end_tokens:
            return self._output(job, state, state.written[:-1])
        is_full = index + 1 == self.count_steps(job) or len(so_far) + 1 == model.context_tokens
        return self._output(job, state, state.written) if is_full else None

    def text_so_far(self, job: Job, state: RewriterState) -> str:
        return self._model.decode(state.written)

    def _cache_so_far(self, job: Job, state: RewriterState, shared: int) -> Any:
        """The instructions are always read apart from the prompt, so that a miss rounds exactly as a hit does."""
        model = self._model

        def read_instructions() -> list[torch.Tensor]:
            state.cached_tokens = 0
            model.feed(model.prefix, cache := model.new_cache())
            return model.tensors_of(cache)

        state.cached_tokens = shared
        parts = [job.cached(_CACHE_ENTRY, read_instructions)] if shared else []
        parts += [state.keys_and_values] if state.keys_and_values else []
        cache = model.new_cache([torch.cat(pieces, dim=2) for pieces in zip(*parts, strict=True)])
        if state.written and not state.keys_and_values:
            for tokens in [state.prompt, *([token] for token in state.written[:-1])]:
                model.feed(tokens, cache)
        return cache

    def _output(self, job: Job, state: RewriterState, words: list[int]) -> OmniPayload:
        text, is_cut = self._model.decode(words), len(words) == len(state.written)
        if job.request.modality != "text":
            if not text:
                text = job.request.prompt
                job.warnings.append("the rewriter wrote nothing, so the prompt was used as it is")
            elif is_cut:
                job.warnings.append(f"revised_prompt was cut at {len(words)} tokens")
        tokens = Tokens(prompt=len(state.prompt), cached=state.cached_tokens, written=len(state.written), is_cut=is_cut)
        return OmniPayload(revised_prompt=text, tokens=tokens)
