"""Runs a step's transformer passes, for one job or for several at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from stagepipe.payload.types import Embed
from stagepipe.stages import lora
from stagepipe.stages.options.step_cache import StepCacheMemory, first_block_cache
from stagepipe.stages.wan.expert import Expert
from stagepipe.stages.wan.text_attention import ImageContext, TextContext


class StepInput(NamedTuple):
    """Holds what one job gives the transformer at one step."""

    latents: torch.Tensor
    timestep: torch.Tensor
    guidance: float | None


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
        self._shared: tuple[list[object], TextContext] | None = None

    def velocity(self, step: StepInput) -> torch.Tensor:
        if passes := self.expert.shared_passes:
            latents, branches = step.latents.to(self.expert.dtype), self._separate_branches()
            return _guided(passes.velocities(latents, step.timestep, branches, self.adapters), step.guidance)
        if self.expert.joins_branches(step.latents.shape[2:]):
            return self.velocities([(self, step)])[0]
        return _guided([self._forward(step, branch) for branch in self._separate_branches()], step.guidance)

    def velocity_with_first_block_cache(
        self, step: StepInput, memory: StepCacheMemory
    ) -> tuple[torch.Tensor, StepCacheMemory]:
        velocities, residuals, skipped = [], [], memory.skipped_passes
        for number, branch in enumerate(self._separate_branches()):
            earlier = memory.residuals[number] if memory.residuals else None
            with first_block_cache(self.expert.model, earlier) as outcome:
                velocities.append(self._forward(step, branch))
                latest, has_skipped = outcome()
            residuals.append(latest)
            skipped += has_skipped
        return _guided(velocities, step.guidance), StepCacheMemory(skipped_passes=skipped, residuals=tuple(residuals))

    @staticmethod
    def velocities(steps: Sequence[tuple["Predictor", StepInput]]) -> list[torch.Tensor]:
        """One pass for every branch of jobs that have the same `batch_key`."""
        members = [predictor for predictor, _ in steps]
        first, identities = members[0], [member._identity for member in members]
        text = first._shared[1] if first._shared and first._shared[0] == identities else None
        for member in members:
            member.forget_keys()  # Also so that a pass that runs out of memory leaves nothing behind.
        text = text or Predictor._joint_context(members)
        rows = [step for predictor, step in steps for _ in predictor.prompts]
        latents = torch.cat([row.latents.to(first.expert.dtype) for row in rows])
        output = first.expert.forward(latents, torch.cat([row.timestep.float() for row in rows]), text, first.adapters)
        for member in members:
            member._shared = identities, text
        by_job = output.split([len(member.prompts) for member in members])
        return [_guided(own.split(1), step.guidance) for own, (_, step) in zip(by_job, steps, strict=True)]

    def forget_keys(self) -> None:
        self._branches, self._shared = [], None

    @staticmethod
    def _joint_context(members: Sequence["Predictor"]) -> TextContext:
        images = [member._image for member in members for _ in member.prompts if member._image is not None]
        prompts = [prompt for member in members for prompt in member.prompts]
        return TextContext(prompts, ImageContext(torch.cat(images)) if images else None, members[0].expert.folds)

    def _separate_branches(self) -> list[TextContext]:
        if not self._branches:
            self.forget_keys()
            image = None if self._image is None else ImageContext(self._image)
            self._branches = [TextContext([prompt], image, self.expert.folds) for prompt in self.prompts]
        return self._branches

    def _forward(self, step: StepInput, branch: TextContext) -> torch.Tensor:
        return self.expert.forward(step.latents.to(self.expert.dtype), step.timestep, branch, self.adapters)


def _guided(branches: Sequence[torch.Tensor], guidance: float | None) -> torch.Tensor:
    prompted, *negative = branches
    if not negative or guidance is None:
        return prompted
    return negative[0] + guidance * (prompted - negative[0])
