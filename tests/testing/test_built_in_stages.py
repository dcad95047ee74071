"""Our own stages pass the check that users are given for theirs."""

import pytest
from PIL import Image

from stagepipe.config.plan import load_plan
from stagepipe.testing import check_stage
from tests.support.checkpoints import tiny

STEPS = 3
CLIP = {"size": "32x32", "num_frames": 5}
PICTURE = Image.radial_gradient("L")


def family(preset, model=None, *, marks=pytest.mark.slow, **settings):
    """`model` makes a checkpoint's folder from pytest's `tmp_path_factory`."""
    pools = load_plan(preset).pools
    return [pytest.param(preset, pool.name, model, settings, id=f"{preset}-{pool.name}", marks=marks) for pool in pools]


def wan(name):
    return lambda folders: tiny(folders, name)


STAGES = [
    *family("synthetic", marks=()),
    *family("demo", **CLIP),
    *family("wan_t2v_interpolated", wan("wan21"), **CLIP, enable_frame_interpolation=True),
    *family("wan22_t2v_experts", wan("wan22"), **CLIP),
    *family("wan_i2v", wan("wan_i2v"), **CLIP, image=PICTURE),
    *family("wan_ti2v", wan("wan_ti2v"), **CLIP, image=PICTURE),
    *family("fastwan", wan("fastwan"), **CLIP),
]


@pytest.mark.parametrize(("preset", "pool", "model", "settings"), STAGES)
def test_a_built_in_stage_passes(tmp_path_factory, preset, pool, model, settings):
    folder = model and model(tmp_path_factory)
    checked = check_stage(preset, pool, model=folder, num_inference_steps=STEPS, **settings)
    assert checked.resumes == STEPS - 1 if pool == "denoiser" else checked.steps > 0
