"""Owns every file of a job, from its inputs at admission to the deletion of its result."""

import asyncio
import contextlib
import re
import shutil
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from stagepipe.engine.storage.file_store import FileStore, as_storage_error, fsync
from stagepipe.engine.storage.job_store import JobStore
from stagepipe.protocol.files import FILE_KINDS, JOB_AREAS, FileLayout, owner_of
from stagepipe.protocol.jobs import ID_SUFFIX, JobRecord

_PART_ID = re.compile(f"[a-z]+{ID_SUFFIX}(_[0-9]+)?")


class JobFiles:
    """Finds, keeps and deletes jobs' files. Nothing else in the front process touches them.

    An unfinished job's files lie in the state folder, as `layout` names them. At a durable job's end, those that
    are kept go to the file store.
    """

    def __init__(self, layout: FileLayout, store: FileStore, pools: Sequence[str]) -> None:
        self.layout = layout
        self.store = store
        self._pools = pools

    async def write_inputs(self, record: JobRecord, inputs: Mapping[str, bytes]) -> None:
        def write_all() -> None:
            for name, data in inputs.items():
                path = self.layout.input(record.input_name(name))
                path.write_bytes(data)
                fsync(path)
                fsync(path.parent)

        if inputs:
            with as_storage_error():
                await asyncio.to_thread(write_all)

    def inputs_of(self, record: JobRecord) -> dict[str, Path]:
        """An unfinished job's inputs, by file name."""
        return {name: self.layout.input(name) for name in map(record.input_name, record.inputs)}

    def checkpointed_pools(self, part: str) -> frozenset[str]:
        return frozenset(pool for pool in self._pools if self.layout.checkpoint(part, pool).exists())

    async def keep(self, record: JobRecord, staged: Mapping[str, Path]) -> None:
        """Puts an ended job's files in the file store. `staged` says where each is now. It is safe to call again."""
        kept = record.stored_files()
        possible = {record.file_name(kind, index) for kind in FILE_KINDS for index in range(record.request.n)}
        # An earlier run may have crashed between storing other files and recording the job's end.
        await self.store.delete(possible - kept.keys())
        await self.store.put({name: staged[name] for name in kept})

    async def empty_trash(self, jobs: JobStore) -> None:
        """Deletes the stored files whose records are gone."""
        if names := await jobs.trash():
            await self.store.delete(names)
            await jobs.clear_trash(names)

    def drop_staged(self, staged: dict[str, Path]) -> None:
        while staged:
            _remove(staged.popitem()[1])

    def drop_progress(self, record: JobRecord) -> None:
        """Deletes what an ended job saved on its way."""
        for part in record.parts:
            for pool in self._pools:
                self.drop_checkpoint(part, pool)
            if record.request.wants_trajectory:
                self.drop_trajectory(part)

    def drop_checkpoint(self, part: str, pool: str) -> None:
        _remove(self.layout.checkpoint(part, pool))

    def drop_trajectory(self, part: str) -> None:
        _remove(self.layout.trajectory(part))

    def drop_attempt(self, attempt: int) -> None:
        for kind in FILE_KINDS:
            _remove(self.layout.output(attempt, kind))

    def drop_cache_entry(self, key: str) -> None:
        _remove(entry := self.layout.cache_entry(key))
        _remove(entry.with_suffix(".partial"))

    def drop_partial_checkpoint(self, worker: str) -> None:
        _remove(self.layout.partial_checkpoint(worker))

    def drop_orphans(self, active_parts: Container[str]) -> None:
        """Deletes what belongs to no unfinished job. A process that crashes can leave such files."""
        for area in JOB_AREAS:
            with contextlib.suppress(OSError):
                for entry in (self.layout.state / area).iterdir():
                    if _PART_ID.fullmatch(owner := owner_of(entry)) and owner not in active_parts:
                        _remove(entry)

    def upgrade(self, record: JobRecord) -> None:
        """Before format 3, an unfinished job's image and trajectories lay among its checkpoints."""
        moves = {self.layout.checkpoint(part, "_trajectory"): self.layout.trajectory(part) for part in record.parts}
        moves[self.layout.checkpoint(record.id, "_image")] = self.layout.input(record.input_name("image"))
        with as_storage_error():
            for old, new in moves.items():
                if old.exists():
                    old.replace(new)


def _remove(path: Path) -> None:
    """A file that cannot be deleted now is found again as an orphan, or goes with the run's work folder."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
