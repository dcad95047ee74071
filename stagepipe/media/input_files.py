"""Gathers and checks all of a request's input files, whichever API they came by."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from PIL import Image

from stagepipe.errors import RequestError
from stagepipe.media import uploads
from stagepipe.media.clip_probe import probe_clip
from stagepipe.media.clips import clip_format
from stagepipe.protocol.events import Output
from stagepipe.protocol.inputs import INPUT_FIELDS, MediaFacts, param_of
from stagepipe.protocol.request import Limits


def with_file_bytes(fields: Mapping[str, object]) -> dict[str, object]:
    """A Python caller's fields, with each input as a file's bytes."""
    return {name: _field_bytes(name, value) if name in INPUT_FIELDS else value for name, value in fields.items()}


def is_clip(name: str, data: bytes) -> bool:
    """A mask may be either. HEIC, AVIF and GIF files begin as clips do."""
    return name in ("video", "extend") or (name == "mask" and bool(clip_format(data)) and not uploads.is_image(data))


def may_have_clip(inputs: Mapping[str, bytes]) -> bool:
    """It reads only a few bytes, so an event loop can ask."""
    return "video" in inputs or "extend" in inputs or bool(clip_format(inputs.get("mask", b"")))


def inspect_inputs(inputs: dict[str, bytes], limits: Limits, finds_transparency: bool = True) -> dict[str, MediaFacts]:
    """Refuses a file that is damaged or too large. For an extension it adds the clip's last frame to `inputs`."""
    if "extend" in inputs and (other := next((name for name in ("image", "video", "mask") if name in inputs), None)):
        message = f"{param_of(other)}: an extension goes on from its clip's last frame, and cannot use this input"
        raise RequestError(message, param=param_of(other), code="unsupported_parameter")
    facts = {}
    for name, data in list(inputs.items()):
        if is_clip(name, data):
            probed = probe_clip(data, limits, name, wants_last_frame=name == "extend")
            facts[name] = probed.facts
            if name == "extend":
                inputs["image"] = probed.last_frame
                facts["image"] = MediaFacts(probed.facts.width, probed.facts.height)
        else:
            facts[name] = MediaFacts(*uploads.inspect_image(data, limits.max_image_pixels, param_of(name)))
    if finds_transparency and inputs.keys() & INPUT_FIELDS == {"image"}:
        facts["image"] = replace(facts["image"], is_transparent=uploads.is_transparent(inputs["image"]))
    return facts


def write_inputs(inputs: Mapping[str, bytes], folder: Path) -> dict[str, Path]:
    """For a job that runs in this process."""
    folder.mkdir(exist_ok=True)
    for name, data in inputs.items():
        (folder / name).write_bytes(data)
    return {name: folder / name for name in inputs}


def _field_bytes(name: str, value: object) -> object:
    if name == "image" and isinstance(value, list | tuple):
        return [_file_bytes(name, one) for one in value]
    if name in ("video", "extend", "mask") and isinstance(value, list | tuple | np.ndarray):
        return _frames_as_npy(name, list(value))
    return _file_bytes(name, value)


def _file_bytes(name: str, value: object) -> object:
    return value.data if isinstance(value, Output) else uploads.image_bytes(value, param_of(name))


def _frames_as_npy(name: str, frames: list[object]) -> bytes:
    arrays = [np.asarray(frame.convert("RGB") if isinstance(frame, Image.Image) else frame) for frame in frames]
    if len({array.shape for array in arrays}) != 1 or any(array.dtype != np.uint8 for array in arrays):
        message = f"{name}: expected frames of one size, as PIL images or as uint8 arrays"
        raise RequestError(message, param=name, code="invalid_video")
    np.save(file := io.BytesIO(), np.stack(arrays))
    return file.getvalue()
