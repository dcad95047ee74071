"""Stock Diffusers, with the checkpoint, device, dtypes and threads that a config gives our workers."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np
import torch

from scripts.bench.comparing import timed
from scripts.bench.remote import Remote, remote
from stagepipe.config.plan import Plan
from stagepipe.selftest import stock
from stagepipe.worker import memory

Request = Mapping[str, Any]


def stock_like(plan: Plan) -> AbstractContextManager[Remote]:
    return remote(TimedStock, plan.pools[0].settings.model, plan.pools[0].devices[0], dtypes_of(plan), threads_of(plan))


def dtypes_of(plan: Plan) -> dict[str, torch.dtype]:
    return stock.dtypes_of([pool.settings for pool in plan.pools])


def threads_of(plan: Plan) -> int:
    return max(pool.settings.threads for pool in plan.pools)


class TimedStock:
    """Requests have the fields of ours."""

    def __init__(self, folder: str, device: str, dtypes: dict[str, torch.dtype], threads: int) -> None:
        torch.set_num_threads(threads)
        self._device = torch.device(device)
        self._stock = stock.StockPipeline(folder, dtypes, device, threads=threads, room_bytes=stock.room_on(device))

    def seconds(self, request: Request, count: int = 1) -> float:
        """The pipeline ends by copying the frames to the host, so a GPU has finished by then."""
        return timed(lambda: [self._stock.generate(**_fields(request)) for _ in range(count)])

    def frames(self, request: Request) -> np.ndarray:
        return self._stock.frames(**_fields(request))

    def frames_and_stage_seconds(self, request: Request) -> tuple[np.ndarray, dict[str, float]]:
        """The denoiser's time runs from the end of `encode_prompt` to the start of the VAE's `decode`."""
        pipeline, marks = self._stock.pipeline, [self._now()]

        def marking(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any, **keywords: Any) -> Any:
                marks.append(self._now())
                result = function(*arguments, **keywords)
                marks.append(self._now())
                return result

            return call

        with (
            mock.patch.object(pipeline, "encode_prompt", marking(pipeline.encode_prompt)),
            mock.patch.object(pipeline.vae, "decode", marking(pipeline.vae.decode)),
        ):
            frames = self.frames(request)
        began, _, encoded, denoised, _ = marks
        return frames, {"encoder": encoded - began, "denoiser": denoised - encoded, "decoder": self._now() - denoised}

    @torch.no_grad()
    def decoding_peak_mb(self, request: Request) -> float:
        """Of the VAE alone, since ours is measured in the decoder's process."""
        pipeline, (width, height) = self._stock.pipeline, map(int, request["size"].split("x"))
        vae, across, along = pipeline.vae, pipeline.vae_scale_factor_spatial, pipeline.vae_scale_factor_temporal
        shape = 1, vae.config.z_dim, (request["num_frames"] - 1) // along + 1, height // across, width // across
        peak = memory.PeakMemory(self._device)
        peak.reset()
        vae.decode(torch.randn(shape, dtype=vae.dtype, device=self._device))
        return peak.megabytes()

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def _fields(request: Request) -> dict[str, Any]:
    return {key: value for key, value in request.items() if key not in ("fps", "output_format")}
