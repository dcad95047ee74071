import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from stagepipe.cli import main
from stagepipe.config.presets import presets
from tests.support.server import ROOT, free_port, run_cli


def invoke(*arguments, env=None):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], env=env, catch_exceptions=False)


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "stagepipe", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "launch" in done.stdout and "click" in imported
    assert not imported & {"torch", "aiohttp", "numpy", "zmq", "yaml"}


def test_generate_through_pools_and_inline_write_the_same_file(tmp_path):
    flags = ("a prompt", "--size", "49x32", "--num-frames", 3, "--steps", 6, "--seed", 0)
    pools = run_cli("generate", "synthetic", *flags, "-o", tmp_path / "pools.mp4")
    inline = invoke("generate", "synthetic", *flags, "-o", tmp_path / "inline.MP4", "--inline")
    assert "48x32, 3 frames at 16 fps, seed 0" in pools.stdout and "rounded down" in pools.stderr
    assert inline.exit_code == 0
    assert (tmp_path / "pools.mp4").read_bytes() == (tmp_path / "inline.MP4").read_bytes()


def test_generate_takes_the_length_of_a_sound(tmp_path):
    uses = ["synthetic.encoder", *(f"tests.support.omni_stages:Sound{part}" for part in ("Denoiser", "Decoder"))]
    flags = ("--set", f"stages={[{'name': 'all', 'uses': uses}]}", "--inline", "-o", tmp_path / "out.pcm")
    invoke("generate", "synthetic", "rain", "--audio-length", 1.5, *flags, env={"STAGEPIPE_TEST_FOLDER": str(tmp_path)})
    assert (tmp_path / "out.pcm").stat().st_size == 1.5 * 24000 * 2 * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("generate", "demo", "a", "-o", "out.gif"), "the extension must be one of .mp4"),
        (("generate", "demo", "a", "-o", "nowhere/out.mp4"), "nowhere is not a folder"),
        (("generate", "demo", "a", "-o", "out.mp4", "--steps", 0), "num_inference_steps: expected"),
        (("generate", "synthetic", "a", "-o", "out.wav", "--audio-length", 0), "audio_length: expected"),
        (("generate", "synthetic", "a", "-o", "out.mp4", "--inline", "--enhance-prompt"), "has no rewriter stage"),
        (("check", "wan_tv2"), "did you mean 'wan_t2v'?"),
        (("check", "demo", "--set", "stages.decoder.uses=wan.decodr"), "did you mean 'wan.decoder'?"),
        (("check", "demo", "--set", "stages.decoder.uses=json:loads"), "not a subclass of stagepipe.Stage"),
        (("check", "synthetic", "--set", "defaults.guidance_scale=3"), "guidance_scale: 3.0 is not supported"),
        (("check", "~nobody-at-all/my.yaml"), "no such file or preset"),
        (("check", "synthetic", "--set", "access.api_key_file=nope"), "access.api_key_file: there is no nope"),
        (("init", "wan"), "there is no preset 'wan'"),
    ],
)
def test_bad_input_exits_2_with_the_cause(arguments, message):
    result = invoke(*arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_check_names_the_line_of_a_bad_option(tmp_path):
    (tmp_path / "my.yaml").write_text("stages:\n- name: a\n  uses: synthetic.denoiser\n  options:\n    step_ms: soon\n")
    result = invoke("check", tmp_path / "my.yaml")
    assert result.exit_code == 2 and "my.yaml:5: stages.a.options.step_ms: expected a finite number" in result.stderr


def test_check_shows_physical_cards_buffers_and_weights():
    arguments = ("check", "wan_t2v", "--model", "demo", "--set")
    env = {"CUDA_VISIBLE_DEVICES": "2,3,4,5", "PATH": ""}
    result = invoke(*arguments, "stages.denoiser.devices=[cuda:2]", env=env)
    assert result.exit_code == 0
    assert "cuda:2 (physical card 4)  2.1" in result.stdout and f"({2 * 512 * 32 * 4 + 4 * 512} bytes)" in result.stdout
    assert invoke(*arguments, "stages.denoiser.devices=[cuda:4]", env=env).exit_code == 2


def test_check_notes_defaults_that_the_limits_refuse():
    assert (
        "relies on the defaults will be refused" in invoke("check", "synthetic", "--set", "limits.max_steps=3").stdout
    )


def test_init_writes_a_preset_and_never_overwrites(tmp_path):
    assert invoke("init", "wan_t2v", tmp_path / "my.yaml").exit_code == 0
    assert "exists" in invoke("init", "demo", tmp_path / "my.yaml").stderr
    assert (tmp_path / "my.yaml").read_text() == presets()["wan_t2v"].read_text()


def test_status(synthetic):
    printed, served = json.loads(invoke("status", "--json", "--url", synthetic.url).stdout), synthetic.status()
    assert printed["servers"][0].pop("last_seen") <= served["servers"][0].pop("last_seen")
    assert printed == served
    assert "denoiser -> decoder  shm" in invoke("status", "--url", synthetic.url).stdout
    absent = invoke("status", "--url", f"http://127.0.0.1:{free_port()}")
    assert absent.exit_code == 1 and "no stagepipe server answers" in absent.stderr


def test_launch_prints_a_line_to_try(synthetic):
    assert f"curl {synthetic.url}/v1/videos/sync" in synthetic.log


def test_presets_are_listed_with_their_models():
    _, *lines = invoke("presets").output.strip().splitlines()
    rows = {name: rest for name, *rest in (line.split(maxsplit=2) for line in lines)}
    assert rows.keys() == presets().keys()
    assert rows["wan_t2v"] == ["Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "Wan 2.1 text-to-video."]


@pytest.mark.parametrize(
    ("words", "offered"),
    [("bat", "plain,batch"), ("launch synth", "plain,synthetic"), ("check ./my", "file,./my")],
)
def test_a_shell_completes_commands_presets_and_files(words, offered):
    env = {
        "_STAGEPIPE_COMPLETE": "bash_complete",
        "COMP_WORDS": f"stagepipe {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    assert CliRunner().invoke(main, prog_name="stagepipe", env=env).output.split() == [offered]


def test_make_demo_installs_no_development_tools(tmp_path):
    steps = subprocess.run(["make", "-n", "demo", f"VENV={tmp_path}"], capture_output=True, text=True, cwd=ROOT).stdout
    assert [line.split()[-1] for line in steps.splitlines() if "pip install" in line] == ["."]
