"""Applies torch.compile to a transformer's repeated blocks, for the shapes that were compiled at start-up alone.

Left to itself, torch.compile stalls a job to compile each new shape, and picks its kernels by the shapes that it has
seen before. It also ignores hooks that are added later, as LoRA's are.
"""

import contextlib
import importlib.util
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages.base import StageContext
from stagepipe.stages.options.model_options import gist_of

logger = logging.getLogger(__name__)

Forward = Callable[..., torch.Tensor]
VaryingSizes = Callable[..., Iterable[tuple[torch.Tensor, int]]]
"""From a block's arguments to each tensor and dimension whose size differs between passes over one shape of clip."""

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


class CompiledShapes:
    """Knows which shapes a denoiser runs compiled: those under `compile`, or else on a GPU the default one."""

    def __init__(self, context: StageContext, name: str = "denoiser", obstacle: str | None = None) -> None:
        """Replicas with the same `name` keep in step. `obstacle` says why this model cannot be compiled."""
        listed = context.options.compile
        self._context, self._key = context, f"uncompiled.{name}"
        self._shapes: set[str] = set() if context.is_counting else set(listed or ())
        self._is_by_default = listed is None and context.numerics == "fast" and context.device.type == "cuda"
        self._obstacle = (obstacle or _obstacle(context)) if self._is_by_default else None

    @property
    def may_have_any(self) -> bool:
        return bool(self._shapes) or (self._is_by_default and not self._obstacle)

    def has(self, shape: str) -> bool:
        """If one replica could not compile, none runs compiled, or a job's bytes would depend on where it ran."""
        return shape in self._shapes and self._key not in self._context.published

    def add_default(self, request: ResolvedRequest, compile_it: Callable[[], object]) -> None:
        """`compile_it` takes passes of that shape, which by then counts as compiled."""
        if not self._is_by_default:
            return
        if not self._obstacle:
            self._shapes = {shape_of(request)}
            logger.info("compiling the transformer for %s; `compile: []` turns that off", shape_of(request))
            try:
                compile_it()
                return
            except torch.OutOfMemoryError:
                raise  # That is no fault of the compiler's, and it may pass.
            except Exception as error:  # noqa: BLE001 - the compiler raises every kind
                self._shapes, self._obstacle = set(), gist_of(error)
        logger.warning("this pool runs uncompiled, which is slower: %s", self._obstacle)

    def publish(self) -> dict[str, Any]:
        return {self._key: self._obstacle} if self._obstacle else {}


class CompiledBlocks:
    """Switches a model's blocks between their compiled and their plain form."""

    def __init__(self, blocks: Iterable[Any], varying_sizes: VaryingSizes | None) -> None:
        """Without `varying_sizes` any size may vary, which makes for one graph and somewhat slower kernels."""
        from torch import _dynamo, _inductor  # Slow to import.

        _keep_kernels_on_disk()
        # Each shape takes several of the eight graphs that are allowed by default.
        _dynamo.config.recompile_limit = _dynamo.config.accumulated_recompile_limit
        self._mark_varying = _dynamo.maybe_mark_dynamic
        self._varying_sizes = varying_sizes
        self._is_on = False
        # Otherwise GPU kernels are chosen by timing them, and two replicas may round differently.
        options: dict[str, Any] = {"deterministic": True} if "deterministic" in _inductor.list_options() else {}
        for block in blocks:
            compiled = torch.compile(
                block.forward, fullgraph=bool(varying_sizes), dynamic=not varying_sizes, options=options
            )
            block.forward = partial(self._forward, block.forward, compiled)

    @contextlib.contextmanager
    def in_use(self, may_compile: bool = True) -> Iterator[None]:
        """Unless it `may_compile`, a call that fits none of the graphs so far runs uncompiled."""
        self._is_on = True
        try:
            with torch.compiler.set_stance("eager_on_recompile") if not may_compile else contextlib.nullcontext():
                yield
        finally:
            self._is_on = False

    def _forward(self, eager: Forward, compiled: Forward, *arguments: object, **keywords: object) -> torch.Tensor:
        if not self._is_on:
            return eager(*arguments, **keywords)
        for tensor, dimension in self._varying_sizes(*arguments) if self._varying_sizes else ():
            self._mark_varying(tensor, dimension)
        return compiled(*arguments, **keywords)


def shape_of(request: ResolvedRequest) -> str:
    return f"{request.width}x{request.height}x{request.num_frames}"


def _obstacle(context: StageContext) -> str | None:
    if context.options.fp8_weights:
        return "fp8_weights replaces each layer's weights as it runs"
    if context.ranks.parallel.ulysses > 1:
        return "parallel.ulysses splits the blocks, which are compiled for whole passes"
    return None if has_triton() else "Triton is not installed"


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _keep_kernels_on_disk() -> None:
    """Torch's own folder is a temporary one, which a restart empties. It stays if there is no home to write to."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get(_CACHE_VARIABLE) in (None, default_cache_dir()):  # Merely importing the compiler may set it.
        with contextlib.suppress(OSError, RuntimeError):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stagepipe", "compiled")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.environ[_CACHE_VARIABLE] = str(folder)
