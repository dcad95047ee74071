"""Input files through the Python API, the command line and `check_stage`."""

import numpy as np
from PIL import Image

import stagepipe
from stagepipe.testing import check_stage
from tests.support.clips import load_npy
from tests.support.editing import STAGES, encode_clip, png, ramp
from tests.support.server import run_cli
from tests.support.steering import POOLS

OVERRIDES = {f"stages.{pool}.uses": uses for pool, uses in zip(POOLS, STAGES, strict=True)}


def test_the_python_api_and_the_inline_command_take_the_same_inputs(tmp_path):
    (clip := tmp_path / "clip.mp4").write_bytes(encode_clip(ramp(5), tone_hz=440))
    (red := tmp_path / "red.png").write_bytes(png("red"))
    with stagepipe.Pipeline("synthetic", overrides=OVERRIDES) as pipeline:
        picture = pipeline.generate(
            "a", image=[red, Image.new("RGB", (8, 8), "blue")], modality="image", output_format="npy"
        )
        assert load_npy(picture.data)[0, [0, -1]].tolist() == [[255, 0, 0], [0, 0, 255]]
        frames = [Image.fromarray(frame) for frame in ramp(5)]
        kept = pipeline.generate("a", video=frames, mask=png("black", (48, 32)), output_format="npy")
        np.testing.assert_equal(load_npy(kept.data), ramp(5))
        assert pipeline.generate("a", extend=kept).num_frames == 5 + 8
        *events, done = pipeline.stream("a", extend=clip, last_frame=red, seed=1)
        assert any(event.type == "chunk" for event in events)
    settings = [part for key, uses in OVERRIDES.items() for part in ("--set", f"{key}={uses}")]
    flags = ["--extend", clip, "--last-frame", red, "--seed", 1, "--inline", "-o", tmp_path / "out.mp4"]
    ran = run_cli("generate", "synthetic", "a", *settings, *flags)
    assert ran.returncode == 0, ran.stderr
    assert (tmp_path / "out.mp4").read_bytes() == done.result.data


def test_check_stage_gives_each_job_its_own_inputs():
    same = {"prompt": "a", "seed": 1}
    second = same | {"image": [png("red"), png("green")]}
    checked = check_stage("synthetic", "decoder", overrides=OVERRIDES, **same, image=[png("red")] * 2, second=second)
    assert checked.steps == 1
