"""Loads one Diffusers or Transformers component, in the right dtype, and refuses damaged weights.

Both libraries take seconds to import, so that waits until a component is really needed.
"""

import importlib
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from stagepipe import logs
from stagepipe.config import models
from stagepipe.errors import StartupError
from stagepipe.protocol.to_worker import DtypeName
from stagepipe.schema import FieldError
from stagepipe.stages.base import StageContext
from stagepipe.stages.loading import fp8_products, weight_files
from stagepipe.stages.loading.key_names import refuse_extra_keys
from stagepipe.stages.loading.matching import SCALE_SUFFIXES, MatchedWeights
from stagepipe.stages.loading.quantized import QuantizedLayer

logger = logging.getLogger(__name__)

_LIBRARIES = ("diffusers", "transformers")
_USUAL_CLASSES = (["diffusers", "ModelMixin"], ["transformers", "PreTrainedModel"])
_SMALL_PARAMETERS = 10**9
_BLOCK = re.compile(r".*?(blocks?|layers?)\.[0-9]+\.")
"""The start of a parameter's name, up to its place in a list of blocks."""

Parts = str | tuple[str, ...]
"""Submodules, by their dotted names."""


def library(name: str) -> Any:
    """Import `diffusers` or `transformers`, logging through us and drawing no progress bars."""
    module = importlib.import_module(name)
    module.utils.logging.disable_progress_bar()
    logs.adopt(name)
    return module


def import_model_classes(model: str, revision: str | None) -> None:
    """Imports the classes that model_index.json names, so that forked workers find them ready. It uses no network."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(model)
    if not folder.is_absolute():
        cached = (try_to_load_from_cache(model, name, revision=revision) for name in models.INDEXES)
        folder = next((Path(index).parent for index in cached if isinstance(index, str)), folder)
    entries = models.read_index(folder).values() if folder.is_absolute() else _USUAL_CLASSES
    for entry in entries:
        match entry:
            case str(pipeline) if pipeline.endswith("Pipeline") and "stagepipe.stages.replay" in sys.modules:
                with logs.muted():
                    importlib.import_module("diffusers.pipelines.auto_pipeline")
                getattr(library("diffusers"), pipeline, None)
            case [str(source), str(class_name)] if source in _LIBRARIES:
                getattr(importlib.import_module(source), class_name, None)


def component_class(context: StageContext, name: str) -> Any:
    """The class that model_index.json names. Code that comes with a checkpoint is never run."""
    match context.model.read_json("model_index.json").get(name):
        case [str(source), str(class_name)] if source in _LIBRARIES and hasattr(library(source), class_name):
            return getattr(library(source), class_name)
        # Any other source is the name of a package among Diffusers' pipelines.
        case [str(source), str(class_name)] if hasattr(
            getattr(library("diffusers").pipelines, source, None), class_name
        ):
            return getattr(getattr(library("diffusers").pipelines, source), class_name)
        case entry:
            raise StartupError(f"model_index.json: '{name}' must name a Diffusers or Transformers class, got {entry}")


class Component:
    """Stands for one model of a checkpoint, which it can size before it loads it."""

    def __init__(
        self,
        context: StageContext,
        name: str,
        recommended: torch.dtype,
        *,
        dtype: DtypeName | None = None,
        fp8: bool = False,
        fp8_matmul: bool = False,
        offload: bool = False,
    ) -> None:
        """`dtype` beats the pool's. `fp8` and `fp8_matmul` are for Diffusers' models only."""
        if offload:
            _check_offload(context.device)
        self._context = context
        self._name = name
        self._recommended = recommended
        self._dtype_name = dtype or context.dtype
        self._fp8 = fp8
        self._fp8_matmul = fp8_matmul
        self._offload = offload
        self._sizes: dict[Parts, dict[str, int]] = {}

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._context.model.read_json(f"{self._name}/config.json")

    @cached_property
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
        if without not in self._sizes:
            self._sizes[without] = self._resident_bytes(without)
        for name, size in self._sizes[without].items():
            block = _BLOCK.match(name) if self._offload else None
            by_block[block[0] if block else ""] += size
        outside_blocks = by_block.pop("", 0)
        return outside_blocks + sum(size for _, size in by_block.most_common(2))  # One runs while the next arrives.

    def load(
        self, without: Parts = (), prepare: Callable[[Any], None] | None = None, stays_on_host: bool = False
    ) -> Any:
        """Cast while loading, which keeps the modules that the library keeps in float32. `without` is dropped.

        `prepare` gets the model while it is on the host, and before offloading wraps its blocks.
        """
        is_counted = self._context.device.type == "meta"
        model = self.without_values(without) if is_counted else self._read(without)
        for part in _each(without):
            parent, _, name = part.rpartition(".")
            setattr(model.get_submodule(parent), name, None)
        model.eval().requires_grad_(False)
        if prepare:
            prepare(model)
        if is_counted:
            return model
        if self._fp8_matmul:
            fp8_products.convert(model, self._context.device)
        if self._fp8:
            model.enable_layerwise_casting(torch.float8_e4m3fn, model.dtype, skip_modules_classes=(QuantizedLayer,))
        if not self._offload:
            return model if stays_on_host else model.to(self._context.device)
        _offload_blocks(model, self._context.device)
        return model

    @torch.inference_mode(False)  # A model may be loaded during a step, and the reading threads are not in that mode.
    def _read(self, without: Parts) -> Any:
        if self._context.device.type == "cpu" and self.dtype == torch.bfloat16 and not cpu_has_bfloat16():
            logger.warning("this CPU emulates bfloat16: '%s' would be several times as fast in float32", self._name)
        if weights := self._matched_weights():
            from accelerate import init_empty_weights

            # Buffers that no file holds, such as rotary tables, are made for real.
            with init_empty_weights(include_buffers=False), _default_dtype(self.dtype):
                model = self._construct()
            weights.fill(model, self._dtype_of, _starts(without), values=True)
            return model
        folder = self._context.model.folder / self._name
        try:
            with _shards_on_threads() if self._is_diffusers else nullcontext():
                model, report = self._class.from_pretrained(
                    folder, dtype=self.dtype, use_safetensors=True, local_files_only=True, output_loading_info=True
                )
        except (OSError, ValueError, RuntimeError) as error:
            raise StartupError(f"cannot load {folder}: {error}") from None
        unloaded = [name for name, parameter in model.named_parameters() if parameter.is_meta]
        if missing := sorted({*report["missing_keys"], *unloaded}):
            raise StartupError(f"{folder} is missing {len(missing)} weights, among them {', '.join(missing[:3])}")
        refuse_extra_keys(report["unexpected_keys"], model, folder)
        return model

    def _matched_weights(self, may_be_absent: bool = False) -> MatchedWeights | None:
        """None for a folder that the library reads well by itself. It would drop fp8's scales, and expand fp8."""
        if file := self._context.model.weights_file(self._name):
            return MatchedWeights(self._skeleton(), weight_files.tensors_in(file), file)
        folder = self._context.model.folder / self._name
        try:
            files = weight_files.files_in(folder)
            tensors = weight_files.tensors_in(*files)
        except StartupError:
            if may_be_absent:
                return None
            raise
        is_fp8 = any(one.dtype in weight_files.FP8 or key.endswith(SCALE_SUFFIXES) for key, one in tensors.items())
        if self.config.get("quantization_config") or (weight_files.has_usual_names(files) and not is_fp8):
            return None
        return MatchedWeights(self._skeleton(), tensors, folder)

    def without_values(self, without: Parts = ()) -> Any:
        """The model on the meta device, in the dtypes that loading gives it. It reads only configs and headers."""
        model = self._skeleton()
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(self._dtype_of(name))
        if weights := self._matched_weights(may_be_absent=True):
            weights.fill(model, self._dtype_of, _starts(without), values=False)
        return model

    def _skeleton(self) -> Any:
        """Torch's context misses `linspace` if its first use was in Transformers' loader, which replaces that."""
        with torch.device("meta"):
            return torch.nn.Module.to(self._construct(), "meta")

    def _construct(self) -> Any:
        cls = self._class
        return cls.from_config(self.config) if self._is_diffusers else cls(cls.config_class(**self.config))

    def _dtype_of(self, parameter: str) -> torch.dtype:
        return torch.float32 if self._stays_float32(parameter) else self.dtype

    def _stays_float32(self, parameter: str) -> bool:
        """Transformers keeps its listed modules in float32 only to save them from float16's overflow."""
        kept = self._class._keep_in_fp32_modules if self._is_diffusers or self.dtype == torch.float16 else None
        return not set(kept or ()).isdisjoint(parameter.split("."))

    def _resident_bytes(self, without: Parts) -> dict[str, int]:
        model, sizes = self.without_values(without), {}
        for name, parameter in model.named_parameters():
            layer = model.get_submodule(name.rpartition(".")[0])
            if isinstance(layer, QuantizedLayer):
                scale = layer.weight_scale if parameter is layer.weight else None
                sizes[name] = parameter.nbytes + (0 if scale is None else scale.nbytes)
            elif self._fp8_matmul and fp8_products.suits(layer, name.rpartition(".")[0]) and parameter is layer.weight:
                sizes[name] = parameter.numel() + torch.float32.itemsize * len(parameter)
            else:
                sizes[name] = parameter.numel() if self._is_cast_to_fp8(name) else parameter.nbytes
        return {name: size for name, size in sizes.items() if not name.startswith(_starts(without))}

    def _is_cast_to_fp8(self, parameter: str) -> bool:
        """Diffusers casts the layers of the blocks, and leaves the norms."""
        is_in_block = parameter.split(".")[0].endswith("blocks") and "norm" not in parameter
        return self._fp8 and is_in_block and not self._stays_float32(parameter)

    @cached_property
    def _class(self) -> Any:
        return component_class(self._context, self._name)

    @property
    def _is_diffusers(self) -> bool:
        return hasattr(self._class, "from_config")

    @cached_property
    def _parameter_counts(self) -> dict[str, int]:
        return {name: parameter.numel() for name, parameter in self._skeleton().named_parameters()}


def _each(parts: Parts) -> tuple[str, ...]:
    return (parts,) if isinstance(parts, str) else parts


def _starts(parts: Parts) -> tuple[str, ...]:
    return tuple(f"{part}." for part in _each(parts))


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Both libraries build a model under its dtype, which its buffers then have."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def _shards_on_threads() -> Iterator[None]:
    """Transformers does so by itself. Diffusers reads its variable only on import, so setting that is too late."""
    loader = importlib.import_module("diffusers.models.modeling_utils")
    before = loader.HF_ENABLE_PARALLEL_LOADING
    vars(loader)["HF_ENABLE_PARALLEL_LOADING"] = before or "HF_ENABLE_PARALLEL_LOADING" not in os.environ
    try:
        yield
    finally:
        vars(loader)["HF_ENABLE_PARALLEL_LOADING"] = before


def _check_offload(device: torch.device) -> None:
    if device.type == "cpu":
        raise FieldError(("options", "offload"), "keeps weights off a GPU, but this pool runs on the CPU")


def _offload_blocks(model: Any, device: torch.device) -> None:
    """The weights stay in pinned host memory, and each block is copied on a side stream while the one before runs."""
    from diffusers.hooks import apply_group_offloading

    has_streams = device.type == "cuda"
    if any(isinstance(child, torch.nn.ModuleList) for child in model.children()):
        apply_group_offloading(model, device, num_blocks_per_group=1, use_stream=has_streams, record_stream=has_streams)
        return
    # Diffusers looks for blocks one level down only, and Transformers keeps them deeper.
    for child in model.children():
        if any(isinstance(module, torch.nn.ModuleList) for module in child.modules()):
            _offload_blocks(child, device)
        else:
            child.to(device)
    for tensor in (*model.parameters(recurse=False), *model.buffers(recurse=False)):
        tensor.data = tensor.data.to(device)


def cpu_has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
