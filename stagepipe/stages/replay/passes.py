"""Sets up one denoising model as the pool's options ask, and takes its passes."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from stagepipe.payload.flat import Flat
from stagepipe.stages import lora
from stagepipe.stages.base import StageContext
from stagepipe.stages.options import model_options
from stagepipe.stages.options.compiled_blocks import CompiledBlocks
from stagepipe.stages.options.ulysses import Ulysses
from stagepipe.stages.replay import codec
from stagepipe.stages.replay.turn import ModelCall


class DenoisingModel:
    """Runs one transformer or UNet with a job's adapters, compiled or on several ranks."""

    def __init__(self, context: StageContext, name: str) -> None:
        self._context, self._name = context, name
        self._compiled: CompiledBlocks | None = None
        self._ulysses: Ulysses | None = None

    def prepare(self, model: Any, may_be_compiled: bool) -> None:
        if may_be_compiled:
            blocks = [module for module in model.modules() if type(module).__name__ in model._repeated_blocks]
            self._compiled = CompiledBlocks(blocks, varying_sizes=None)

    def set_up(self, model: Any) -> None:
        self.model, options, ranks = model, self._context.options, self._context.ranks
        if options.attention_backend:
            with model_options.refusing("attention_backend", f"'{options.attention_backend}' does not work here"):
                model.set_attention_backend(options.attention_backend)
                if not any(hasattr(getattr(one, "processor", None), "_attention_backend") for one in model.modules()):
                    raise ValueError(f"Diffusers has no choice of backend for a {type(model).__name__}")
        if options.step_cache and options.step_cache.threshold:
            with model_options.refusing("step_cache", "first_block does not work for this model"):
                model_options.enable_first_block_cache(model, options.step_cache.threshold)
        if not ranks.is_alone:
            self._ulysses = Ulysses(model, ranks)
            ranks.functions |= {f"{self._name}.adapter": lora.Adapter.from_flat, f"{self._name}.pass": self._follow}
        self._processors = getattr(model, "attn_processors", None)

    def begin_job(self) -> None:
        """A pipeline that swaps attention processors puts them back only after decoding, which is not done here."""
        if self._processors and self.model.attn_processors != self._processors:
            self.model.set_attn_processor(dict(self._processors))

    def run(self, call: ModelCall, adapters: Sequence[lora.ScaledAdapter], is_warm_up: bool, is_compiled: bool) -> Any:
        if self._ulysses is None:
            compiled = self._compiled if is_compiled and not adapters else None
            with compiled.in_use(may_compile=is_warm_up) if compiled else contextlib.nullcontext():
                return self._pass(call.function, call.args, call.kwargs, adapters)
        ranks, results = self._context.ranks, []
        shared = [(ranks.share(each, f"{self._name}.adapter", each.to_flat), scale) for each, scale in adapters]

        def own_part() -> torch.Tensor:
            results.append(self._pass(call.function, call.args, call.kwargs, adapters))
            return codec.tensors_in(results)[0]

        ranks.run(f"{self._name}.pass", {"call": codec.encode((call.args, call.kwargs)), "adapters": shared}, own_part)
        return results[0]

    def _follow(self, values: Flat) -> None:
        """Every rank has the whole result, so rank 0 needs none of the others'."""
        args, kwargs = codec.decode(values["call"], self._context.device, {})
        adapters = [(self._context.ranks.shared[key], scale) for key, scale in values["adapters"]]
        self._pass(self.model.forward, args, kwargs, adapters)

    def _pass(self, forward: Any, args: Any, kwargs: Any, adapters: Sequence[lora.ScaledAdapter]) -> Any:
        # Diffusers splits a model's own arguments in a hook that takes the place of `forward`.
        split = partial(self._ulysses.splitting, None, True) if self._ulysses else contextlib.nullcontext
        with lora.applied(self.model, adapters), split():
            return (self.model.forward if self._ulysses else forward)(*args, **kwargs)
