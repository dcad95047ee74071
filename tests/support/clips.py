"""Reads clips back, and says what a demo clip shows."""

import base64
import io

import av
import numpy as np
from PIL import Image

COLOURS = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0.3, 1),
    "yellow": (1, 1, 0),
    "purple": (0.7, 0.1, 1),
    "white": (1, 1, 1),
}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
# How much of its bounding box each fills. A triangle's is above a half because its corners are too thin to count.
SHAPES = {"square": 1, "circle": 0.79, "triangle": 0.55}


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def decode_mp4(data):
    """The frames and the frame rate."""
    with av.open(io.BytesIO(data)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.stack(frames), container.streams.video[0].average_rate


def decode_picture(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def load_npy(data):
    return np.load(io.BytesIO(data))


def centre_of(frame):
    rows, columns = np.nonzero(frame.max(axis=-1) > 110)
    return np.array([columns.mean(), rows.mean()]) if len(rows) else np.array([np.nan, np.nan])


def colour_of(frames):
    bright = frames[frames.max(axis=-1) > 150].astype(float)
    if not len(bright):
        return None
    mean = np.median(bright, axis=0) - 40
    return min(COLOURS, key=lambda name: np.linalg.norm(mean / mean.max() - COLOURS[name]))


def direction_of(frames):
    travel = centre_of(frames[-1]) - centre_of(frames[0])
    if not np.linalg.norm(travel) > 8:
        return None
    return max(DIRECTIONS, key=lambda name: travel @ DIRECTIONS[name])


def shape_of(frames):
    fills = []
    for frame in frames.max(axis=-1) > 130:
        rows, columns = np.nonzero(frame)
        fills.append(len(rows) / ((np.ptp(rows) + 1) * (np.ptp(columns) + 1)) if len(rows) else 0)
    fill = np.median(fills)
    return min(SHAPES, key=lambda name: abs(fill - SHAPES[name])) if fill > 0.4 else None
