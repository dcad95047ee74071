"""Turns an observation to actions and to the latents of the video that follows, which one transformer denoises
together.
"""

import logging
from typing import Any

import numpy as np
import torch

from stagepipe.errors import PayloadError
from stagepipe.payload.packing import ALIGNMENT
from stagepipe.payload.types import MOST_ACTION_VALUES, Ids, OmniPayload
from stagepipe.protocol.request import Settings
from stagepipe.protocol.rules import Argument, ModelRules, SizeRule
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.cosmos import internals
from stagepipe.stages.cosmos.family import Observation, read_family
from stagepipe.stages.diffusion.checkpoint import read_scheduler
from stagepipe.stages.diffusion.denoiser import Denoiser, DenoiserOptions, Denoising, Streams
from stagepipe.stages.diffusion.internals import UNIPC
from stagepipe.stages.diffusion.solver import Noise

logger = logging.getLogger(__name__)

_USUAL_EMBODIMENT = "bridge_orig_lerobot"


class CosmosOptions(DenoiserOptions, frozen=True):
    """Holds the denoiser's options."""

    use_karras_sigmas: bool | None = None
    """In place of the scheduler's own setting. While it is on there is no `flow_shift`."""


class CosmosDenoising(Denoising, kw_only=True):
    """Holds a job's state between two steps."""

    given: Observation


class CosmosDenoiser(Denoiser):
    """Denoises actions and video together."""

    Options = CosmosOptions
    Input = Observation
    State = CosmosDenoising

    def __init__(self, context: StageContext) -> None:
        self._family = read_family(context.model)
        super().__init__(context)
        self.scheduler_config = read_scheduler(context.model, UNIPC)
        if context.options.use_karras_sigmas is not None:
            self.scheduler_config["use_karras_sigmas"] = context.options.use_karras_sigmas

    def rules(self) -> ModelRules:
        family, scheduler = self._family, self.scheduler_config
        domains = tuple(
            name for name, its in internals.embodiments().items() if its.action_width <= family.action_width
        )
        return ModelRules(
            defaults=Settings(
                size="832x480",
                num_frames=17,
                fps=24,
                num_inference_steps=35,
                guidance_scale=6.0,
                negative_prompt="",
                flow_shift=None if scheduler.get("use_karras_sigmas") else float(scheduler.get("flow_shift", 1.0)),
            ),
            checkpoint_defaults=self.context.model.own_defaults(),
            tasks=("image-to-video",),
            side_multiple=family.spatial_ratio,
            frame_multiple=family.temporal_ratio,
            min_frames=family.temporal_ratio + 1,  # An action leads from one frame to the next.
            guided_below=1.0,
            arguments={
                "domain_name": Argument(_USUAL_EMBODIMENT if _USUAL_EMBODIMENT in domains else domains[0], domains),
                "view_point": Argument("ego_view", internals.view_points()),
                "resolution_tier": Argument(480, internals.resolution_tiers()),
                "use_system_prompt": family.uses_system_prompt,
            },
        )

    def output_size(self) -> SizeRule:
        latent_frame, ratio = self._family.latent_bytes_per_pixel, self._family.temporal_ratio
        return SizeRule(
            fixed=MOST_ACTION_VALUES * torch.float32.itemsize + 2 * ALIGNMENT,
            per_pixel=latent_frame * (1 - 1 / ratio),  # The first frame has a latent frame to itself.
            per_pixel_and_frame=latent_frame / ratio,
        )

    def weight_bytes(self) -> int:
        return self.component.weight_bytes(without="lm_head")

    def load(self) -> None:
        self.model = self.component.load(without="lm_head")
        logger.warning("NVIDIA's Cosmos guardrail is not run; see that your own safeguards meet the model's licence")

    def blank_input(self, job: Job) -> Observation:
        ids = torch.zeros(2, dtype=torch.int64, device=self.context.device)
        latent = torch.zeros(1, self._family.channels, 1, 2, 2, device=self.context.device)
        return Observation(ids=Ids(prompt=ids), image_latent=latent)

    def first_latents(self, job: Job, given: OmniPayload, noise: Noise) -> Streams:
        if given.image_latent is None or given.ids.prompt is None:
            raise PayloadError("image_latent or ids.prompt is missing; cosmos.encoder must come first")
        family, count = self._family, job.request.num_frames - 1
        video = noise.draw((1, family.channels, count // family.temporal_ratio + 1, *given.image_latent.shape[3:]))
        video[:, :, :1] = given.image_latent
        action = noise.draw((1, count, family.action_width))
        action[..., _embodiment(job).action_width :] = 0
        return {"video": video, "action": action}

    def schedule(self, job: Job) -> dict[str, Any]:
        if not self._family.has_native_schedule:
            return {}
        highest = 1.0 - 1.0 / self.scheduler_config.get("num_train_timesteps", 1000)
        return {"sigmas": np.linspace(highest, 0.0, self.count_steps(job) + 1)[:-1]}

    def predict(self, job: Job, state: Denoising, index: int) -> Streams:
        if "sequences" not in job.scratch:
            job.scratch["sequences"] = self._sequences(job, state)
        timestep = self.solver(job, "video").timesteps[index]
        positive, *others = (self._pass(job, state.latents, each, timestep) for each in job.scratch["sequences"])
        if not others:
            return positive
        scale = job.request.guidance_scale or 0.0
        return {stream: negative + scale * (positive[stream] - negative) for stream, negative in others[0].items()}

    def still(self, job: Job, latents: Streams) -> torch.Tensor:
        return latents["video"][0, :, -1]

    def output(self, job: Job, state: Denoising) -> OmniPayload:
        action = state.latents["action"][0, :, : _embodiment(job).action_width]
        return OmniPayload(latent=state.latents["video"], action=action)

    def _sequences(self, job: Job, state: Denoising) -> list[dict[str, Any]]:
        """For the prompt and, if the job is guided, for the negative prompt."""
        assert isinstance(state.given, Observation)
        domain = {"action_domain_ids": [torch.tensor([_embodiment(job).number], device=self.context.device)]}
        return [
            internals.sequence(self.model, self._family.temporal_ratio, job.request, ids, state.latents) | domain
            for ids in (state.given.ids.prompt, state.given.negative_ids)
            if isinstance(ids, torch.Tensor)
        ]

    def _pass(self, job: Job, latents: Streams, sequence: dict[str, Any], timestep: torch.Tensor) -> Streams:
        """The first frame's velocity is zero, as is that of the actions' unused part, so those stay as they began."""
        (video,), _, (action,) = self.model(
            vision_tokens=[latents["video"].to(self.model.dtype)],
            vision_timesteps=timestep.expand(len(sequence["vision_mse_loss_indexes"])),
            action_tokens=[latents["action"][0].to(self.model.dtype)],
            action_timesteps=timestep.expand(latents["action"].shape[1]),
            return_dict=False,
            **sequence,
        )
        action[:, _embodiment(job).action_width :] = 0
        return {"video": video.float(), "action": action[None].float()}


def _embodiment(job: Job) -> internals.Embodiment:
    return internals.embodiments()[str(job.request.arguments["domain_name"])]
