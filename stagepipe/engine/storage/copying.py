"""Copies a state folder into the shared store."""

import asyncio
import contextlib
import logging
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stagepipe.config.plan import Plan
from stagepipe.config.store import check_store
from stagepipe.engine.storage.folders import Folders
from stagepipe.engine.storage.job_files import JobFiles
from stagepipe.engine.storage.job_store import Idempotency, SharedStoreError
from stagepipe.engine.storage.sqlite_store import SqliteJobStore
from stagepipe.engine.storage.stores import file_store_of, shared_store_of
from stagepipe.errors import ConfigError, StagepipeError
from stagepipe.protocol.jobs import FIRST_LEASE, JobRecord, SavedProgress

if TYPE_CHECKING:
    from stagepipe.engine.storage.postgres_store import PostgresJobStore

logger = logging.getLogger(__name__)

_AT_ONCE = 8
_SOURCE_SETTING = "copy_source"


@dataclass
class CopyCounts:
    """Counts the jobs of a state folder by what became of them."""

    ended: int = 0
    unfinished: int = 0
    already_there: int = 0


async def copy_state(plan: Plan, state: Path) -> CopyCounts:
    """It removes nothing, and can be run again after an interruption. No server may be using the folder."""
    check_store(plan)
    if not (state.expanduser() / "jobs.sqlite3").is_file():
        raise ConfigError(f"{state} is no state folder: it has no jobs.sqlite3")
    if (shared := shared_store_of(plan)) is None:
        raise plan.document.error(("store", "database"), "is needed, as the place to copy to")
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.callback((folders := Folders(state)).close)
        cleanup.callback((local := SqliteJobStore(folders.database)).close)
        cleanup.push_async_callback(shared.close)
        await shared.open()
        files = JobFiles(folders.layout, file_store_of(plan, folders), [pool.name for pool in plan.pools])
        try:
            return await _Copy(plan, folders, files, local, shared).run()
        except SharedStoreError as error:
            raise StagepipeError(f"{error.detail}; run the command again to go on") from None


@dataclass
class _Copy:
    """Holds the two sides of one copy."""

    plan: Plan
    folders: Folders
    files: JobFiles
    local: SqliteJobStore
    shared: "PostgresJobStore"

    async def run(self) -> CopyCounts:
        counts, after = CopyCounts(), ""
        while jobs := await self.local.export_jobs(after, _AT_ONCE):
            await asyncio.gather(*(self._copy_job(*job, counts) for job in jobs))
            after = jobs[-1][0].id
        for delivery in await self.local.export_webhooks():
            await self.shared.copy_webhook(delivery)
        if rows := await self.local.export_usage():
            source = await self.local.setting(_SOURCE_SETTING) or secrets.token_hex(16)
            await self.local.save_setting(_SOURCE_SETTING, source)
            await self.shared.copy_usage(source, rows)
        await self.local.note_copied()
        return counts

    async def _copy_job(self, record: JobRecord, idempotency: Idempotency | None, counts: CopyCounts) -> None:
        """Its files go first, so that no server finds the job without them."""
        if await self.shared.get(record.id):
            counts.already_there += 1
            return
        record, has_begun = replace(record, model=self.plan.served_name, lease=FIRST_LEASE), False
        fetched: dict[str, Path] = {}
        if record.state.ended:
            counts.ended += 1
            paths = {name: self.folders.results / name for name in record.stored_files()}
            # The old server may have had `store.files` already, where it kept them under their plain names.
            fetched = {name: self.folders.layout.work / name for name, path in paths.items() if not path.exists()}
            for name, path in fetched.items():
                await self.files.store.get(name, path)
            paths |= fetched
        else:
            counts.unfinished += 1
            self.files.upgrade(record)
            paths, has_begun = self.files.inputs_of(record), self.files.has_progress(record)
            histories = {part: self.files.crash_history(part) for part in record.parts}
            record.saved = SavedProgress(await self.files.upload_progress(record, {}), histories)
        for name in [name for name, path in paths.items() if not path.exists()]:
            logger.warning("%s is not in the state folder, so the job is copied without it", paths.pop(name).name)
        await self.files.store.put({record.stored_name(name): path for name, path in paths.items()})
        self.files.drop_staged(fetched)
        await self.shared.insert_copy(record, idempotency, has_begun)
