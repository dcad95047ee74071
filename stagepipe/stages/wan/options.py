"""Defines the Wan stages' options. Users' configs hold these keys, so none can be renamed or removed."""

from typing import Annotated

from msgspec import Meta, Struct

from stagepipe.protocol.to_worker import Parallel
from stagepipe.schema import FieldError, suggest
from stagepipe.stages.diffusion.decoder import VaeDtype
from stagepipe.stages.options import ulysses
from stagepipe.stages.options.step_cache import StepCache
from stagepipe.stages.wan import internals
from stagepipe.stages.wan.family import ExpertName, WanFamily

_SHAPE = "WIDTHxHEIGHTxFRAMES"
Shape = Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,4}(x[1-9][0-9]{0,4}){2}$", extra={"expected": _SHAPE})]
Shapes = Annotated[list[Shape], Meta(max_length=64, extra={"expected": f"a list of shapes, each {_SHAPE}"})]


class WanEncoderOptions(Struct, frozen=True):
    """Holds the encoder's options."""

    offload: bool = False
    vae_dtype: VaeDtype | None = None


class WanDenoiserOptions(Struct, frozen=True):
    """Holds the denoiser's options."""

    expert: ExpertName | None = None
    """Hold only this one of a model's two experts, and take only its steps."""
    max_loaded_loras: Annotated[int, Meta(ge=0, le=1000)] = 4
    fold_padding: bool | None = None
    """By default only on a CPU: on a GPU the bias that it needs can force a slower attention kernel."""
    step_cache: StepCache | None = None
    compile: Shapes | None = None
    attention_backend: str | None = None
    fp8_weights: bool = False
    offload: bool = False
    swap_experts: bool = False
    """Keep both experts on the host, and only the one at work on the GPU."""

    @property
    def backend_takes_a_bias(self) -> bool:
        """Diffusers drops the bias without a word for some of the others."""
        return self.attention_backend in (None, "native")


def refusal(key: str, problem: str) -> FieldError:
    return FieldError(("options", key), problem)


def check_denoiser_options(options: WanDenoiserOptions, family: WanFamily) -> None:
    if options.expert and options.expert not in family.rules.experts:
        raise refusal("expert", "this model has one transformer, not two experts; leave it out")
    if options.swap_experts and options.offload:
        raise refusal("swap_experts", "cannot be used with offload, which already keeps both experts on the host")
    if options.compile and options.fp8_weights:
        raise refusal("compile", "cannot be used with fp8_weights, which replaces each layer's weights as it runs")
    if (backend := options.attention_backend) is not None:
        if backend.endswith("_hub"):
            raise refusal("attention_backend", f"'{backend}' would download code and run it; install a backend instead")
        known = [name for name in internals.attention_backends() if not name.endswith("_hub")]
        if backend not in known:
            raise refusal("attention_backend", f"there is no '{backend}'; {suggest(backend, known)}")
    if options.fold_padding and not options.backend_takes_a_bias:
        raise refusal("fold_padding", "works only with the attention_backend 'native'")


def check_parallel(parallel: Parallel, options: WanDenoiserOptions, family: WanFamily, heads: int) -> None:
    if parallel.guidance > 1 and family.rules.defaults.guidance_scale is None:
        raise FieldError(("parallel", "guidance"), "this model runs without guidance, so half the ranks would be idle")
    if options.step_cache and options.step_cache.method == "first_block":
        raise refusal("step_cache", "first_block cannot be used with `parallel`: no rank has all that it remembers")
    if parallel.ulysses == 1:
        return
    if heads % parallel.ulysses:
        raise FieldError(("parallel", "ulysses"), f"must divide the model's {heads} heads, got {parallel.ulysses}")
    if options.compile:
        raise refusal("compile", "cannot be used with parallel.ulysses: the blocks are compiled for whole passes")
    if options.offload:
        raise refusal("offload", "cannot be used with parallel.ulysses: each rank would fetch every block")
    if options.attention_backend and not ulysses.supports(options.attention_backend):
        raise refusal("attention_backend", f"Diffusers cannot use '{options.attention_backend}' with parallel.ulysses")


def compiled_latent_sizes(options: WanDenoiserOptions, family: WanFamily) -> dict[tuple[int, ...], str]:
    """The frames, height and width of the latents, for each shape under `compile`."""
    sizes: dict[tuple[int, ...], str] = {}
    side, step, ratio = family.rules.side_multiple, family.temporal_ratio, family.spatial_ratio
    for shape in options.compile or ():
        width, height, frames = map(int, shape.split("x"))
        if width % side or height % side or (frames - 1) % step:
            raise refusal("compile", f"no job is {shape}: sides are multiples of {side}, and lengths are {step}k+1")
        sizes[(frames - 1) // step + 1, height // ratio, width // ratio] = shape
    return sizes
