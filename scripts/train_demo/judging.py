"""Asks a checkpoint for every subject through stock Diffusers, and looks at what it drew."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from diffusers import WanPipeline

from scripts.train_demo.scenes import PROMPT, SUBJECTS
from tests.support.clips import colour_of, direction_of, shape_of


def mistakes(folder: Path, subjects: list[tuple[str, str, str]] = SUBJECTS) -> Iterator[str]:
    """One line for each clip whose colour, shape or direction is wrong, at the checkpoint's own defaults."""
    pipeline = WanPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    defaults = json.loads((folder / "stagepipe.json").read_text())
    width, height = map(int, defaults["size"].split("x"))
    settings = {name: defaults[name] for name in ("num_frames", "num_inference_steps", "guidance_scale")}
    for seed, subject in enumerate(subjects):
        prompt, generator = PROMPT.format(*subject), torch.Generator().manual_seed(seed)
        frames = 255 * pipeline(prompt, width=width, height=height, generator=generator, **settings).frames[0]
        seen = colour_of(frames), shape_of(frames), direction_of(frames)
        if seen != subject:
            yield f"{prompt} (seed {seed}) came out as {PROMPT.format(*seen)}"
