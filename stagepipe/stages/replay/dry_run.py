"""Takes a pool's calls without the pools before it, for a warm-up or to count memory.

The other pools' models run on the meta device, which gives the shapes of their results and computes nothing.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from stagepipe.stages.base import Job
from stagepipe.stages.replay import codec
from stagepipe.stages.replay.models import PoolModels
from stagepipe.stages.replay.pipelines import PipelineFactory
from stagepipe.stages.replay.tape import Tape
from stagepipe.stages.replay.turn import CURRENT, ModelCall, Owner, Pool, SuspendedCall, Turn, TurnOver

_ORDER = ("encoder", "denoiser", "decoder")
_SHAPES: dict[object, Any] = {}
"""The results of calls on the meta device. Counting memory makes the same ones for each stage and each shape."""
_aten = torch.ops.aten
_READS = (_aten._local_scalar_dense.default, _aten.item.default, _aten.is_nonzero.default)


class DryTurn(Turn):
    """Tapes nothing. It ends after the pool's first two passes, or when the pool has nothing left to do."""

    def __init__(self, pool: Pool, models: PoolModels, compute: Callable[[ModelCall], Any] | None) -> None:
        """With no `compute`, the pool's own models run on the meta device too, where the caller can watch them."""
        super().__init__(pool, Tape(), seed=0)
        self._models, self._compute = models, compute
        self._owner: Owner = pool.owner
        self._device = pool.device
        self._passes = 0

    def on_model_call(self, call: ModelCall) -> Any:
        if not call.component:  # A prompt method needs real masks, so only the models that it calls are replaced.
            return call.run()
        if _ORDER.index(call.owner) > _ORDER.index(self._owner):
            raise TurnOver
        token = CURRENT.set(None)
        try:
            if call.owner != self._owner:
                return self._shaped_like(call)
            result = self._compute(call) if self._compute else self._on_meta(call)
        finally:
            CURRENT.reset(token)
        self._passes += call.owner == "denoiser"
        if self._passes == (2 if self._compute else 1) or (call.owner == "decoder" and not self._compute):
            raise TurnOver
        return result if self._compute else self._with_values(result)

    def on_scheduler_step(self, scheduler: Any, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return step(*args, **kwargs)

    def _shaped_like(self, call: ModelCall) -> Any:
        with _disable_current_modes(), _NoValues():  # type: ignore[no-untyped-call]
            shapes = [tensor.shape for tensor in codec.tensors_in((call.args, call.kwargs))]
            others = [value for value in (*call.args, *call.kwargs.items()) if not codec.tensors_in(value)]
            key = self._models.describe(call.component), call.method, repr((shapes, others))
            if key not in _SHAPES:
                _SHAPES[key] = self._on_meta(call)
        return self._with_values(copy.deepcopy(_SHAPES[key]))

    def _on_meta(self, call: ModelCall) -> Any:
        with _disable_current_modes():
            twin = self._models.meta_twin(call.component)
            args, kwargs = codec.map_tensors((call.args, call.kwargs), lambda tensor: tensor.to("meta"))
        if "use_cache" not in kwargs and hasattr(twin, "generation_config") and "." not in call.method:
            kwargs["use_cache"] = False
        with _autocast_on_meta():
            return self._models.call(replace(call, function=attrgetter(call.method)(twin), args=args, kwargs=kwargs))

    def _with_values(self, result: Any) -> Any:
        return codec.map_tensors(result, lambda like: torch.ones(like.shape, dtype=like.dtype, device=self._device))


class _NoValues(TorchDispatchMode):
    """Answers 0 where a model asks for a value that the meta device does not have."""

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _READS and args[0].is_meta:
            return False if func is _aten.is_nonzero.default else 0
        return func(*args, **(kwargs or {}))


@contextmanager
def _autocast_on_meta() -> Iterator[None]:
    """Models switch autocast off for the device that they are on, and torch knows no autocast for this one."""
    autocast = torch.autocast

    def redirected(device_type: str, *args: Any, **kwargs: Any) -> Any:
        return autocast("cpu" if device_type == "meta" else device_type, *args, **kwargs)

    with mock.patch.object(torch, "autocast", redirected):
        yield


def dry_run(job: Job, turn: DryTurn, pipelines: PipelineFactory) -> None:
    SuspendedCall(turn, lambda turn: pipelines.call(job, turn)).advance()
