"""Loads one Diffusers or Transformers component, in the right dtype, and refuses damaged weights.

Both libraries take seconds to import, so that waits until a component is really needed.
"""

import importlib
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import torch

from stagepipe import logs
from stagepipe.errors import StartupError
from stagepipe.stages.base import StageContext

_LIBRARIES = ("diffusers", "transformers")
_SMALL_PARAMETERS = 10**9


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
    def __init__(self, context: StageContext, name: str, recommended: torch.dtype) -> None:
        self._context = context
        self._name = name
        self._recommended = recommended

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._context.model.read_json(f"{self._name}/config.json")

    @property
    def dtype(self) -> torch.dtype:
        if self._context.dtype != "auto":
            named: torch.dtype = getattr(torch, self._context.dtype)
            return named
        if self._context.device.type == "cpu" and self._recommended != torch.float32:
            is_small = sum(self._parameter_counts.values()) < _SMALL_PARAMETERS
            return torch.float32 if is_small else self._recommended
        return self._recommended

    def weight_bytes(self, without: str | None = None) -> int:
        kept = set(getattr(self._class, "_keep_in_fp32_modules", None) or ()) if self._is_diffusers else set()
        itemsize = self.dtype.itemsize
        return sum(
            count * (4 if kept.intersection(name.split(".")) else itemsize)
            for name, count in self._parameter_counts.items()
            if name.split(".")[0] != without
        )

    def load(self, without: str | None = None) -> Any:
        """Cast while loading, which keeps the modules that the library keeps in float32. `without` is dropped."""
        folder = self._context.model.folder / self._name
        _check_weight_files(folder)
        try:
            model, report = self._class.from_pretrained(
                folder, dtype=self.dtype, use_safetensors=True, local_files_only=True, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise StartupError(f"cannot load {folder}: {error}") from None
        unloaded = [name for name, parameter in model.named_parameters() if parameter.is_meta]
        if missing := sorted({*report["missing_keys"], *unloaded}):
            raise StartupError(f"{folder} is missing {len(missing)} weights, among them {', '.join(missing[:3])}")
        if without:
            setattr(model, without, None)
        return model.eval().requires_grad_(False).to(self._context.device)

    @cached_property
    def _class(self) -> Any:
        return component_class(self._context, self._name)

    @property
    def _is_diffusers(self) -> bool:
        return bool(self._class.__module__.startswith("diffusers"))

    @cached_property
    def _parameter_counts(self) -> dict[str, int]:
        cls = self._class
        with torch.device("meta"):
            model = cls.from_config(self.config) if self._is_diffusers else cls(cls.config_class(**self.config))
        return {name: parameter.numel() for name, parameter in model.named_parameters()}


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
