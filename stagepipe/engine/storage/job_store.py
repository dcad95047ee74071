"""Jobs and their results on disk. A row is only ever committed after its file, and deleted before it."""

import asyncio
import os
import shutil
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

import msgspec

from stagepipe.config.keys import Retention
from stagepipe.engine.storage.database import Database, StorageUnavailableError
from stagepipe.protocol.files import FileKind
from stagepipe.protocol.jobs import JobRecord

# Append only: each entry has shipped, and users' folders stand at every one of these versions.
MIGRATIONS = (
    """
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY,
        ended_at REAL,
        bytes INTEGER NOT NULL DEFAULT 0,
        idempotency_key TEXT UNIQUE,
        request_digest TEXT,
        record TEXT NOT NULL
    );
    CREATE INDEX jobs_by_end ON jobs (ended_at);
    CREATE TABLE total (bytes INTEGER NOT NULL);
    INSERT INTO total VALUES (0);
    CREATE TABLE trash (file TEXT PRIMARY KEY);
    CREATE TRIGGER count_bytes AFTER UPDATE OF bytes ON jobs
        BEGIN UPDATE total SET bytes = bytes + new.bytes - old.bytes; END;
    CREATE TRIGGER uncount_bytes AFTER DELETE ON jobs
        BEGIN UPDATE total SET bytes = bytes - old.bytes; END
    """,
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
)

_MIN_FREE_BYTES = 2**20
_SWEEP_BATCH = 256
_decode = msgspec.json.Decoder(JobRecord).decode


class Idempotency(msgspec.Struct, frozen=True):
    """Digests of the client's key and of the request that came with it."""

    key: str
    request: str


class JobStore:
    def __init__(self, database: Path, results: Path) -> None:
        self._database = Database(database, MIGRATIONS)
        self._results = results

    def close(self) -> None:
        self._database.close()

    async def insert(self, record: JobRecord, idempotency: Idempotency | None = None) -> None:
        try:
            free = shutil.disk_usage(self._results).free
        except OSError as error:
            raise StorageUnavailableError(error.strerror) from None
        if free < _MIN_FREE_BYTES:
            raise StorageUnavailableError(f"{free} bytes are free")
        key, digest = (idempotency.key, idempotency.request) if idempotency else (None, None)
        row = (record.id, key, digest, _encode(record))
        statement = "INSERT INTO jobs (id, idempotency_key, request_digest, record) VALUES (?, ?, ?, ?)"
        await self._database.write(lambda db: db.execute(statement, row).rowcount)

    async def finish(self, record: JobRecord, sources: Mapping[str, Path]) -> None:
        """`sources` says where each of the record's files is now. They stay there. Safe to call again."""
        try:
            await asyncio.to_thread(self._place_files, record, sources)
        except OSError as error:
            raise StorageUnavailableError(error.strerror) from None
        text = _encode(record)
        row = (record.ended_at, len(text) + sum(record.stored_files().values()), text, record.id)
        statement = "UPDATE jobs SET ended_at = ?, bytes = ?, record = ? WHERE id = ?"
        await self._database.write(lambda db: db.execute(statement, row).rowcount)

    async def get(self, job: str) -> JobRecord | None:
        return next(iter(await self._select("WHERE id = ?", job)), None)

    async def find_by_key(self, key: str) -> tuple[JobRecord, str] | None:
        statement = "SELECT record, request_digest FROM jobs WHERE idempotency_key = ?"
        row = await self._database.read(lambda db: db.execute(statement, [key]).fetchone())
        return (_decode(row[0]), row[1]) if row else None

    async def unfinished(self) -> list[JobRecord]:
        return sorted(await self._select("WHERE ended_at IS NULL"), key=lambda record: record.created_at)

    async def page(self, prefix: str, after: str | None, limit: int, newest_first: bool) -> list[JobRecord]:
        """Ids with one prefix sort by age, so `after` need not exist any more."""
        low, high = (prefix, after or f"{prefix}~") if newest_first else (after or prefix, f"{prefix}~")
        order = "DESC" if newest_first else "ASC"
        return await self._select(f"WHERE id > ? AND id < ? ORDER BY id {order} LIMIT ?", low, high, limit)

    async def delete(self, record: JobRecord) -> None:
        await self._database.write(lambda db: self._delete(db, [record]))
        await self.empty_trash()

    async def sweep(self, retention: Retention, now: float) -> float | None:
        """Delete a batch of what is too old or too much. Returns when to sweep again, if anything is left."""

        def work(db: sqlite3.Connection) -> tuple[int, float | None]:
            (total,) = db.execute("SELECT bytes FROM total").fetchone()
            (newest,) = db.execute("SELECT max(ended_at) FROM jobs").fetchone()
            doomed: list[JobRecord] = []
            again: float | None = None
            rows = db.execute("SELECT ended_at, bytes, record FROM jobs WHERE ended_at IS NOT NULL ORDER BY ended_at")
            for ended_at, nbytes, text in rows:
                # The newest result stays even if it is over the limit by itself: someone is about to fetch it.
                is_kept = total <= retention.max_bytes or ended_at == newest
                if (is_kept and ended_at + retention.max_age_s > now) or len(doomed) == _SWEEP_BATCH:
                    again = ended_at + retention.max_age_s if is_kept else now
                    break
                doomed.append(_decode(text))
                total -= nbytes
            rows.close()
            self._delete(db, doomed)
            return len(doomed), again

        deleted, again = await self._database.write(work)
        if deleted:
            await self.empty_trash()
        return again

    async def setting(self, name: str) -> str | None:
        statement = "SELECT value FROM settings WHERE name = ?"
        row = await self._database.read(lambda db: db.execute(statement, [name]).fetchone())
        return str(row[0]) if row else None

    async def save_setting(self, name: str, value: str) -> None:
        await self._database.write(lambda db: db.execute("REPLACE INTO settings VALUES (?, ?)", [name, value]).rowcount)

    async def empty_trash(self) -> None:
        """The table makes sure that a crash between deleting a row and its file leaves no file behind."""
        rows = await self._database.read(lambda db: db.execute("SELECT file FROM trash").fetchall())
        if not rows:
            return
        try:
            await asyncio.to_thread(self._unlink, [name for (name,) in rows])
        except OSError as error:
            raise StorageUnavailableError(error.strerror) from None
        await self._database.write(lambda db: db.executemany("DELETE FROM trash WHERE file = ?", rows).rowcount)

    async def _select(self, clauses: str, *parameters: object) -> list[JobRecord]:
        statement = f"SELECT record FROM jobs {clauses}"
        return await self._database.read(lambda db: [_decode(text) for (text,) in db.execute(statement, parameters)])

    def _delete(self, db: sqlite3.Connection, records: Sequence[JobRecord]) -> None:
        db.executemany("DELETE FROM jobs WHERE id = ?", [[record.id] for record in records])
        names = [[name] for record in records for name in record.stored_files()]
        db.executemany("INSERT OR IGNORE INTO trash VALUES (?)", names)

    def _unlink(self, names: Sequence[str]) -> None:
        for name in names:
            (self._results / name).unlink(missing_ok=True)

    def _place_files(self, record: JobRecord, sources: Mapping[str, Path]) -> None:
        # An earlier run may have crashed between placing its files and committing.
        kinds = get_args(FileKind)
        self._unlink([record.file_name(kind, index) for kind in kinds for index in range(record.request.n)])
        for name in record.stored_files():
            target = self._results / name
            target.unlink(missing_ok=True)
            try:
                os.link(sources[name], target)
            except OSError:
                shutil.copyfile(sources[name], target)  # Not every file system has hard links.
            sync(target)
        sync(self._results)


def _encode(record: JobRecord) -> str:
    return msgspec.json.encode(record).decode()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
