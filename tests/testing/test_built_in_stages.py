"""Our own stages pass the check that users are given for theirs."""

import pytest
from PIL import Image

from stagepipe.config.plan import load_plan
from stagepipe.testing import check_stage
from tests.support import omni_checkpoints
from tests.support.checkpoints import tiny
from tests.support.image_checkpoints import tiny_images
from tests.support.language import SMOL

STEPS = 3
CLIP = {"size": "32x32", "num_frames": 5}
PICTURE = Image.radial_gradient("L")
POLICY = {"extra_params": {"resolution_tier": 256}, "second": {"image": Image.linear_gradient("L")}}
"""Cosmos reads its prompt in the transformer, so only the picture changes what its encoder makes."""
REWRITING = {"model": "demo", "stages.rewriter.options": {"model": SMOL, "max_tokens": 5}}


def family(preset, build=None, checkpoint=None, *, marks=pytest.mark.slow, **settings):
    """A case for each pool of the preset. `build(tmp_path_factory, checkpoint)` gives the model's folder."""
    return [
        pytest.param(preset, pool.name, build, checkpoint, settings, id=f"{preset}-{pool.name}", marks=marks)
        for pool in load_plan(preset).pools
    ]


STAGES = [
    *family("synthetic", marks=()),
    *family("demo", **CLIP),
    *family("wan_t2v_interpolated", tiny, "wan21", **CLIP, enable_frame_interpolation=True),
    *family("wan22_t2v_experts", tiny, "wan22", **CLIP),
    *family("wan_i2v", tiny, "wan_i2v", **CLIP, image=PICTURE),
    *family("wan_ti2v", tiny, "wan_ti2v", **CLIP, image=PICTURE),
    *family("fastwan", tiny, "fastwan", **CLIP),
    *family("wan_t2v_enhanced", overrides=REWRITING, **CLIP, enhance_prompt=True),
    *family("flux", tiny_images, "flux_dev", size="32x32"),
    *family("qwen_image", tiny_images, "qwen_image", size="32x32"),
    *family("z_image", tiny_images, "z_image", size="32x32"),
    *family("ltx2", omni_checkpoints.tiny, "ltx2", size="64x64", num_frames=9, extra_params={"stg_block": 1}),
    *family("stable_audio", omni_checkpoints.tiny, "stable_audio", audio_length=0.5),
    *family("cosmos_policy", omni_checkpoints.tiny, "cosmos", num_frames=5, image=PICTURE, **POLICY),
]


@pytest.mark.parametrize(("preset", "pool", "build", "checkpoint", "settings"), STAGES)
def test_a_built_in_stage_passes(tmp_path_factory, preset, pool, build, checkpoint, settings):
    model = build and build(tmp_path_factory, checkpoint)
    checked = check_stage(preset, pool, model=model, num_inference_steps=STEPS, **settings)
    if pool in ("denoiser", "rewriter"):
        assert checked.resumes == checked.steps - 1 >= STEPS - 1
