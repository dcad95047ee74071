"""Names the files of unfinished jobs, which the front process and the workers both use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

FileKind = Literal["output", "stream", "trajectory"]
FILE_KINDS: tuple[FileKind, ...] = get_args(FileKind)

WORK, CACHE, CHECKPOINTS, INPUTS, TRAJECTORIES = "work", "cache", "checkpoints", "inputs", "trajectories"
CRASHES = "crashes"
JOB_AREAS = (CHECKPOINTS, INPUTS, TRAJECTORIES, CRASHES)
"""The folders whose entries each belong to one job, and outlast a restart."""


@dataclass(frozen=True)
class FileLayout:
    """Gives the path of each file in a state folder. `work` holds what is being written, and lasts for one run."""

    state: Path
    work: Path

    def output(self, attempt: int, kind: FileKind = "output") -> Path:
        return self.work / f"{attempt}.{kind}"

    def partial_checkpoint(self, worker: str) -> Path:
        return self.work / f"{worker}.partial"

    def checkpoint(self, part: str, pool: str) -> Path:
        return self.state / f"{CHECKPOINTS}/{part}.{pool}"

    def input(self, file_name: str) -> Path:
        return self.state / f"{INPUTS}/{file_name}"

    def trajectory(self, part: str) -> Path:
        return self.state / f"{TRAJECTORIES}/{part}"

    def crash_history(self, part: str) -> Path:
        return self.state / f"{CRASHES}/{part}"

    def cache_entry(self, key: str) -> Path:
        return self.state / f"{CACHE}/{key}"

    def create_folders(self) -> None:
        for folder in (self.work, *(self.state / area for area in (CACHE, *JOB_AREAS))):
            folder.mkdir(parents=True, exist_ok=True)


def with_folder(path: Path) -> Path:
    """For a file that is about to be created. Its folder may have been tidied away under the server."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


def owner_of(entry: Path) -> str:
    """The job, or the part of one, that an entry of a job area belongs to."""
    return entry.name.partition(".")[0]
