"""Lists what is known about some pipelines beyond their signatures. A pipeline needs no entry here to be served.

An entry keeps a preset's fields and defaults as they were released, or saves memory or time.
"""

import importlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from stagepipe.errors import RequestError, StartupError
from stagepipe.protocol.request import Settings
from stagepipe.protocol.rules import Argument, InputMode
from stagepipe.stages.base import Job
from stagepipe.stages.lora import Layout, flux_keys, z_image_keys
from stagepipe.stages.model_files import ModelFiles
from stagepipe.stages.replay.turn import CURRENT


@dataclass(frozen=True)
class Hints:
    """Holds the corrections for one checkpoint."""

    defaults: Settings = field(default_factory=Settings)
    rules: Mapping[str, Any] = field(default_factory=dict)
    """Fields of its ModelRules."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Declarations that take the place of those read from the signature."""
    optional: tuple[str, ...] = ()
    """Request fields that it takes, though it has no default for them."""
    prepare: Callable[[Job, dict[str, Any]], None] | None = None
    """It changes the keyword arguments of `__call__`."""
    constructor: Mapping[str, Any] = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    """Components that are left out."""
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    """By component, where bfloat16 is not the one to use."""
    max_images: int | None = None
    needs_fitted_inputs: bool = False
    """It takes a size, but does not bring its inputs to that size."""
    opening_tokens: int = 0
    """The tokens of a template, which do not count towards `max_sequence_length`."""
    layout: Layout = field(default_factory=Layout)
    text_layout: Layout | None = None
    cached_calls: tuple[str, ...] = ()
    """Encoder calls, besides those for prompts, that depend on nothing but the prompts and the arguments."""
    connects_prompts: bool = False
    """Only another encoder model reads the prompts' embeddings, so they stay off the tape."""
    decodes_in_loop: bool = False
    """It decodes each chunk before it denoises the next, but never reads what it has decoded."""
    window_reach: int | None = None
    """Its VAE looks only this many latents to either side, so a sound can be decoded in windows."""
    skips_own_cut_check: bool = False
    """To see whether it has cut a prompt, it compares tokens on the card with tokens on the host, which fails."""
    notice: str | None = None
    in_its_family: Mapping[str, Any] = field(default_factory=dict)
    """The fields that differ for the stages that are named for the family, such as `flux.denoiser`."""


def hints_for(pipeline: str, model: ModelFiles, is_generic: bool) -> Hints:
    """The generic stages keep the pipeline's own defaults, where those that are named for a family have better."""
    read = next((read for prefix, read in _BY_PREFIX.items() if pipeline.startswith(prefix)), None)
    if pipeline.endswith("ModularPipeline"):
        read = _MODULAR.get(pipeline)
    hints = read(pipeline, model) if read else Hints()
    return hints if is_generic else replace(hints, **hints.in_its_family)


def _flux(pipeline: str, model: ModelFiles) -> Hints:
    """dev has learnt its guidance, and reads the scale as an embedding. schnell has none."""
    is_distilled = not model.read_json("transformer/config.json").get("guidance_embeds")

    def prepare(job: Job, call: dict[str, Any]) -> None:
        if job.request.guidance_scale and is_distilled:
            job.warn("guidance_scale was ignored because this model has no guidance; see true_cfg_scale")
        _guide_without_negative(job, call)

    family: dict[str, Any] = {"prepare": prepare}
    if is_distilled:
        family["defaults"] = Settings(num_inference_steps=4, guidance_scale=0.0)
        family["arguments"] = {"max_sequence_length": Argument(256, minimum=1, maximum=512)}
    return Hints(
        rules={"guided_above": None},
        layout=flux_keys.TRANSFORMER_LAYOUT,
        text_layout=flux_keys.CLIP_LAYOUT,
        in_its_family=family,
    )


def _qwen_image(pipeline: str, model: ModelFiles) -> Hints:
    if "Edit" in pipeline:
        return Hints(max_images=3 if "Plus" in pipeline else None)
    family = {"defaults": Settings(negative_prompt=" "), "prepare": _guide_without_negative}
    return Hints(opening_tokens=34, in_its_family=family)


def _guide_without_negative(job: Job, call: dict[str, Any]) -> None:
    if job.request.is_guided:
        call.setdefault("negative_prompt", "")


def _z_image(pipeline: str, model: ModelFiles) -> Hints:
    positions = min(model.read_json("transformer/config.json").get("axes_lens", (1024, 512, 512))[1:])
    rules = {"guided_above": 0.0, "max_side": min(16 * positions, 8192)}
    return Hints(rules=rules, layout=z_image_keys.LAYOUT, needs_fitted_inputs=True)


def _ltx2(pipeline: str, model: ModelFiles) -> Hints:
    noisy = model.read_json("vae/config.json").get("decoder_inject_noise")
    if any(noisy) if isinstance(noisy, list) else noisy:
        raise StartupError("this VAE adds noise that no seed controls (decoder_inject_noise), so results would vary")

    def prepare(job: Job, call: dict[str, Any]) -> None:
        request = job.request
        call.setdefault("spatio_temporal_guidance_blocks", [call.pop("stg_block")])
        _give_a_moment_some_sound(request.duration_s)
        scales = request.guidance_scale or 0, float(request.arguments.get("audio_guidance_scale") or 0)
        if request.negative_prompt and max(scales) <= 1:
            job.warn("negative_prompt was ignored because no guidance scale is above 1")

    blocks = model.read_json("transformer/config.json").get("num_layers", 48)
    block = {"stg_block": Argument(28, minimum=0, maximum=max(blocks - 1, 28))}
    ranges = {"audio_guidance_scale": Argument(7.0, minimum=0, maximum=1000)} | {
        f"{part}{name}": Argument(default, minimum=0, maximum=most)
        for part in ("", "audio_")
        for name, default, most in (
            ("stg_scale", 1.0, 1000),
            ("modality_scale", 3.0, 1000),
            ("guidance_rescale", 0.7, 1),
        )
    }
    return Hints(
        defaults=Settings(num_frames=121),
        # The sound's own scale can turn the negative prompt on, whatever the video's.
        rules={"makes_sound": True, "guided_above": -1.0},
        arguments=block,
        prepare=prepare,
        unused=("processor", "prompt_enhancer", "duration_head"),
        dtypes={"audio_vae": torch.float32, "vocoder": torch.float32},
        cached_calls=("connectors.forward",),
        connects_prompts=True,
        in_its_family={"arguments": block | ranges},
    )


def _give_a_moment_some_sound(seconds: float) -> None:
    """For under 20 ms LTX-2 would make no latent of sound, and fail. It reads this rate only to count them."""
    own = getattr(CURRENT.get(), "pipeline", None)
    if own and hasattr(own, "audio_hop_length"):
        one_latent = own.audio_hop_length * own.audio_vae_temporal_compression_ratio
        own.audio_sampling_rate = max(own.audio_sampling_rate, one_latent / seconds)


def _stable_audio_3(pipeline: str, model: ModelFiles) -> Hints:
    is_distilled = model.read_json("scheduler/scheduler_config.json").get("stochastic_sampling")
    vae = model.read_json("vae/config.json")
    return Hints(
        defaults=Settings(num_inference_steps=8 if is_distilled else 100),
        rules={"max_audio_length": model.read_json("duration_embedder/config.json").get("max_val", 384.0)},
        arguments={"logsnr_min": Argument(-6.2, minimum=-20, maximum=0), "logsnr_max": Argument(2.0, (), 0, 20)},
        # The transformer counts positions in its own dtype, and bfloat16 cannot count past 256.
        dtypes=dict.fromkeys(("text_encoder", "duration_embedder", "vae"), torch.float32) | {"transformer": torch.half},
        cached_calls=("duration_embedder.forward",),
        skips_own_cut_check=True,
        window_reach=vae.get("sliding_window", 1) * sum(vae.get("encoder_transformer_depths", ())) or None,
    )


def _wan_from_images(pipeline: str, model: ModelFiles) -> Hints:
    """A transformer that has positions for two pictures fails on one."""
    has_two = model.read_json("transformer/config.json").get("pos_embed_seq_len")
    return Hints(rules={"modes": (InputMode(needs=("image", "last_frame")),)} if has_two else {})


def _sana_sprint(job: Job, call: dict[str, Any]) -> None:
    if job.request.num_inference_steps != 2:  # Its default is an error with any other number of steps.
        call.setdefault("intermediate_timesteps", None)


def _ideogram_4(job: Job, call: dict[str, Any]) -> None:
    """Its default holds a scale for each of 48 steps, and is an error with other steps or beside a `guidance_scale`."""
    steps = job.request.num_inference_steps
    polishing = round(steps / 16)
    usual = None if "guidance_scale" in call else [7.0] * (steps - polishing) + [3.0] * polishing
    if job.warm_up or "guidance_schedule" not in call:
        call["guidance_schedule"] = usual


def _cosmos_3(pipeline: str, model: ModelFiles) -> Hints:
    """A checkpoint that makes actions is served as a policy. This reads private tables of Diffusers."""
    transformer = model.read_json("transformer/config.json")
    common: dict[str, Any] = {
        "constructor": {"enable_safety_checker": False},
        "unused": ("sound_tokenizer", "safety_checker"),
        "dtypes": {"vae": torch.float32},
        "notice": "NVIDIA's Cosmos guardrail is not run; see that your own safeguards meet the model's licence",
    }
    if not transformer.get("action_gen"):
        return Hints(defaults=Settings(size="1280x720", num_frames=189), rules={"guided_below": 1.0}, **common)
    tables = importlib.import_module("diffusers.pipelines.cosmos.pipeline_cosmos3_omni")
    widths, usual = tables._EMBODIMENT_TO_RAW_ACTION_DIM, "bridge_orig_lerobot"
    domains = tuple(name for name, width in widths.items() if width <= transformer["action_dim"])

    def prepare(job: Job, call: dict[str, Any]) -> None:
        request, picture = job.request, job.reference_image()
        assert picture is not None
        own = {name: call.pop(name) for name in ("domain_name", "view_point", "resolution_tier")}
        picture = picture.resize((request.width, request.height))
        call["action"] = tables.CosmosActionCondition("policy", request.num_frames - 1, image=picture, **own)
        for name in ("image", "width", "height", "num_frames"):
            del call[name]

    # An action leads from one frame to the next.
    fewest_frames = model.read_json("vae/config.json").get("scale_factor_temporal", 4) + 1
    return Hints(
        defaults=Settings(size="832x480", num_frames=17),
        rules={
            "tasks": ("image-to-video",),
            "modes": (InputMode(needs=("image",)),),
            "side_multiple": model.read_json("vae/config.json").get("scale_factor_spatial", 16),
            "min_frames": fewest_frames,
            "guided_below": 1.0,
        },
        arguments={
            "domain_name": Argument(usual if usual in domains else domains[0], domains),
            "view_point": Argument("ego_view", tuple(tables._ACTION_VIEWPOINT_TEMPLATES)),
            "resolution_tier": Argument(480, tuple(map(int, tables._ACTION_RESOLUTION_BINS))),
            "use_system_prompt": model.read_json("model_index.json").get("default_use_system_prompt", True),
        },
        prepare=prepare,
        **common,
    )


def _minimax_h3(pipeline: str, model: ModelFiles) -> Hints:
    """Its blocks check a request only after the prompt is encoded, and round a clip's length up to whole chunks."""
    h3 = importlib.import_module("diffusers.modular_pipelines.minimax_h3.modular_pipeline")
    index, vae, fps = model.read_json("model_index.json"), model.read_json("vae/config.json"), h3.MINIMAX_H3_FPS
    chunk, ratio = vae.get("clip_length", 17), math.prod(vae.get("temporal_downsample_factors", (4,)))
    lengths = [count for count in range(5 * fps, 15 * fps + 1) if count % chunk == math.ceil(chunk / ratio)]
    canvas = index.get("canvas_short_edge", 768), index.get("canvas_max_pixels", 768 * 1344)
    height, width = h3.resolve_canvas_size(16, 9, 32, *canvas)

    def prepare(job: Job, call: dict[str, Any]) -> None:
        request = job.request
        for name, is_wrong, problem in (
            ("fps", request.fps != fps, f"this model makes its sound for {fps} frames a second"),
            ("num_inference_steps", request.num_inference_steps < 2, "this model needs 2 or more"),
            ("num_frames", request.num_frames > lengths[-1], f"this model makes at most {lengths[-1]} frames"),
        ):
            if is_wrong:
                raise RequestError(f"{name}: {problem}", param=name)
        call["num_frames"] = next(count for count in lengths if count >= request.num_frames)

    return Hints(
        defaults=Settings(size=f"{width}x{height}", fps=fps),
        rules={"frame_multiple": 1, "min_frames": lengths[0] - chunk + 1},
        prepare=prepare,
    )


_BY_PREFIX: dict[str, Callable[[str, ModelFiles], Hints]] = {
    "Flux2": lambda pipeline, model: Hints(),
    "Flux": _flux,
    "QwenImage": _qwen_image,
    "ZImage": _z_image,
    "LTX2": _ltx2,
    "StableAudio3": _stable_audio_3,
    "Cosmos3Omni": _cosmos_3,
    "WanImageToVideo": _wan_from_images,
    "SanaSprint": lambda pipeline, model: Hints(prepare=_sana_sprint),
    "Ideogram4": lambda pipeline, model: Hints(optional=("guidance_scale",), prepare=_ideogram_4),
    "Helios": lambda pipeline, model: Hints(decodes_in_loop=True),
}
"""The first whose key begins the pipeline class's name counts."""
_MODULAR: dict[str, Callable[[str, ModelFiles], Hints]] = {
    "FluxModularPipeline": _flux,
    "QwenImageModularPipeline": _qwen_image,
    "MiniMaxH3ModularPipeline": _minimax_h3,
}
"""A family's Modular pipeline takes other arguments than its classic one, so it has no hints unless it is here."""
