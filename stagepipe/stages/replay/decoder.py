"""Runs a pipeline to its end, and turns its output into frames, sound and actions."""

import contextlib
import logging
import math
from typing import Any

import numpy as np
import torch

from stagepipe.errors import PayloadError
from stagepipe.payload.flat import Flat
from stagepipe.payload.types import MOST_ACTION_VALUES, Media, OmniPayload
from stagepipe.protocol.memory import Measure
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion import internals, previews
from stagepipe.stages.diffusion.decoder import DecoderOptions, Tiling
from stagepipe.stages.replay import codec, latents, older_checkpoints
from stagepipe.stages.replay.stage import JobPool, ReplayStage
from stagepipe.stages.replay.tape import PAYLOAD_KEY, tape_of
from stagepipe.stages.replay.turn import ModelCall

logger = logging.getLogger(__name__)

_PICTURES, _SOUNDS = ("frames", "video", "videos", "images"), ("audios", "audio", "sound")
_RATES = ("output_sampling_rate", "sampling_rate", "sample_rate")
_SOUND_BYTES_PER_S = 2 * 48_000 * torch.float32.itemsize
_WINDOW_LATENTS = 128
_IN_WINDOWS = "the VAE ran out of memory, so the sound was decoded in windows, which changes its rounding"


class ReplayDecoder(ReplayStage):
    """Decodes a job's latents."""

    role = owner = "decoder"
    Options = DecoderOptions
    time_share = 0.1

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.tiling = Tiling(context.options.vae_tile, self.checkpoint.ratios[0])
        if "safety_checker" in self.checkpoint.models:
            self.allows_previews = False

    def output_size(self) -> SizeRule:
        """Some pipelines round a clip's length up."""
        fixed = 2**20 + MOST_ACTION_VALUES * torch.float32.itemsize
        is_clip = self.checkpoint.main.modality == "video"
        return SizeRule(
            fixed=fixed, per_pixel=3 * (33 if is_clip else 1), per_pixel_and_frame=3, per_second=_SOUND_BYTES_PER_S
        )

    def memory_measures(self) -> tuple[Measure, ...]:
        return (self.tiling.measure,) if self.checkpoint.main.modality != "audio" else ()

    def pool_for(self, job: Job) -> JobPool:
        return _DecodingPool(self, job)

    def trace(self, job: Job) -> None:
        with self.tiling.one_tile_of(job, self.context.device) as small:
            super().trace(small)

    def publish(self) -> dict[str, Any]:
        if self.checkpoint.vae is None or self.checkpoint.main.modality == "audio":
            return {}
        vae, device = self.models.models[self.checkpoint.vae], self.context.device
        is_clip = any(isinstance(module, torch.nn.Conv3d) for module in vae.modules())

        def decode_stills(stills: torch.Tensor) -> torch.Tensor:
            given = latents.denormalised(vae, stills.unsqueeze(2) if is_clip else stills).to(device, vae.dtype)
            conditions = [given.new_zeros(1)] if vae.config.get("timestep_conditioning") else []
            with internals.decoding(vae, None, 1):
                decoded = [vae.decode(one, *conditions, return_dict=False)[0] for one in given.split(1)]
            pixels = torch.cat(decoded).clamp(-1, 1)  # Some VAEs fail on a batch.
            return pixels[:, :, 0] if is_clip else pixels

        try:
            channels = vae.config.get("z_dim") or vae.config["latent_channels"]
            side = previews.swatch_side(device, self.checkpoint.ratios[0])
            return {previews.COLOUR_MAP: previews.fit_colour_map(channels, side, decode_stills)}
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            logger.info("there will be no previews, since the VAE cannot be asked for its colours: %r", error)
            return {}

    def migrate_checkpoint(self, job: Job, values: Flat, step: int) -> Flat:
        streams = tuple(values.pop(key) for key in older_checkpoints.STREAMS if key in values)
        return values | {"cache.streams": streams} if streams else values

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        if PAYLOAD_KEY not in payload.cache and "streams" in payload.cache:
            output = older_checkpoints.decoded(self, self.pool_for(job), payload.cache["streams"])
        else:
            output = self.begin_turn(self.pool_for(job), tape_of(payload)).advance().result
        pictures, sound, action = (_first_of(output, names) for names in (_PICTURES, _SOUNDS, ("action",)))
        if pictures is None and sound is None and action is None:
            raise PayloadError(f"{self.checkpoint.main.name} cannot be served: it makes no pictures, video or sound")
        if any(getattr(output, "nsfw_content_detected", None) or ()):
            job.warn("the checkpoint's safety checker has blacked the picture out")
        media = Media(frames=None if pictures is None else _frames_of(job, pictures))
        if sound is not None:
            samples = torch.as_tensor(sound[0]).float()
            media.audio, media.sample_rate = samples.view(-1, samples.shape[-1]), self._sample_rate()
        return OmniPayload(media=media, action=None if action is None else torch.as_tensor(action[0]))

    def _sample_rate(self) -> int | None:
        """The model that runs last decides."""
        configs = [self.checkpoint.config(name) for name in sorted(self.models.own, key=self.checkpoint.is_autoencoder)]
        return next((int(config[key]) for config in configs for key in _RATES if config.get(key)), None)


class _DecodingPool(JobPool):
    """Decodes in tiles or windows where the options, or a lack of memory, call for that."""

    def __init__(self, stage: ReplayDecoder, job: Job) -> None:
        super().__init__(stage, job)
        self._checkpoint, self._tiling, self._numerics = stage.checkpoint, stage.tiling, stage.context.numerics

    def compute(self, call: ModelCall, place_in_step: int) -> Any:
        checkpoint = self._checkpoint
        if call.owner != self.owner:
            raise PayloadError(
                f"{checkpoint.main.name} calls {call.label} after it has begun to decode, so this job cannot be split "
                "into pools; ask for a clip that it makes in one piece"
            )
        if call.component != checkpoint.vae:
            return self._models.call(call)
        vae = self._models.models[call.component]
        if checkpoint.main.modality == "audio":
            return self._sound(call, checkpoint.hints.window_reach)
        with self._tiling.applied(vae, self.job) if hasattr(vae, "enable_tiling") else contextlib.nullcontext():
            return self._padded(call, vae)

    def _padded(self, call: ModelCall, vae: Any) -> Any:
        """Padding by reflection fails on a picture, or a last tile, that is a single latent across."""
        given, ratio = call.args[0], self._checkpoint.ratios[0]
        if given.ndim != 5 or vae.config.get("decoder_spatial_padding_mode") != "reflect":
            return self._models.call(call)
        height, width = given.shape[3:]
        stride = vae.tile_sample_stride_width // ratio if vae.use_tiling else max(height, width)
        right, below = (int((side - 1) % stride == 0) for side in (width, height))
        if right or below:
            call.args = torch.nn.functional.pad(given, (0, right, 0, below, 0, 0), mode="replicate"), *call.args[1:]
        return codec.map_tensors(self._models.call(call), lambda pixels: pixels[..., : height * ratio, : width * ratio])

    def _sound(self, call: ModelCall, reach: int | None) -> Any:
        """Such a VAE masks all pairs of latents, which for minutes of sound takes tens of gigabytes."""
        whole, is_exact = call.args[0], self._numerics == "reference"
        count = math.ceil(whole.shape[-1] / _WINDOW_LATENTS)
        if reach is None or count == 1 or (is_exact and not self.job.low_memory):
            return self._models.call(call)
        if is_exact:
            self.job.warn(_IN_WINDOWS)
        pieces = []
        for begin in range(0, whole.shape[-1], _WINDOW_LATENTS):
            first = max(begin - reach, 0)
            call.args = (window := whole[..., first : begin + _WINDOW_LATENTS + reach], *call.args[1:])
            (samples,) = codec.tensors_in(result := self._models.call(call))
            ratio = samples.shape[-1] // window.shape[-1]
            pieces.append(samples[..., (begin - first) * ratio :][..., : _WINDOW_LATENTS * ratio])
        return codec.map_tensors(result, lambda last: torch.cat(pieces, dim=-1))


def _first_of(output: Any, names: tuple[str, ...]) -> Any:
    return next((value for name in names if (value := getattr(output, name, None)) is not None), None)


def _frames_of(job: Job, pictures: Any) -> torch.Tensor:
    """From 0..1 with the channels last, for one prompt or in a batch of one."""
    pixels = torch.as_tensor(pictures if isinstance(pictures, torch.Tensor) else np.asarray(pictures))
    pixels = pixels.reshape(-1, *pixels.shape[-3:])
    if pixels.sum().isnan():
        raise FloatingPointError("the pipeline produced NaN")
    if pixels.max() > 1:
        job.warn("the pipeline made a high dynamic range, which was clipped to 8 bits")
    count, height, width, _ = pixels.shape
    request = job.request
    if (width, height) != (request.width, request.height):
        job.warn(f"size {request.width}x{request.height} was changed to {width}x{height} by the pipeline")
    if count != request.num_frames:
        job.warn(f"num_frames {request.num_frames} was changed to {count} by the pipeline")
    return pixels[..., :3].float().clamp(0, 1).mul_(255).round_().to(torch.uint8)
