"""A user's program that ran against e1e5589: the Python API, then the command line and the routes of a server.

Usage: python program.py URL, where URL serves family.yaml. Never edit it to make it pass.
"""

import asyncio
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import requests
from PIL import Image

import stagepipe
from stagepipe.testing import StageCheckError, check_stage

CONFIG, URL = Path(__file__).with_name("family.yaml"), sys.argv[1]
SURFACE = json.loads(Path(__file__).with_name("surface.json").read_text())
EXPECTED = [34, 35, 98]


def colour(data):
    return np.load(io.BytesIO(data))[0, 0, 0].tolist()


def cli(*arguments):
    return subprocess.run([sys.executable, "-m", "stagepipe", *arguments], check=True, capture_output=True).stdout


assert all(getattr(stagepipe, name) for name in SURFACE["exports"]) and issubclass(StageCheckError, AssertionError)
assert check_stage(CONFIG, "denoiser").resumes == 5

with stagepipe.Pipeline(CONFIG, overrides={"defaults.output_format": "npy"}) as pipe:
    result = pipe.generate("a cat", seed=1, image=Image.new("RGB", (8, 8), "red"), extra_params={"offset": 2})
    assert colour(result.data) == EXPECTED, colour(result.data)
    assert result.request.has_image and result.request.guidance_scale is None and result.seed == 1
    assert result.stage_durations.keys() == {"denoiser", "decoder"} and len(result.outputs) == 1
    events = list(pipe.stream(stagepipe.GenerationRequest(prompt="a cat", n=2)))
    assert (events[0].type, events[-1].type, len(events[-1].result.outputs)) == ("queued", "completed", 2)
    try:
        pipe.generate("a cat", num_inference_steps=21)
        raise SystemExit("the limit was not held")
    except stagepipe.RequestError as error:
        assert error.param == "num_inference_steps"
assert asyncio.iscoroutinefunction(stagepipe.AsyncPipeline.generate)

client = openai.OpenAI(base_url=f"{URL}/v1", api_key="any")
video = client.videos.create_and_poll(prompt="a cat", model="other-name", extra_body={"seed": 1}, poll_interval_ms=20)
assert video.status == "completed" and client.videos.download_content(video.id).read()[4:8] == b"ftyp"
assert set(SURFACE["video"]) <= requests.get(f"{URL}/v1/videos/{video.id}").json().keys()
assert client.videos.delete(video.id).deleted and client.images.generate(prompt="a cat").data[0].b64_json
assert [model.id for model in client.models.list()] == ["outside"]

contract = requests.get(f"{URL}/openapi.json").json()
assert set(SURFACE["routes"]) <= {
    f"{method} {path}" for path, methods in contract["paths"].items() for method in methods
}
for name, fields in SURFACE["schemas"].items():
    assert set(fields) <= contract["components"]["schemas"][name]["properties"].keys(), name
scrape = requests.get(f"{URL}/metrics").text
assert all(f"# TYPE {name} " in scrape for name in SURFACE["metrics"])
assert json.loads(cli("status", "--url", URL, "--json"))["stages"][0]["workers"][0]["state"] == "ready"
