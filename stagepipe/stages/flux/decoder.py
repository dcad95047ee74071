"""Decodes FLUX.1's latents to a picture."""

from stagepipe.stages.base import StageContext
from stagepipe.stages.diffusion.images import ImageDecoder
from stagepipe.stages.flux.family import read_family


class FluxDecoder(ImageDecoder):
    """Decodes with FLUX.1's VAE."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context, read_family(context.model))
