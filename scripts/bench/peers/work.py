"""The work of the `synthetic` preset's stages, for the peers' pipelines. They need no torch for it."""

import hashlib
import io
from typing import Any

import numpy as np

PATH = "/v1/videos/sync"
HANDOFF_BYTES = 1024

Parcel = tuple[dict[str, Any], bytes]


def encode(request: dict[str, Any]) -> Parcel:
    return request, _carrying(request["prompt"])


def denoise(ref: Parcel) -> Parcel:
    request, embedding = ref
    return request, _carrying(embedding[:32], request["seed"])


def decode(ref: Parcel) -> bytes:
    request, latent = ref
    frames, (width, height) = request["num_frames"], map(int, request["size"].split("x"))
    quadrants = np.frombuffer(hashlib.shake_256(latent[:32]).digest(frames * 12), np.uint8).reshape(frames, 2, 2, 3)
    file = io.BytesIO()
    np.save(file, quadrants.repeat(height // 2, axis=1).repeat(width // 2, axis=2))
    return file.getvalue()


def _carrying(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest().ljust(HANDOFF_BYTES, b"\0")
