"""Runs a step's transformer passes, for one job or for several at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from msgspec.structs import replace

from stagepipe.payload.types import Embed
from stagepipe.stages import lora
from stagepipe.stages.options.step_cache import StepCacheMemory, first_block_cache
from stagepipe.stages.wan.expert import Expert
from stagepipe.stages.wan.lean_transformer import sharing_first_attention
from stagepipe.stages.wan.shared_passes import Pass
from stagepipe.stages.wan.text_attention import ImageContext, TextContext


class StepInput(NamedTuple):
    """Holds what one job gives the transformer at one step."""

    latents: torch.Tensor
    timestep: torch.Tensor
    passes: int
    """Two if it takes the negative prompt's too."""
    may_be_compiled: bool


class Predictor:
    """Pairs an expert with one job's prompts and adapters.

    It keeps the keys and values of the passes that it last took.
    """

    def __init__(self, expert: Expert, embed: Embed, adapters: Sequence[lora.ScaledAdapter]) -> None:
        self.expert = expert
        self.adapters = adapters
        self.prompts = [text.to(expert.dtype) for text in (embed.prompt, embed.negative_prompt) if text is not None]
        self.batch_key = expert.name, *((id(adapter), scale) for adapter, scale in adapters)
        """Equal for jobs whose passes use the same weights. One file may have changed between two jobs' starts."""
        self._image = None if embed.image is None else embed.image.to(expert.dtype)
        self._identity = object()  # Not `self`: a cycle would keep the keys on the device after the job's end.
        self._branches: list[TextContext] = []
        self._shared: tuple[list[tuple[object, int]], TextContext] | None = None

    def velocities(self, step: StepInput) -> Sequence[torch.Tensor]:
        """One for each of the step's passes."""
        if passes := self.expert.shared_passes:
            return passes.velocities(self._separate_passes(step))
        if self.expert.joins_branches(step.latents.shape[2:]):
            return self.in_one_pass([(self, step)])[0]
        with sharing_first_attention(step.passes):
            return [self.expert.forward(branch) for branch in self._separate_passes(step)]

    def velocities_with_first_block_cache(
        self, step: StepInput, memory: StepCacheMemory
    ) -> tuple[Sequence[torch.Tensor], StepCacheMemory]:
        velocities, residuals, skipped = [], [], memory.skipped_passes
        with sharing_first_attention(step.passes):
            for number, branch in enumerate(self._separate_passes(step)):
                earlier = memory.residuals[number] if number < len(memory.residuals) else None
                with first_block_cache(self.expert.model, earlier) as outcome:
                    velocities.append(self.expert.forward(branch))
                    latest, has_skipped = outcome()
                residuals.append(latest)
                skipped += has_skipped
        return velocities, replace(memory, skipped_passes=skipped, residuals=tuple(residuals))

    @staticmethod
    def in_one_pass(steps: Sequence[tuple["Predictor", StepInput]]) -> list[Sequence[torch.Tensor]]:
        """The velocities of every branch of jobs that have the same `batch_key`."""
        (first, first_step), identities = steps[0], [(member._identity, step.passes) for member, step in steps]
        text = first._shared[1] if first._shared and first._shared[0] == identities else None
        for member, _ in steps:
            member.forget_keys()  # Also so that a pass that runs out of memory leaves nothing behind.
        text = text or Predictor._joint_context(steps)
        rows = [step for _, step in steps for _ in range(step.passes)]
        latents = torch.cat([row.latents.to(first.expert.dtype) for row in rows])
        timestep = torch.cat([row.timestep.float() for row in rows])
        output = first.expert.forward(Pass(latents, timestep, text, first.adapters, first_step.may_be_compiled))
        for member, _ in steps:
            member._shared = identities, text
        return [own.split(1) for own in output.split([step.passes for _, step in steps])]

    def forget_keys(self) -> None:
        self._branches, self._shared = [], None

    @staticmethod
    def _joint_context(steps: Sequence[tuple["Predictor", StepInput]]) -> TextContext:
        images = [member._image for member, step in steps for _ in range(step.passes) if member._image is not None]
        prompts = [prompt for member, step in steps for prompt in member.prompts[: step.passes]]
        return TextContext(prompts, ImageContext(torch.cat(images)) if images else None, steps[0][0].expert.folds)

    def _separate_passes(self, step: StepInput) -> list[Pass]:
        if not self._branches:
            self.forget_keys()
            image = None if self._image is None else ImageContext(self._image)
            self._branches = [TextContext([prompt], image, self.expert.folds) for prompt in self.prompts]
        latents, texts = step.latents.to(self.expert.dtype), self._branches[: step.passes]
        return [Pass(latents, step.timestep, text, self.adapters, step.may_be_compiled) for text in texts]
