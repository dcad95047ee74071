"""Requests whose tokens divide evenly among ranks and do not, and a pool of several ranks to give them to."""

from tests.support.clips import load_npy
from tests.support.stock import SMALL

EVEN = SMALL | {"size": "64x64", "guidance_scale": 4.0}
TOKENS = {
    32: EVEN,
    35: EVEN | {"size": "112x80", "num_frames": 1},
    70: EVEN | {"size": "112x80", "negative_prompt": "green"},
    1: EVEN | {"size": "16x16", "num_frames": 1},
}


def one_pool(parallel, device="cpu", denoiser="wan.denoiser", **keys):
    uses = ["wan.encoder", denoiser, "wan.decoder"]
    return [
        {"name": "all", "uses": uses, "threads": 1, "dtype": "float32", "devices": device, "parallel": parallel} | keys
    ]


def generate(pipeline, case):
    image = case["image"].read_bytes() if "image" in case else None
    return load_npy(pipeline.generate(**case | {"image": image}, output_format="npy").data)
