"""Stock LTX-2, Stable Audio 3 and Cosmos 3 behind a request's fields, and checks that the three families share."""

import io

import diffusers
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image

from stagepipe.payload import packing
from stagepipe.stages.replay.decoder import ReplayDecoder
from tests.support.stock import START


class StockOmni:
    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        self.pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype).to(device)
        self.pipeline.set_progress_bar_config(disable=True)

    def clip(self, size, fps=24, extra_params=None, **fields):
        """Frames and samples."""
        width, height = map(int, size.split("x"))
        arguments = dict(extra_params or {})
        arguments["spatio_temporal_guidance_blocks"] = [arguments.pop("stg_block", 28)]
        made = self._call(width=width, height=height, frame_rate=fps, **arguments, **fields)
        return _levels(made.frames[0]), made.audio[0].float().cpu().numpy()

    def sound(self, audio_length=10.0, extra_params=None, **fields):
        return self._call(duration=audio_length, **extra_params or {}, **fields).audios[0]

    def policy(self, image, size, num_frames, extra_params, **fields):
        """Frames and actions. `image` is a file's bytes, and already of that `size`."""
        with Image.open(io.BytesIO(image)) as picture:
            assert size == "{}x{}".format(*picture.size)
            arguments = {"domain_name": "bridge_orig_lerobot", "image": picture.copy()} | extra_params
        fields["use_system_prompt"] = arguments.pop("use_system_prompt", None)
        made = self._call(action=diffusers.CosmosActionCondition("policy", num_frames - 1, **arguments), **fields)
        return _levels(made.video), made.action[0].numpy()

    def _call(self, seed, output_format="npy", **arguments):
        torch.set_num_threads(1)
        return self.pipeline(generator=torch.Generator("cpu").manual_seed(seed), output_type="np", **arguments)


class TappedLtx2Decoder(ReplayDecoder):
    """A clip's sound leaves only as AAC, so for `npy` this reports the samples themselves, as the job's action."""

    stride = 1

    def run(self, job, payload):
        output = super().run(job, payload)
        samples = output.media.audio[:, :: self.stride]
        return replace(output, action=samples) if job.request.output_format == "npy" else output


class TappedLongClipDecoder(TappedLtx2Decoder):
    """All of its samples would pass the limit on an action."""

    stride = 3


def made_by(ours, *keys, low_memory=False, **fields):
    """The decoder's values under these keys, and the job's warnings. Each pool's output must fit its size rule."""
    jobs, chunks = ours.jobs(**fields), []
    jobs[-1].low_memory = low_memory
    for stepped in ours.runner.run(jobs, START):
        if stepped.output is not None:
            if stepped.stage_index == len(jobs) - 1:
                chunks.append(stepped.output)
            else:
                allowed = ours.runner.stages[stepped.stage_index].stage.output_size().bytes_of(jobs[0].request)
                assert packing.lay_out(stepped.output)[0].nbytes <= allowed
    values = (torch.cat([chunk[key] for chunk in chunks], dim=int(key == "media.audio")) for key in keys)
    return *(value.cpu().numpy() for value in values), jobs[0].warnings


def assert_weights_are_foretold(ours):
    """A stand-in's weights are one value, stretched."""
    for stage in ours.stages.values():
        weights = [weight for model in stage.models.models.values() for weight in model.parameters()]
        real = [weight for weight in weights if weight.untyped_storage().nbytes() >= weight.nbytes > weight.itemsize]
        assert stage.weight_bytes() == pytest.approx(sum(weight.nbytes for weight in real), abs=256)
        assert stage.weight_bytes() > 256


def _levels(video):
    return np.round(255 * video).astype(np.uint8)
