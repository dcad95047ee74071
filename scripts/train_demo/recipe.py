"""The four phases of training, and the loss of each."""

from collections.abc import Callable
from functools import cached_property
from random import Random
from typing import NamedTuple

import torch
from diffusers import WanPipeline
from torch import Tensor

from scripts.train_demo import fast_text, fast_vae
from scripts.train_demo.optimiser import Optimiser
from scripts.train_demo.scenes import FRAMES, SIDE, Scene, draw, latents_near

# (clips, frames, pixels a side). On small crops alone the VAE stalls at 25 dB.
VAE_BATCHES = [(6, 5, 32), (1, 17, 64), (2, 17, 32), (2, 9, 48)]
KL_WEIGHT = 0.004  # 0.02 kills most channels.
TRANSFORMER_BATCH = 16
SIGMA_SHIFT = 2.5


class Phase(NamedTuple):
    name: str
    steps: int
    run: Callable[[int, Random], Tensor | None]
    """Takes the step's number, and returns a loss if there is an optimiser."""
    optimiser: Optimiser | None = None


class Recipe:
    def __init__(self, pipeline: WanPipeline, scale: float, seed: int) -> None:
        def scaled(count: int) -> int:
            return max(1, round(count * scale))

        self.pipeline = pipeline
        vae, denoiser = pipeline.vae, [pipeline.transformer, pipeline.text_encoder]
        rng = Random(seed)
        self.scenes = [Scene.random(rng) for _ in range(scaled(8000))]
        self.latents = torch.zeros(len(self.scenes), FRAMES // 4 + 1, SIDE // 8, SIDE // 8, vae.config.z_dim)
        self.phases = [
            Phase("vae", scaled(6000), self.vae_loss, Optimiser([vae], 0.003)),
            Phase("latents", len(self.scenes), self.encode_scene),
            Phase("transformer", scaled(14000), self.flow_loss, Optimiser(denoiser, 0.002)),
            Phase("decoder", scaled(10000), self.decoder_loss, Optimiser([vae.post_quant_conv, vae.decoder], 0.002)),
        ]

    def vae_loss(self, step: int, rng: Random) -> Tensor:
        count, frames, side = VAE_BATCHES[step % len(VAE_BATCHES)]
        clips, near = draw([Scene.random(rng).cropped(frames, side, rng) for _ in range(count)], frames, side)
        mean, log_variance = fast_vae.encode(self.pipeline.vae, clips)
        latents = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).mean() / 2
        return _pixel_loss(fast_vae.decode(self.pipeline.vae, latents), clips, near) + KL_WEIGHT * divergence

    @torch.no_grad()
    def encode_scene(self, step: int, _rng: Random) -> None:
        clips, _ = draw([self.scenes[step]])
        mean, _ = fast_vae.encode(self.pipeline.vae, clips)
        self.latents[step] = mean[0]

    @cached_property
    def statistics(self) -> tuple[Tensor, Tensor]:
        """Each channel's mean and deviation. The floor keeps an unused channel from being blown up into noise."""
        deviation, mean = torch.std_mean(self.latents.flatten(0, -2), dim=0)
        return mean, deviation.clamp(min=deviation.max() / 2)

    def flow_loss(self, step: int, rng: Random) -> Tensor:
        """Flow matching, for the transformer and the text encoder together."""
        chosen = rng.choices(range(len(self.scenes)), k=TRANSFORMER_BATCH)
        scenes = [self.scenes[index] for index in chosen]
        # The VAE is causal, so the first three latent frames are those of a clip of 9 frames.
        frames = slice(3 if step % 4 == 3 else None)
        mean, deviation = self.statistics
        clean = ((self.latents[chosen, frames] - mean) / deviation).movedim(-1, 1)
        near = torch.stack([latents_near(scene) for scene in scenes])[:, None, frames]

        sigma = (1.2 * torch.randn(len(scenes), 1, 1, 1, 1)).sigmoid()
        sigma = SIGMA_SHIFT * sigma / (1 + (SIGMA_SHIFT - 1) * sigma)
        noise = torch.randn_like(clean)
        text = fast_text.embed(self.pipeline, [scene.prompt(rng) for scene in scenes])
        velocity = self.pipeline.transformer(clean.lerp(noise, sigma), 1000 * sigma.flatten(), text).sample
        # The outline is settled at low noise, and is a small part of the frame.
        weight = torch.where(near & (sigma < 0.75), 3, 1)
        return (weight * (velocity - (noise - clean)).square()).mean()

    def decoder_loss(self, step: int, rng: Random) -> Tensor:
        """Teaches the decoder to draw clean clips from latents that are a little off, as the transformer's are."""
        index, frames = rng.randrange(len(self.scenes)), 9 if step % 2 else FRAMES
        clips, near = draw([self.scenes[index]], frames)
        latents, (_, deviation) = self.latents[None, index, : frames // 4 + 1], self.statistics
        noised = latents + rng.uniform(0, 0.3) * deviation * torch.randn_like(latents)
        return _pixel_loss(fast_vae.decode(self.pipeline.vae, noised), clips, near)


def _pixel_loss(decoded: Tensor, clips: Tensor, near: Tensor) -> Tensor:
    error = decoded - clips
    return (torch.where(near, 4, 1) * (error.square() + 0.2 * error.abs())).mean()
