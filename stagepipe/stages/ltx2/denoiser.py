"""Turns embeddings to the latents of a video and of its sound, which one transformer denoises together."""

from typing import Any

import numpy as np
import torch

from stagepipe.payload.packing import ALIGNMENT
from stagepipe.payload.types import OmniPayload
from stagepipe.protocol.request import Settings
from stagepipe.protocol.rules import Argument, ModelRules, SizeRule
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.checkpoint import read_scheduler
from stagepipe.stages.diffusion.denoiser import Denoiser, Denoising, Streams
from stagepipe.stages.diffusion.encoder import embeddings_of
from stagepipe.stages.diffusion.internals import EULER
from stagepipe.stages.diffusion.solver import Noise, predict_x0, shift_for
from stagepipe.stages.ltx2.family import Ltx2Latents, read_family
from stagepipe.stages.ltx2.guidance import SCALES, guidance_of, needs_pass

_PERTURBED_BLOCK = 28


class Ltx2Denoiser(Denoiser):
    """Denoises video and sound together."""

    def __init__(self, context: StageContext) -> None:
        self._family = read_family(context.model)
        super().__init__(context)
        self.scheduler_config = read_scheduler(context.model, EULER)

    def rules(self) -> ModelRules:
        last_block = max(self.component.config.get("num_layers", 48) - 1, _PERTURBED_BLOCK)
        return ModelRules(
            defaults=Settings(
                size="768x512", num_frames=121, fps=24, num_inference_steps=30, guidance_scale=3.0, negative_prompt=""
            ),
            checkpoint_defaults=self.context.model.own_defaults(),
            tasks=("text-to-video",),
            side_multiple=self._family.spatial_ratio,
            frame_multiple=self._family.temporal_ratio,
            makes_sound=True,
            guided_above=-1.0,  # The sound's own scale can turn the negative prompt on, whatever the video's.
            arguments={
                **SCALES,
                "stg_block": Argument(_PERTURBED_BLOCK, minimum=0, maximum=last_block),
                "use_cross_timestep": True,
            },
        )

    def output_size(self) -> SizeRule:
        family = self._family
        latent_frame = family.channels * torch.float32.itemsize / family.spatial_ratio**2
        audio_latent = family.audio_channels * family.audio_bands * torch.float32.itemsize
        return SizeRule(
            fixed=audio_latent + 2 * ALIGNMENT,
            per_pixel=latent_frame * (1 - 1 / family.temporal_ratio),  # The first frame has a latent frame to itself.
            per_pixel_and_frame=latent_frame / family.temporal_ratio,
            per_second=audio_latent * family.audio_latents_per_second,
        )

    def blank_input(self, job: Job) -> OmniPayload:
        rows, device = 1 + needs_pass(job.request, "negative"), self.context.device
        texts = [torch.zeros(rows, 2, width, device=device) for width in self._family.text_widths]
        return OmniPayload(cache={"prompt": (*texts, torch.ones(rows, 2, dtype=torch.int64, device=device))})

    def first_latents(self, job: Job, given: OmniPayload, noise: Noise) -> Streams:
        video = noise.draw(self._family.video_shape(job.request))
        return {"video": video, "audio": noise.draw(self._family.audio_shape(job.request)).transpose(1, 2).flatten(2)}

    def schedule(self, job: Job) -> dict[str, Any]:
        steps, (_, _, frames, height, width) = self.count_steps(job), self._family.video_shape(job.request)
        mu = shift_for(frames * height * width, self.scheduler_config)
        return {"sigmas": np.linspace(1.0, 1 / steps, steps), "mu": mu}

    def predict(self, job: Job, state: Denoising, index: int) -> Streams:
        request, solver, video = job.request, self.solver(job, "video"), state.latents["video"]
        # A view with the channels outermost, as in Diffusers: the layout decides how sums are rounded.
        tokens = {"video": video.flatten(2).transpose(1, 2), "audio": state.latents["audio"]}
        (text,) = embeddings_of(state.given)
        positive, timestep, sigma = [part[-1:] for part in text], solver.timesteps[index], solver.sigmas[index]

        *negative, plain = self._pass(job, tokens, text, timestep)
        passes = {"plain": plain, "negative": negative[0]} if negative else {"plain": plain}
        if needs_pass(request, "perturbed"):
            blocks = [request.arguments["stg_block"]]
            (passes["perturbed"],) = self._pass(job, tokens, positive, timestep, spatio_temporal_guidance_blocks=blocks)
        if needs_pass(request, "isolated"):
            (passes["isolated"],) = self._pass(job, tokens, positive, timestep, isolate_modalities=True)

        velocities = {}
        for stream, guidance in guidance_of(request).items():
            results = {name: predict_x0(tokens[stream], each[stream], sigma) for name, each in passes.items()}
            velocities[stream] = (tokens[stream] - guidance.guided(results)) / sigma
        return velocities | {"video": velocities["video"].transpose(1, 2).reshape(video.shape)}

    def still(self, job: Job, latents: Streams) -> torch.Tensor:
        return latents["video"][0, :, latents["video"].shape[2] // 2]

    def output(self, job: Job, state: Denoising) -> Ltx2Latents:
        return Ltx2Latents(latent=state.latents["video"], audio_latent=state.latents["audio"])

    def _pass(
        self, job: Job, tokens: Streams, text: list[torch.Tensor], timestep: torch.Tensor, **weakening: object
    ) -> list[Streams]:
        """The velocities for each row of `text`."""
        video_text, audio_text, mask = text
        rows, dtype = len(mask), self.model.dtype
        video, audio = (torch.cat([stream] * rows) if rows > 1 else stream for stream in tokens.values())
        _, _, frames, height, width = self._family.video_shape(job.request)
        velocities = self.model(
            hidden_states=video.to(dtype),
            audio_hidden_states=audio.to(dtype),
            encoder_hidden_states=video_text.to(dtype),
            audio_encoder_hidden_states=audio_text.to(dtype),
            encoder_attention_mask=mask,
            audio_encoder_attention_mask=mask,
            timestep=timestep.expand(rows),
            sigma=timestep.expand(rows),
            num_frames=frames,
            height=height,
            width=width,
            fps=float(job.request.fps),
            audio_num_frames=audio.shape[1],
            use_cross_timestep=job.request.arguments["use_cross_timestep"],
            return_dict=False,
            **weakening,
        )
        by_stream = dict(zip(tokens, velocities, strict=True))
        return [{stream: each[row : row + 1].float() for stream, each in by_stream.items()} for row in range(rows)]
