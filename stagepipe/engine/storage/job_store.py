"""Defines the job store, which keeps the records of durable jobs and the server's own settings."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec import Struct

from stagepipe.config.keys import Retention
from stagepipe.errors import UnavailableError
from stagepipe.protocol.jobs import DAMAGED, ID_SUFFIX, JobRecord, JobState
from stagepipe.protocol.request import FORMATS, Modality, ResolvedRequest


class StorageUnavailableError(UnavailableError):
    """A job store or a file store cannot be used for now."""

    code = "storage_unavailable"

    def __init__(self, cause: object) -> None:
        super().__init__(f"the job store cannot be used ({cause}); is its disk full or read-only?", retry_after_s=30)


class Idempotency(Struct, frozen=True):
    """Holds the digests of a client's key and of the request that came with it."""

    key: str
    request: str


class JobStore(ABC):
    """Keeps job records. A write is durable when it returns, and any call may raise StorageUnavailableError.

    It touches no files. Deleting a record puts the names of its files in the trash, in the same transaction, so that
    a crash before the files are deleted leaves none behind. A record that cannot be read is given as `damaged_record`.
    """

    @abstractmethod
    async def insert(self, record: JobRecord, idempotency: Idempotency | None = None) -> None: ...

    @abstractmethod
    async def finish(self, record: JobRecord) -> None:
        """Records a job's end, once its files are in the file store. It is safe to call again."""

    @abstractmethod
    async def get(self, job: str) -> JobRecord | None: ...

    @abstractmethod
    async def find_by_key(self, key: str) -> tuple[JobRecord, str] | None:
        """The job that was submitted with this idempotency key, and the digest of its request."""

    @abstractmethod
    async def unfinished(self) -> list[JobRecord]:
        """The jobs that have not ended, oldest first."""

    @abstractmethod
    async def page(self, prefix: str, after: str | None, limit: int, newest_first: bool) -> list[JobRecord]:
        """Ids with one prefix sort by age, so `after` need not exist any more."""

    @abstractmethod
    async def delete(self, record: JobRecord) -> None: ...

    @abstractmethod
    async def expire(self, retention: Retention, now: float) -> float | None:
        """Deletes a batch of what is too old or too much. Returns when to call again, if anything is left."""

    @abstractmethod
    async def trash(self) -> list[str]:
        """The names of the files whose records are gone."""

    @abstractmethod
    async def clear_trash(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    async def setting(self, name: str) -> str | None: ...

    @abstractmethod
    async def save_setting(self, name: str, value: str) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """It may block until the writes in hand are done."""


def damaged_record(job: str, ended_at: float | None) -> JobRecord:
    """A failed job that stands in for one of which only the id is known."""
    modality: Modality = next((name for name in FORMATS if job.startswith(name)), "video")
    request = ResolvedRequest(
        prompt="", width=0, height=0, num_frames=0, fps=1, num_inference_steps=0, seed=0, modality=modality
    )
    created_at = int(found[1], 16) / 1e6 if (found := re.search(ID_SUFFIX, job)) else 0.0
    record = JobRecord(id=job, model="", weights="", request=request, created_at=created_at)
    record.state, record.failure, record.ended_at = JobState.FAILED, DAMAGED, ended_at or time.time()
    return record
