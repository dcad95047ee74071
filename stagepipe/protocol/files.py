"""Names of the files that workers write and the front process collects."""

from pathlib import Path
from typing import Literal, get_args

FileKind = Literal["output", "stream", "trajectory"]
FILE_KINDS: tuple[FileKind, ...] = get_args(FileKind)

# These lie among a job's checkpoints, under names that no pool can have, and go when the checkpoints go.
IMAGE = "_image"
TRAJECTORY = "_trajectory"


def output_file(work_folder: Path, attempt: int, kind: FileKind = "output") -> Path:
    return work_folder / f"{attempt}.{kind}"


def partial_checkpoint(work_folder: Path, worker: str) -> Path:
    return work_folder / f"{worker}.partial"


def checkpoint_name(job: str, pool: str) -> str:
    return f"{job}.{pool}"


def checkpoint_file(checkpoint_folder: Path, job: str, pool: str) -> Path:
    return checkpoint_folder / checkpoint_name(job, pool)
