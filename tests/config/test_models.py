"""A model in place of a config, and the mistakes that people make in naming one."""

import json
import re
import shutil

import pytest
from click.testing import CliRunner

from stagepipe import ConfigError
from stagepipe.cli import main
from stagepipe.config.plan import load_plan
from stagepipe.config.presets import DEMO_MODEL


def checkpoint(folder, pipeline="WanPipeline", **index):
    folder.mkdir(parents=True)
    (folder / "model_index.json").write_text(json.dumps({"_class_name": pipeline, **index}))
    return str(folder)


def check(*arguments):
    return CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("preset", "pipeline", "index"),
    [
        ("wan_t2v", "WanPipeline", {"boundary_ratio": None}),
        ("wan22_t2v", "WanPipeline", {"boundary_ratio": 0.875}),
        ("wan_ti2v", "WanPipeline", {"expand_timesteps": True}),
        ("wan_i2v", "WanImageToVideoPipeline", {}),
        ("fastwan", "WanDMDPipeline", {}),
        ("flux", "FluxPipeline", {}),
        ("qwen_image", "QwenImagePipeline", {}),
        ("z_image", "ZImagePipeline", {}),
        ("ltx2", "LTX2Pipeline", {}),
        ("stable_audio", "StableAudio3Pipeline", {}),
        ("cosmos_policy", "Cosmos3OmniPipeline", {}),
    ],
)
def test_a_folder_gets_its_familys_stages_and_limits_and_no_more(tmp_path, preset, pipeline, index):
    plan, family = load_plan(checkpoint(tmp_path / "mine", pipeline, **index)), load_plan(preset)
    assert (plan.config.stages, plan.config.limits) == (family.config.stages, family.config.limits)
    assert plan.document.data.keys() <= {"model", "stages", "limits"}
    assert (plan.served_name, plan.pools[0].settings.model) == ("mine", str(tmp_path / "mine"))
    assert not {str(tmp_path), str(tmp_path / "mine")} & set(plan.pools[0].settings.import_paths)


def test_a_file_or_preset_of_that_name_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint(tmp_path / "flux")
    assert load_plan("flux").pools[0].settings.uses == ("flux.encoder",)
    assert load_plan("./flux").pools[0].settings.uses == ("wan.encoder",)
    (tmp_path / "flux/wan").write_text("stages: [{name: own, uses: x}]")
    assert load_plan("flux/wan").pools[0].name == "own"


def test_each_model_has_a_state_folder_of_its_own(tmp_path, monkeypatch):
    folders = [checkpoint(tmp_path / name) for name in ("a/wan2.1", "a/wan2.2", "b/wan2.1")]
    names = [load_plan(folder).name for folder in folders]
    assert len(set(names)) == 3 and names[0].startswith("wan2.1-")
    monkeypatch.chdir(folders[0])
    assert (load_plan(".").name, load_plan("wan_t2v", ".").name) == (names[0], "wan_t2v")


def test_messages_name_the_model_and_not_a_preset():
    result = check(DEMO_MODEL, "--set", "stages.denoiser.replicas=2")
    assert result.exit_code == 0 and f"{DEMO_MODEL} is valid" in result.output and ".yaml" not in result.output
    with pytest.raises(ConfigError, match=r"^--set limits\.max_step: limits\.max_step: unknown key"):
        load_plan(str(DEMO_MODEL), overrides=["limits.max_step=1"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Wan2.2-T2V-A14B", "use Wan-AI/Wan2.2-T2V-A14B-Diffusers"),
        ("sdxl/unet", "It is one component of"),
        (".", "There is one in"),
        ("wan.safetensors", "--set weights.transformer=FILE"),
        ("configs/typo.yaml", "no such file or preset"),
    ],
)
def test_what_is_no_model_that_we_serve_is_explained(tmp_path, monkeypatch, name, expected):
    monkeypatch.chdir(tmp_path)
    checkpoint(tmp_path / "sdxl", "StableDiffusionXLPipeline")
    for folder in ("sdxl/unet", "Wan2.2-T2V-A14B"):
        (tmp_path / folder).mkdir()
    with pytest.raises(ConfigError, match=re.escape(expected)):
        load_plan(name)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("x.safetensors", "--set weights.transformer=FILE"),
        ("${STAGEPIPE_UNSET}", "the environment variable STAGEPIPE_UNSET is not set"),
        ("$STAGEPIPE_UNSET/wan", "the environment variable STAGEPIPE_UNSET is not set"),
    ],
)
def test_check_says_how_to_name_the_model(model, expected):
    result = check("wan_t2v", "--model", model)
    assert result.exit_code == 2 and expected in result.output


def test_paths_take_variables_and_are_found_beside_the_config(tmp_path, monkeypatch):
    shutil.copy(DEMO_MODEL / "vae/diffusion_pytorch_model.safetensors", tmp_path / "vae.safetensors")
    config = tmp_path / "my.yaml"
    config.write_text("model: ${DIR}\nweights: {vae: vae.safetensors}\nstages: [{name: a, uses: wan.decoder}]")
    for value, name in ((str(DEMO_MODEL), "demo_model"), ("acme/wan", "acme/wan")):
        monkeypatch.setenv("DIR", value)
        plan = load_plan(str(config))
        assert (plan.pools[0].settings.model, plan.served_name) == (value, name)
        assert plan.pools[0].settings.weights == {"vae": str(tmp_path / "vae.safetensors")}


def test_serve_is_another_name_for_launch():
    assert main.get_command(None, "serve") is main.get_command(None, "launch")
