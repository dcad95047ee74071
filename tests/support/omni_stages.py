"""Models with no weights that make only sound, only pictures, or clips with sound and actions; and a rewriter's kin."""

import os
from pathlib import Path

import torch

from stagepipe import OmniPayload
from stagepipe.payload.types import Media
from stagepipe.protocol.request import Settings
from stagepipe.protocol.rules import Argument, ModelRules
from stagepipe.stages.diffusion.encoder import PromptEncoder
from stagepipe.stages.extra import rewriter, synthetic
from tests.support.stages import SyntheticDenoiser, _steerable

RATE = 24000


def tone(request):
    times = torch.arange(round(RATE * request.duration_s)) / RATE
    return 0.5 * torch.sin(2 * torch.pi * (200 + request.seed % 100) * times).expand(2, -1)


class SoundDenoiser(SyntheticDenoiser):
    def rules(self):
        defaults = Settings(audio_length=0.5, num_inference_steps=4)
        return ModelRules(defaults=defaults, tasks=("text-to-audio",), max_audio_length=10)


class SoundDecoder(synthetic.SyntheticDecoder):
    def run(self, job, payload):
        return OmniPayload(media=Media(audio=tone(job.request), sample_rate=RATE))


class PictureDenoiser(SyntheticDenoiser):
    def rules(self):
        return ModelRules(
            defaults=Settings(size="32x32", num_inference_steps=4, true_cfg_scale=4), tasks=("text-to-image",)
        )


class RobotDenoiser(SyntheticDenoiser):
    def rules(self):
        defaults = Settings(size="32x32", num_frames=9, fps=8, num_inference_steps=4)
        arguments = {"joints": Argument(2, minimum=1, maximum=8)}
        return ModelRules(defaults=defaults, tasks=("text-to-video",), makes_sound=True, arguments=arguments)


class RobotDecoder(synthetic.SyntheticDecoder):
    def run(self, job, payload):
        output = super().run(job, payload)
        output.media.audio, output.media.sample_rate = tone(job.request), RATE
        output.action = torch.full((3, job.request.arguments["joints"]), float(job.request.seed % 100))
        return output


class _CachingEncoder(PromptEncoder):
    def embedding_bytes(self):
        return 32

    def encode(self, job, field, text):
        return torch.frombuffer(bytearray(synthetic._hash(text)), dtype=torch.uint8)


CachingEncoder = _steerable(_CachingEncoder, "encoder")


class Rewriter(_steerable(rewriter.Rewriter, "rewriter")):
    """Logs how many tokens its model is really given, at each call."""

    def load(self):
        super().load()
        self._model._model.register_forward_pre_hook(self._log, with_kwargs=True)

    def _log(self, module, arguments, keywords):
        with (Path(os.environ["STAGEPIPE_TEST_FOLDER"]) / "tokens").open("a") as log:
            log.write(f"{os.getpid()} {keywords['input_ids'].shape[1]}\n")
