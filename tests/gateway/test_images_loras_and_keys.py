"""An image-to-video server with keys, adapters and an allowed image host."""

import base64
import io
import json
import os
import struct
import subprocess
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openai
import pytest
import requests
import safetensors.torch
import torch
from PIL import Image

from tests.support.checkpoints import build_lora, tiny
from tests.support.clips import data_url, load_npy
from tests.support.server import Server, run_cli
from tests.support.steering import Steering

API, ADMIN, ORIGIN = "api-key", "admin-key", "https://app.example.com"
SMALL = {"size": "48x32", "num_frames": 5, "num_inference_steps": 2, "seed": 1, "output_format": "npy"}


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


SQUARE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (96, 96, 3), np.uint8))
PNG = file_of(SQUARE)


class ImageHost(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "/image")
        self.end_headers()
        self.wfile.write(PNG)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hosts():
    """Two of our own. Only the first is listed."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), ImageHost) as listed,
        ThreadingHTTPServer(("127.0.0.1", 0), ImageHost) as other,
    ):
        for host in (listed, other):
            host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
            threading.Thread(target=host.serve_forever, args=[0.05], daemon=True).start()
        yield listed, other
        listed.shutdown()
        other.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, hosts):
    folder = tmp_path_factory.mktemp("i2v")
    (folder / "loras").mkdir()
    for path in ("a.safetensors", "loras/b.safetensors", "private.safetensors"):
        build_lora(folder / path)
    stray = {f"transformer.nowhere.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}
    safetensors.torch.save_file(stray, folder / "loras/stray.safetensors")
    (folder / "admin-key").write_text(f"\ufeff{ADMIN}\r\n")
    settings = [
        "stages=[{name: denoiser, uses: [wan.encoder, 'tests.support.stages:WanDenoiser', wan.decoder], threads: 1}]",
        f"lora={{adapters: {{a: {folder}/a.safetensors}}, folders: [{folder}/loras]}}",
        f"access={{allowed_origins: ['{ORIGIN}'], image_hosts: ['{hosts[0].name}']}}",
        f"access.admin_key_file={folder}/admin-key",
        "defaults.size=64x64",
    ]
    flags = ["--model", tiny(tmp_path_factory, "wan_i2v")]
    with Server(folder, "wan_i2v", *settings, flags=flags, env={"STAGEPIPE_API_KEY": API}, key=ADMIN) as server:
        server.steering = Steering(folder)
        yield server
        server.assert_at_rest()


@pytest.fixture(scope="module")
def base(server):
    return server.generate(**SMALL, input_reference=data_url(PNG))


def test_every_way_to_send_an_image_means_the_same(server, hosts, base):
    form = {"prompt": "a red circle moving left", **SMALL}
    for sent in (
        {"data": form, "files": {"input_reference": ("notes.txt", PNG, "text/plain; charset=iso-8859-1")}},
        {"data": form, "files": {"image[]": PNG}},
        {"data": form | {"image_reference": json.dumps({"image_url": data_url(PNG)})}},
        {"data": form | {"image_reference[image_url]": f"http://{hosts[0].name}/image"}},
    ):
        assert server.post("/v1/videos/sync", **sent).content == base
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=API) as sdk:
        video = sdk.videos.create_and_poll(prompt="another prompt", input_reference=("a.png", PNG), extra_body=SMALL)
        assert server.content(sdk.videos.remix(video.id, prompt=form["prompt"]).id) == base
        parts = [{"type": "text", "text": form["prompt"]}, {"type": "image_url", "image_url": {"url": data_url(PNG)}}]
        chat = sdk.chat.completions.create(
            model=video.model, messages=[{"role": "user", "content": parts}], extra_body=SMALL
        )
        assert base64.b64decode(chat.choices[0].message.content[0]["video_url"]["url"].partition(",")[2]) == base


def test_an_image_is_cropped_around_its_centre_to_the_size_asked_for(server):
    def frames(image, size):
        return load_npy(server.generate(**SMALL | {"size": size}, input_reference=data_url(file_of(image))))

    assert frames(SQUARE, "96x64").shape == (5, 64, 96, 3)
    np.testing.assert_equal(frames(SQUARE, "96x64"), frames(SQUARE.crop((0, 16, 96, 80)), "96x64"))
    assert frames(SQUARE.resize((400, 100)), None).shape == (5, 32, 128, 3)


def png_declaring(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (png_declaring(20_000, 20_000), "too large"),
        (png_declaring(9_000, 9_000), "too large"),
        (file_of(SQUARE, "JPEG")[:-500], "truncated"),
        (PNG[:-500], "truncated"),
        (file_of(SQUARE, "WEBP")[:-500], "truncated|not a whole"),
        (file_of(SQUARE, "PCX"), "not a whole PNG, JPEG, WebP"),
        (b"/etc/hostname", "expected an uploaded"),
        (b"", "needs a reference image"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_refused_at_once(server, data, cause):
    memory = server.process.memory_info().rss
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=API) as sdk,
        pytest.raises(openai.BadRequestError, match=cause),
    ):
        sdk.videos.create(prompt="a", input_reference=("a.png", data))
    assert server.process.memory_info().rss - memory < 20e6


def test_only_listed_hosts_are_fetched_from(server, hosts):
    listed, other = hosts
    listed.asked.clear()
    for url in (f"http://{other.name}/image", f"http://{listed.name}@{other.name}/"):
        assert server.sync(image_reference={"image_url": url}).status_code == 400
    assert server.sync(image_reference={"image_url": f"http://{listed.name}/moved"}).ok
    assert (listed.asked, other.asked) == (["/moved", "/image"], [])


def test_a_stored_image_outlives_the_server(server, base):
    server.steering.hold("denoiser", seed=1)
    job = server.submit(**SMALL, input_reference=data_url(PNG))
    server.kill_all()
    server.steering.clear()
    assert server.start().wait_healthy().content(job) == base
    server.delete(f"/v1/videos/{job}")
    assert not any(server.state.glob(f"*/{job}*"))


def test_adapters_by_name_and_path_and_in_every_spelling(server, base):
    def generate(lora):
        return server.generate(**SMALL, input_reference=data_url(PNG), lora=lora)

    both = generate([{"name": "a", "scale": 0.5}, {"name": "b"}])
    assert len({base, both, generate("a"), generate({"name": "b"})}) == 4
    assert generate({"adapter": "a", "lora_scale": 0}) == base
    path = str(server.folder / "loras/b.safetensors")
    assert generate(json.dumps([{"lora_name": "a", "scale": 0.5}, {"name": "mine", "local_path": path}])) == both
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=API) as sdk:
        with pytest.raises(openai.BadRequestError, match="the same keys"):
            sdk.videos.create(prompt="a", extra_body={"lora": [{"name": "a", "scale": 0.5}, {"name": "b"}]})
        fields = SMALL | {"lora": [{"name": "a", "scale": 0.5}, {"name": "b", "scale": 1}]}
        video = sdk.videos.create(prompt="a red circle moving left", input_reference=PNG, extra_body=fields)
    assert server.content(video.id) == both
    assert [lora["name"] for lora in server.job(video.id)["lora"]] == ["a", "b"]
    assert ".safetensors" not in json.dumps([server.job(video.id), server.get("/v1/models").json()])


def test_base_bytes_are_the_same_after_any_adapters(server, base):
    fields = SMALL | {"input_reference": data_url(PNG)}
    seen = set()
    for turn in range(20):
        seen.add((server.generate(**fields, lora="a"), server.generate(**fields, lora="b")))
        server.steering.hold("denoiser", seed=2, step=1)
        cancelled = server.submit(**fields | {"seed": 2}, lora="a")
        server.steering.wait_until_at("denoiser", cancelled, 1)
        server.delete(f"/v1/videos/{cancelled}")
        server.steering.clear()
        assert server.generate(**fields) == base, f"turn {turn}"
    assert len(seen) == 1


def test_adapters_that_are_not_allowed_or_match_nothing_are_refused(server):
    (server.folder / "loras/link.safetensors").symlink_to(server.folder / "private.safetensors")
    for lora in ({"path": str(server.folder / "private.safetensors")}, "../private", "link", "missing", {"path": "\0"}):
        assert (
            server.sync(**SMALL, input_reference=data_url(PNG), lora=lora).json()["error"]["code"] == "lora_not_found"
        )
    stray = server.sync(**SMALL, input_reference=data_url(PNG), lora="stray")
    assert stray.status_code == 400 and "stray" in stray.text and str(server.folder) not in stray.text


@pytest.mark.parametrize(
    ("path", "statuses"),
    [
        ("/v1/videos", (401, 401, 200, 200)),
        ("/v1/nothing", (401, 401, 404, 404)),
        ("/admin/status", (401, 401, 401, 200)),
        ("/health", (200,) * 4),
        ("/ready", (200,) * 4),
        ("/liveness", (200,) * 4),
    ],
)
def test_keys(server, path, statuses):
    headers = [{}, *({"Authorization": f"Bearer {key}"} for key in (API + "é", API, ADMIN))]
    assert tuple(requests.get(server.url + path, headers=sent).status_code for sent in headers) == statuses


def test_the_status_command_sends_the_admin_key_and_workers_never_see_a_key(server, tmp_path):
    assert run_cli("status", "--url", server.url, env={"STAGEPIPE_ADMIN_KEY": ADMIN}).returncode == 0
    # /proc shows the environment that an interpreter started with, so the launcher must start this one itself.
    with Server(tmp_path, env={"STAGEPIPE_API_KEY": API}, key=API, cold=True) as cold:
        assert {"STAGEPIPE_API_KEY" in worker.environ() for worker in cold.worker_processes()} == {False}


def test_the_line_to_try_sends_the_key_without_printing_it(server, tmp_path):
    *_, line = [line for line in server.log.splitlines() if line.startswith("  curl")]
    (tmp_path / "in.png").write_bytes(PNG)
    command = f"{line} --fail -F num_frames=5 -F num_inference_steps=1"
    subprocess.run(command, shell=True, cwd=tmp_path, env=os.environ | {"STAGEPIPE_API_KEY": API}, check=True)
    assert API not in line and (tmp_path / "out.mp4").read_bytes()[4:8] == b"ftyp"


def test_a_listed_origin_gets_cors_and_others_cannot_submit(server):
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    allowed = requests.options(f"{server.url}/v1/videos", headers={"Origin": ORIGIN, **preflight})
    assert (allowed.status_code, allowed.headers["Access-Control-Allow-Origin"]) == (204, ORIGIN)
    refused = server.post("/v1/videos", json={"prompt": "a"}, headers={"Origin": "https://other.example.com"})
    assert refused.status_code == 403 and "Access-Control-Allow-Origin" not in refused.headers


def test_with_no_key_a_foreign_page_can_neither_submit_nor_use_admin(synthetic):
    rebound = {"Origin": "http://other.example.com", "Host": "other.example.com"}
    for headers in ({"Origin": "https://other.example.com"}, {"Origin": "null"}, rebound):
        assert synthetic.post("/v1/videos", data={"prompt": "a"}, headers=headers).status_code == 403
        assert synthetic.get("/admin/status", headers=headers).status_code == 403
    for headers in ({"Host": "other.example.com"}, {"X-Forwarded-For": "192.0.2.1"}):
        assert synthetic.get("/admin/status", headers=headers).status_code == 403
    assert synthetic.post("/v1/videos/sync", data={"prompt": "a"}, headers={"Origin": synthetic.url}).ok


def test_an_empty_key_is_refused_rather_than_leaving_the_server_open(tmp_path):
    Server(tmp_path, env={"STAGEPIPE_API_KEY": ""}).assert_fails_to_start("STAGEPIPE_API_KEY must hold one key")
