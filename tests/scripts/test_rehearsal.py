"""The rehearsal's checkpoint and checks, and the JSON that the GPU targets write."""

import json
import os
import subprocess
import sys

import pytest

from scripts.bench import card_memory
from scripts.bench.comparing import Target
from scripts.bench.full_size_checkpoint import Checkpoint
from scripts.bench.running import run_all
from scripts.bench.session import Session
from tests.support.server import ROOT, wait_for

FAKE_NVIDIA_SMI = """#!/bin/sh
case "$*" in
  "--id=GPU-b --query-gpu=memory.used"*) printf '300\\n9000\\n700\\n'; exec sleep 600;;
  *) printf '0, GPU-a, First, 16000\\n1, GPU-b, Second, 24000\\n';;
esac
"""


def run_python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def test_the_full_size_models_have_the_real_ones_parameters():
    millions = {name: round(model.num_parameters() / 1e6) for name, model in Checkpoint().models().items()}
    assert millions == {"text_encoder": 5681, "transformer": 1419, "vae": 127}


@pytest.mark.slow
def test_a_shrunk_rehearsal_plays_and_is_close_to_stock(tmp_path):
    folder, small = tmp_path / "model", ["--size", "64x32", "--frames", "5"]
    done = run_python("scripts/rehearsal.py", "--shrunk", "--keep", folder, "--json", tmp_path / "json", *small)
    assert done.returncode == 0, done.stderr
    assert "The MP4 plays: 64x32, 5 frames at 16 fps" in done.stdout
    entries = json.loads((tmp_path / "json").read_text())["benchmarks"]["full_size"]["entries"]
    figures = {entry["label"]: entry["median"] for entry in entries if "label" in entry}
    assert figures["most levels off stock's frames"] <= 2
    assert figures["stagepipe, denoiser"] > 0 < figures["stock Diffusers, denoiser"]

    shards = json.loads((folder / "text_encoder/model.safetensors.index.json").read_text())["weight_map"]
    assert shards["shared.weight"] == "model-00001-of-00005.safetensors" and "encoder.embed_tokens.weight" not in shards
    assert (folder / "transformer/diffusion_pytorch_model-00002-of-00002.safetensors").exists()
    assert json.loads((folder / "model_index.json").read_text())["transformer_2"] == [None, None]
    assert not Checkpoint().is_in(folder)


def test_a_cards_memory_is_read_from_the_driver(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(FAKE_NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with card_memory.watching("cuda:0") as samples:
        wait_for(lambda: len(samples) == 3)
    assert samples == [300, 9000, 700]


def test_a_run_that_is_cut_short_leaves_its_figures(tmp_path, monkeypatch):
    def cut_short(session):
        session.report.figure("speed", [1.0, 4.0, 2.0], "x", Target("at least", 3))
        raise KeyboardInterrupt

    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    with pytest.raises(KeyboardInterrupt):
        run_all(Session(json_file=tmp_path / "json"), {"first": lambda session: None, "second": cut_short})
    first, second = json.loads((tmp_path / "json").read_text())["benchmarks"].values()
    assert first["finished"] and not second["finished"]
    assert [(entry["median"], entry["met"]) for entry in second["entries"]] == [(2.0, False)]


def test_each_tests_outcome_is_written(tmp_path):
    tests = (
        "import pytest\ndef test_good(): pass\ndef test_bad(): assert 1 == 2\ndef test_not_here(): pytest.skip('no')"
    )
    (tmp_path / "tests/gpu").mkdir(parents=True)
    (tmp_path / "tests/gpu/test_it.py").write_text(tests)
    command = [sys.executable, ROOT / "scripts/gpu_tests.py", "--json", "json", "-q"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert subprocess.run(command, cwd=tmp_path, env=env, capture_output=True).returncode == 1
    report = json.loads((tmp_path / "json").read_text())
    assert (report["exit_status"], report["counts"]) == (1, {"passed": 1, "failed": 1, "skipped": 1})
    assert "assert 1 == 2" in report["tests"]["tests/gpu/test_it.py::test_bad"]["message"]
