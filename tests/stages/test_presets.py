"""Every Wan and image preset, unedited, on tiny checkpoints that lie in a hub cache under the real ids."""

import io

import diffusers
import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import stagepipe
from stagepipe.admission.resolver import parse_fields
from stagepipe.config.plan import load_plan
from stagepipe.config.presets import presets
from stagepipe.protocol.inputs import MediaFacts
from stagepipe.protocol.request import GenerationRequest
from stagepipe.worker.inline import InlinePipeline
from tests.support.hub_checkpoints import HubCache
from tests.support.stock import levels_apart

ELSEWHERE = ("demo", "diffusers", "synthetic", "ltx2", "stable_audio", "cosmos_policy")
"""Presets of other families. Any preset that is not named here must pass."""
PRESETS = [name for name in presets() if name not in ELSEWHERE]
IN_POOLS = ("wan22_t2v_experts", "wan22_t2v_parallel", "wan22_i2v_lightning", "qwen_image_lightning")
LIGHTNING = {
    "wan22_t2v_lightning": {"num_inference_steps": 4, "guidance_scale": 1, "sampler": "euler_linear", "flow_shift": 5},
    "wan22_i2v_lightning": {"num_inference_steps": 4, "guidance_scale": 1, "sampler": "euler_linear", "flow_shift": 5},
    "qwen_image_lightning": {"num_inference_steps": 4, "true_cfg_scale": 1, "flow_shift": 3},
}
WAN_FIELDS = ("negative_prompt", "guidance_scale", "guidance_scale_2", "num_inference_steps", "num_frames")


@pytest.fixture(scope="session")
def _hub(tmp_path_factory):
    return HubCache(tmp_path_factory.mktemp("hub"))


@pytest.fixture
def hub(_hub, monkeypatch):
    """The constants are for this process, and the variables for workers."""
    for name, value in (("HF_HUB_CACHE", str(_hub.folder)), ("HF_HUB_OFFLINE", 1)):
        monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return _hub


def stocked(hub, preset, model=None):
    """The preset's plan, once the cache holds all that it names."""
    plan = load_plan(preset, model)
    hub.checkpoint(plan.config.model)
    for file in plan.loras.listed:
        hub.adapter(file.path)
    for stage in plan.config.stages:
        if stage.uses == "text.rewriter":
            hub.language_model(stage.options["model"])
    return plan


def request_for(preset):
    """Only the shape and the number of steps are cut."""
    fields = {"prompt": "a red fox", "seed": 1, "size": "64x32", "output_format": "npy"}
    if preset != "fastwan" and preset not in LIGHTNING:
        fields["num_inference_steps"] = 2 if "22" not in preset else 4
    if "wan" in preset:
        fields["num_frames"] = 5
    if "i2v" in preset:
        pixels = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        fields["image"] = file.getvalue()
    return fields


def generate(pipeline, **fields):
    return pipeline.generate(parse_fields(GenerationRequest, fields))


def pixels_of(result):
    return np.load(io.BytesIO(result.data))


def stock_pixels(hub, hub_id, job, image):
    pipeline = hub.stock(hub_id)
    fields = {"width": job.width, "height": job.height, "generator": torch.Generator().manual_seed(job.seed)}
    if "Wan" in hub_id:
        if image and "TI2V" in hub_id:
            pipeline = diffusers.WanImageToVideoPipeline(**pipeline.components, expand_timesteps=True)
        pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config, flow_shift=job.flow_shift)
        fields |= {"image": Image.open(io.BytesIO(image))} if image else {}
        fields |= {name: getattr(job, name) for name in WAN_FIELDS}
    else:
        names = ("negative_prompt", "guidance_scale", "true_cfg_scale", "num_inference_steps")
        fields |= {name: getattr(job, name) for name in names if getattr(job, name) is not None}
        fields |= {"max_sequence_length": 256} if "schnell" in hub_id else {}
    return np.round(255 * pipeline(prompt=job.prompt, output_type="np", **fields)[0][0]).astype(np.uint8)


@pytest.mark.parametrize(
    ("preset", "model"), [*((name, None) for name in PRESETS), ("flux", "black-forest-labs/FLUX.1-dev")]
)
def test_it_starts_and_generates(hub, preset, model):
    plan, fields = stocked(hub, preset, model), request_for(preset)
    pipeline = InlinePipeline(plan)
    result = generate(pipeline, **fields)
    pixels = pixels_of(result)
    assert pixels.shape == ((5, 32, 64, 3) if "wan" in preset else (32, 64, 3))
    assert result.warnings == ()
    if preset in LIGHTNING:
        assert LIGHTNING[preset].items() <= pipeline._admission.defaults.items()
        unmerged = InlinePipeline(load_plan(preset, overrides=["lora.adapters.lightning.merge=false"]))
        assert levels_apart(pixels, pixels_of(generate(unmerged, **fields, lora={"name": "lightning"}))) <= 2
        assert levels_apart(pixels, pixels_of(generate(unmerged, **fields, **LIGHTNING[preset]))) > 10
    elif preset != "fastwan":  # Diffusers has no pipeline for it.
        job, _ = pipeline._admission.resolve(
            parse_fields(GenerationRequest, fields), fields.get("image") and {"image": MediaFacts(64, 32)}
        )
        assert levels_apart(pixels, stock_pixels(hub, plan.config.model, job, fields.get("image"))) <= 2
    other = {"enhance_prompt": True, "max_tokens": 8} if "enhanced" in preset else {"prompt": "a blue whale " * 9}
    changed = generate(pipeline, **fields | other)
    assert levels_apart(pixels, pixels_of(changed)) > 10, f"the prompt must matter: {changed.warnings}"


def test_wan22_with_no_fields_set_runs_on_its_authors_settings(hub):
    ours = InlinePipeline(stocked(hub, "wan22_t2v"))
    result = generate(ours, prompt="a red fox", size="16x16", num_frames=1, return_trajectory_latents=True)
    timesteps = safetensors.torch.load(result.trajectory)["timesteps"]
    unshifted = torch.linspace(1, 0.001, 41)[:-1]
    assert torch.allclose(timesteps, 12_000 * unshifted / (1 + 11 * unshifted), atol=1)
    job = ours._admission.default_job
    assert (job.guidance_scale, job.guidance_scale_2, "blurry" in job.negative_prompt) == (4, 3, True)


@pytest.mark.slow
@pytest.mark.parametrize("preset", IN_POOLS)
def test_real_pools_make_the_same(hub, preset):
    plan, fields = stocked(hub, preset), request_for(preset)
    with stagepipe.Pipeline(preset) as pools:
        pooled = pixels_of(pools.generate(**fields))
    assert levels_apart(pooled, pixels_of(generate(InlinePipeline(plan), **fields))) <= 2
