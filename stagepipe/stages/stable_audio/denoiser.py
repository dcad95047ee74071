"""Turns embeddings and a duration to the latents of a sound."""

from typing import Any

import torch

from stagepipe.payload.types import OmniPayload
from stagepipe.protocol.request import Settings
from stagepipe.protocol.rules import Argument, ModelRules, SizeRule
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.checkpoint import read_scheduler
from stagepipe.stages.diffusion.denoiser import Denoiser, Denoising, Streams
from stagepipe.stages.diffusion.encoder import embeddings_of
from stagepipe.stages.diffusion.internals import EULER
from stagepipe.stages.diffusion.solver import Noise
from stagepipe.stages.loading.components import Component
from stagepipe.stages.stable_audio.family import read_family

_DISTILLED_STEPS, _BASE_STEPS = 8, 100


class StableAudioDenoiser(Denoiser):
    """Denoises a sound's latents."""

    def __init__(self, context: StageContext) -> None:
        self._family = read_family(context.model)
        super().__init__(context)
        self.scheduler_config = read_scheduler(context.model, EULER)
        # Never bfloat16: it counts positions in its own dtype, and that cannot count past 256.
        self.component = Component(
            context, "transformer", torch.float32 if context.device.type == "cpu" else torch.half
        )
        self._duration_component = Component(context, "duration_embedder", torch.float32)

    def rules(self) -> ModelRules:
        steps = _DISTILLED_STEPS if self.scheduler_config.get("stochastic_sampling") else _BASE_STEPS
        return ModelRules(
            defaults=Settings(audio_length=10.0, num_inference_steps=steps, guidance_scale=1.0, negative_prompt=""),
            checkpoint_defaults=self.context.model.own_defaults(),
            tasks=("text-to-audio",),
            max_audio_length=self._duration_component.config.get("max_val", 384.0),
            arguments={
                "logsnr_min": Argument(-6.2, minimum=-20, maximum=0),
                "logsnr_max": Argument(2.0, minimum=0, maximum=20),
            },
        )

    def output_size(self) -> SizeRule:
        family = self._family
        one_latent = family.latent_channels * torch.float32.itemsize
        return SizeRule(fixed=2 * one_latent, per_second=one_latent * family.sample_rate / family.samples_per_latent)

    def components(self) -> tuple[str, ...]:
        return *super().components(), "duration_embedder"

    def weight_bytes(self) -> int:
        return super().weight_bytes() + self._duration_component.weight_bytes()

    def load(self) -> None:
        super().load()
        self._duration_embedder = self._duration_component.load()

    def blank_input(self, job: Job) -> OmniPayload:
        text = torch.zeros(1, 2, self._family.text_width, device=self.context.device)
        return OmniPayload(cache={"prompt": (text, text.new_ones(1, 2, dtype=torch.int64))})

    def first_latents(self, job: Job, given: OmniPayload, noise: Noise) -> Streams:
        return {"audio": noise.draw(self._family.latent_shape(job.request), self.model.dtype)}

    def schedule(self, job: Job) -> dict[str, Any]:
        """Even steps in the logarithm of the signal-to-noise ratio, from pure noise."""
        low, high = (float(job.request.arguments[name]) for name in ("logsnr_min", "logsnr_max"))
        log_ratios = high - torch.linspace(1.0, 0.0, self.count_steps(job) + 1) * (high - low)
        return {"sigmas": [1.0, *torch.sigmoid(-log_ratios)[1:-1].tolist()]}

    def predict(self, job: Job, state: Denoising, index: int) -> Streams:
        if "conditions" not in job.scratch:
            job.scratch["conditions"] = self._conditions(job, state.given)
        conditions = job.scratch["conditions"]
        rows = len(conditions["global_hidden_states"])
        timestep = self.solver(job, "audio").timesteps[index].expand(rows)
        velocity = self.model(torch.cat([state.latents["audio"]] * rows), timestep, **conditions).sample
        if rows == 2:
            negative, positive = velocity.chunk(2)
            velocity = negative + job.request.guidance_scale * (positive - negative)
        return {"audio": velocity}

    def output(self, job: Job, state: Denoising) -> OmniPayload:
        return OmniPayload(latent=state.latents["audio"])

    def _conditions(self, job: Job, given: OmniPayload) -> dict[str, torch.Tensor]:
        """A row for each prompt, the negative one first. The duration is also the last token of each."""
        text, mask = (torch.cat(part) for part in zip(*reversed(embeddings_of(given)), strict=True))
        seconds = torch.tensor([job.request.duration_s], device=self.context.device)
        duration = self._duration_embedder(seconds).to(self.model.dtype).repeat(len(text), 1)
        return {
            "encoder_hidden_states": torch.cat([text.to(self.model.dtype), duration[:, None]], dim=1),
            "encoder_attention_mask": torch.cat([mask, mask.new_ones(len(mask), 1)], dim=1),
            "global_hidden_states": duration,
        }
