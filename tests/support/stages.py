"""Stages for tests. The steerable ones log each step and act out faults that a test has planted as files."""

import subprocess
from typing import ClassVar

import msgspec
import torch

from stagepipe import Argument, OmniPayload, Stage
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.extra import interpolator, synthetic
from stagepipe.stages.lean_vae import layers
from stagepipe.stages.wan import decoder, denoiser, encoder
from tests.support.synthetic_stages import SyntheticDecoder, SyntheticDenoiser, _act, _folder, _read, _steerable
from tests.support.synthetic_stages import SyntheticEncoder as SyntheticEncoder

Interpolator = _steerable(interpolator.Interpolator, "interpolator")
WanEncoder = _steerable(encoder.WanEncoder, "encoder")
WanDenoiser = _steerable(denoiser.WanDenoiser, "denoiser")


class DenoiserThatTakesImages(SyntheticDenoiser):
    def rules(self):
        return msgspec.structs.replace(
            super().rules(), tasks=("text-to-video", "image-to-video", "text-to-image", "image-to-image")
        )


class DenoiserWithAnotherState(SyntheticDenoiser):
    """An older checkpoint would load without an error, and give a wrong count."""

    class State(synthetic.SyntheticState):
        steps_taken: int = 0

    def start(self, job, payload):
        return self.State(super().start(job, payload).latent)

    def step(self, job, state, index):
        job.warnings += ["the count is wrong"] * (state.steps_taken != index)
        state.steps_taken += 1
        return super().step(job, state, index)


class StreamingDecoder(SyntheticDecoder):
    """It gives a frame at a time."""

    streams = True

    def count_steps(self, job):
        return job.request.num_frames

    def step(self, job, state, index):
        output = super().step(job, state, index)
        output.media.frames = output.media.frames[index : index + 1]
        return output


class WanDecoder(_steerable(decoder.WanDecoder, "decoder")):
    """While `fault.vae` exists, the real VAE runs out of memory midway on inputs wider than the number in it."""

    def load(self):
        super().load()
        plain = layers.attended  # The lean decoder calls no module that could have a hook.
        layers.attended = lambda block, frame: self._limit_width(frame.shape[2]) or plain(block, frame)

    def start(self, job, payload):
        assert not any(entry is not None for entry in getattr(self._vae, "_feat_map", [])), "a feature cache was left"
        return super().start(job, payload)

    def _limit_width(self, width):
        if (widest := _read(_folder() / "fault.vae")) and width > int(widest):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB")


class Invert(Stage):
    def output_size(self):
        return SizeRule(per_pixel=12)

    def run(self, job, payload):
        with (_folder() / "steps").open("a") as log:
            log.write(f"invert {job.id} {payload.meta.chunk_index}\n")
        _act(_folder() / f"fault.invert.{job.request.seed}.{payload.meta.chunk_index}")
        payload.media.frames = 255 - payload.media.frames
        return payload


class Marked(OmniPayload):
    mark: torch.Tensor | None = None


class Marker(Stage):
    def run(self, job, payload):
        return Marked(latent=payload.latent, mark=torch.ones(2))


class Report(synthetic.SyntheticDecoder):
    """Tells the client, in a warning, what settings its worker was given."""

    class Options(synthetic.SyntheticOptions):
        word: str = ""
        number: float = 0.0
        flag: bool = False

    def run(self, job, payload):
        context, options = self.context, self.context.options
        seen = {
            "threads": torch.get_num_threads(),
            "device": str(context.device),
            "dtype": context.dtype,
            "numerics": context.numerics,
            "options": [options.word, options.number, options.flag],
        }
        job.warnings.append(msgspec.json.encode(seen).decode())
        return super().run(job, payload)


class Tint(Stage):
    arguments: ClassVar = {"tint": False, "red": Argument(255, maximum=255)}
    only_if = "tint"

    def run(self, job, payload):
        payload.media.frames = payload.media.frames.index_fill(3, torch.tensor([0]), job.request.arguments["red"])
        return payload


class DecoderWithAChild(synthetic.SyntheticDecoder):
    def load(self):
        self.child = subprocess.Popen(["sleep", "1000"])
