"""Holds what the text-to-image families share: one latent picture in patches of 2x2, and Euler steps."""

from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from stagepipe.payload.types import Embed, OmniPayload
from stagepipe.protocol.request import ResolvedRequest, Settings
from stagepipe.protocol.rules import ModelRules, SizeRule
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.checkpoint import read_scheduler
from stagepipe.stages.diffusion.decoder import PictureDecoder
from stagepipe.stages.diffusion.denoiser import Denoiser, Denoising, Streams
from stagepipe.stages.diffusion.internals import EULER
from stagepipe.stages.diffusion.solver import NO_RESPACING, Noise, Solver, fixed_shift, linear_sigmas, shift_for
from stagepipe.stages.loading.components import library
from stagepipe.stages.loading.known_checkpoints import with_authors_settings
from stagepipe.stages.model_files import ModelFiles

IMAGE = "image"
"""The one stream."""
PATCH = 2


@dataclass(frozen=True)
class ImageFamily:
    """Holds one image checkpoint's shapes and rules."""

    channels: int
    spatial_ratio: int
    text_width: int
    text_tokens: int
    rules: ModelRules

    def latent_shape(self, request: ResolvedRequest) -> tuple[int, int, int, int]:
        return 1, self.channels, request.height // self.spatial_ratio, request.width // self.spatial_ratio

    @property
    def text_bytes(self) -> int:
        return self.text_tokens * self.text_width * torch.float32.itemsize


def image_rules(model: ModelFiles, spatial_ratio: int, defaults: Settings, **others: Any) -> ModelRules:
    scheduler = read_scheduler(model, EULER)
    # A shift that follows the picture's size has no one value. A request's `flow_shift` takes its place.
    shift = None if scheduler.get("use_dynamic_shifting") else float(scheduler.get("shift", 1.0))
    return ModelRules(
        defaults=with_authors_settings(model, replace(defaults, size="1024x1024", flow_shift=shift)),
        checkpoint_defaults=model.own_defaults(),
        tasks=("text-to-image",),
        side_multiple=spatial_ratio * PATCH,
        takes_lora=True,
        samplers=("euler_linear",),
        optional=("sigmas", "flow_shift", "sampler"),
        **others,
    )


def plain_vae_shape(model: ModelFiles) -> tuple[int, int]:
    """The channels and the spatial ratio of an `AutoencoderKL`."""
    vae = model.read_json("vae/config.json")
    return vae.get("latent_channels", 4), 2 ** (len(vae.get("block_out_channels", (64,))) - 1)


def to_tokens(latents: torch.Tensor) -> torch.Tensor:
    """(1, channels, height, width) to a row for each patch."""
    return torch.nn.functional.pixel_unshuffle(latents, PATCH).flatten(2).transpose(1, 2).contiguous()


def from_tokens(tokens: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    patches = tokens.transpose(1, 2).unflatten(2, (like.shape[2] // PATCH, -1))
    return torch.nn.functional.pixel_shuffle(patches.contiguous(), PATCH)


class ImageDenoiser(Denoiser):
    """Denoises one latent picture. A family gives `predict`."""

    def __init__(self, context: StageContext, family: ImageFamily) -> None:
        super().__init__(context)
        self.family = family

    def rules(self) -> ModelRules:
        return self.family.rules

    def output_size(self) -> SizeRule:
        return SizeRule(per_pixel=self.family.channels * torch.float32.itemsize / self.family.spatial_ratio**2)

    def blank_input(self, job: Job) -> OmniPayload:
        return OmniPayload(embed=Embed(prompt=torch.zeros(1, 2, self.family.text_width, device=self.context.device)))

    def first_latents(self, job: Job, given: OmniPayload, noise: Noise) -> Streams:
        return {IMAGE: noise.draw(self.family.latent_shape(job.request), self.model.dtype)}

    def schedule(self, job: Job) -> dict[str, Any]:
        steps, (_, _, height, width) = job.request.num_inference_steps, self.family.latent_shape(job.request)
        mu = shift_for(height * width // PATCH**2, self.scheduler_config)
        return {"sigmas": linear_sigmas(steps), "mu": mu}

    def solver(self, job: Job, stream: str) -> Solver:
        """The checkpoint's own schedule, unless the request gives sigmas, a shift or the sampler."""
        solvers: dict[str, Solver] = job.scratch.setdefault("solvers", {})
        if stream not in solvers:
            request, config, schedule = job.request, self.scheduler_config, self.schedule(job)
            chosen = dict(NO_RESPACING) if request.sampler else {}
            if request.sigmas:
                chosen, schedule = fixed_shift(1.0), {"sigmas": list(request.sigmas)}
            elif request.flow_shift and config.get("use_dynamic_shifting"):
                chosen = fixed_shift(request.flow_shift)  # The terminal shift goes with the one that follows the size.
            elif request.flow_shift:
                chosen["shift"] = request.flow_shift
            scheduler = getattr(library("diffusers"), EULER).from_config(config, **chosen)
            solvers[stream] = Solver(scheduler, self.count_steps(job), self.context.device, **schedule)
        return solvers[stream]

    def timestep(self, job: Job, index: int) -> torch.Tensor:
        return self.solver(job, IMAGE).timesteps[index].expand(1)

    def still(self, job: Job, latents: Streams) -> torch.Tensor:
        return latents[IMAGE][0]

    def output(self, job: Job, state: Denoising) -> OmniPayload:
        return OmniPayload(latent=state.latents[IMAGE].unsqueeze(2))


class ImageDecoder(PictureDecoder):
    """Decodes with an `AutoencoderKL`, unless a family gives another `decode`."""

    def __init__(self, context: StageContext, family: ImageFamily) -> None:
        super().__init__(context, family.channels, family.spatial_ratio)

    def output_size(self) -> SizeRule:
        return SizeRule(per_pixel=3)

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        vae = self._vae
        restored = latents[:, :, 0].to(vae.dtype) / vae.config.scaling_factor + (vae.config.shift_factor or 0)
        pixels: torch.Tensor = vae.decode(restored, return_dict=False)[0]
        return pixels.unsqueeze(2)
