"""Runs statements on PostgreSQL within a time limit, and migrates the schema.

Each change is one statement in autocommit. So no lock is held between two round trips, and a server that is frozen or
cut off blocks no other.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import AsyncConnectionPool

from stagepipe.engine.storage.job_store import SharedStoreError
from stagepipe.errors import StartupError

_KEY = "store.database"
_CONNECTION_WAIT_S, _ANSWER_WAIT_S = 3.0, 10.0
_MIGRATION_LOCK = 0x5374616765
"""Any number will do, so long as every release uses the same."""
_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "tcp_user_timeout": 20_000,
    "fallback_application_name": "stagepipe",
}


class Postgres:
    """Owns one pool of connections."""

    def __init__(self, url: str, size: int) -> None:
        try:
            self._settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url) | {"autocommit": True}
        except psycopg.Error:
            raise StartupError(f"{_KEY} is not a URL that PostgreSQL can read") from None
        # After the short time-out the pool tries again when it is next asked, and not after an ever longer wait.
        self._pool = AsyncConnectionPool(
            kwargs=self._settings,
            min_size=1,
            max_size=size,
            timeout=_CONNECTION_WAIT_S,
            reconnect_timeout=1,
            open=False,
        )
        self._running: set[asyncio.Task[Any]] = set()
        logging.getLogger("psycopg.pool").setLevel(logging.ERROR)  # It would report each try during an outage.

    async def open(self) -> None:
        await self._pool.open()

    async def close(self) -> None:
        await self._pool.close(timeout=1)

    async def migrate(self, migrations: Sequence[str]) -> None:
        """`migrations[n]` takes the schema from version n to n + 1. Servers that start together take turns."""
        try:
            async with await psycopg.AsyncConnection.connect(**self._settings) as db, db.transaction():
                await db.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")
                await db.execute("SELECT pg_advisory_xact_lock(%s)", [_MIGRATION_LOCK])
                await db.execute("CREATE TABLE IF NOT EXISTS stagepipe_format (version integer PRIMARY KEY)")
                ((version,),) = await (await db.execute("SELECT count(*) FROM stagepipe_format")).fetchall()
                if version > len(migrations):
                    raise StartupError(f"{_KEY} has format {version}, but this stagepipe knows only {len(migrations)}")
                for number, script in enumerate(migrations[version:], start=version + 1):
                    await db.execute(script)
                    await db.execute("INSERT INTO stagepipe_format VALUES (%s)", [number])
        except psycopg.Error as error:
            raise StartupError(f"cannot open {_KEY}: {' '.join(str(error).split())}") from None

    async def run(self, statement: str, values: Mapping[str, object], wait_s: float = _ANSWER_WAIT_S) -> list[Any]:
        """Returns the rows. A statement that raised may still have taken effect, or may do so later.

        It is never cancelled, because psycopg would then wait for a database that may be frozen.
        """
        task = asyncio.create_task(self._run(statement, values))
        self._running.add(task)
        task.add_done_callback(self._forget)
        await asyncio.wait([task], timeout=wait_s)
        if not task.done():
            raise SharedStoreError(_KEY, TimeoutError(f"no answer within {wait_s:g} s"))
        return task.result()

    async def _run(self, statement: str, values: Mapping[str, object]) -> list[Any]:
        try:
            async with self._pool.connection() as db:
                try:
                    cursor = await db.execute(statement, values, binary=True)
                except psycopg.Error as error:
                    # After a restart or a failover, the other connections are of no more use than this one.
                    if db.broken or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                        await self._pool.drain()
                    raise
                return await cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            raise SharedStoreError(_KEY, error) from None

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # Its caller may have given up on it.
