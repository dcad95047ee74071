"""Defines the job store, which keeps durable jobs' records, tenants' usage, and the webhooks that are owed."""

import contextlib
import logging
import re
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
from msgspec import Struct
from yarl import URL

from stagepipe.config.keys import Retention
from stagepipe.errors import UnavailableError
from stagepipe.protocol.hosts import endpoint_of
from stagepipe.protocol.jobs import DAMAGED, ID_SUFFIX, JobOrigin, JobRecord, JobState
from stagepipe.protocol.request import FORMATS, Modality, ResolvedRequest
from stagepipe.protocol.tenants import DEFAULT_TENANT, UsageTotals

logger = logging.getLogger(__name__)

EXPIRY_BATCH = 256
USAGE_KEPT_S = 400 * 24 * 3600.0
"""For the rows that say when it was used. Each tenant's total is kept for good."""
WEBHOOK_KEPT_S = 2 * 24 * 3600.0
"""This only ends those whose host is no longer listed, since the others run out of tries first."""

_decode = msgspec.json.Decoder(JobRecord).decode


class StorageUnavailableError(UnavailableError):
    """A job store or a file store cannot be used for now."""

    code = "storage_unavailable"

    def __init__(self, cause: object) -> None:
        super().__init__(f"the job store cannot be used ({cause}); is its disk full or read-only?", retry_after_s=30)
        self.detail = str(self)
        """It is for the log, and may name hosts."""


class SharedStoreError(StorageUnavailableError):
    """The database or the bucket cannot be used for now."""

    def __init__(self, key: str, cause: Exception) -> None:
        UnavailableError.__init__(self, f"{key} cannot be used for now ({type(cause).__name__})", retry_after_s=2)
        self.detail = f"{key} cannot be used: {' '.join(str(cause).split())}"


class KeyTakenError(Exception):
    """Another server has just stored a job with the same idempotency key."""


class Idempotency(Struct, frozen=True):
    """Holds the digests of a client's key and of the request that came with it."""

    key: str
    request: str


class JobQuery(Struct, frozen=True):
    """Picks a page of jobs. Ids with one prefix sort by age, so `after` need not exist any more."""

    prefix: str
    after: str | None = None
    limit: int = 100
    newest_first: bool = True
    tenant: str | None = None
    model: str | None = None
    hint: Literal["unfinished", "failed"] | None = None
    """Only such jobs are wanted. A store that cannot find them quickly gives others too."""

    @property
    def bounds(self) -> tuple[str, str]:
        end = f"{self.prefix}~"
        return (self.prefix, self.after or end) if self.newest_first else (self.after or self.prefix, end)


class Delivery(Struct, frozen=True):
    """Holds a webhook that is owed, with its own copy of the job, which may have been deleted since."""

    record: JobRecord
    tries: int
    """It counts the one that is about to be made."""


class JobStore(ABC):
    """Keeps job records. A write is durable when it returns, and any call may raise StorageUnavailableError.

    It touches no files. Deleting a record puts the names of its files in the trash, in the same transaction, so that
    a crash before the files are deleted leaves none behind. A record that cannot be read is given as `damaged_record`.
    """

    @abstractmethod
    async def insert(self, record: JobRecord, idempotency: Idempotency | None = None) -> None: ...

    @abstractmethod
    async def finish(self, record: JobRecord) -> bool:
        """Records a job's end, its usage and its webhook together, once its files are stored. A repeat does nothing.

        It returns False if the job is another server's by now, or another server has ended it.
        """

    @abstractmethod
    async def get(self, job: str) -> JobRecord | None: ...

    @abstractmethod
    async def find_by_key(self, key: str) -> tuple[JobRecord, str] | None:
        """The job that was submitted with this idempotency key, and the digest of its request."""

    @abstractmethod
    async def page(self, query: JobQuery) -> list[JobRecord]: ...

    @abstractmethod
    async def delete(self, record: JobRecord) -> None: ...

    @abstractmethod
    async def expire(self, retention: Retention, now: float) -> float | None:
        """Deletes a batch of what is too old or too much. Returns when to call again, if anything is left."""

    @abstractmethod
    async def trash(self) -> list[str]:
        """The names of files that no record needs any more, or some of them."""

    @abstractmethod
    async def clear_trash(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    async def add_usage(self, tenant: str, at: float, totals: UsageTotals) -> None:
        """For jobs that were never stored."""

    @abstractmethod
    async def usage(self, since: float | None = None, until: float | None = None) -> dict[str, UsageTotals]:
        """By tenant, of the jobs that ended from `since` on and before `until`."""

    @abstractmethod
    async def claim_deliveries(self, endpoint: str, limit: int, claim_s: float) -> tuple[list[Delivery], float | None]:
        """Takes webhooks that are due, and makes them due again in `claim_s`. Also returns the wait for the next."""

    @abstractmethod
    async def settle_delivery(self, job: str, retry_in_s: float | None) -> None:
        """With None, it is owed no longer."""


def webhook_endpoint(record: JobRecord) -> str | None:
    return endpoint_of(URL(record.origin.webhook_url)) if record.origin.webhook_url else None


def choose_expired(
    oldest: Iterable[tuple[str, float, int]], total: int, newest: float | None, retention: Retention, now: float
) -> tuple[dict[str, str], float | None]:
    """Takes each ended job's id, end and size. Returns the key that each must go for, and when to look again."""
    expired: dict[str, str] = {}
    for job, ended_at, nbytes in oldest:
        is_old = ended_at + retention.max_age_s <= now
        # The newest result stays even if it is over the limit by itself: someone is about to fetch it.
        if not is_old and (total <= retention.max_bytes or ended_at == newest):
            return expired, ended_at + retention.max_age_s
        if len(expired) == EXPIRY_BATCH:
            return expired, now
        expired[job] = "max_age_s" if is_old else "max_bytes"
        total -= nbytes
    return expired, None


def log_eviction(job: str, tenant: str, key: str) -> None:
    logger.info("evicted by retention.%s", key, extra={"job": job, "tenant": tenant})


def encode_record(record: JobRecord) -> tuple[bytes, int]:
    data = msgspec.json.encode(record)
    return data, zlib.crc32(data)


def decode_record(job: str, tenant: str, ended_at: float | None, checksum: int | None, data: bytes) -> JobRecord:
    """A record that is older than checksums, or was edited with SQL, has none. It must then at least fit its row."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        record = _decode(data)
        outputs = record.request.n if record.state is JobState.COMPLETED else 0
        fits = (record.id, record.state.ended, len(record.files)) == (job, ended_at is not None, outputs)
        if fits and checksum in (None, zlib.crc32(data)):
            return record
    return damaged_record(job, ended_at, tenant)


def damaged_record(job: str, ended_at: float | None, tenant: str = DEFAULT_TENANT) -> JobRecord:
    """A failed job that stands in for one of which only the id is known."""
    modality: Modality = next((name for name in FORMATS if job.startswith(name)), "video")
    request = ResolvedRequest(
        prompt="", width=0, height=0, num_frames=0, fps=1, num_inference_steps=0, seed=0, modality=modality
    )
    created_at = int(found[1], 16) / 1e6 if (found := re.search(ID_SUFFIX, job)) else 0.0
    record = JobRecord(id=job, model="", weights="", request=request, created_at=created_at)
    record.origin = JobOrigin(tenant=tenant)
    record.state, record.failure, record.ended_at = JobState.FAILED, DAMAGED, ended_at or time.time()
    return record
