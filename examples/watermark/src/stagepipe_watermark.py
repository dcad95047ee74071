"""A watermark in two stages. They follow the decoder, so `run` is called for each chunk of frames."""

import msgspec
import numpy as np
import torch
from PIL import Image, ImageDraw

import stagepipe


class Stencilled(stagepipe.OmniPayload, kw_only=True):
    stencil: torch.Tensor  # uint8, (height, width): 255 where there is ink.


class Lettering(stagepipe.Stage):
    class Options(msgspec.Struct):
        text: str = "generated"

    def run(self, job, payload):
        _, height, width, _ = payload.media.frames.shape  # A model may make another size than was asked for.
        page = Image.new("L", size := (width, height))
        ImageDraw.Draw(page).text(size, self.context.options.text, fill=255, anchor="rd", font_size=8 + height // 16)
        return Stencilled(media=payload.media, action=payload.action, stencil=torch.from_numpy(np.array(page)))


class Stamp(stagepipe.Stage):
    Input = Stencilled

    class Options(msgspec.Struct):
        opacity: float = 0.5

    def run(self, job, payload):
        ink = (payload.stencil[..., None] / 255 * self.context.options.opacity).clamp(0, 1)
        frames = payload.media.frames.float()
        payload.media.frames = (frames + ink * (255 - frames)).round().byte()
        return stagepipe.OmniPayload(media=payload.media, action=payload.action)
