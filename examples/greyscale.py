"""A stage of your own. It follows the decoder, so `run` is called for each chunk of frames."""

import msgspec
import torch

import stagepipe


class Greyscale(stagepipe.Stage):
    class Options(msgspec.Struct):
        strength: float = 1.0

    def run(self, job, payload):
        colour = payload.media.frames.float()
        grey = colour @ torch.tensor([[0.2126], [0.7152], [0.0722]], device=colour.device)
        payload.media.frames = colour.lerp(grey, self.context.options.strength).round().byte()
        return payload
