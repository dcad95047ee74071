"""Other people's clients get the same bytes as a plain HTTP call. `make test-clients` installs and runs them."""

import base64
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.server import Server

FOLDER = os.environ.get("STAGEPIPE_TEST_CLIENTS")
pytestmark = [pytest.mark.clients, pytest.mark.skipif(not FOLDER, reason="`make test-clients` installs the clients")]

KEY = "a-key"
# LiteLLM would otherwise download these lists when it is imported.
LISTS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
OFFLINE = {f"LITELLM_LOCAL_{name}": "True" for name in LISTS}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = {"env": {"STAGEPIPE_API_KEY": KEY}, "key": KEY}
    with Server(tmp_path_factory.mktemp("clients"), "synthetic", "chat.content=markdown", **options) as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    image = server.post("/v1/images/generations", json={"prompt": "a cat", "seed": 1}).json()["data"][0]["b64_json"]
    video, usual = (
        base64.b64encode(server.generate("a cat", output_format="mp4", seconds=seconds)).decode()
        for seconds in (1, None)
    )
    picture, clip = f"![image](data:image/png;base64,{image})", f"[video](data:video/mp4;base64,{usual})"
    return {"image": image, "video": video, "chat": picture, "chat_stream": picture, "chat_clip": clip}


@pytest.fixture(scope="module")
def outcomes(server):
    def run(program, script):
        command = [program, Path(__file__).with_name(script), f"{server.url}/v1", KEY]
        env = {"PATH": os.environ["PATH"], "HOME": str(server.folder), "STAGEPIPE_TEST_CLIENTS": FOLDER, **OFFLINE}
        done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=server.folder, timeout=200)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return {"litellm": run(f"{FOLDER}/bin/python", "litellm_calls.py"), **run("node", "node_calls.mjs")}


@pytest.mark.parametrize(
    ("client", "call"),
    [
        *((client, call) for client in ("litellm", "openai") for call in ("image", "video", "chat", "chat_stream")),
        *(("vercel", call) for call in ("image", "chat", "chat_stream", "chat_clip")),
    ],
)
def test_a_client_gets_the_result(outcomes, expected, client, call):
    assert outcomes[client][call] == expected[call]
