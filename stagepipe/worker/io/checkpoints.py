"""Decides when to save a job, and writes it beside the compute thread."""

import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from stagepipe.errors import PayloadError
from stagepipe.payload import packing
from stagepipe.protocol.from_worker import Checkpointed
from stagepipe.protocol.to_worker import Setup
from stagepipe.stages.base import Job
from stagepipe.worker import device
from stagepipe.worker.io import checkpoint_file
from stagepipe.worker.io.folders import SharedFolders
from stagepipe.worker.stage_runner import ResumePoint

logger = logging.getLogger(__name__)

_COST_SHARE = 0.015
"""Of the time between two checkpoints. It leaves a margin under the 2% that is promised."""


class Checkpointer:
    """Saves and loads the checkpoints of one worker."""

    def __init__(
        self,
        worker: str,
        setup: Setup,
        folders: SharedFolders,
        fingerprint: str,
        state_fields: str,
        report: Callable[[Checkpointed], None],
    ) -> None:
        self._folders = folders
        self._partial = folders.layout.partial_checkpoint(worker)
        self._pool = setup.pool.name
        self._interval_s = setup.checkpoint_interval_s
        self._fingerprint = fingerprint
        self._state_fields = state_fields
        self._report = report
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[bool] | None = None
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._cost_s = 0.0

    @property
    def enabled(self) -> bool:
        return self._interval_s is not None

    def is_due(self, unsaved_s: float, jobs: int = 1) -> bool:
        """An interval of 0 means every step, whatever that costs."""
        if not self._interval_s:
            return self.enabled
        is_idle = self._writing is None or self._writing.done()
        return is_idle and unsaved_s >= max(self._interval_s, jobs * self._cost_s / _COST_SHARE)

    def save(self, job: Job, position: ResumePoint, pool: str | None = None) -> None:
        """Copy the values now and write them later. At most one write is ever outstanding."""
        self.flush()
        began = time.perf_counter()
        manifest, pieces = packing.lay_out(position.values)
        if self._buffer.numel() < manifest.nbytes:
            self._buffer = device.host_buffer(manifest.nbytes, pinned=any(piece.is_cuda for _, piece in pieces))
        body = self._buffer[: manifest.nbytes]
        copied = device.start_copy(pieces, body)
        header = checkpoint_file.Header(
            fingerprint=self._fingerprint,
            job=job.id,
            stage_index=position.stage_index,
            step=position.step,
            warnings=tuple(job.warnings),
            manifest=manifest,
            state_fields=self._state_fields if position.step else None,
        )
        copy_s = time.perf_counter() - began
        self._writing = self._writer.submit(self._write, pool or self._pool, header, body, copied, copy_s)

    def flush(self) -> bool:
        """False if the write that was outstanding has failed."""
        writing, self._writing = self._writing, None
        return writing is None or writing.result()

    def close(self) -> None:
        self._writer.shutdown()

    def load(self, job: str) -> tuple[ResumePoint, tuple[str, ...]] | None:
        """The job's saved position in this pool, and its warnings so far. A checkpoint that is no use is deleted."""
        path = self._folders.layout.checkpoint(job, self._pool)
        try:
            with self._folders.reading(path) as copy:
                header, body = checkpoint_file.read(copy)
            if (header.fingerprint, header.job) != (self._fingerprint, job):
                raise checkpoint_file.BadCheckpointError("it was made with another model or other settings")
            if header.state_fields not in (None, self._state_fields):
                raise checkpoint_file.BadCheckpointError("the stage's State has changed since it was made")
            return ResumePoint(header.stage_index, header.step, packing.views(header.manifest, body)), header.warnings
        except FileNotFoundError:
            return None
        except (OSError, PayloadError, checkpoint_file.BadCheckpointError) as error:
            logger.warning("dropped a checkpoint: %s", error, extra={"job": job})
            with contextlib.suppress(OSError):
                path.unlink()
            return None

    def _write(
        self, pool: str, header: checkpoint_file.Header, body: torch.Tensor, copied: device.Wait, copy_s: float
    ) -> bool:
        copied()
        began, path = time.thread_time(), self._folders.layout.checkpoint(header.job, pool)
        try:
            checkpoint_file.write(path, self._partial, header, body, self._folders.must_sync)
            self._folders.deliver(path)
        except OSError as error:
            logger.warning("could not write a checkpoint: %s", error, extra={"job": header.job})
            return False
        finally:
            self._cost_s = copy_s + time.thread_time() - began
        self._report(Checkpointed(header.job, pool))
        logger.debug("saved step %d", header.step, extra={"job": header.job})
        return True
