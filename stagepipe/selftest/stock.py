"""Puts stock Diffusers behind a request's fields. The self-test, the tests and the benchmarks all compare with it."""

import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stagepipe.protocol.to_worker import PoolSettings
from stagepipe.stages.loading.components import Component, library
from stagepipe.worker.stage_runner import build_stages

_WEIGHTS_SHARE = 0.7
"""Of a card's free memory. The rest is left for activations."""


class StockPipeline:
    """Runs a Wan, FLUX.1, Qwen-Image or Z-Image pipeline. Diffusers offloads it if its weights exceed `room_bytes`."""

    def __init__(
        self,
        folder: str | Path,
        dtype: torch.dtype | Mapping[str, torch.dtype] = torch.float32,
        device: str = "cpu",
        kind: Any = None,
        threads: int = 1,
        room_bytes: float = math.inf,
    ) -> None:
        self._diffusers = library("diffusers")
        self.pipeline = (kind or self._diffusers.DiffusionPipeline).from_pretrained(
            folder, dtype=dtype, use_safetensors=True, local_files_only=True
        )
        self.pipeline.set_progress_bar_config(disable=True)
        self._place(torch.device(device), room_bytes)
        self._threads = threads
        self._scheduler = self.pipeline.scheduler
        self._is_wan = "boundary_ratio" in self.pipeline.config
        self._boundary_ratio = self.pipeline.config.get("boundary_ratio")

    def frames(self, prompt: str, seed: int, size: str, **fields: Any) -> np.ndarray:
        """Returns uint8 (frames, height, width, 3). A picture is one frame."""
        levels: np.ndarray = np.round(255 * self.generate(prompt, seed, size, **fields)).astype(np.uint8)
        return levels

    def generate(
        self,
        prompt: str,
        seed: int,
        size: str,
        flow_shift: float | None = None,
        sampler: str | None = None,
        boundary_ratio: float | None = None,
        **fields: Any,
    ) -> np.ndarray:
        """Returns what the pipeline does, with values from 0 to 1."""
        torch.set_num_threads(self._threads)
        generator = torch.Generator("cpu").manual_seed(seed)
        self.pipeline.scheduler = self._scheduler_for(sampler, flow_shift, generator)
        if self._is_wan:
            ratio = self._boundary_ratio if boundary_ratio is None else boundary_ratio
            self.pipeline.register_to_config(boundary_ratio=ratio)
        width, height = map(int, size.split("x"))
        made = self.pipeline(prompt=prompt, width=width, height=height, generator=generator, output_type="np", **fields)
        pixels: np.ndarray = made.frames[0] if self._is_wan else made.images
        return pixels

    def _place(self, device: torch.device, room_bytes: float) -> None:
        models = [model for model in self.pipeline.components.values() if isinstance(model, torch.nn.Module)]
        sizes = [sum(weight.nbytes for weight in model.parameters()) for model in models]
        if sum(sizes) <= room_bytes:
            self.pipeline.to(device)
        elif max(sizes) <= room_bytes:
            self.pipeline.enable_model_cpu_offload(device=device)
        else:
            self.pipeline.enable_group_offload(device, offload_type="leaf_level")

    def _scheduler_for(self, sampler: str | None, flow_shift: float | None, generator: torch.Generator) -> Any:
        own = self._scheduler
        key = "flow_shift" if "flow_shift" in own.config else "shift"
        shift = flow_shift or own.config[key]
        if sampler is None or not self._is_wan:  # The other pipelines take only Euler steps, from linear sigmas.
            is_dynamic = bool(flow_shift and own.config.get("use_dynamic_shifting"))
            changes: dict[str, object] = {key: shift, "use_dynamic_shifting": False} if flow_shift else {}
            changes |= {"shift_terminal": None} if is_dynamic or sampler else {}
            return type(own).from_config(own.config, **changes) if changes else own
        if sampler == "unipc":
            kind = self._diffusers.UniPCMultistepScheduler
            flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
            return kind.from_config(own.config if isinstance(own, kind) else flow, flow_shift=shift)
        kind = self._diffusers.FlowMatchEulerDiscreteScheduler
        is_linear = sampler == "euler_linear"
        config = own.config if isinstance(own, kind) and not is_linear else {}
        euler = kind.from_config(config, shift=shift, stochastic_sampling=sampler == "euler_stochastic")
        euler.step = functools.partial(euler.step, generator=generator)  # The Wan pipelines pass it none.
        if is_linear:
            euler.set_timesteps = functools.partial(_set_linear_timesteps, euler.set_timesteps)
        return euler


def room_on(device: str) -> float:
    """The bytes of weights that stock may keep on the device."""
    return math.inf if device == "cpu" else _WEIGHTS_SHARE * torch.cuda.mem_get_info(device)[0]


def dtypes_of(pools: Sequence[PoolSettings]) -> dict[str, torch.dtype]:
    """The dtype in which these pools load each of the checkpoint's models in `numerics: reference`."""
    dtypes = {}
    for bound in (bound for pool in pools for bound in build_stages(pool)):
        context = bound.stage.context
        for name in bound.stage.components():
            if name.startswith(("text_encoder", "transformer", "vae", "image_encoder")):
                is_wan = context.model.read_json("model_index.json")["_class_name"].startswith("Wan")
                recommended = torch.float32 if is_wan and name in ("vae", "image_encoder") else torch.bfloat16
                chosen = getattr(context.options, "vae_dtype", None) if name == "vae" else None
                dtypes[name] = Component(context, name, recommended, dtype=chosen).dtype
    return dtypes


def _set_linear_timesteps(set_timesteps: Any, steps: int, device: torch.device) -> None:
    set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), device=device)
