"""Defines the options that act on any denoising model. Users' configs hold these keys, so none can be renamed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from msgspec import Meta, Struct

from stagepipe.protocol.to_worker import Parallel
from stagepipe.schema import FieldError, suggest
from stagepipe.stages.loading.components import library
from stagepipe.stages.options import ulysses
from stagepipe.stages.options.step_cache import StepCache

_SHAPE = "WIDTHxHEIGHTxFRAMES"
Shape = Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,4}(x[1-9][0-9]{0,4}){2}$", extra={"expected": _SHAPE})]
Shapes = Annotated[list[Shape], Meta(max_length=64, extra={"expected": f"a list of shapes, each {_SHAPE}"})]

_UNUSABLE = (RuntimeError, ValueError, TypeError, AssertionError, AttributeError, LookupError, ImportError, OSError)


class ModelOptions(Struct, frozen=True):
    """Holds the options of every denoiser."""

    max_loaded_loras: Annotated[int, Meta(ge=0, le=1000)] = 4
    step_cache: StepCache | None = None
    compile: Shapes | None = None
    attention_backend: str | None = None
    fp8_weights: bool = False
    offload: bool = False
    fp8_matmul: bool = False


def refusal(key: str, problem: str) -> FieldError:
    return FieldError(("options", key), problem)


@contextmanager
def refusing(key: str, problem: str) -> Iterator[None]:
    """Blames an error on the option."""
    try:
        yield
    except _UNUSABLE as error:
        raise refusal(key, f"{problem}: {gist_of(error)}") from None


def gist_of(error: Exception) -> str:
    """torch.compile follows its first paragraph with advice for its own developers."""
    return " ".join(str(error).strip().partition("\n\n")[0].split())[:500] or type(error).__name__


def check(options: ModelOptions, parallel: Parallel) -> None:
    if options.compile and options.fp8_weights:
        raise refusal("compile", "cannot be used with fp8_weights, which replaces each layer's weights as it runs")
    if options.fp8_matmul and options.fp8_weights:
        raise refusal("fp8_matmul", "cannot be used with fp8_weights; it stores the weights in fp8 by itself")
    if options.fp8_matmul and options.offload:
        raise refusal("fp8_matmul", "cannot be used with offload: torchao's weights must stay on the GPU")
    if (backend := options.attention_backend) is not None:
        from diffusers.models.attention_dispatch import AttentionBackendName

        if backend.endswith("_hub"):
            raise refusal("attention_backend", f"'{backend}' would download code and run it; install a backend instead")
        known = [name.value for name in AttentionBackendName if not name.value.endswith("_hub")]
        if backend not in known:
            raise refusal("attention_backend", f"there is no '{backend}'; {suggest(backend, known)}")
    if parallel.ranks > 1 and options.step_cache and options.step_cache.method == "first_block":
        raise refusal("step_cache", "first_block cannot be used with `parallel`: no rank has all that it remembers")
    if parallel.ulysses == 1:
        return
    if options.compile:
        raise refusal("compile", "cannot be used with parallel.ulysses: the blocks are compiled for whole passes")
    if options.offload:
        raise refusal("offload", "cannot be used with parallel.ulysses: each rank would fetch every block")
    if backend and not ulysses.supports(backend):
        raise refusal("attention_backend", f"Diffusers cannot use '{backend}' with parallel.ulysses")


def check_heads(parallel: Parallel, heads: int) -> None:
    if heads % parallel.ulysses:
        raise FieldError(("parallel", "ulysses"), f"must divide the model's {heads} heads, got {parallel.ulysses}")


def enable_first_block_cache(model: Any, threshold: float) -> None:
    model.enable_cache(library("diffusers").FirstBlockCacheConfig(threshold))
