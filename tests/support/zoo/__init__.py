"""Tiny random checkpoints of many Diffusers pipelines, each with a request that it can run."""

import fnmatch
import inspect
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import diffusers
import msgspec
import numpy as np
import PIL.Image
import torch

from stagepipe.payload import packing
from stagepipe.protocol.inputs import IMAGE_NAMES
from stagepipe.worker.stage_runner import ResumePoint
from tests.support.checkpoints import _randomise
from tests.support.stock import START
from tests.support.zoo import images, sounds, videos
from tests.support.zoo.parts import Entry

ZOO: dict[str, Entry] = images.ENTRIES | videos.ENTRIES | sounds.ENTRIES

_KEEN = {"transformer.*norm_q.weight": 3.0, "transformer.*to_v.weight": 2.0}
_GAINS = {
    # Flat attention would average away a reference picture, or a prompt among thousands of picture tokens.
    "flux_kontext": _KEEN,
    "flux2": _KEEN,
    "wan_vace": _KEEN | {"vae.quant_conv.weight": 8.0},
    "qwen_image_edit_plus": {"transformer.*add_v_proj.weight": 4.0},
    # These decoders would clip many pixels.
    "cogvideox": {"vae.decoder.conv_out.conv.weight": 0.5},
    "mochi": {"vae.decoder.proj_out.weight": 0.25},
}
"""Factors for the random weights whose names match."""


def tiny(folder: Path, name) -> Path:
    """That checkpoint's folder, built once. Copy it before changing it."""
    path = folder / name
    if not path.exists():
        pipeline, generator = ZOO[name].build(), torch.Generator().manual_seed(0)
        for part, component in sorted(pipeline.components.items()):
            if isinstance(component, torch.nn.Module):
                _randomise(component, generator)
                _randomise_statistics(component, generator)
                for key, weight in component.named_parameters(part):
                    for pattern, gain in _GAINS.get(name, {}).items():
                        if fnmatch.fnmatchcase(key, pattern):
                            weight.data.mul_(gain)
        folder.mkdir(parents=True, exist_ok=True)
        # A build that fails halfway must not pass for a checkpoint.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            pipeline.save_pretrained(Path(scratch) / name)
            (Path(scratch) / name).rename(path)
    return path


def inputs_for(name, variant=0):
    """The case's input files by our kinds, at its size."""
    entry, inputs = ZOO[name], {}
    for kind in entry.inputs:
        size, random = _size(entry.fields["size"]), np.random.default_rng([variant, zlib.crc32(kind.encode())])
        if kind == "mask":
            inputs[kind] = _mask(size, variant)
        elif kind == "images":
            inputs[kind] = [_picture(size, random) for _ in range(2)]
        elif kind == "video":
            first, frames = np.array(_picture(size, random)), range(entry.fields["num_frames"])
            inputs[kind] = [PIL.Image.fromarray(np.roll(first, 2 * frame, axis=1)) for frame in frames]
        else:
            inputs[kind] = _picture(size, random)
    return inputs


def stock(path, name, prompt, seed, inputs=None, dtype=torch.float32, device="cpu", **changes) -> np.ndarray:
    """Frames as uint8, or sound as float32. `inputs` defaults to the case's own, and `changes` override its fields."""
    torch.set_num_threads(1)
    entry = ZOO[name]
    pipeline = getattr(diffusers, entry.pipeline).from_pretrained(path, dtype=dtype).to(device)
    pipeline.set_progress_bar_config(disable=True)
    arguments = entry.fields | entry.extra | changes
    if "size" in arguments:
        arguments["width"], arguments["height"] = _size(arguments.pop("size"))
    if "audio_length" in arguments:
        arguments["audio_end_in_s"] = arguments.pop("audio_length")
    # Some pipelines read these from their input instead.
    for absent in arguments.keys() - inspect.signature(pipeline.__call__).parameters.keys():
        arguments.pop(absent, None)
    inputs = dict(inputs_for(name) if inputs is None else inputs)
    if "mask" in inputs and "video" in inputs:
        inputs["mask"] = [inputs["mask"]] * len(inputs["video"])
    arguments |= {entry.inputs[kind]: value for kind, value in inputs.items()}
    output = pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), output_type="np", **arguments)
    if "audios" in output:
        return output.audios[0]
    pixels = output.frames[0] if "frames" in output else output.images
    assert np.isfinite(pixels).all(), "Rounding to bytes would hide this."
    return (255 * pixels.clip(0, 1)).round().astype(np.uint8)


def _randomise_statistics(module, generator):
    """A fresh model's latent statistics are the identity, which would hide a stage that forgets them."""
    for name, buffer in sorted(module.named_buffers()):
        if name.endswith(("running_mean", "latents_mean")):
            buffer.normal_(0.0, 0.5, generator=generator)
        elif name.endswith(("running_var", "latents_std")):
            buffer.uniform_(0.5, 3.0, generator=generator)


def _size(size):
    return tuple(map(int, size.split("x")))


def _picture(size, random):
    """Broad patches of colour survive the resizing that pipelines do, where fine noise would turn grey."""
    # Random attention averages over a picture, so each needs an overall tint as well.
    tint = random.integers(0, 160, 3, dtype=np.uint8)
    patches = PIL.Image.fromarray(tint + random.integers(0, 96, (4, 4, 3), dtype=np.uint8))
    return patches.resize(size, PIL.Image.Resampling.BICUBIC)


def _mask(size, variant):
    """It is off centre, so that a flip shows."""
    width, height = size
    mask = np.zeros((height, width), np.uint8)
    mask[height // 4 :, : width // 2] = 255
    return PIL.Image.fromarray(np.roll(mask, variant * (width // 4 + 1), axis=1))


def overrides_for(name):
    """The config keys with which the `diffusers` preset serves the case."""
    entry = ZOO[name]
    ours = {key: value for key, value in entry.extra.items() if value is not None and key != "max_area"}
    return {"defaults.extra_params": ours} | ({"pipeline": entry.serve_as} if entry.serve_as else {})


def files_for(name, folder, variant=0):
    """The case's inputs as lossless files, by the names that a job has for them."""
    inputs, files = inputs_for(name, variant), {}
    inputs |= dict(zip(IMAGE_NAMES, inputs.pop("images", ()), strict=False))
    for kind, value in inputs.items():
        with (path := folder / f"{name}-{variant}-{kind}").open("wb") as file:
            np.save(file, np.stack(value)) if kind == "video" else value.save(file, "PNG")
        files[kind] = path
    return files


class SplitRun(NamedTuple):
    made: np.ndarray
    resumed: list[np.ndarray]
    """What the job made when it was resumed from the checkpoint of each step."""
    warnings: list[str]
    has_short_tape: bool


def _frames_or_sound(step):
    return step.output.get("media.frames", step.output.get("media.audio")).cpu().numpy()


def run(ours, fields, resumes=slice(None), made_by=_frames_or_sound):
    """Takes a job through the three stages, and again from its checkpoints."""
    jobs, saved = ours.jobs(**fields), []
    for step in ours.runner.run(jobs, START):
        if step.stage_index == 1 and step.last:
            has_short_tape = step.state.tape.is_short
        elif step.stage_index == 1:
            manifest, pieces = packing.lay_out(ours.runner.resume_point_after(jobs, step).values)
            packing.copy_pieces(pieces, body := torch.empty(manifest.nbytes, dtype=torch.uint8))
            manifest = msgspec.msgpack.decode(msgspec.msgpack.encode(manifest), type=type(manifest))
            saved.append(ResumePoint(1, step.step, packing.views(manifest, body)))
    resumed = [made_by(list(ours.runner.run(ours.jobs(**fields), start))[-1]) for start in saved[resumes]]
    return SplitRun(made_by(step), resumed, jobs[0].warnings, has_short_tape)
