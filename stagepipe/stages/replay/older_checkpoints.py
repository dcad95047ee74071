"""Opens the checkpoints of the releases in which FLUX.1, Qwen-Image, Z-Image, LTX-2, Stable Audio and Cosmos each had
a denoising loop of their own. They hold embeddings and latents, and no tape.

The pipeline is taken through the steps that were done with passes that mean nothing, and the saved latents then take
the place of its own.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from stagepipe.payload.flat import Flat
from stagepipe.stages.replay import codec
from stagepipe.stages.replay.dry_run import DryTurn, dry_run
from stagepipe.stages.replay.stage import JobPool, ReplayStage
from stagepipe.stages.replay.tape import Tape
from stagepipe.stages.replay.turn import ModelCall, SuspendedCall, Turn

STREAMS = ("latent", "audio_latent", "action")
"""The keys of a denoiser's output, in the order in which the pipelines step them."""

_RESULTS: dict[str, Callable[[list[Any]], list[Any]]] = {
    "Flux": lambda prompts: [(text, pooled, text.new_zeros(text.shape[1], 3)) for text, pooled in prompts],
    "QwenImage": lambda prompts: [(text, None) for text in prompts],
    "ZImage": lambda prompts: [([prompts[0][0]], [text[0] for text in prompts[1:]])],
    "LTX2": lambda prompts: [(prompts[0][0][:1, :, :1], prompts[0][2][:1]) * 2, prompts[0]],
}
"""What each pipeline's calls that encode prompts return, from the saved embeddings. The others' are as they were."""


def tape_for(stage: ReplayStage, pool: JobPool, saved: Flat, steps: int) -> Tape:
    """From a denoiser's state after so many steps."""
    names = (f"given.{group}.{field}" for field in ("prompt", "negative_prompt") for group in ("cache", "embed"))
    prompts = codec.map_tensors([saved[name] for name in names if name in saved], partial(_cast, pool.dtype))
    convert = next((one for prefix, one in _RESULTS.items() if stage.checkpoint.main.name.startswith(prefix)), list)
    turn = _CatchingUp(pool, deque(convert(prompts)), saved, steps)
    call = SuspendedCall(turn, partial(stage.pipelines.call, pool.job))
    while turn.tape.steps_taken < steps and not turn.is_over:
        call.advance()
    return turn.tape


def decoded(stage: ReplayStage, pool: JobPool, streams: tuple[torch.Tensor, ...]) -> Any:
    """The pipeline's output, from a denoiser's."""
    turn = _DecodingSaved(pool, stage.models, partial(pool.compute, place_in_step=0))
    turn.streams = itertools.cycle(streams)
    dry_run(pool.job, turn, stage.pipelines)
    return turn.result


class _CatchingUp(Turn):
    """Computes the first step's passes for their shapes, and gives every step those."""

    def __init__(self, pool: JobPool, prompts: deque[Any], saved: Flat, steps: int) -> None:
        super().__init__(pool, Tape(), pool.job.request.seed)
        self._prompts, self._saved, self._last_step = prompts, saved, steps - 1
        self._streams = iter([key.removeprefix("latents.") for key in saved if key.startswith("latents.")])
        self._passes: dict[int, codec.Encoded] = {}

    def compute(self, call: ModelCall, place_in_step: int) -> Any:
        if call.component in ("", "connectors"):
            return self._prompts.popleft()
        if call.owner != "denoiser":
            return super().compute(call, place_in_step)
        if place_in_step not in self._passes:
            self._passes[place_in_step] = codec.encode(super().compute(call, place_in_step))
        return codec.decode(self._passes[place_in_step], self._pool.device, {})

    def on_scheduler_step(self, scheduler: Any, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def to_saved(*args: Any, **kwargs: Any) -> Any:
            stream = next(self._streams)
            result = _overwritten(step(*args, **kwargs), self._saved[f"latents.{stream}"])
            if outputs := self._saved[f"solvers.{stream}.model_outputs"]:
                shape = scheduler.last_sample.shape
                scheduler.model_outputs = codec.map_tensors(list(outputs), lambda output: output.reshape(shape))
                scheduler.last_sample = self._saved[f"solvers.{stream}.last_sample"].reshape(shape)
            return result

        is_last = self.tape.steps_taken == self._last_step
        return super().on_scheduler_step(scheduler, to_saved if is_last else step, args, kwargs)


class _DecodingSaved(DryTurn):
    """Ends every step on the saved latents."""

    streams: Any

    def on_scheduler_step(self, scheduler: Any, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return _overwritten(step(*args, **kwargs), next(self.streams))


def _overwritten(result: Any, saved: torch.Tensor) -> Any:
    """In place, since the pipeline's own layout decides how later sums are rounded."""
    latents = codec.tensors_in(result)[0]
    if latents.ndim == 3 < saved.ndim:  # The pipeline keeps a token for each patch.
        patch = math.isqrt(latents.shape[2] // saved.shape[1])
        saved = functional.pixel_unshuffle(saved.flatten(1, -3), patch) if patch > 1 else saved
        saved = saved.flatten(2).transpose(1, 2)
    if saved.numel() < latents.numel():  # An action was saved without its padding.
        saved = functional.pad(saved, (0, latents.shape[-1] - saved.shape[-1]))
    latents.copy_(saved.reshape(latents.shape))
    return result


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
