"""What a Wan checkpoint's config files say about it."""

from dataclasses import dataclass

from stagepipe.errors import StartupError
from stagepipe.protocol.request import ResolvedRequest, Settings
from stagepipe.protocol.rules import ModelRules
from stagepipe.stages.model_files import ModelFiles

TEXT_TOKENS = 512
SHIFT_KEYS = {"UniPCMultistepScheduler": "flow_shift", "FlowMatchEulerDiscreteScheduler": "shift"}


@dataclass(frozen=True)
class WanFamily:
    channels: int
    spatial_ratio: int
    temporal_ratio: int
    text_width: int
    rules: ModelRules

    def latent_shape(self, request: ResolvedRequest) -> tuple[int, int, int, int, int]:
        frames = (request.num_frames - 1) // self.temporal_ratio + 1
        return 1, self.channels, frames, request.height // self.spatial_ratio, request.width // self.spatial_ratio


def read_family(model: ModelFiles) -> WanFamily:
    index = model.read_json("model_index.json")
    if index.get("_class_name") != "WanPipeline":
        raise StartupError(f"the Wan stages serve WanPipeline checkpoints, but this is a {index.get('_class_name')}")
    if index.get("boundary_ratio") is not None or index.get("expand_timesteps"):
        raise StartupError("this is a Wan 2.2 checkpoint; only Wan 2.1 text-to-video is supported")
    vae, transformer = model.read_json("vae/config.json"), model.read_json("transformer/config.json")
    solver = model.read_json("scheduler/scheduler_config.json")
    if solver.get("_class_name") not in SHIFT_KEYS:
        raise StartupError(f"the scheduler must be one of {', '.join(SHIFT_KEYS)}, got {solver.get('_class_name')}")

    # Checkpoints from before Wan 2.2 leave the ratios out, and Diffusers then uses these.
    spatial, temporal = vae.get("scale_factor_spatial") or 8, vae.get("scale_factor_temporal") or 4
    side_multiple = spatial * transformer.get("patch_size", (1, 2, 2))[1]
    defaults = Settings(
        negative_prompt="",
        size="832x480",
        num_frames=81,
        fps=16,
        num_inference_steps=50,
        guidance_scale=5.0,
        flow_shift=float(solver.get(SHIFT_KEYS[solver["_class_name"]], 1.0)),
    )
    rules = ModelRules(
        defaults=defaults,
        checkpoint_defaults=model.own_defaults(),
        side_multiple=side_multiple,
        max_side=min(side_multiple * transformer.get("rope_max_seq_len", 1024), 8192),
        frame_multiple=temporal,
    )
    return WanFamily(vae.get("z_dim", 16), spatial, temporal, transformer.get("text_dim", 4096), rules)


def uses_guidance(request: ResolvedRequest) -> bool:
    return request.guidance_scale is not None and request.guidance_scale > 1
