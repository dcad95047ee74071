"""Downloads, against a hub of our own on loopback."""

import hashlib
import json
import os
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from stagepipe import ConfigError
from stagepipe.cli import main
from stagepipe.config import hub as our_hub
from stagepipe.config.models import preset_for
from stagepipe.config.plan import load_plan
from stagepipe.config.presets import DEMO_MODEL
from stagepipe.engine.served_model import ServedModel
from stagepipe.errors import StartupError
from stagepipe.stages.model_files import ModelFiles
from stagepipe.worker.inline import stages_of
from stagepipe.worker.stage_runner import StageRunner, build_stages, describe
from tests.support.server import Server, free_port, run_cli

REPOSITORY, TOKEN, COMMIT = "acme/wan", "hf_test", "c" * 40
RELEASED_WEIGHTS, RELEASED_FINGERPRINT = "b6924c99eb22deab558a69b0b354052c", "b437587551b2daa1b6410b1f70d3dee3"
"""What commit e1e5589 stored for CHAINED with this repository. Never remake them: they stand for what users have."""
FILES = {path.relative_to(DEMO_MODEL).as_posix(): path.read_bytes() for path in DEMO_MODEL.rglob("*") if path.is_file()}
FILES |= {"transformer/diffusion_pytorch_model.bin": b"a pickle", "assets/teaser.mp4": b"large"}


class Hub(BaseHTTPRequestHandler):
    """One private repository, with the branches `main` and `v2`, both at its last commit."""

    def do_GET(self):
        path, server = unquote(urlsplit(self.path).path), self.server
        server.requests += 1
        if (mishap := server.mishaps.get(server.requests)) == "silence":
            return self.rfile.read(1)  # Until the client gives up.
        if mishap:
            return self.reply(mishap, b"")
        if self.headers["Authorization"] != f"Bearer {TOKEN}" or REPOSITORY not in path:
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        revision = next(iter(re.findall(r"/(?:revision|tree|resolve)/([^/]+)", path)), "main")
        commit = list(server.commits)[-1] if revision in ("main", "v2") else revision
        if (files := server.commits.get(commit)) is None:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            return self.reply(200, json.dumps({"id": REPOSITORY, "sha": commit}).encode())
        name = path.partition(f"/resolve/{revision}/")[2]
        server.fetched.add(name)
        if name.endswith(".safetensors"):
            server.is_flowing.wait()
        return self.reply(200, files[name], {"ETag": hashlib.sha1(files[name]).hexdigest(), "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, server.is_flowing = set(), threading.Event()
        server.commits, server.requests, server.mishaps = {COMMIT: FILES}, 0, {}
        server.is_flowing.set()
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_CACHE": str(tmp_path / "cache/hub"),
            "HF_TOKEN": TOKEN,
        }
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.is_flowing.set()
        server.shutdown()


@pytest.fixture
def hub_here(hub, monkeypatch):
    """The hub for this process, whose library has read its environment already. Retries do not wait."""
    url = hub.env["HF_ENDPOINT"]
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.env["HF_HUB_CACHE"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    return hub


def check(*arguments):
    return CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False)


def served(*overrides):
    plan = load_plan("demo", REPOSITORY, [CHAINED, *overrides])
    return ServedModel(plan, {pool.name: describe(stages_of(plan, pool)) for pool in plan.pools})


def weights(names):
    return {name.partition("/")[0] for name in names if not name.endswith(".json")}


CHAINED = "stages=[{name: all, uses: [wan.encoder, wan.denoiser, wan.decoder], threads: 1, devices: cpu}]"
MODEL = ("--model", REPOSITORY, "--set", "revision=v2")


def test_a_stage_fetches_only_its_own_safetensors(hub):
    pulled = run_cli("pull", "demo", *MODEL, "--set", "stages=[{name: denoiser, uses: wan.denoiser}]", env=hub.env)
    assert pulled.returncode == 0, pulled.stderr
    assert {name for name in hub.fetched if not name.endswith(".json")} == {
        "transformer/diffusion_pytorch_model.safetensors"
    }


@pytest.mark.slow
def test_workers_download_and_then_work_offline(hub, tmp_path):
    with Server(tmp_path / "server", "demo", CHAINED, flags=MODEL, env=hub.env) as server:
        online = server.generate(num_inference_steps=2)
    assert weights(hub.fetched) == {"text_encoder", "transformer", "vae"}
    hub.fetched.clear()
    arguments = ("a red circle moving left", "--seed", 1, "--steps", 2, "--inline", "-o", tmp_path / "offline.npy")
    offline = run_cli("generate", "demo", *MODEL, *arguments, env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert offline.returncode == 0, offline.stderr
    assert (tmp_path / "offline.npy").read_bytes() == online
    assert not hub.fetched


def test_a_stalled_download_has_a_time_limit_of_its_own(hub, tmp_path):
    hub.is_flowing.clear()
    server = Server(tmp_path / "server", "demo", CHAINED, "timeouts.download_s=1", flags=MODEL, env=hub.env)
    server.assert_fails_to_start("not done downloading", "timeouts.download_s")


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (("--model", "acme/typo"), {}, "check the id, and set HF_TOKEN"),
        (("--model", REPOSITORY, "--set", "revision=v9"), {}, "no revision 'v9'"),
        ((), {"HF_ENDPOINT": "closed"}, "cannot be reached"),
        ((), {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
    ],
)
def test_launch_says_why_a_model_cannot_be_fetched(hub, tmp_path, flags, env, cause):
    env = {name: f"http://127.0.0.1:{free_port()}" if value == "closed" else value for name, value in env.items()}
    server = Server(tmp_path / "server", "wan_t2v", flags=flags, env=hub.env | env)
    server.assert_fails_to_start(cause, "--model demo")


@pytest.mark.parametrize(
    ("request_number", "mishap"), [(1, 429), (1, 503), (1, "silence"), (2, 503), (3, 429), (4, 503)]
)
def test_one_mishap_at_the_first_launch_is_retried(hub_here, monkeypatch, request_number, mishap):
    if mishap == "silence":
        monkeypatch.setattr(our_hub, "_ANSWER_TIMEOUT_S", 1)
    hub_here.mishaps[request_number] = mishap
    assert ModelFiles(REPOSITORY, None).read_json("model_index.json")["_class_name"] == "WanPipeline"
    assert hub_here.requests > request_number


def test_a_hub_that_stays_down_is_only_a_note_and_the_cache_serves(hub_here):
    outage = dict.fromkeys(range(1000), 503)
    hub_here.mishaps = outage
    result = check("demo", "--model", REPOSITORY)
    assert result.exit_code == 0 and "503" in result.output
    hub_here.mishaps = {}
    online = served().weights
    hub_here.mishaps = outage
    assert served().weights == online


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("acme/typo", "check the id"),
        ("checkpoint", "it is no folder here, and a hub id has the form OWNER/NAME"),
        ("Wan-AI/Wan2.1-T2V-1.3B", "use Wan-AI/Wan2.1-T2V-1.3B-Diffusers"),
        ("stabilityai/stable-audio-3-medium", "convert_stable_audio_3_to_diffusers.py"),
    ],
)
def test_check_refuses_a_model_that_is_certainly_wrong(hub_here, model, expected):
    for arguments in (["wan_t2v", "--model", model], [model])[: 1 + ("/" in model)]:
        result = check(*arguments)
        assert result.exit_code == 2 and expected in result.output, result.output


def test_a_repository_in_another_format_is_named_as_such(hub_here, monkeypatch):
    hub_here.commits[COMMIT] = {"config.json": b"{}"}
    assert "acme/wan is not a Diffusers-format checkpoint" in check(REPOSITORY).output
    monkeypatch.setattr(sys.modules[__name__], "REPOSITORY", "Wan-AI/Wan2.1-I2V-14B-480P")
    result = check("wan_i2v", "--model", REPOSITORY)
    assert result.exit_code == 2 and "use Wan-AI/Wan2.1-I2V-14B-480P-Diffusers" in result.output


def test_a_mistyped_folder_is_not_taken_for_a_hub_id_that_is_out_of_reach(hub_here, tmp_path, monkeypatch):
    for owner in ("models", "acme"):
        (tmp_path / owner).mkdir()
        (tmp_path / owner / "wan21").symlink_to(DEMO_MODEL)
    monkeypatch.chdir(tmp_path)
    assert load_plan("demo", REPOSITORY).pools[0].settings.model == REPOSITORY
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="there is no folder models/wan12; did you mean 'models/wan21'"):
        load_plan("demo", "models/wan12")


def test_a_hub_id_in_place_of_a_config_needs_only_its_index_and_no_torch(hub):
    code = (
        "import sys; from stagepipe.cli.launch import load_plans\n"
        f"(plan,) = load_plans([{REPOSITORY!r}], None, ['revision=v2'], [])\n"
        "print(plan.name, plan.served_name, *plan.pools[1].settings.uses, plan.config.revision, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | hub.env, capture_output=True, text=True)
    assert done.stdout == "acme--wan acme/wan wan.denoiser v2 False\n", done.stderr
    assert not done.stderr
    assert hub.fetched == {"model_index.json"}


def test_a_modular_checkpoint_is_served_from_its_own_repository_only(hub_here):
    index = json.loads(FILES["model_index.json"]) | {"_class_name": "WanModularPipeline"}
    for name in ("tokenizer", "text_encoder", "transformer", "vae", "scheduler"):
        index[name] = [*index[name], {"pretrained_model_name_or_path": REPOSITORY.upper(), "subfolder": name}]
    files = {name: data for name, data in FILES.items() if name != "model_index.json"}
    hub_here.commits[COMMIT] = files | {"modular_model_index.json": json.dumps(index).encode()}
    assert preset_for(REPOSITORY, None) == "diffusers" and hub_here.fetched == {"modular_model_index.json"}
    plan = load_plan("diffusers", REPOSITORY)
    (decoder,) = build_stages(plan.pools[2].settings)
    decoder.stage.download()
    decoder.stage.load()
    assert {name.partition("/")[0] for name in hub_here.fetched if name.endswith(".safetensors")} == {"vae"}

    index["vae"][2]["pretrained_model_name_or_path"] = "acme/other"
    hub_here.commits["d" * 40] = files | {"modular_model_index.json": json.dumps(index).encode()}
    with pytest.raises(StartupError, match="takes 'vae' from acme/other, subfolder vae, but only"):
        build_stages(plan.pools[2].settings)


def test_a_replaced_component_is_not_downloaded_and_its_file_may_be_on_the_hub(hub_here, monkeypatch):
    single = "split/wan[1].fp16.safetensors"
    hub_here.commits[COMMIT] = FILES | {single: FILES["transformer/diffusion_pytorch_model.safetensors"]}
    files = [
        f"weights.transformer={REPOSITORY}/{single}",
        f"weights.vae={DEMO_MODEL}/vae/diffusion_pytorch_model.safetensors",
    ]
    replaced = served(*files).weights
    assert replaced != served().weights and not weights(hub_here.fetched)
    plan = load_plan("demo", REPOSITORY, [CHAINED, *files])
    runner = StageRunner(stages_of(plan, plan.pools[0]))
    runner.download()
    assert weights(hub_here.fetched) == {"text_encoder", "split"}
    runner.stages[1].stage.load()
    assert "has no file typo.gguf" in check("demo", "--set", f"weights.vae={REPOSITORY}/typo.gguf").output
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert served(*files).weights == replaced


def test_a_hub_model_is_known_by_its_weights_and_by_what_was_stored_before(hub_here):
    first = served()
    assert first.has_weights(RELEASED_WEIGHTS) and first.fingerprint == RELEASED_FINGERPRINT
    hub_here.commits["d" * 40] = FILES | {"README.md": b"new", "vae/README.md": b"new"}
    edited = served()
    assert edited.facts["all"].commit == "d" * 40
    assert edited.has_weights(first.weights) and edited.has_weights(RELEASED_WEIGHTS)
    hub_here.commits["e" * 40] = FILES | {"vae/diffusion_pytorch_model.safetensors": b"retrained"}
    retrained = served()
    assert not retrained.has_weights(first.weights) and not retrained.has_weights(RELEASED_WEIGHTS)


@pytest.mark.slow
def test_unfinished_jobs_go_on_after_an_upgrade_and_an_edit_of_the_readme(hub, tmp_path):
    server = Server(tmp_path / "server", REPOSITORY, CHAINED, env=hub.env)
    with server:
        jobs = [server.submit(num_inference_steps=20) for _ in range(3)]
    with closing(sqlite3.connect(server.state / "jobs.sqlite3")) as database, database:
        statement = "UPDATE jobs SET record = json_set(record, '$.weights', ?) WHERE id = ? AND ended_at IS NULL"
        assert database.execute(statement, [RELEASED_WEIGHTS, jobs[-1]]).rowcount == 1
        assert database.execute("SELECT count(*) FROM jobs WHERE ended_at IS NULL").fetchone()[0] > 1
    hub.commits["d" * 40] = FILES | {"README.md": b"new"}
    with server:
        assert {server.content(job) for job in jobs} == {server.generate(num_inference_steps=20)}
