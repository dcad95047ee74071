"""Lists the settings that the authors of well-known checkpoints recommend, which the checkpoints' own files do not
hold.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from stagepipe.protocol.request import Settings
from stagepipe.stages.model_files import ModelFiles

_INDEX, _TRANSFORMER, _SCHEDULER = "model_index.json", "transformer/config.json", "scheduler/scheduler_config.json"

_WAN_NEGATIVE = "blurry, frozen frame, oversaturated, washed out, captions, watermark, malformed hands, warped face"
"""Our own words. The authors' scripts use a longer one, in Chinese."""
_WAN_SCHEDULER = {"flow_shift": {3.0, 5.0}}
"""Wan's checkpoints come with UniPC at one of these shifts. Any other is somebody's choice, and is kept."""


@dataclass(frozen=True)
class _Checkpoint:
    """Says how to recognise one checkpoint, and what its authors recommend."""

    hub_id: str
    pipeline: str
    settings: Settings
    marks: dict[str, dict[str, Any]]
    """The values by which a copy under another name is known, by config file. A set stands for any of its members."""


_KNOWN = (
    _Checkpoint(
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
        "WanPipeline",
        Settings(num_inference_steps=50, guidance_scale=6.0, flow_shift=8.0, negative_prompt=_WAN_NEGATIVE),
        {_TRANSFORMER: {"num_layers": 30, "ffn_dim": 8960}, _SCHEDULER: _WAN_SCHEDULER},
    ),
    _Checkpoint(
        "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
        "WanPipeline",
        Settings(
            num_inference_steps=40,
            guidance_scale=4.0,
            guidance_scale_2=3.0,
            flow_shift=12.0,
            negative_prompt=_WAN_NEGATIVE,
        ),
        {
            _INDEX: {"boundary_ratio": 0.875},
            _TRANSFORMER: {"num_layers": 40, "ffn_dim": 13824},
            _SCHEDULER: _WAN_SCHEDULER,
        },
    ),
    _Checkpoint(
        "Wan-AI/Wan2.2-I2V-A14B-Diffusers",
        "WanImageToVideoPipeline",
        Settings(num_inference_steps=40, guidance_scale=3.5, flow_shift=5.0, negative_prompt=_WAN_NEGATIVE),
        {
            _INDEX: {"boundary_ratio": 0.9},
            _TRANSFORMER: {"num_layers": 40, "ffn_dim": 13824},
            _SCHEDULER: _WAN_SCHEDULER,
        },
    ),
    _Checkpoint(
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
        "WanPipeline",
        Settings(num_inference_steps=50, guidance_scale=5.0, flow_shift=5.0, negative_prompt=_WAN_NEGATIVE),
        {_TRANSFORMER: {"num_layers": 30, "ffn_dim": 14336, "in_channels": 48}, _SCHEDULER: _WAN_SCHEDULER},
    ),
    _Checkpoint(
        "Tongyi-MAI/Z-Image-Turbo",
        "ZImagePipeline",
        Settings(num_inference_steps=8, guidance_scale=0.0),
        # The full Z-Image has the same shapes, and a shift of 6.
        {_TRANSFORMER: {"n_layers": 30, "dim": 3840}, _SCHEDULER: {"shift": 3.0}},
    ),
)


def with_authors_settings(model: ModelFiles, defaults: Settings) -> Settings:
    """The family's `defaults`, with the authors' settings in their place if this is a checkpoint that we know."""
    known = _recognise(model)
    return msgspec.structs.replace(defaults, **msgspec.to_builtins(known.settings)) if known else defaults


def _recognise(model: ModelFiles) -> _Checkpoint | None:
    """A hub id says which checkpoint it is. A folder is known by its name, or else by its config files."""
    pipeline = model.read_json(_INDEX).get("_class_name")
    candidates = [known for known in _KNOWN if known.pipeline == pipeline]
    if hub_id := _hub_id(Path(model.name or "")):
        return next((known for known in candidates if known.hub_id.lower() == hub_id.lower()), None)
    named = [known for known in candidates if Path(known.hub_id).name.lower() == model.folder.name.lower()]
    return next(iter(named or [known for known in candidates if _has_marks(model, known)]), None)


def _hub_id(name: Path) -> str | None:
    """A snapshot in the hub's cache has its id in its path: `models--OWNER--REPO/snapshots/COMMIT`."""
    if not name.is_absolute():
        return name.as_posix()
    repository = name.parent.parent.name
    is_snapshot = name.parent.name == "snapshots" and repository.startswith("models--")
    return repository.removeprefix("models--").replace("--", "/") if is_snapshot else None


def _has_marks(model: ModelFiles, known: _Checkpoint) -> bool:
    return all(
        model.read_json(file).get(key) in (list(wanted) if isinstance(wanted, set) else [wanted])
        for file, marks in known.marks.items()
        for key, wanted in marks.items()
    )
