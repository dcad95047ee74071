"""Runs an expert's passes on a replica of several ranks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from stagepipe.payload.flat import Flat
from stagepipe.stages import lora
from stagepipe.stages.base import StageContext
from stagepipe.stages.options.ulysses import Ulysses
from stagepipe.stages.wan.text_attention import ImageContext, TextContext

Forward = Callable[[torch.Tensor, torch.Tensor, TextContext, Sequence[lora.ScaledAdapter]], torch.Tensor]


class SharedPasses:
    """Calls the ranks for each pass.

    Prompts and adapters reach the followers once, from rank 0's memory: a file may change while a job runs.
    """

    def __init__(self, context: StageContext, name: str, model: Any, forward: Forward) -> None:
        self._ranks = ranks = context.ranks
        self._name = name
        self._model = model
        self._forward = forward
        # A CPU's attention rounds a query by its place among the others, and cross-attention is split by query.
        is_exact = context.numerics == "reference" and context.device.type == "cpu"
        unsplit = [block.attn2 for block in model.blocks] if is_exact else []
        self._ulysses = Ulysses(model, ranks, unsplit) if ranks.parallel.ulysses > 1 else None
        ranks.functions |= {
            f"{name}.text": _text_from,
            f"{name}.adapter": lora.Adapter.from_flat,
            f"{name}.pass": self._follow,
        }

    def velocities(
        self,
        latents: torch.Tensor,
        timestep: torch.Tensor,
        branches: Sequence[TextContext],
        adapters: Sequence[lora.ScaledAdapter],
    ) -> list[torch.Tensor]:
        """One for each branch."""
        ranks, name, at_once = self._ranks, self._name, self._ranks.parallel.guidance
        values: Flat = {"latents": latents, "timestep": timestep}
        values["adapters"] = [(ranks.share(each, f"{name}.adapter", each.to_flat), scale) for each, scale in adapters]
        texts = [ranks.share(text, f"{name}.text", partial(_describe_text, text)) for text in branches]
        velocities = []
        for first in range(0, len(branches), at_once):
            own_part = partial(self._pass, latents, timestep, branches[first], adapters)
            velocities += ranks.run(f"{name}.pass", values | {"texts": texts[first : first + at_once]}, own_part)
        return velocities

    def _follow(self, values: Flat) -> torch.Tensor | None:
        ranks = self._ranks
        if ranks.branch >= len(values["texts"]):
            return None  # The job is not guided.
        adapters = [(ranks.shared[key], scale) for key, scale in values["adapters"]]
        text = ranks.shared[values["texts"][ranks.branch]]
        velocity = self._pass(values["latents"], values["timestep"], text, adapters)
        return None if ranks.rank % ranks.parallel.ulysses else velocity  # Those that split a pass all have its result.

    def _pass(
        self, latents: torch.Tensor, timestep: torch.Tensor, text: TextContext, adapters: Sequence[lora.ScaledAdapter]
    ) -> torch.Tensor:
        tokens = latents.shape[2:].numel() // torch.Size(self._model.config.patch_size).numel()
        with self._ulysses.splitting(tokens, splits_arguments=timestep.ndim > 1) if self._ulysses else nullcontext():
            return self._forward(latents, timestep, text, adapters)


def _describe_text(text: TextContext) -> Flat:
    return {"prompts": list(text.prompts), "image": text.image and text.image.rows, "fold": text.bias is not None}


def _text_from(values: Flat) -> TextContext:
    image = None if values["image"] is None else ImageContext(values["image"])
    return TextContext(values["prompts"], image, values["fold"])
