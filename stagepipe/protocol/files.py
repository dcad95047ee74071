"""Names of the files that workers write and the front process collects."""

from pathlib import Path


def output_file(work_folder: Path, attempt: int) -> Path:
    return work_folder / f"{attempt}.output"


def partial_checkpoint(work_folder: Path, worker: str) -> Path:
    return work_folder / f"{worker}.partial"


def checkpoint_file(checkpoint_folder: Path, job: str, pool: str) -> Path:
    return checkpoint_folder / f"{job}.{pool}"
