"""Runs an expert's passes on a replica of several ranks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from stagepipe.payload.flat import Flat
from stagepipe.stages import lora
from stagepipe.stages.base import StageContext
from stagepipe.stages.options.ulysses import Ulysses
from stagepipe.stages.wan.text_attention import ImageContext, TextContext


class Pass(NamedTuple):
    """Holds all that one call of a transformer is given."""

    latents: torch.Tensor
    timestep: torch.Tensor
    text: TextContext
    adapters: Sequence[lora.ScaledAdapter]
    may_be_compiled: bool


Forward = Callable[[Pass, int], torch.Tensor]


class SharedPasses:
    """Calls the ranks for each pass.

    Prompts and adapters reach the followers once, from rank 0's memory: a file may change while a job runs.
    """

    def __init__(self, context: StageContext, name: str, model: Any, forward: Forward) -> None:
        self._ranks = ranks = context.ranks
        self._name = name
        self._model = model
        self._forward = forward
        self._is_stock = context.numerics == "reference"
        # A CPU's attention rounds a query by its place among the others, and cross-attention is split by query.
        is_exact = self._is_stock and context.device.type == "cpu"
        unsplit = [block.attn2 for block in model.blocks] if is_exact else []
        self._ulysses = Ulysses(model, ranks, unsplit) if ranks.parallel.ulysses > 1 else None
        ranks.functions |= {
            f"{name}.text": _text_from,
            f"{name}.adapter": lora.Adapter.from_flat,
            f"{name}.pass": self._follow,
        }

    def velocities(self, branches: Sequence[Pass]) -> list[torch.Tensor]:
        """One for each branch. They differ only in their text."""
        ranks, name, at_once = self._ranks, self._name, self._ranks.parallel.guidance
        latents, timestep, _, adapters, may_be_compiled = branches[0]
        values: Flat = {"latents": latents, "timestep": timestep, "compiled": may_be_compiled}
        values["adapters"] = [(ranks.share(each, f"{name}.adapter", each.to_flat), scale) for each, scale in adapters]
        texts = [ranks.share(each.text, f"{name}.text", partial(_describe_text, each.text)) for each in branches]
        velocities = []
        for first in range(0, len(branches), at_once):
            own_part = partial(self._pass, branches[first])
            velocities += ranks.run(f"{name}.pass", values | {"texts": texts[first : first + at_once]}, own_part)
        return velocities

    def _follow(self, values: Flat) -> torch.Tensor | None:
        ranks = self._ranks
        if ranks.branch >= len(values["texts"]):
            return None  # This step has no negative pass.
        adapters = [(ranks.shared[key], scale) for key, scale in values["adapters"]]
        text = ranks.shared[values["texts"][ranks.branch]]
        velocity = self._pass(Pass(values["latents"], values["timestep"], text, adapters, values["compiled"]))
        return None if ranks.rank % ranks.parallel.ulysses else velocity  # Those that split a pass all have its result.

    def _pass(self, own: Pass) -> torch.Tensor:
        if self._ulysses is None:
            return self._forward(own, 0)
        tokens = own.latents.shape[2:].numel() // torch.Size(self._model.config.patch_size).numel()
        with self._ulysses.splitting(tokens, splits_arguments=self._is_stock and own.timestep.shape[1] > 1):
            return self._forward(own, self._ulysses.tokens_before_own_part(tokens))


def _describe_text(text: TextContext) -> Flat:
    return {"prompts": list(text.prompts), "image": text.image and text.image.rows, "fold": text.bias is not None}


def _text_from(values: Flat) -> TextContext:
    image = None if values["image"] is None else ImageContext(values["image"])
    return TextContext(values["prompts"], image, values["fold"])
