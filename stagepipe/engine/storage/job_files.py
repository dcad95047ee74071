"""Owns every file of a job, from its inputs at admission to the deletion of its result."""

import asyncio
import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from stagepipe.engine.storage.file_store import FileStore, as_storage_error, fsync, link_or_copy
from stagepipe.engine.storage.job_store import JobStore
from stagepipe.protocol.files import FILE_KINDS, JOB_AREAS, FileLayout, owner_of, with_folder
from stagepipe.protocol.jobs import ID_SUFFIX, CrashHistory, Failure, JobRecord, JobState, SavedProgress

_PART_ID = re.compile(f"[a-z]+{ID_SUFFIX}(_[0-9]+)?")
_HISTORY_BYTES = 160

FileStamp = tuple[int, int, int]
"""It changes whenever a file is replaced."""


class JobFiles:
    """Finds, keeps and deletes jobs' files. Nothing else in the front process touches them.

    An unfinished job's files lie in the state folder, as `layout` names them. At a durable job's end, those that
    are kept go to the file store. A job with a lease also has its inputs there from the start, and its checkpoints.
    """

    def __init__(self, layout: FileLayout, store: FileStore, pools: Sequence[str]) -> None:
        self.layout = layout
        self.store = store
        self._pools = pools

    async def write_inputs(self, record: JobRecord, inputs: Mapping[str, bytes]) -> None:
        def write_all() -> None:
            for name, data in inputs.items():
                path = with_folder(self.layout.input(record.input_name(name)))
                path.write_bytes(data)
                fsync(path)
                fsync(path.parent)

        if inputs:
            with as_storage_error():
                await asyncio.to_thread(write_all)
            if record.lease:
                await self.store.put({record.stored_name(name): path for name, path in self.inputs_of(record).items()})

    async def upload_progress(self, record: JobRecord, uploaded: dict[str, FileStamp]) -> dict[str, str]:
        """Stores the checkpoints and recorded steps that are not in `uploaded`, and adds them to it.

        Returns their stored names by their paths. Those from earlier leases stay where they are.
        """
        held = self.layout.work / f"upload-{secrets.token_hex(8)}"

        def hold_new() -> dict[str, FileStamp]:
            """A worker may replace a checkpoint at any time. Taken first, none is ahead of its recorded steps."""
            stamps = {}
            for path in self._progress_files(record):
                with contextlib.suppress(FileNotFoundError):
                    name, stamp = str(path.relative_to(self.layout.state)), _stamp_of(path)
                    if uploaded.get(name) != stamp:
                        link_or_copy(path, held / name)
                        stamps[name] = stamp
            return stamps

        try:
            with as_storage_error():
                stamps = await asyncio.to_thread(hold_new)
            # A checkpoint that was replaced in place could be ahead of the steps that the stored record names.
            folder = f"{record.lease}/{held.name}" if record.request.wants_trajectory else record.lease
            names = {name: f"{record.progress_folder}{folder}/{name}" for name in stamps}
            await self.store.put({stored: held / name for name, stored in names.items()})
        finally:
            _remove(held)
        uploaded |= stamps
        return names

    async def download_unfinished(self, record: JobRecord) -> dict[str, FileStamp]:
        """Brings another server's job into the state folder. Returns what need not be uploaded again."""
        saved, stamps = record.saved or SavedProgress(), {}
        for name, path in self.inputs_of(record).items():
            await self.store.get(record.stored_name(name), path)
        for name, stored in saved.files.items():
            await self.store.get(stored, path := self.layout.state / name)
            with contextlib.suppress(OSError):
                stamps[name] = _stamp_of(path)
        for part, history in saved.histories.items():
            self.save_crash_history(part, history)
        return stamps

    def has_progress(self, record: JobRecord) -> bool:
        return any(map(self.checkpointed_pools, record.parts))

    def _progress_files(self, record: JobRecord) -> Iterator[Path]:
        for part in record.parts:
            yield from (self.layout.checkpoint(part, pool) for pool in self._pools)
        for part in record.parts if record.request.wants_trajectory else ():
            yield from self.layout.trajectory(part).glob("[!.]*")

    def inputs_of(self, record: JobRecord) -> dict[str, Path]:
        """An unfinished job's inputs, by file name."""
        return {name: self.layout.input(name) for name in map(record.input_name, record.inputs)}

    def checkpointed_pools(self, part: str) -> frozenset[str]:
        return frozenset(pool for pool in self._pools if self.layout.checkpoint(part, pool).exists())

    def crash_history(self, part: str) -> CrashHistory:
        try:
            return msgspec.json.decode(self.layout.crash_history(part).read_bytes(), type=CrashHistory)
        except (OSError, msgspec.DecodeError, UnicodeError):
            return CrashHistory()

    def save_crash_history(self, part: str, history: CrashHistory) -> None:
        """It overwrites in place and is not synced: that is quick, and outlasts any death short of the host's."""
        with contextlib.suppress(OSError):
            descriptor = os.open(with_folder(self.layout.crash_history(part)), os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.write(descriptor, msgspec.json.encode(history).ljust(_HISTORY_BYTES))
            finally:
                os.close(descriptor)

    def is_too_large_for_disk(self, record: JobRecord, staged: Mapping[str, Path]) -> bool:
        """For a job that could not write: whether it filled the disk by itself, so that waiting would not help."""
        request = record.request
        try:
            disk = shutil.disk_usage(self.layout.state)
            steps = sum(_size(path) for part in record.parts for path in self.layout.trajectory(part).glob("*"))
        except OSError:
            return False
        stretch = 2**request.frame_interpolation_exp if request.enable_frame_interpolation else 1
        pixels = (
            request.n
            * request.width
            * request.height
            * ((request.num_frames - 1) * stretch + 1 + request.source_frames)
        )
        # A trajectory's steps are joined into a second copy, and sound is at most 48 kHz stereo in float32.
        uncompressed = 3 * pixels + 2 * steps + 384_000 * request.n * (request.audio_length or 0)
        room = disk.free + steps + sum(map(_size, staged.values()))
        is_exact = request.output_format == "npy"
        return uncompressed > room > disk.total / 2 or (is_exact and 3 * pixels > disk.total)

    def checked(self, record: JobRecord) -> JobRecord:
        """The record as it is, or as a failure if one of its results is no longer whole."""
        for index, file in enumerate(record.files):
            for name, nbytes in (
                (record.file_name("output", index), file.nbytes),
                (record.file_name("trajectory", index), file.trajectory_bytes),
            ):
                if nbytes and (found := _size(self.store.path_of(record.stored_name(name)), missing=nbytes)) != nbytes:
                    failure = Failure("result_lost", f"the stored file {name} has {found} bytes, and not {nbytes}")
                    return msgspec.structs.replace(record, state=JobState.FAILED, failure=failure)
        return record

    async def keep(self, record: JobRecord, staged: Mapping[str, Path]) -> None:
        """Puts an ended job's files in the file store. `staged` says where each is now. It is safe to call again."""
        kept = record.stored_files()
        if record.lease:
            results = kept.keys() - self.inputs_of(record)
            await self.store.put({record.stored_name(name): staged[name] for name in results})
            return
        possible = {record.file_name(kind, index) for kind in FILE_KINDS for index in range(record.request.n)}
        # An earlier run may have crashed between storing other files and recording the job's end.
        await self.store.delete(possible - kept.keys())
        await self.store.put({name: staged[name] for name in kept})

    async def empty_trash(self, jobs: JobStore) -> None:
        """Deletes the stored files whose records are gone."""
        while names := await jobs.trash():
            await self.store.delete(names)
            await jobs.clear_trash(names)

    def drop_staged(self, staged: dict[str, Path]) -> None:
        while staged:
            _remove(staged.popitem()[1])

    def drop_progress(self, record: JobRecord) -> None:
        """Deletes what an ended job saved on its way."""
        for part in record.parts:
            self.drop_checkpoints(part)
            _remove(self.layout.crash_history(part))
            if record.request.wants_trajectory:
                self.drop_trajectory(part)

    def drop_checkpoints(self, part: str) -> None:
        for pool in self._pools:
            self.drop_checkpoint(part, pool)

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


def _stamp_of(path: Path) -> FileStamp:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns


def _size(path: Path, missing: int = 0) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return missing


def _remove(path: Path) -> None:
    """A file that cannot be deleted now is found again as an orphan, or goes with the run's work folder."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
