"""Reads what a Wan checkpoint's config files say about it."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from stagepipe.payload.packing import ALIGNMENT
from stagepipe.protocol.request import ResolvedRequest, Settings
from stagepipe.protocol.rules import InputMode, ModelRules, SizeRule, Task
from stagepipe.stages.diffusion.checkpoint import read_index, read_scheduler
from stagepipe.stages.diffusion.internals import UNIPC
from stagepipe.stages.loading.known_checkpoints import with_authors_settings
from stagepipe.stages.model_files import ModelFiles

ExpertName = Literal["high_noise", "low_noise"]
ImageInput = Literal["channels", "first_frame"]

TEXT_TOKENS = 512
DMD_TIMESTEPS = (1000, 757, 522)
EXPERT_FOLDERS: dict[ExpertName, str] = {"high_noise": "transformer", "low_noise": "transformer_2"}

_PIPELINES = ("WanPipeline", "WanImageToVideoPipeline", "WanDMDPipeline")
_FROM_TEXT: tuple[Task, ...] = ("text-to-video", "text-to-image")
_FROM_IMAGE: tuple[Task, ...] = ("image-to-video", "image-to-image")
_TASKS = {None: _FROM_TEXT, "channels": _FROM_IMAGE, "first_frame": _FROM_TEXT + _FROM_IMAGE}
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class WanFamily:
    """Holds one checkpoint's shapes and rules."""

    channels: int
    spatial_ratio: int
    temporal_ratio: int
    patch_side: int
    text_width: int
    image_input: ImageInput | None
    """How the image's latent reaches the transformer: beside the noise, or in place of the noise's first frame."""
    clip_shape: tuple[int, int] | None
    """The tokens and width of the image's CLIP embedding, for a model that attends to one."""
    clip_images: int
    """How many embeddings it attends to: the first frame's, and maybe the last's."""
    scheduler: dict[str, Any]
    rules: ModelRules

    def latent_shape(self, request: ResolvedRequest) -> tuple[int, int, int, int, int]:
        frames = (request.num_frames - 1) // self.temporal_ratio + 1
        return 1, self.channels, frames, request.height // self.spatial_ratio, request.width // self.spatial_ratio

    def latent_size(self, shape: str) -> tuple[int, int, int]:
        """The frames, height and width of the latents for WIDTHxHEIGHTxFRAMES."""
        width, height, frames = map(int, shape.split("x"))
        return (frames - 1) // self.temporal_ratio + 1, height // self.spatial_ratio, width // self.spatial_ratio

    def starts_with_image(self, request: ResolvedRequest) -> bool:
        return self.image_input == "first_frame" and request.has_image

    def payload_size(self, latents: int, conditions: bool, extra_bytes: int = 0) -> SizeRule:
        """For that many latent clips and, with `conditions`, for all that the encoder makes."""
        single_frames, fixed = 0, extra_bytes
        if conditions:
            latents += self.image_input == "channels"
            single_frames += self.image_input == "first_frame"
            clip_tokens, clip_width = self.clip_shape or (0, 0)
            fixed += (2 * TEXT_TOKENS * self.text_width + self.clip_images * clip_tokens * clip_width) * _FLOAT_BYTES
            fixed += (latents + 4) * ALIGNMENT
        size = _latents_size(self.channels * latents, self.spatial_ratio, self.temporal_ratio)
        single_frame_bytes = single_frames * self.channels * _FLOAT_BYTES / self.spatial_ratio**2
        return replace(size, fixed=fixed, per_pixel=size.per_pixel + single_frame_bytes)


def read_family(model: ModelFiles) -> WanFamily:
    index = read_index(model, "Wan", *_PIPELINES)
    pipeline = index["_class_name"]
    vae, transformer = model.read_json("vae/config.json"), model.read_json("transformer/config.json")
    needs_last_frame, has_clip = bool(transformer.get("pos_embed_seq_len")), bool(transformer.get("image_dim"))

    # Checkpoints from before Wan 2.2 leave the ratios out, and Diffusers then uses these.
    spatial, temporal = vae.get("scale_factor_spatial") or 8, vae.get("scale_factor_temporal") or 4
    channels, patch_side = vae.get("z_dim", 16), transformer.get("patch_size", (1, 2, 2))[1]
    image_input: ImageInput | None = None
    defaults = Settings(size="832x480", num_frames=81, fps=16, boundary_ratio=index.get("boundary_ratio"))
    if index.get("expand_timesteps"):
        image_input, defaults = "first_frame", replace(defaults, size="1280x704", num_frames=121, fps=24)
    elif transformer.get("in_channels", 16) > channels:
        image_input = "channels"
    rules = ModelRules(
        defaults=defaults,
        checkpoint_defaults=model.own_defaults(),
        tasks=("image-to-video",) if needs_last_frame else _TASKS[image_input],
        modes=_modes(image_input, has_clip, needs_last_frame),
        side_multiple=spatial * patch_side,
        max_side=min(spatial * patch_side * transformer.get("rope_max_seq_len", 1024), 8192),
        frame_multiple=temporal,
        experts=() if defaults.boundary_ratio is None else tuple(EXPERT_FOLDERS),
        takes_lora=True,
        optional=("sigmas",),
        trajectory_step=_latents_size(channels, spatial, temporal),
    )
    scheduler = {} if pipeline == "WanDMDPipeline" else read_scheduler(model)
    return WanFamily(
        channels=channels,
        spatial_ratio=spatial,
        temporal_ratio=temporal,
        patch_side=patch_side,
        text_width=transformer.get("text_dim", 4096),
        image_input=image_input,
        clip_shape=_clip_shape(model) if has_clip else None,
        clip_images=2 if needs_last_frame else 1,
        scheduler=scheduler,
        rules=_with_dmd(rules) if pipeline == "WanDMDPipeline" else _with_solvers(model, rules, scheduler),
    )


def _modes(image_input: ImageInput | None, has_clip: bool, needs_last_frame: bool) -> tuple[InputMode, ...]:
    """A transformer with CLIP embeddings attends to a fixed number of them, so only one without has the choice."""
    if needs_last_frame:
        return (InputMode(needs=("image", "last_frame")),)
    return (
        (InputMode(needs=("image",), may_have=("last_frame",)),) if image_input == "channels" and not has_clip else ()
    )


def _with_dmd(rules: ModelRules) -> ModelRules:
    steps = len(DMD_TIMESTEPS)
    defaults = replace(rules.defaults, num_inference_steps=steps, sampler="dmd")
    return replace(rules, defaults=defaults, samplers=("dmd",), stochastic_samplers=("dmd",), fixed_steps=steps)


def _with_solvers(model: ModelFiles, rules: ModelRules, scheduler: dict[str, Any]) -> ModelRules:
    if scheduler["_class_name"] == UNIPC:
        sampler, shift = "unipc", scheduler.get("flow_shift", 1.0)
    else:
        sampler = "euler_stochastic" if scheduler.get("stochastic_sampling") else "euler"
        shift = scheduler.get("shift", 1.0)
    defaults = replace(
        rules.defaults,
        negative_prompt="",
        num_inference_steps=50,
        guidance_scale=5.0,
        flow_shift=float(shift),
        sampler=sampler,
    )
    defaults = with_authors_settings(model, defaults)
    if not rules.experts:  # Someone may keep one expert of the two in a folder of the same name.
        defaults = replace(defaults, guidance_scale_2=None)
    samplers = ("unipc", "euler", "euler_linear", "euler_stochastic")
    return replace(rules, defaults=defaults, samplers=samplers, stochastic_samplers=("euler_stochastic",))


def _clip_shape(model: ModelFiles) -> tuple[int, int]:
    clip = model.read_json("image_encoder/config.json")
    patches = (clip.get("image_size", 224) // clip.get("patch_size", 32)) ** 2
    return patches + 1, clip.get("hidden_size", 768)


def _latents_size(channels: int, spatial_ratio: int, temporal_ratio: int) -> SizeRule:
    """The first frame has a latent frame to itself."""
    latent_frame = channels * _FLOAT_BYTES / spatial_ratio**2
    per_frame = latent_frame / temporal_ratio
    return SizeRule(per_pixel=latent_frame - per_frame, per_pixel_and_frame=per_frame)
