"""Loads one Diffusers or Transformers component, in the right dtype, and refuses damaged weights.

Both libraries take seconds to import, so that waits until a component is really needed.
"""

import importlib
import logging
import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import torch

from stagepipe import logs
from stagepipe.errors import StartupError
from stagepipe.protocol.to_worker import DtypeName
from stagepipe.schema import FieldError
from stagepipe.stages.base import StageContext

logger = logging.getLogger(__name__)

_LIBRARIES = ("diffusers", "transformers")
_SMALL_PARAMETERS = 10**9
_BLOCK = re.compile(r".*?blocks?\.[0-9]+\.")
"""The start of a parameter's name, up to its place in a list of blocks."""

Parts = str | tuple[str, ...]
"""Submodules, by their dotted names."""


def library(name: str) -> Any:
    """Import `diffusers` or `transformers`, logging through us and drawing no progress bars."""
    module = importlib.import_module(name)
    module.utils.logging.disable_progress_bar()
    logs.adopt(name)
    return module


def component_class(context: StageContext, name: str) -> Any:
    """The class that model_index.json names. Code that comes with a checkpoint is never run."""
    match context.model.read_json("model_index.json").get(name):
        case [str(source), str(class_name)] if source in _LIBRARIES and hasattr(library(source), class_name):
            return getattr(library(source), class_name)
        case entry:
            raise StartupError(f"model_index.json: '{name}' must name a Diffusers or Transformers class, got {entry}")


class Component:
    def __init__(
        self,
        context: StageContext,
        name: str,
        recommended: torch.dtype,
        *,
        dtype: DtypeName | None = None,
        fp8: bool = False,
        offload: bool = False,
    ) -> None:
        """`dtype` beats the pool's. `fp8` is for Diffusers' models only."""
        if offload:
            _check_offload(context.device)
        self._context = context
        self._name = name
        self._recommended = recommended
        self._dtype_name = dtype or context.dtype
        self._fp8 = fp8
        self._offload = offload

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._context.model.read_json(f"{self._name}/config.json")

    @property
    def dtype(self) -> torch.dtype:
        if self._dtype_name != "auto":
            named: torch.dtype = getattr(torch, self._dtype_name)
            return named
        if self._context.device.type == "cpu" and self._recommended != torch.float32:
            is_small = sum(self._parameter_counts.values()) < _SMALL_PARAMETERS
            return torch.float32 if is_small else self._recommended
        return self._recommended

    def weight_bytes(self, without: Parts = ()) -> int:
        """The most that is on the device at once."""
        by_block: Counter[str] = Counter()
        dropped = tuple(f"{part}." for part in _each(without))
        for name, count in self._parameter_counts.items():
            if not name.startswith(dropped):
                block = _BLOCK.match(name) if self._offload else None
                by_block[block[0] if block else ""] += count * self._itemsize(name)
        outside_blocks = by_block.pop("", 0)
        return outside_blocks + sum(size for _, size in by_block.most_common(2))  # One runs while the next arrives.

    def load(
        self, without: Parts = (), prepare: Callable[[Any], None] | None = None, stays_on_host: bool = False
    ) -> Any:
        """Cast while loading, which keeps the modules that the library keeps in float32. `without` is dropped.

        `prepare` gets the model while it is on the host, and before offloading wraps its blocks.
        """
        is_counted = self._context.device.type == "meta"
        model = self._without_values() if is_counted else self._read()
        for part in _each(without):
            parent, _, name = part.rpartition(".")
            setattr(model.get_submodule(parent), name, None)
        model.eval().requires_grad_(False)
        if prepare:
            prepare(model)
        if is_counted:
            return model
        if self._fp8:
            model.enable_layerwise_casting(torch.float8_e4m3fn, model.dtype)
        if not self._offload:
            return model if stays_on_host else model.to(self._context.device)
        # Transformers keeps the blocks one level down.
        _offload_blocks(model if self._is_diffusers else model.get_encoder(), self._context.device)
        return model

    def _read(self) -> Any:
        folder = self._context.model.folder / self._name
        _check_weight_files(folder)
        if self._context.device.type == "cpu" and self.dtype == torch.bfloat16 and not cpu_has_bfloat16():
            logger.warning("this CPU emulates bfloat16: '%s' would be several times as fast in float32", self._name)
        try:
            model, report = self._class.from_pretrained(
                folder, dtype=self.dtype, use_safetensors=True, local_files_only=True, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise StartupError(f"cannot load {folder}: {error}") from None
        unloaded = [name for name, parameter in model.named_parameters() if parameter.is_meta]
        if missing := sorted({*report["missing_keys"], *unloaded}):
            raise StartupError(f"{folder} is missing {len(missing)} weights, among them {', '.join(missing[:3])}")
        return model

    def _without_values(self) -> Any:
        """The model on the meta device, in the dtypes that loading gives it. It reads only config files."""
        model = self._skeleton()
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(torch.float32 if self._stays_float32(name) else self.dtype)
        return model

    def _skeleton(self) -> Any:
        cls = self._class
        with torch.device("meta"):
            return cls.from_config(self.config) if self._is_diffusers else cls(cls.config_class(**self.config))

    def _stays_float32(self, parameter: str) -> bool:
        kept = self._class._keep_in_fp32_modules if self._is_diffusers else None
        return not set(kept or ()).isdisjoint(parameter.split("."))

    def _itemsize(self, parameter: str) -> int:
        if not self._is_diffusers:
            return self._loaded_itemsize
        if self._stays_float32(parameter):
            return 4
        # Diffusers casts the layers of the blocks, and leaves the norms.
        is_cast = self._fp8 and parameter.split(".")[0].endswith("blocks") and "norm" not in parameter
        return 1 if is_cast else self._loaded_itemsize

    @cached_property
    def _loaded_itemsize(self) -> int:
        return self.dtype.itemsize

    @cached_property
    def _class(self) -> Any:
        return component_class(self._context, self._name)

    @property
    def _is_diffusers(self) -> bool:
        return bool(self._class.__module__.startswith("diffusers"))

    @cached_property
    def _parameter_counts(self) -> dict[str, int]:
        return {name: parameter.numel() for name, parameter in self._skeleton().named_parameters()}


def _each(parts: Parts) -> tuple[str, ...]:
    return (parts,) if isinstance(parts, str) else parts


def _check_offload(device: torch.device) -> None:
    if device.type == "cpu":
        raise FieldError(("options", "offload"), "keeps weights off a GPU, but this pool runs on the CPU")


def _offload_blocks(model: Any, device: torch.device) -> None:
    """The weights stay in pinned host memory, and each block is copied on a side stream while the one before runs."""
    from diffusers.hooks import apply_group_offloading

    has_streams = device.type == "cuda"
    apply_group_offloading(model, device, num_blocks_per_group=1, use_stream=has_streams, record_stream=has_streams)


def cpu_has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _check_weight_files(folder: Path) -> None:
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise StartupError(f"the weights are missing: {folder} holds no .safetensors file (no other kind is loaded)")
    for path in files:
        try:
            with safetensors.safe_open(path, "pt"):
                pass
        except (OSError, safetensors.SafetensorError) as error:
            raise StartupError(f"{path} is truncated or corrupt ({error}); delete it and download it again") from None
