import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import stagepipe
from stagepipe.cli import main
from stagepipe.config.devices import planned_cards
from stagepipe.config.plan import load_plan
from stagepipe.errors import ConfigError, PayloadError
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages.base import Job
from stagepipe.testing import check_stage
from stagepipe.worker.stage_runner import ResumePoint, StageRunner, build_stages
from tests.support import clips
from tests.support.image_checkpoints import tiny_stable_diffusion
from tests.support.server import ROOT, Server

WATERMARK = ROOT / "examples/watermark"
CONFIG = WATERMARK / "watermark.yaml"
PROMPT = "a red circle moving left"
SMALL = {"num_inference_steps": 2, "num_frames": 5}


def test_the_clients(demo, tmp_path):
    for script in ("openai_client.py", "live_stream.py"):
        subprocess.run([sys.executable, ROOT / "examples" / script, demo.url], cwd=tmp_path, check=True)
    assert [len(clips.decode_mp4(path.read_bytes())[0]) for path in tmp_path.glob("*.mp4")] == [17] * 3
    assert clips.decode_picture((tmp_path / "image.png").read_bytes()).shape == (64, 64, 3)


@pytest.fixture
def own_imports(monkeypatch):
    """Stages add their config's folder to the path, and their modules stay imported."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for module in ("stagepipe_watermark", "smoothing", "stable_diffusion"):
        sys.modules.pop(module, None)


@pytest.fixture
def entry_points(tmp_path, own_imports):
    """The example's entry points as an installer records them, with no index needed."""
    project = tomllib.loads((WATERMARK / "pyproject.toml").read_text())["project"]
    ((group, entries),) = project["entry-points"].items()
    (record := tmp_path / "stagepipe_watermark-0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {project['name']}\n")
    (record / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))
    sys.path += [str(tmp_path), str(WATERMARK / "src")]


def generate_inline(config, out):
    result = CliRunner().invoke(main, ["generate", str(config), PROMPT, "--seed=1", "--steps=2", "--inline", "-o", out])
    assert result.exit_code == 0, result.output
    return np.load(out)


def assert_is_marked(marked, plain):
    """White letters in the bottom right corner of every frame, and no other change."""
    gain = marked.astype(int) - plain
    assert gain.min() == 0 and not gain[:, :48].any() and not gain[:, :, :24].any()
    assert ((gain.max(axis=-1) > 60).sum(axis=(1, 2)) > 20).all()


@pytest.mark.parametrize("stage", ["watermark.lettering", "watermark.stamp"])
def test_the_watermark_is_found_by_its_entry_points_and_passes_the_check(entry_points, stage):
    assert check_stage(CONFIG, stage, **SMALL).steps == 2


@pytest.mark.parametrize("count", [0, 2])
def test_the_watermark_fits_the_frames_that_come_and_keeps_sound_and_actions(entry_points, count):
    runner = StageRunner(build_stages(load_plan(str(CONFIG)).pools[-1].settings))
    request = ResolvedRequest(prompt="a", width=128, height=128, num_frames=2, fps=8, num_inference_steps=1, seed=0)
    others = {"media.audio": torch.rand(2, 9), "action": torch.rand(2, 3)}
    values = others | {"media.frames": torch.zeros(count, 48, 80, 3, dtype=torch.uint8)}
    *_, last = runner.run(runner.jobs_per_stage(Job("job", request)), ResumePoint(0, 0, values))
    assert [bool(frame.any()) for frame in last.output["media.frames"]] == [True] * count
    assert all(torch.equal(last.output[key], value) for key, value in others.items())


def test_a_misspelt_entry_point_is_suggested(entry_points):
    with pytest.raises(ConfigError, match=r"unknown stage 'watermark\.stomp'; did you mean 'watermark\.stamp'"):
        check_stage(CONFIG, "watermark", overrides={"stages.watermark.uses": "watermark.stomp"})


def test_the_typed_field_is_required(entry_points):
    alone = {"stages.watermark.uses": "watermark.stamp", "stages.watermark.options": {}}
    with pytest.raises(PayloadError, match="model -> watermark: stencil: is required but missing"):
        check_stage(CONFIG, "watermark", overrides=alone, **SMALL)


def test_a_stage_is_found_beside_its_config(tmp_path, own_imports):
    shutil.copy(WATERMARK / "src/stagepipe_watermark.py", tmp_path)
    by_class = "[stagepipe_watermark:Lettering, stagepipe_watermark:Stamp]"
    config = tmp_path / "beside.yaml"
    config.write_text(CONFIG.read_text().replace("[watermark.lettering, watermark.stamp]", by_class))
    assert_is_marked(generate_inline(config, tmp_path / "a.npy"), generate_inline("demo", tmp_path / "b.npy"))


def test_the_guides_stages_pass_their_tests(tmp_path, own_imports, monkeypatch):
    blocks = re.findall(r"```\w+\n# (\S+)\n(.*?)```", (ROOT / "docs/own-stages.md").read_text(), re.DOTALL)
    for name, text in blocks:
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    for test in ("test_negative", "test_smoothing"):
        exec((tmp_path / f"{test}.py").read_text(), names := {})
        names[test]()


@pytest.mark.install
def test_the_watermark_runs_in_a_pool_from_an_installed_package(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", WATERMARK]
    subprocess.run(install, check=True)
    assert "Requires-Dist" not in next(tmp_path.glob("site/*.dist-info/METADATA")).read_text()
    with Server(tmp_path, shutil.copy(CONFIG, tmp_path), env={"PYTHONPATH": f"{tmp_path / 'site'}:{ROOT}"}) as server:
        marked = server.frames(PROMPT, num_inference_steps=2)
        assert server.worker("watermark").pid != server.worker("model").pid
    assert_is_marked(marked, generate_inline("demo", tmp_path / "plain.npy"))


def test_a_family_written_outside_equals_stock_resumes_and_is_placed_by_its_roles(tmp_path, own_imports):
    config, stock = ROOT / "examples/stable_diffusion/stable_diffusion.yaml", tiny_stable_diffusion()
    stock.save_pretrained(tmp_path)
    with stagepipe.Pipeline(
        config, model=tmp_path, overrides={f"stages.{p}.threads": 1 for p in ("text", "unet", "vae")}
    ) as pipe:
        for guidance in (7.5, 1):
            fields = {"prompt": PROMPT, "num_inference_steps": 3, "guidance_scale": guidance}
            (expected,) = stock(**fields, generator=torch.Generator().manual_seed(1)).images
            result = pipe.generate(**fields, seed=1)
            assert np.array_equal(clips.decode_picture(result.data), expected) and np.ptp(expected) > 50
    assert result.stage_durations["text"] == 0, "the second job found its prompts in the cache"
    assert check_stage(config, "unet", model=tmp_path, num_inference_steps=3).resumes == 2
    plan = load_plan(str(config), str(tmp_path), cards=planned_cards(2, None))
    assert [pool.devices for pool in plan.pools] == [("cuda:1",), ("cuda:0",), ("cuda:1",)]
