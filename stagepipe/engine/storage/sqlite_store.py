"""Implements the job store in one SQLite file."""

import contextlib
import sqlite3
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from stagepipe.config.keys import Retention
from stagepipe.engine.storage.database import Database
from stagepipe.engine.storage.job_store import Idempotency, JobStore, damaged_record
from stagepipe.protocol.jobs import JobRecord, JobState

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
    """
    UPDATE jobs SET record = json_set(
        json_remove(record, '$.image_bytes'), '$.inputs', json_object('image', json_extract(record, '$.image_bytes'))
    ) WHERE CASE WHEN json_valid(record) THEN json_extract(record, '$.image_bytes') > 0 END;
    ALTER TABLE jobs ADD checksum INTEGER;
    CREATE TRIGGER forget_checksum AFTER UPDATE OF record ON jobs
        WHEN new.checksum = old.checksum AND new.record != old.record
        BEGIN UPDATE jobs SET checksum = NULL WHERE id = new.id; END
    """,
)

_EXPIRY_BATCH = 256
_ROW = "id, ended_at, checksum, CAST(record AS BLOB)"
_decode = msgspec.json.Decoder(JobRecord).decode


class SqliteJobStore(JobStore):
    """Keeps each job as a row, with its record as JSON."""

    def __init__(self, path: Path, make_room: Callable[[], None] = lambda: None) -> None:
        self._database = Database(path, MIGRATIONS, make_room)

    def close(self) -> None:
        self._database.close()

    async def insert(self, record: JobRecord, idempotency: Idempotency | None = None) -> None:
        key, digest = (idempotency.key, idempotency.request) if idempotency else (None, None)
        statement = "INSERT INTO jobs (id, idempotency_key, request_digest, record, checksum) VALUES (?, ?, ?, ?, ?)"
        await self._execute(statement, record.id, key, digest, *_encode(record))

    async def finish(self, record: JobRecord) -> None:
        text, checksum = _encode(record)
        statement = "UPDATE jobs SET ended_at = ?, bytes = ?, record = ?, checksum = ? WHERE id = ?"
        await self._execute(
            statement, record.ended_at, len(text) + sum(record.stored_files().values()), text, checksum, record.id
        )

    async def get(self, job: str) -> JobRecord | None:
        return next(iter(await self._select("WHERE id = ?", job)), None)

    async def find_by_key(self, key: str) -> tuple[JobRecord, str] | None:
        statement = f"SELECT request_digest, {_ROW} FROM jobs WHERE idempotency_key = ?"
        row = await self._database.read(lambda db: db.execute(statement, [key]).fetchone())
        return (_record_of(*row[1:]), row[0]) if row else None

    async def unfinished(self) -> list[JobRecord]:
        return sorted(await self._select("WHERE ended_at IS NULL"), key=lambda record: record.created_at)

    async def page(self, prefix: str, after: str | None, limit: int, newest_first: bool) -> list[JobRecord]:
        low, high = (prefix, after or f"{prefix}~") if newest_first else (after or prefix, f"{prefix}~")
        order = "DESC" if newest_first else "ASC"
        return await self._select(f"WHERE id > ? AND id < ? ORDER BY id {order} LIMIT ?", low, high, limit)

    async def delete(self, record: JobRecord) -> None:
        await self._database.write(lambda db: _delete(db, [record]))

    async def expire(self, retention: Retention, now: float) -> float | None:
        def work(db: sqlite3.Connection) -> float | None:
            (total,) = db.execute("SELECT bytes FROM total").fetchone()
            (newest,) = db.execute("SELECT max(ended_at) FROM jobs").fetchone()
            expired: list[JobRecord] = []
            again: float | None = None
            rows = db.execute(f"SELECT ended_at, bytes, {_ROW} FROM jobs WHERE ended_at IS NOT NULL ORDER BY ended_at")
            for ended_at, nbytes, *row in rows:
                # The newest result stays even if it is over the limit by itself: someone is about to fetch it.
                is_kept = total <= retention.max_bytes or ended_at == newest
                if (is_kept and ended_at + retention.max_age_s > now) or len(expired) == _EXPIRY_BATCH:
                    again = ended_at + retention.max_age_s if is_kept else now
                    break
                expired.append(_record_of(*row))
                total -= nbytes
            rows.close()
            _delete(db, expired)
            return again

        return await self._database.write(work)

    async def trash(self) -> list[str]:
        return await self._database.read(lambda db: [name for (name,) in db.execute("SELECT file FROM trash")])

    async def clear_trash(self, names: Sequence[str]) -> None:
        rows = [[name] for name in names]
        await self._database.write(lambda db: db.executemany("DELETE FROM trash WHERE file = ?", rows).rowcount)

    async def setting(self, name: str) -> str | None:
        statement = "SELECT value FROM settings WHERE name = ?"
        row = await self._database.read(lambda db: db.execute(statement, [name]).fetchone())
        return str(row[0]) if row else None

    async def save_setting(self, name: str, value: str) -> None:
        await self._execute("REPLACE INTO settings VALUES (?, ?)", name, value)

    async def _execute(self, statement: str, *parameters: object) -> None:
        await self._database.write(lambda db: db.execute(statement, parameters).rowcount)

    async def _select(self, clauses: str, *parameters: object) -> list[JobRecord]:
        statement = f"SELECT {_ROW} FROM jobs {clauses}"
        return await self._database.read(lambda db: [_record_of(*row) for row in db.execute(statement, parameters)])


def _delete(db: sqlite3.Connection, records: Sequence[JobRecord]) -> None:
    db.executemany("DELETE FROM jobs WHERE id = ?", [[record.id] for record in records])
    names = [[name] for record in records for name in record.file_names()]
    db.executemany("INSERT OR IGNORE INTO trash VALUES (?)", names)


def _encode(record: JobRecord) -> tuple[str, int]:
    data = msgspec.json.encode(record)
    return data.decode(), zlib.crc32(data)


def _record_of(job: str, ended_at: float | None, checksum: int | None, data: bytes) -> JobRecord:
    """A record that is older than checksums, or was edited with SQL, has none. It must then at least fit its row."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        record = _decode(data)
        outputs = record.request.n if record.state is JobState.COMPLETED else 0
        fits = (record.id, record.state.ended, len(record.files)) == (job, ended_at is not None, outputs)
        if fits and checksum in (None, zlib.crc32(data)):
            return record
    return damaged_record(job, ended_at)
