"""Runs SQLite on a thread of its own. Calls that arrive while one commit is under way share the next."""

import asyncio
import contextlib
import queue
import sqlite3
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from stagepipe.engine.storage.job_store import StorageUnavailableError
from stagepipe.errors import StartupError

T = TypeVar("T")


@dataclass
class _DatabaseCall:
    """Holds one piece of work for the database's thread."""

    work: Callable[[sqlite3.Connection], Any]
    writes: bool
    future: asyncio.Future[Any]


class Database:
    """Owns one connection, and migrates its schema when it opens."""

    def __init__(self, path: Path, migrations: Sequence[str], make_room: Callable[[], None] = lambda: None) -> None:
        """`migrations[n]` takes the schema from version n to n + 1. `make_room` is called when the disk is full."""
        self._make_room = make_room
        self._loop = asyncio.get_running_loop()
        self._calls: queue.SimpleQueue[_DatabaseCall | None] = queue.SimpleQueue()
        with contextlib.ExitStack() as undo:
            try:
                self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=1)
                undo.callback(self._connection.close)
                # One damaged byte in a row must not fail the whole query.
                self._connection.text_factory = lambda data: data.decode(errors="replace")
                self._migrate(path, migrations)
            except sqlite3.Error as error:
                raise StartupError(f"cannot open the job store {path}: {error}") from None
            undo.pop_all()
        self._thread = threading.Thread(target=self._serve, name="job-store", daemon=True)
        self._thread.start()

    def read(self, work: Callable[[sqlite3.Connection], T]) -> asyncio.Future[T]:
        return self._call(work, writes=False)

    def write(self, work: Callable[[sqlite3.Connection], T]) -> asyncio.Future[T]:
        """Resolves once the change is on disk. `work` may be run twice, if the first try is rolled back."""
        return self._call(work, writes=True)

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()
        self._connection.close()

    def _migrate(self, path: Path, migrations: Sequence[str]) -> None:
        connection = self._connection
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > len(migrations):
            raise StartupError(f"{path} has format {version}, but this stagepipe knows only {len(migrations)}: upgrade")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        for number, script in enumerate(migrations[version:], start=version + 1):
            connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")

    def _call(self, work: Callable[[sqlite3.Connection], T], writes: bool) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self._loop.create_future()
        self._calls.put(_DatabaseCall(work, writes, future))
        return future

    def _serve(self) -> None:
        while True:
            batch = [self._calls.get()]
            while not self._calls.empty():
                batch.append(self._calls.get())
            calls = [call for call in batch if call]
            if writes := [call for call in calls if call.writes]:
                self._settle(writes, self._commit)
            for call in calls:
                if not call.writes:
                    self._settle([call], self._run)
            if len(calls) < len(batch):
                return

    def _settle(self, calls: list[_DatabaseCall], run: Callable[[list[_DatabaseCall]], list[Any]]) -> None:
        try:
            results = run(calls)
        except Exception as error:  # noqa: BLE001 - handed to the callers, on the event loop
            if len(calls) > 1 and not _is_locked(error):  # The others may be sound, or small enough to fit.
                for call in calls:
                    self._settle([call], run)
                return
            is_storage = type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError)
            results = [StorageUnavailableError(error) if is_storage else error for _ in calls]
        self._loop.call_soon_threadsafe(_resolve, calls, results)

    def _run(self, calls: list[_DatabaseCall]) -> list[Any]:
        return [call.work(self._connection) for call in calls]

    def _commit(self, calls: list[_DatabaseCall]) -> list[Any]:
        with contextlib.suppress(sqlite3.OperationalError):
            return self._transact(calls)
        # A log that starts over needs no new space, so on a full disk a deletion can still get through.
        try:
            self._connection.execute("PRAGMA wal_checkpoint(RESTART)")
            return self._transact(calls)
        except sqlite3.OperationalError as error:
            if _is_locked(error):
                raise
        self._make_room()
        return self._transact(calls)

    def _transact(self, calls: list[_DatabaseCall]) -> list[Any]:
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            return self._run(calls)


def _is_locked(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


def _resolve(calls: list[_DatabaseCall], results: list[Any]) -> None:
    for call, result in zip(calls, results, strict=True):
        if call.future.done():
            continue
        if isinstance(result, Exception):
            call.future.set_exception(result)
        else:
            call.future.set_result(result)
