"""Reads what a Cosmos 3 checkpoint's config files say about it, and what its encoder hands on."""

from dataclasses import dataclass

import torch

from stagepipe.errors import StartupError
from stagepipe.payload.types import OmniPayload
from stagepipe.stages.diffusion.checkpoint import read_index
from stagepipe.stages.model_files import ModelFiles


class Observation(OmniPayload, kw_only=True):
    """Carries `ids.prompt` and `image_latent`, and the negative prompt's tokens if the job is guided."""

    negative_ids: torch.Tensor | None = None


@dataclass(frozen=True)
class CosmosFamily:
    """Holds one checkpoint's shapes and rules."""

    channels: int
    spatial_ratio: int
    temporal_ratio: int
    action_width: int
    """Of the transformer's actions. An embodiment uses the first few."""
    uses_system_prompt: bool
    has_native_schedule: bool

    @property
    def latent_bytes_per_pixel(self) -> float:
        return self.channels * torch.float32.itemsize / self.spatial_ratio**2


def read_family(model: ModelFiles) -> CosmosFamily:
    index = read_index(model, "Cosmos", "Cosmos3OmniPipeline", "Cosmos3OmniDiffusersPipeline")
    vae, transformer = model.read_json("vae/config.json"), model.read_json("transformer/config.json")
    if not transformer.get("action_gen"):
        raise StartupError("this Cosmos checkpoint cannot be a policy: its transformer makes no actions (action_gen)")
    if transformer.get("quantization_config"):
        raise StartupError("quantised Cosmos checkpoints are not served; use the bfloat16 one")
    return CosmosFamily(
        channels=vae.get("z_dim", 48),
        spatial_ratio=vae.get("scale_factor_spatial", 16),
        temporal_ratio=vae.get("scale_factor_temporal", 4),
        action_width=transformer["action_dim"],
        uses_system_prompt=index.get("default_use_system_prompt", True),
        has_native_schedule=index.get("use_native_flow_schedule", False),
    )
