"""Defines the Wan stages' options. Users' configs hold these keys, so none can be renamed or removed."""

from typing import Annotated

from msgspec import Meta, Struct

from stagepipe.protocol.to_worker import Parallel
from stagepipe.schema import FieldError
from stagepipe.stages.diffusion.decoder import VaeDtype
from stagepipe.stages.options import model_options
from stagepipe.stages.options.model_options import ModelOptions, refusal
from stagepipe.stages.wan.family import ExpertName, WanFamily

Share = Annotated[float, Meta(ge=0, le=1)]
Interval = Annotated[list[Share], Meta(min_length=2, max_length=2, extra={"expected": "[BEGIN, END], from 0 to 1"})]


class WanEncoderOptions(Struct, frozen=True):
    """Holds the encoder's options."""

    offload: bool = False
    vae_dtype: VaeDtype | None = None


class WanDenoiserOptions(ModelOptions, frozen=True):
    """Holds the denoiser's options."""

    expert: ExpertName | None = None
    """Hold only this one of a model's two experts, and take only its steps."""
    fold_padding: bool | None = None
    """By default only on a CPU: on a GPU the bias that it needs can force a slower attention kernel."""
    swap_experts: bool = False
    """Keep both experts on the host, and only the one at work on the GPU."""
    guidance_interval: Interval | None = None
    """The shares of a job's steps at which guidance begins and ends."""
    guidance_reuse: Share | None = None
    """The share of a job's steps from which the last negative pass's effect is reused."""

    @property
    def backend_takes_a_bias(self) -> bool:
        """Diffusers drops the bias without a word for some of the others."""
        return self.attention_backend in (None, "native")


def check_denoiser_options(options: WanDenoiserOptions, family: WanFamily) -> None:
    if options.expert and options.expert not in family.rules.experts:
        raise refusal("expert", "this model has one transformer, not two experts; leave it out")
    if options.swap_experts and options.offload:
        raise refusal("swap_experts", "cannot be used with offload, which already keeps both experts on the host")
    if options.swap_experts and options.fp8_matmul:
        raise refusal("swap_experts", "cannot be used with fp8_matmul: torchao's weights must stay on the GPU")
    if (interval := options.guidance_interval) and interval[0] >= interval[1]:
        raise refusal("guidance_interval", f"must begin before it ends, got {interval}")
    for key in ("guidance_interval", "guidance_reuse"):
        if getattr(options, key) is not None and family.rules.defaults.guidance_scale is None:
            raise refusal(key, "this model runs without guidance; leave it out")
    for shape in options.compile or ():
        width, height, frames = map(int, shape.split("x"))
        side, step = family.rules.side_multiple, family.temporal_ratio
        if width % side or height % side or (frames - 1) % step:
            raise refusal("compile", f"no job is {shape}: sides are multiples of {side}, and lengths are {step}k+1")
    if options.fold_padding and not options.backend_takes_a_bias:
        raise refusal("fold_padding", "works only with the attention_backend 'native'")


def check_parallel(parallel: Parallel, family: WanFamily, heads: int) -> None:
    if parallel.guidance > 1 and family.rules.defaults.guidance_scale is None:
        raise FieldError(("parallel", "guidance"), "this model runs without guidance, so half the ranks would be idle")
    model_options.check_heads(parallel, heads)
