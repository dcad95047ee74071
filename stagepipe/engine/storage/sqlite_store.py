"""Implements the job store in one SQLite file."""

import math
import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import astuple

from stagepipe.config.keys import Retention
from stagepipe.engine.storage.database import Database
from stagepipe.engine.storage.job_store import (
    USAGE_KEPT_S,
    WEBHOOK_KEPT_S,
    Delivery,
    Idempotency,
    JobQuery,
    JobStore,
    choose_expired,
    decode_record,
    encode_record,
    log_eviction,
    webhook_endpoint,
)
from stagepipe.protocol.jobs import JobRecord
from stagepipe.protocol.tenants import UsageTotals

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
    """
    ALTER TABLE jobs ADD tenant TEXT NOT NULL DEFAULT 'default';
    CREATE INDEX jobs_by_tenant ON jobs (tenant, id);
    CREATE TABLE usage (at REAL NOT NULL, tenant TEXT NOT NULL, jobs INTEGER, frames INTEGER, device_seconds REAL);
    CREATE INDEX usage_by_time ON usage (at);
    CREATE TABLE usage_totals (tenant TEXT PRIMARY KEY, jobs INTEGER, frames INTEGER, device_seconds REAL);
    CREATE TRIGGER count_usage AFTER INSERT ON usage BEGIN
        INSERT INTO usage_totals VALUES (new.tenant, new.jobs, new.frames, new.device_seconds)
        ON CONFLICT (tenant) DO UPDATE SET
            jobs = jobs + new.jobs, frames = frames + new.frames, device_seconds = device_seconds + new.device_seconds;
    END;
    CREATE TABLE webhooks (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        ended_at REAL NOT NULL,
        checksum INTEGER,
        record TEXT NOT NULL,
        endpoint TEXT NOT NULL,
        tries INTEGER NOT NULL DEFAULT 0,
        due_at REAL NOT NULL
    );
    CREATE INDEX webhooks_by_time ON webhooks (endpoint, due_at);
    CREATE INDEX webhooks_by_end ON webhooks (ended_at)
    """,
)

_COPIED = "copied_through"
_ROW = "id, tenant, ended_at, checksum, CAST(record AS BLOB)"


class SqliteJobStore(JobStore):
    """Keeps each job as a row, with its record as JSON. It also keeps the server's own settings."""

    def __init__(self, path: Path, make_room: Callable[[], None] = lambda: None) -> None:
        self._database = Database(path, MIGRATIONS, make_room)

    def close(self) -> None:
        """It blocks until the writes in hand are done."""
        self._database.close()

    async def insert(self, record: JobRecord, idempotency: Idempotency | None = None) -> None:
        key, digest = (idempotency.key, idempotency.request) if idempotency else (None, None)
        statement = (
            "INSERT INTO jobs (id, tenant, idempotency_key, request_digest, record, checksum) VALUES (?, ?, ?, ?, ?, ?)"
        )
        await self._execute(statement, record.id, record.origin.tenant, key, digest, *_encode(record))

    async def finish(self, record: JobRecord) -> bool:
        (text, checksum), tenant, endpoint = _encode(record), record.origin.tenant, webhook_endpoint(record)
        ended_at, nbytes = record.ended_at or 0.0, len(text) + sum(record.stored_files().values())

        def work(db: sqlite3.Connection) -> None:
            update = (
                "UPDATE jobs SET ended_at = ?, bytes = ?, record = ?, checksum = ? WHERE id = ? AND ended_at IS NULL"
            )
            if not db.execute(update, [ended_at, nbytes, text, checksum, record.id]).rowcount:
                return
            _add_usage(db, tenant, ended_at, record.totals)
            if endpoint:
                row = [record.id, tenant, ended_at, checksum, text, endpoint, time.time()]
                db.execute("REPLACE INTO webhooks VALUES (?, ?, ?, ?, ?, ?, 0, ?)", row)

        await self._database.write(work)
        return True

    async def get(self, job: str) -> JobRecord | None:
        return next(iter(await self._select("WHERE id = ?", job)), None)

    async def find_by_key(self, key: str) -> tuple[JobRecord, str] | None:
        statement = f"SELECT request_digest, {_ROW} FROM jobs WHERE idempotency_key = ?"
        row = await self._database.read(lambda db: db.execute(statement, [key]).fetchone())
        return (decode_record(*row[1:]), row[0]) if row else None

    async def unfinished(self) -> list[JobRecord]:
        return sorted(await self._select("WHERE ended_at IS NULL"), key=lambda record: record.created_at)

    async def page(self, query: JobQuery) -> list[JobRecord]:
        """The file holds one model's jobs, so that is not asked."""
        clauses, values = "WHERE id > ? AND id < ?", list[object](query.bounds)
        if query.tenant:
            clauses, values = f"{clauses} AND tenant = ?", [*values, query.tenant]
        if query.hint == "unfinished":
            clauses += " AND ended_at IS NULL"
        order = "DESC" if query.newest_first else "ASC"
        return await self._select(f"{clauses} ORDER BY id {order} LIMIT ?", *values, query.limit)

    async def delete(self, record: JobRecord) -> None:
        await self._database.write(lambda db: _delete(db, [record]))

    async def expire(self, retention: Retention, now: float) -> float | None:
        def work(db: sqlite3.Connection) -> tuple[list[JobRecord], dict[str, str], float | None]:
            (total,) = db.execute("SELECT bytes FROM total").fetchone()
            (newest,) = db.execute("SELECT max(ended_at) FROM jobs").fetchone()
            rows = db.execute("SELECT id, ended_at, bytes FROM jobs WHERE ended_at IS NOT NULL ORDER BY ended_at")
            expired, again = choose_expired(rows, total, newest, retention, now)
            rows.close()
            select = f"SELECT {_ROW} FROM jobs WHERE id = ?"
            _delete(db, records := [decode_record(*db.execute(select, [job]).fetchone()) for job in expired])
            db.execute("DELETE FROM usage WHERE at < ?", [now - USAGE_KEPT_S])
            db.execute("DELETE FROM webhooks WHERE ended_at < ? AND due_at < ?", [now - WEBHOOK_KEPT_S] * 2)
            return records, expired, again

        records, expired, again = await self._database.write(work)
        for record in records:
            log_eviction(record.id, record.origin.tenant, expired[record.id])
        return again

    async def trash(self) -> list[str]:
        return await self._database.read(lambda db: [name for (name,) in db.execute("SELECT file FROM trash")])

    async def clear_trash(self, names: Sequence[str]) -> None:
        rows = [[name] for name in names]
        await self._database.write(lambda db: db.executemany("DELETE FROM trash WHERE file = ?", rows).rowcount)

    async def add_usage(self, tenant: str, at: float, totals: UsageTotals) -> None:
        await self._database.write(lambda db: _add_usage(db, tenant, at, totals))

    async def usage(self, since: float | None = None, until: float | None = None) -> dict[str, UsageTotals]:
        statement, bounds = "SELECT * FROM usage_totals", []
        if (since, until) != (None, None):
            sums = "tenant, sum(jobs), sum(frames), sum(device_seconds)"
            statement = f"SELECT {sums} FROM usage WHERE at >= ? AND at < ? GROUP BY tenant"
            bounds = [since or 0, math.inf if until is None else until]
        rows = await self._database.read(lambda db: db.execute(statement, bounds).fetchall())
        return {tenant: UsageTotals(*figures) for tenant, *figures in rows}

    async def claim_deliveries(self, endpoint: str, limit: int, claim_s: float) -> tuple[list[Delivery], float | None]:
        def work(db: sqlite3.Connection) -> tuple[list[Delivery], float | None]:
            now = time.time()
            due = f"SELECT tries, {_ROW} FROM webhooks WHERE endpoint = ? AND due_at <= ? ORDER BY due_at LIMIT ?"
            rows = db.execute(due, [endpoint, now, limit]).fetchall()
            claims = [[now + claim_s, row[1]] for row in rows]
            db.executemany("UPDATE webhooks SET tries = tries + 1, due_at = ? WHERE id = ?", claims)
            (next_at,) = db.execute("SELECT min(due_at) FROM webhooks WHERE endpoint = ?", [endpoint]).fetchone()
            return [Delivery(decode_record(*row), tries + 1) for tries, *row in rows], next_at and next_at - now

        return await self._database.write(work)

    async def settle_delivery(self, job: str, retry_in_s: float | None) -> None:
        if retry_in_s is None:
            await self._execute("DELETE FROM webhooks WHERE id = ?", job)
        else:
            await self._execute("UPDATE webhooks SET due_at = ? WHERE id = ?", time.time() + retry_in_s, job)

    async def setting(self, name: str) -> str | None:
        statement = "SELECT value FROM settings WHERE name = ?"
        row = await self._database.read(lambda db: db.execute(statement, [name]).fetchone())
        return str(row[0]) if row else None

    async def save_setting(self, name: str, value: str) -> None:
        await self._execute("REPLACE INTO settings VALUES (?, ?)", name, value)

    async def export_jobs(self, after: str, limit: int) -> list[tuple[JobRecord, Idempotency | None]]:
        statement = f"SELECT idempotency_key, request_digest, {_ROW} FROM jobs WHERE id > ? ORDER BY id LIMIT ?"
        rows = await self._database.read(lambda db: db.execute(statement, [after, limit]).fetchall())
        return [(decode_record(*row), Idempotency(key, digest) if key else None) for key, digest, *row in rows]

    async def is_copied(self) -> bool:
        """Whether a shared store has every job, as `note_copied` says."""
        return await self._newest_id() <= (await self.setting(_COPIED) or "")

    async def note_copied(self) -> None:
        await self.save_setting(_COPIED, await self._newest_id())

    async def _newest_id(self) -> str:
        """Without its modality, it sorts by age."""
        statement = "SELECT coalesce(max(substr(id, instr(id, '_'))), '') FROM jobs"
        return str((await self._database.read(lambda db: db.execute(statement).fetchone()))[0])

    async def export_webhooks(self) -> list[Delivery]:
        rows = await self._database.read(lambda db: db.execute(f"SELECT tries, {_ROW} FROM webhooks").fetchall())
        return [Delivery(decode_record(*row), tries) for tries, *row in rows]

    async def export_usage(self) -> list[Sequence[object]]:
        return await self._database.read(lambda db: db.execute("SELECT * FROM usage").fetchall())

    async def _execute(self, statement: str, *parameters: object) -> None:
        await self._database.write(lambda db: db.execute(statement, parameters).rowcount)

    async def _select(self, clauses: str, *parameters: object) -> list[JobRecord]:
        statement = f"SELECT {_ROW} FROM jobs {clauses}"
        return await self._database.read(lambda db: [decode_record(*row) for row in db.execute(statement, parameters)])


def _delete(db: sqlite3.Connection, records: Sequence[JobRecord]) -> None:
    db.executemany("DELETE FROM jobs WHERE id = ?", [[record.id] for record in records])
    names = [[name] for record in records for name in record.file_names()]
    db.executemany("INSERT OR IGNORE INTO trash VALUES (?)", names)


def _add_usage(db: sqlite3.Connection, tenant: str, at: float, totals: UsageTotals) -> None:
    db.execute("INSERT INTO usage VALUES (?, ?, ?, ?, ?)", [at, tenant, *astuple(totals)])


def _encode(record: JobRecord) -> tuple[str, int]:
    data, checksum = encode_record(record)
    return data.decode(), checksum
