"""Applies Diffusers' Ulysses context parallelism: ranks split a pass by token, and its self-attention by head.

`enable_parallelism` cannot be undone for a pass that is too small to split, and does not work on a CPU. So this uses
its private parts, under the same version range as the other uses of those.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from stagepipe.stages.loading.components import library
from stagepipe.stages.ranks import Ranks

_FEWEST_TOKENS_PER_RANK = 16
"""A CPU multiplies matrices of fewer rows with other kernels, which round differently."""


def supports(backend: str) -> bool:
    """Others would attend to a rank's own tokens only, without a word."""
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    return bool(_AttentionBackendRegistry._is_context_parallel_available(AttentionBackendName(backend)))


class Ulysses:
    """Splits one model's passes among the ranks."""

    def __init__(self, model: Any, ranks: Ranks, unsplit: Sequence[torch.nn.Module] = ()) -> None:
        """Every rank runs the `unsplit` modules on all the tokens."""
        diffusers = library("diffusers")
        self._model = model
        self._unsplit = unsplit
        self._degree = ranks.parallel.ulysses
        self._group = ranks.mesh.get_group("ulysses")
        self._splitting = diffusers.ContextParallelConfig(ulysses_degree=self._degree)
        self._config = diffusers.ParallelConfig(context_parallel_config=self._splitting)
        self._config.setup(ranks.rank, ranks.parallel.ranks, ranks.device, mesh=ranks.mesh)
        self._processors = [each for each in model.attn_processors.values() if hasattr(each, "_parallel_config")]

    @contextmanager
    def splitting(self, tokens: int | None, splits_arguments: bool) -> Iterator[None]:
        """For one pass. `splits_arguments` says whether the model's own arguments have a value for each token.

        If the number of `tokens` is not known, the ranks tell each other the sizes of their parts.
        """
        from diffusers.hooks.context_parallel import apply_context_parallel, remove_context_parallel

        if tokens is not None and tokens < _FEWEST_TOKENS_PER_RANK * self._degree:
            yield  # Every rank takes the whole pass.
            return
        plan = {name: entry for name, entry in self._model._cp_plan.items() if name or splits_arguments}
        inputs = {name: entry for name, entry in plan.items() if isinstance(entry, dict)}
        self._splitting.ulysses_anything = tokens is None or tokens % self._degree != 0  # It costs further exchanges.
        with ExitStack() as undo:
            apply_context_parallel(self._model, self._splitting, inputs)
            undo.callback(remove_context_parallel, self._model, inputs)
            for name in plan.keys() - inputs.keys():
                module = self._model.get_submodule(name)  # Diffusers' own hook needs NCCL for parts of unlike sizes.
                undo.enter_context(module.register_forward_hook(lambda _, __, part: self._gather(part, tokens)))
            for module in self._unsplit:
                undo.enter_context(module.register_forward_pre_hook(partial(self._gather_first, tokens)))
                undo.enter_context(module.register_forward_hook(lambda _, __, whole: self._own_part(whole)))
            for processor in self._processors:
                processor._parallel_config = self._config
                undo.callback(setattr, processor, "_parallel_config", None)
            yield

    def tokens_before_own_part(self, tokens: int) -> int:
        if tokens < _FEWEST_TOKENS_PER_RANK * self._degree:
            return 0
        rank: int = self._group.rank()
        return rank * (tokens // self._degree) + min(rank, tokens % self._degree)

    def _own_part(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.tensor_split(self._degree, dim=1)[self._group.rank()]

    def _gather_first(self, tokens: int | None, module: object, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._gather(arguments[0], tokens), *arguments[1:]

    def _gather(self, part: torch.Tensor, tokens: int | None) -> torch.Tensor:
        """Tensors are (batch, tokens, width)."""
        if tokens is None:
            total = torch.tensor(part.shape[1], device=part.device)
            dist.all_reduce(total, group=self._group)
            tokens = int(total)
        sizes = [tokens // self._degree + (rank < tokens % self._degree) for rank in range(self._degree)]
        padded = torch.nn.functional.pad(part, (0, 0, 0, sizes[0] - part.shape[1])).contiguous()
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, self._group)
        return torch.cat([each[:, :size] for each, size in zip(parts, sizes, strict=True)], dim=1)


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, backend: object, config: Any) -> torch.Tensor:
    """For a processor of our own. `config` is its `_parallel_config`, which is None outside a split pass."""
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    result: torch.Tensor = dispatch_attention_fn(query, key, value, backend=backend, parallel_config=config)
    return result
