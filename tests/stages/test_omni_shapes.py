"""LTX-2, Stable Audio 3 and Cosmos 3 from config files alone. An empty config stands for the real model's shapes."""

import json

import pytest

from stagepipe.config.plan import load_plan
from stagepipe.errors import StartupError
from stagepipe.protocol.request import Limits
from stagepipe.worker.stage_runner import build_stages

EULER = {"_class_name": "FlowMatchEulerDiscreteScheduler"}
LIMITS = Limits()
LTX2 = "ltx2", "LTX2Pipeline", EULER
AUDIO = "stable_audio", "StableAudio3Pipeline", EULER
COSMOS = "cosmos_policy", "Cosmos3OmniDiffusersPipeline", {"_class_name": "UniPCMultistepScheduler"}


def pools_of(folder, preset, pipeline, scheduler):
    names = "vae", "audio_vae", "connectors", "vocoder", "duration_embedder"
    files = {f"{name}/config.json": {} for name in names} | {"scheduler/scheduler_config.json": scheduler}
    files |= {"model_index.json": {"_class_name": pipeline}}
    files |= {"transformer/config.json": {"action_gen": True, "action_dim": 64}}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return load_plan(preset, str(folder)).pools


@pytest.mark.parametrize(
    ("family", "from_encoder", "from_denoiser"),
    [
        (LTX2, 2 * 1024 * (2 * 3840 * 4 + 8), 4 * 128 * (33 * 40 * 32 + 257 * 25)),
        (AUDIO, 2 * 256 * (768 * 4 + 8), 4 * 256 * 6460),
        (COSMOS, 2 * 16384 * 8 + 4 * 48 * 80 * 64, 4 * (48 * 65 * 80 * 64 + 256 * 57)),
    ],
    ids=["ltx2", "stable_audio", "cosmos"],
)
def test_buffers_hold_the_largest_job_with_little_to_spare(tmp_path, family, from_encoder, from_denoiser):
    """1280x1024 and 257 frames at 1 fps, or 600 seconds of sound."""
    for pool, needed in zip(pools_of(tmp_path, *family), (from_encoder, from_denoiser), strict=False):
        assert needed < build_stages(pool.settings)[0].stage.output_size().largest(LIMITS) < 1.2 * needed


@pytest.mark.parametrize("family", [LTX2, AUDIO, COSMOS], ids=lambda family: family[0])
def test_every_pool_refuses_a_checkpoint_of_another_family(tmp_path, family):
    preset, pipeline, scheduler = family
    for pool in pools_of(tmp_path, preset, "WanPipeline", scheduler):
        with pytest.raises(StartupError, match=f"{pipeline} checkpoints, but this is a WanPipeline"):
            build_stages(pool.settings)
