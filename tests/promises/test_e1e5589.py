"""The two promises to users of e1e5589: their programs keep working, and their state folders open whole.

All of the folder `e1e5589` was made with that commit, or has run against it. Never remake it.
"""

import io
import json
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import safetensors.numpy
from PIL import Image

from stagepipe.cli import main
from stagepipe.config.keys import Config
from stagepipe.config.presets import presets
from tests.support.server import Server
from tests.support.steering import Steering

RELEASED = Path(__file__).with_name("e1e5589")
SURFACE = json.loads((RELEASED / "surface.json").read_text())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its state has a finished job, one that was killed in step 4 of 6, and a waiting one. Each has an image."""
    server = Server(tmp_path_factory.mktemp("released"), RELEASED / "family.yaml")
    shutil.copytree(RELEASED / "state", server.state)
    with server:
        yield server


def submit(server, seed, **fields):
    Image.new("RGB", (8, 8), (seed * 10, 0, 0)).save(image := io.BytesIO(), "png")
    data = {"prompt": "a cat", "seed": seed, "output_format": "npy", **fields}
    return server.post("/v1/videos", data=data, files={"input_reference": image.getvalue()}).json()


def test_a_state_folder_opens_whole(server):
    finished, half_done, waiting = (job["id"] for job in server.get("/v1/videos?order=asc&limit=3").json()["data"])
    again = [submit(server, seed, return_trajectory_latents=True)["id"] for seed in (1, 2, 3)]
    assert list(map(server.content, (finished, half_done, waiting))) == list(map(server.content, again))
    assert Steering(server.folder).steps("denoiser", half_done) == [4, 5]
    ours, fresh = (server.get(f"/v1/videos/{job}/content?variant=trajectory").content for job in (half_done, again[1]))
    assert ours == fresh and len(safetensors.numpy.load(ours)["latents"]) == 6

    image = (server.state / "results" / f"{finished}.image").read_bytes()
    data = {"prompt": "a cat", "seed": 1, "output_format": "npy"}
    repeat = server.post("/v1/videos", data=data, files={"input_reference": image}, headers={"Idempotency-Key": "kept"})
    assert repeat.json()["id"] == finished
    remix = server.post(f"/v1/videos/{finished}/remix", json={"prompt": "a dog"}).json()["id"]
    assert server.content(remix) == server.content(finished)
    assert server.delete(f"/v1/videos/{finished}").ok and not list(server.state.glob(f"results/{finished}*"))
    assert len(server.workers("decoder")) == 2, "it had been scaled"
    assert sqlite3.connect(server.state / "jobs.sqlite3").execute("PRAGMA user_version").fetchone() == (4,)
    server.assert_at_rest()


def test_a_program_works(server):
    done = subprocess.run([sys.executable, RELEASED / "program.py", server.url], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_no_flag_key_or_preset_has_gone():
    for command, flags in SURFACE["flags"].items():
        params = main.get_command(None, command).params
        assert set(flags) <= {name for param in params for name in (*param.opts, *param.secondary_opts)}, command
    assert set(SURFACE["keys"]) <= set(keys_of(msgspec.inspect.type_info(Config)))
    assert set(SURFACE["presets"]) <= presets().keys()


def keys_of(kind, prefix=""):
    for inner in (*getattr(kind, "types", ()), *filter(None, (getattr(kind, n, None) for n in ("type", "item_type")))):
        yield from keys_of(inner, prefix)
    for field in getattr(kind, "fields", ()):
        yield prefix + field.encode_name
        yield from keys_of(field.type, f"{prefix}{field.encode_name}.")
