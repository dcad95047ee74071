import json
import re
import subprocess
import sys

import pytest
import yaml

from stagepipe.config.plan import load_plan
from stagepipe.planner.sources import load_profile, portable_config, published
from tests.cli.test_cli import invoke
from tests.support.server import ROOT

PROFILE = """\
version: 1
defaults: {steps: 4, size: 64x64, frames: 9}
stages:
  - {name: encoder, memory_gb: 10, times: [{once_s: 0.5}]}
  - {name: denoiser, memory_gb: 20, times: [{step_s: 0.25}]}
  - {name: decoder, memory_gb: 6, times: [{once_s: 0.5}]}
  - {name: interpolator, gpu: false, times: [{once_s: 2}]}
preset: wan_t2v_interpolated
"""
GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "PATH": ""}


def plan(*arguments):
    return invoke("plan", "--jobs", 24, *arguments)


def checked_pools(config, *flags):
    result = invoke("check", config, *flags, env=GPUS)
    assert result.exit_code == 0, result.stderr
    return {stage["name"]: stage["devices"] for stage in yaml.safe_load(config.read_text())["stages"]}


def cards(*numbers):
    return [f"cuda:{number}" for number in numbers]


@pytest.fixture
def profile(tmp_path):
    (tmp_path / "mine.yaml").write_text(PROFILE)
    return tmp_path / "mine.yaml"


@pytest.mark.parametrize("name", published())
def test_on_compute_alone_no_published_model_is_split(name):
    output = plan(name, "--gpus", 4, "--gpu-memory", 80).stdout
    assert "not measured by us" in output and "Verdict: do not split" in output and "unknown, not checked" in output


def test_a_monolith_that_does_not_fit_is_split(tmp_path):
    output = plan("wan21_14b", "--gpus", 8, "--gpu-memory", 32, "-o", tmp_path / "out.yaml").stdout
    assert "Verdict: split. The monolith needs 39 GB, and a card has 32." in output
    pools = checked_pools(tmp_path / "out.yaml", "--model", "demo")
    assert pools == {"encoder": cards(0), "denoiser": cards(*range(1, 8)), "decoder": cards(0)}
    assert "model: Wan-AI/Wan2.1-T2V-14B-Diffusers" in (tmp_path / "out.yaml").read_text()


def test_a_stage_that_needs_no_gpu_is_split_off(profile, tmp_path):
    output = plan(profile, "--gpus", 2, "-o", tmp_path / "out.yaml").stdout
    assert "Verdict: split. At full load the best split serves 2.00 times" in output
    assert re.search(r"interpolator +3 +cpu", output)
    pools = checked_pools(tmp_path / "out.yaml", "--model", "demo")
    assert pools == {"encoder_denoiser_decoder": cards(0, 1), "interpolator": "cpu"}


def test_the_monolith_is_written_and_no_file_is_overwritten(tmp_path):
    arguments = ("wan21_1_3b", "--gpus", 1, "-o", tmp_path / "out.yaml")
    assert "do not split. There is no second card" in plan(*arguments).stdout
    again = plan(*arguments, "--gpus", 2)
    assert again.exit_code == 2 and "File exists" in again.stderr
    assert checked_pools(tmp_path / "out.yaml", "--model", "demo") == {"encoder_denoiser_decoder": cards(0)}


def test_stages_whose_options_clash_share_cards_but_no_process(tmp_path):
    stages = [{"name": name, "times": [{"once_s": 1}]} for name in ("encoder", "high_noise", "low_noise", "decoder")]
    config = {"defaults": {"negative_prompt": "null", "seed": 7}, "aliases": ["no", "a: b", "é"]}
    data = {"version": 1, "defaults": {"steps": 4}, "stages": stages, "preset": "wan22_t2v_experts", "config": config}
    (tmp_path / "experts.json").write_text(json.dumps(data))
    assert "options.expert differs" in plan(tmp_path / "experts.json", "--gpus", 2, "-o", tmp_path / "out.yaml").stdout
    written = yaml.load((tmp_path / "out.yaml").read_text(), yaml.BaseLoader)
    assert [stage["devices"] for stage in written["stages"]] == [cards(0, 1)] * 4
    assert written["stages"][2]["options"] == {"expert": "low_noise"}
    config = load_plan(str(tmp_path / "out.yaml"), None, [f"stages.{s['name']}.devices=cpu" for s in stages]).config
    assert (config.defaults.negative_prompt, config.aliases) == ("null", ["no", "a: b", "é"])


def test_a_rate_is_sized_and_an_overload_is_named(profile):
    output = plan("fastwan22_5b", "--gpus", 4, "--rate", 2).stdout
    assert "more than these GPUs can serve, which is 1.409" in output
    assert "encoder 1, denoiser 1, decoder 6; or monolith 8." in output
    output = plan(profile, "--gpus", 4, "--rate", 0.5, "--shape", "frames=18").stdout
    assert "more than" not in output and "denoiser 2," in output and "'frames=18' was not measured" in output


def test_a_servers_profile_works_live_and_as_a_file(synthetic, tmp_path):
    synthetic.generate(size="48x48")
    (tmp_path / "saved.json").write_bytes(synthetic.get("/admin/profile").content)
    live = plan("--url", synthetic.url, "--gpus", 2, "-o", tmp_path / "out.yaml").stdout
    assert live.startswith(plan(tmp_path / "saved.json", "--gpus", 2).stdout)
    assert "synthetic, measured by a server on a CPU" in live and "unknown" not in live
    assert "alone needs" in plan("--url", synthetic.url, "--gpus", 3, "--gpu-memory", 0.001).stderr
    assert checked_pools(tmp_path / "out.yaml") == {"encoder_denoiser_decoder": cards(0, 1)}
    assert "heartbeat_s: 2" in (tmp_path / "out.yaml").read_text()
    encoder, denoiser, _ = (
        next(timing for timing in stage.times if timing.volume == 48 * 48 * 5)
        for stage in load_profile(str(tmp_path / "saved.json")).stages
    )
    assert encoder.once_s > 0 == encoder.step_s and denoiser.step_s > 0


def test_a_servers_config_works_from_any_folder(tmp_path):
    for name in ("key", "style.safetensors"):
        (tmp_path / name).write_text("secret")
    (tmp_path / "weights").mkdir()
    (tmp_path / "my.yaml").write_text(
        "model: weights\naccess: {api_key_file: key}\nlora: {adapters: {a: style.safetensors}, folders: [weights]}\n"
        "stages: [{name: a, uses: b}]"
    )
    data = portable_config(load_plan(str(tmp_path / "my.yaml")))
    assert data["model"] == data["lora"]["folders"][0] == str(tmp_path / "weights")
    assert data["lora"]["adapters"] == {"a": str(tmp_path / "style.safetensors")}
    assert data["access"] == {"api_key_file": str(tmp_path / "key")}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_from_windows(profile, encoding):
    expected = load_profile(str(profile))
    profile.write_bytes(PROFILE.replace("\n", "\r\n").encode(encoding))
    assert load_profile(str(profile)) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2\nlater: key", "mine.yaml:1: version: this release reads version 1, not '2'"),
        ("version: 1", "", "is this a config"),
        ("step_s", "steps_s", "mine.yaml:5: stages.denoiser.times.0.steps_s: unknown key; did you mean 'step_s'?"),
        ("0.25", "-1", "mine.yaml:5: stages.denoiser.times.0.step_s: expected a finite number"),
        ("{step_s: 0.25}", "", "'denoiser' has not been measured; send the server some jobs first"),
        ("{step_s: 0.25}", "{step_s: 1}, {step_s: 2}", "give each volume once"),
        (", frames: 9", "", "mine.yaml:2: defaults: give both size and frames"),
        ("name: decoder", "name: encoder", "there is already a stage named 'encoder'"),
        ("name: decoder", "name: vae", "they must be those of the preset or config: encoder, denoiser, decoder"),
        ("memory_gb", "gpu: false, memory_gb", "nothing to plan"),
        ("wan_t2v_interpolated", "wan_t2", "mine.yaml:8: preset: there is no 'wan_t2'"),
        ("preset", "config: {modle: a}\npreset", "mine.yaml:8: config.modle: unknown key"),
    ],
)
def test_a_bad_profile_is_refused_with_its_line(profile, old, new, message):
    profile.write_text(PROFILE.replace(old, new))
    result = plan(profile, "--gpus", 2)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give either --url or a PROFILE"),
        (("wan21_14b", "--url", "http://127.0.0.1:1"), "give either --url or a PROFILE"),
        (("wan",), "no such file or published profile; choose from fastwan22_5b"),
        (("wan21_14b", "--gpu-memory", 24), "'denoiser' alone needs 28 GB, and a card has 24"),
        (("wan21_14b", "--gpu-memory", 32), "do not fit on 1 x 32 GB"),
        (("wan21_14b", "--shape", "size=64x64"), "does not say at what size"),
        (("wan21_14b", "-o", "nowhere/out.yaml"), "cannot write nowhere/out.yaml"),
        (("turbowan21_1_3b", "-o", "nowhere/out.yaml"), "neither a 'preset' nor a 'config'"),
    ],
)
def test_bad_input_exits_2_with_the_cause(arguments, message):
    result = plan(*arguments, "--gpus", 1)
    assert result.exit_code == 2 and message in result.stderr


def test_it_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "stagepipe", "plan", "fastwan22_5b", "--gpus", "1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert "Verdict" in done.stdout and " torch\n" not in done.stderr
