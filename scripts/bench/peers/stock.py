"""Stock Diffusers, with the checkpoint, device, dtypes and threads that a config gives our workers."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from scripts.bench.comparing import timed
from scripts.bench.remote import Remote, remote
from stagepipe.config.plan import Plan
from stagepipe.stages.components import Component
from stagepipe.worker import memory
from stagepipe.worker.chain import build_links

_COMPONENTS = (("text_encoder", torch.bfloat16), ("transformer", torch.bfloat16), ("vae", torch.float32))
"""In the order of the pools, each with the dtype that Wan's authors recommend."""

Request = Mapping[str, Any]


def stock_like(plan: Plan) -> AbstractContextManager[Remote]:
    return remote(
        StockPipeline, plan.pools[0].settings.model, plan.pools[0].devices[0], dtypes_of(plan), threads_of(plan)
    )


def dtypes_of(plan: Plan) -> dict[str, torch.dtype]:
    return {
        name: Component(build_links(pool.settings)[0].stage.context, name, recommended).dtype
        for pool, (name, recommended) in zip(plan.pools, _COMPONENTS, strict=True)
    }


def threads_of(plan: Plan) -> int:
    return max(pool.settings.threads for pool in plan.pools)


class StockPipeline:
    """Requests have the fields of ours."""

    def __init__(self, folder: str, device: str, dtypes: dict[str, torch.dtype], threads: int) -> None:
        import diffusers

        torch.set_num_threads(threads)
        self._device = torch.device(device)
        self._pipeline = diffusers.WanPipeline.from_pretrained(folder, dtype=dtypes).to(device)
        self._pipeline.set_progress_bar_config(disable=True)

    def seconds(self, request: Request, count: int = 1) -> float:
        """The pipeline ends by copying the frames to the host, so a GPU has finished by then."""
        return timed(lambda: [self._generate(request) for _ in range(count)])

    def frames(self, request: Request) -> np.ndarray:
        return np.round(255 * self._generate(request)).astype(np.uint8)

    @torch.no_grad()
    def decoding_peak_mb(self, request: Request) -> float:
        """Of the VAE alone, since ours is measured in the decoder's process."""
        vae, (width, height) = self._pipeline.vae, _sides(request)
        across, along = self._pipeline.vae_scale_factor_spatial, self._pipeline.vae_scale_factor_temporal
        shape = 1, vae.config.z_dim, (request["num_frames"] - 1) // along + 1, height // across, width // across
        peak = memory.PeakMemory(self._device)
        peak.reset()
        vae.decode(torch.randn(shape, dtype=vae.dtype, device=self._device))
        return peak.megabytes()

    def _generate(self, request: Request) -> np.ndarray:
        width, height = _sides(request)
        fields = {key: value for key, value in request.items() if key not in ("size", "seed", "fps", "output_format")}
        generator = torch.Generator("cpu").manual_seed(request["seed"])
        return self._pipeline(width=width, height=height, generator=generator, **fields).frames[0]


def _sides(request: Request) -> tuple[int, int]:
    width, height = request["size"].split("x")
    return int(width), int(height)
