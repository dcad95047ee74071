"""Holds what a job made, wherever it ran, and writes its files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from stagepipe.admission.modalities import cannot_make
from stagepipe.admission.resolver import parse_fields
from stagepipe.protocol.events import Result
from stagepipe.protocol.jobs import Action
from stagepipe.protocol.request import FORMATS, Modality, OutputFormat


class JobOutputs(Struct, kw_only=True):
    """Holds a job's files, and what is known of the first. File `i` was made with `seed + i`."""

    files: list[bytes] = []
    id: str | None = None
    output_format: OutputFormat
    seed: int
    warnings: list[str] = []
    size: str | None = None
    num_frames: int | None = None
    fps: int | None = None
    sample_rate: int | None = None
    channels: int | None = None
    revised_prompt: str | None = None
    action: Action | None = None

    @classmethod
    def of(cls, result: Result) -> Self:
        same = ("seed", "num_frames", "fps", "sample_rate", "channels", "revised_prompt", "action")
        return cls(
            files=[output.data for output in result.outputs],
            output_format=result.request.output_format,
            warnings=list(result.warnings),
            size=f"{result.width}x{result.height}" if result.width else None,
            **{name: getattr(result, name) for name in same},
        )


class _WantedOutput(Struct):
    """Holds the fields that decide which route a request takes."""

    modality: Modality | None = None
    output_format: OutputFormat | None = None


def modality_of(fields: Mapping[str, Any], possible: Sequence[Modality]) -> Modality:
    wanted = parse_fields(_WantedOutput, fields, [])
    modality = wanted.modality or next(
        (name for name in possible if wanted.output_format in (None, *FORMATS[name])), None
    )
    if modality is None or modality not in possible:
        raise cannot_make("modality" if modality else "output_format", modality or str(wanted.output_format), possible)
    return modality


def numbered(first: Path, count: int) -> list[Path]:
    """The files of a job with several outputs: `out.png`, `out.2.png`, `out.3.png` and so on."""
    return [first, *(first.with_stem(f"{first.stem}.{number}") for number in range(2, count + 1))]


def write_whole(path: Path, data: bytes) -> None:
    """Whatever ends this process, `path` is as it was or holds all of `data`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
