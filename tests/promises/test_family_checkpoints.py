"""The checkpoints that e1e5589 wrote for the families that had denoising loops of their own.

Each family has one from after step 3 of 5, and one of the decoder's input. They are of the tests' tiny models.
"""

import lzma
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from stagepipe.payload import packing
from stagepipe.worker.io import checkpoint_file
from stagepipe.worker.stage_runner import ResumePoint
from tests.support.image_checkpoints import tiny_images
from tests.support.omni_checkpoints import tiny
from tests.support.stock import START, Ours

SAVED = Path(__file__).with_name("e1e5589") / "checkpoints"
JOB = {"prompt": "a red fox", "negative_prompt": "owl", "seed": 1, "num_inference_steps": 5}
CASES = {
    "flux": (tiny_images, "flux_dev", {"size": "48x32", "true_cfg_scale": 2}),
    "qwen_image": (tiny_images, "qwen_image", {"size": "48x32"}),
    "z_image": (tiny_images, "z_image", {"size": "48x32", "guidance_scale": 2}),
    "ltx2": (tiny, "ltx2", {"size": "96x64", "num_frames": 9, "extra_params": {"stg_block": 1}}),
    "stable_audio": (tiny, "stable_audio", {"audio_length": 0.5, "guidance_scale": 2}),
    "cosmos_policy": (tiny, "cosmos", {"size": "80x48", "num_frames": 5, "extra_params": {"resolution_tier": 256}}),
}


@pytest.mark.parametrize("preset", CASES)
def test_a_job_goes_on_from_where_it_was_saved(tmp_path_factory, tmp_path, preset):
    build, name, fields = CASES[preset]
    ours, fields = Ours(build(tmp_path_factory, name), preset), JOB | fields
    if preset == "cosmos_policy":
        Image.new("RGB", (80, 48), "red").save(picture := tmp_path / "red.png")
        fields["image"] = picture
    *_, straight = ours.runner.run(ours.jobs(**fields), START)
    for index, pool in ((1, "denoiser"), (2, "decoder")):
        (file := tmp_path / pool).write_bytes(lzma.decompress((SAVED / f"{preset}.{pool}.xz").read_bytes()))
        header, body = checkpoint_file.read(file)
        start = ResumePoint(index, header.step, packing.views(header.manifest, body))
        *steps, resumed = ours.runner.run(ours.jobs(**fields), start)
        assert [step.step for step in steps] == ([4, 5] if pool == "denoiser" else [])
        assert resumed.output.keys() == straight.output.keys()
        # Another CPU may have rounded the saved steps differently.
        for key in straight.output.keys() & {"media.frames", "media.audio", "action"}:
            apart = np.abs(resumed.output[key].double().numpy() - straight.output[key].numpy()).max()
            assert apart <= (1 if key == "media.frames" else 1e-4), (pool, key)
