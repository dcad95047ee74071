"""`stagepipe selftest` finds planted faults. tests/test_install.py shows that a sound installation passes."""

import asyncio
import io
import json
import os
import signal
import subprocess

import numpy as np
import psutil
import pytest
import torch

from stagepipe import Stage
from stagepipe.config.plan import load_plan
from stagepipe.errors import PayloadError
from stagepipe.logs import LogSettings
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.selftest import comparison, stages
from stagepipe.selftest.report import redact
from stagepipe.selftest.runner import SelfTest
from stagepipe.stages.base import Job, StageContext
from tests.support.checkpoints import tiny
from tests.support.image_checkpoints import tiny_images
from tests.support.server import STAGEPIPE, run_cli
from tests.support.stock import SMALL, Ours, Stock, levels_apart

JOB = ResolvedRequest(prompt="a", width=32, height=32, num_frames=1, fps=1, num_inference_steps=1, seed=3)
FAULTS = "tests.support.selftest_faults"


def model_checks(config, *settings, model=None):
    test = SelfTest(config, model and str(model), settings, LogSettings())
    asyncio.run(test.check_model())
    return {check.name: check for check in test.report.checks}


def statuses(checks):
    return {name: check.status for name, check in checks.items()}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.slow
def test_a_decoder_that_is_one_level_off_fails_the_command():
    secret = "a-key-that-must-not-be-shown"
    flags = ["--json", "--set", f"stages.decoder.uses={FAULTS}:OneLevelOff"]
    done = run_cli("selftest", "demo", *flags, env={"STAGEPIPE_API_KEY": secret, "CUDA_VISIBLE_DEVICES": ""})
    report = json.loads(done.stdout)
    assert (done.returncode, report["version"], report["passed"]) == (1, 1, False)
    assert {check["name"]: check["status"] for check in report["checks"]} == {
        **dict.fromkeys(["torch", "connector.shm", "connector.tcp", "generate", "recovery", "fast"], "passed"),
        "connector.cuda_ipc": "skipped",
        "reference": "failed",
    }
    assert report["checks"][-1]["figures"]["levels"] == 1
    assert "chatter" in done.stderr and secret not in done.stdout


@pytest.mark.slow
def test_a_denoiser_that_loses_state_and_drifts_when_fast_fails_both_checks():
    checks = model_checks("demo", f"stages.denoiser.uses={FAULTS}:Forgetful")
    assert statuses(checks) == {"generate": "passed", "recovery": "failed", "fast": "failed", "reference": "passed"}
    assert "the bytes differ" in checks["recovery"].detail


@pytest.mark.slow
def test_a_model_that_cannot_load_is_a_failed_check(tmp_path):
    checks = model_checks(None, model=tmp_path)
    assert statuses(checks) == {"generate": "failed", "recovery": "skipped", "fast": "skipped", "reference": "skipped"}
    assert "model_index.json" in checks["generate"].detail


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "name"), [("wan_i2v", "wan_i2v"), ("flux", "flux_schnell")])
def test_another_model_passes(tmp_path_factory, preset, name):
    model = (tiny_images if preset == "flux" else tiny)(tmp_path_factory, name)
    checks = model_checks(preset, "stages.denoiser.replicas=2", "cluster.listen=127.0.0.1:1", model=model)
    assert set(statuses(checks).values()) == {"passed"}, checks


@pytest.mark.parametrize("sampler", ["unipc", "euler_linear"])
def test_stock_follows_a_requests_sampler(wan21, sampler):
    stock, case = Stock(wan21), SMALL | {"sampler": sampler, "flow_shift": 5.0}
    ours = Ours(wan21).frames(**case)
    assert (
        levels_apart(ours, stock.frames(**case)) == 0 < levels_apart(ours, stock.frames(**case | {"sampler": "euler"}))
    )


def test_offloading_leaves_stocks_frames_alone(wan21):
    whole, case = Stock(wan21), SMALL | {"num_inference_steps": 1, "num_frames": 1}
    models = whole.pipeline.text_encoder, whole.pipeline.transformer, whole.pipeline.vae
    largest = max(sum(weight.nbytes for weight in model.parameters()) for model in models)
    for room_bytes, hook in (largest, "_hf_hook"), (largest - 1, "_diffusers_hook"):
        offloaded = Stock(wan21, room_bytes=room_bytes)
        assert any(hasattr(module, hook) for module in offloaded.pipeline.text_encoder.modules())
        assert levels_apart(offloaded.frames(**case), whole.frames(**case)) == 0


def test_an_interrupted_run_still_prints_its_report():
    with psutil.Popen([*STAGEPIPE, "selftest", "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"torch" in next(line for line in process.stderr if line.startswith(b"passed"))
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate()[0])
    assert process.returncode == 1 and [report["checks"][at]["name"] for at in (0, -1)] == ["torch", "finished"]


def test_a_bad_config_is_refused_before_any_check():
    done = run_cli("selftest", "demo", "--set", "stages.denoser.threads=1")
    assert (done.returncode, done.stdout) == (2, "") and "there is no stage 'denoser'" in done.stderr


def test_the_receiver_notices_one_wrong_value():
    context = StageContext(None, torch.device("cpu"), "auto", "fast", Stage.Options())
    payload, receiver = stages.Sender(context).run(Job("a", JOB), None), stages.Receiver(context)
    assert receiver.run(Job("a", JOB), payload).media.frames.shape == (1, 32, 32, 3)
    payload.embed.prompt[-1] += 1
    with pytest.raises(PayloadError, match="not the one that was sent"):
        receiver.run(Job("a", JOB), payload)


@pytest.mark.parametrize(
    ("off_by", "most_levels", "status"),
    [(0, 0, "passed"), (1, 0, "failed"), (2, 2, "passed"), (3, 2, "failed"), (8, None, "passed"), (9, None, "failed")],
)
def test_each_bound(off_by, most_levels, status):
    stock = np.arange(48, dtype=np.uint8).reshape(1, 4, 4, 3) + 20
    assert comparison.compare("x", npy(stock - off_by), npy(stock), most_levels).status == status


def test_blank_frames_and_other_shapes_do_not_pass():
    blank = np.zeros((2, 4, 4, 3), np.uint8)
    assert "blank" in comparison.compare("x", npy(blank), npy(blank), 0).detail
    assert "shape" in comparison.compare("x", npy(blank[:1]), npy(blank), 0).detail


def test_options_that_stock_lacks_are_named():
    def plan(setting):
        return load_plan("demo", None, [f"stages.denoiser.options.{setting}"])

    assert "stages.denoiser.options.fp8_weights" in comparison.why_stock_differs(plan("fp8_weights=true"), JOB)
    assert comparison.why_stock_differs(plan("fp8_weights=false"), JOB) is None
    for setting in ("fp8_matmul=true", "guidance_reuse=0", "guidance_interval=[0, 0.5]"):
        assert setting.partition("=")[0] in comparison.why_stock_differs(plan(setting), JOB)
    assert comparison.why_rounding_differs(plan("compile=[]")) is None
    assert "attention_backend" in comparison.why_rounding_differs(plan("attention_backend=_native_math"))
    assert comparison.why_rounding_differs(plan("max_loaded_loras=1")) is None


def test_an_error_loses_its_secrets(monkeypatch):
    monkeypatch.setattr(
        os, "environ", {"HF_TOKEN": "hf_abcdef\n", "HOME": "/home/ann", "TOKENIZERS_PARALLELISM": "false"}
    )
    text = "hf_abcdef is false for https://ann:p@ss@hub.example/x in /home/ann/models"
    assert redact(text) == "$HF_TOKEN is false for https://hub.example/x in ~/models"
