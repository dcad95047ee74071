"""Keeps each tenant's usage, which outlives its jobs."""

import asyncio
import contextlib
import time

from stagepipe.engine.jobs.tracker import ActiveJob
from stagepipe.engine.notifier import Notifier
from stagepipe.engine.storage.job_store import JobStore, StorageUnavailableError
from stagepipe.protocol.tenants import UsageTotals

_FLUSH_S = 1.0


class UsageLedger:
    """Reads usage from the store, and adds that of blocking jobs. A stored job's is committed with its end."""

    def __init__(self, store: JobStore) -> None:
        self.totals: dict[str, UsageTotals] = {}
        """Each tenant's for all time, as it was last read."""
        self._store = store
        self._unsaved: dict[str, tuple[float, UsageTotals]] = {}
        self._added = Notifier()
        self._flushing = asyncio.Lock()

    def on_end(self, job: ActiveJob) -> None:
        if not job.durable:
            self._add(job.record.origin.tenant, time.time(), job.record.totals)

    async def run(self) -> None:
        """Writes at most once a second, so that a blocking request costs no commit of its own."""
        while True:
            await self._added.wait_until(lambda: self._unsaved)
            await asyncio.sleep(_FLUSH_S)
            with contextlib.suppress(StorageUnavailableError):
                await self.flush()

    async def flush(self) -> None:
        async with self._flushing:
            for tenant in list(self._unsaved):
                at, totals = self._unsaved.pop(tenant)
                try:
                    await self._store.add_usage(tenant, at, totals)
                except StorageUnavailableError:
                    self._add(tenant, at, totals)
                    raise

    async def between(self, since: float | None, until: float | None) -> dict[str, UsageTotals]:
        await self.flush()
        return await self._store.usage(since, until)

    async def refresh(self) -> None:
        with contextlib.suppress(StorageUnavailableError):
            self.totals = await self.between(None, None)

    def _add(self, tenant: str, at: float, totals: UsageTotals) -> None:
        earlier_at, earlier = self._unsaved.get(tenant, (at, UsageTotals()))
        self._unsaved[tenant] = max(at, earlier_at), earlier + totals
        self._added.notify()
