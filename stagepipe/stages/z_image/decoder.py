"""Decodes Z-Image's latents to a picture."""

from stagepipe.stages.base import StageContext
from stagepipe.stages.diffusion.images import ImageDecoder
from stagepipe.stages.z_image.family import read_family


class ZImageDecoder(ImageDecoder):
    """Decodes with Z-Image's VAE."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context, read_family(context.model))
