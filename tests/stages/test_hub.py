"""Downloads, against a hub of our own on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from stagepipe.config.presets import DEMO_MODEL
from tests.support.server import Server, free_port, run_cli

REPOSITORY, TOKEN, COMMIT = "acme/wan", "hf_test", "c" * 40
FILES = {path.relative_to(DEMO_MODEL).as_posix(): path.read_bytes() for path in DEMO_MODEL.rglob("*") if path.is_file()}
FILES |= {"transformer/diffusion_pytorch_model.bin": b"a pickle", "assets/teaser.mp4": b"large"}


class Hub(BaseHTTPRequestHandler):
    """One private repository, whose only revision is `v2`."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if self.headers["Authorization"] != f"Bearer {TOKEN}" or REPOSITORY not in path:
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        if "/v2" not in path and COMMIT not in path:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in FILES.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            return self.reply(200, json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode())
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        self.server.fetched.add(name)
        if name.endswith(".safetensors"):
            self.server.is_flowing.wait()
        return self.reply(200, FILES[name], {"ETag": hashlib.sha1(FILES[name]).hexdigest(), "X-Repo-Commit": COMMIT})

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
