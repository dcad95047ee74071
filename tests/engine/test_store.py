import asyncio
import sqlite3
import threading

import pytest

from stagepipe import StartupError
from stagepipe.config.keys import Retention
from stagepipe.engine.storage.database import Database
from stagepipe.engine.storage.file_store import FolderFileStore
from stagepipe.engine.storage.job_files import JobFiles
from stagepipe.engine.storage.sqlite_store import SqliteJobStore
from stagepipe.protocol.jobs import FileInfo, JobRecord, JobState
from stagepipe.protocol.request import ResolvedRequest

FIRST = "CREATE TABLE t (a)"
REQUEST = ResolvedRequest(prompt="a", width=2, height=2, num_frames=1, fps=1, num_inference_steps=1, seed=2**64 - 1)


async def test_migrations_run_once_in_order_and_a_newer_format_is_refused(tmp_path):
    database = Database(tmp_path / "db", [FIRST])
    await database.write(lambda db: db.execute("INSERT INTO t VALUES (1)").rowcount)
    database.close()
    with pytest.raises(StartupError, match="cannot open"):
        Database(tmp_path / "db", [FIRST, "ALTER TABLE t ADD b DEFAULT 2; NOT SQL"])
    database = Database(tmp_path / "db", [FIRST, "ALTER TABLE t ADD b DEFAULT 2"])
    assert await database.read(lambda db: db.execute("SELECT * FROM t").fetchall()) == [(1, 2)]
    assert await database.read(lambda db: db.execute("PRAGMA journal_mode").fetchone()) == ("wal",)
    database.close()
    with pytest.raises(StartupError, match="has format 2, but this stagepipe knows only 1"):
        Database(tmp_path / "db", [FIRST])


async def test_writes_that_arrive_together_share_a_commit(tmp_path):
    database, statements, busy = Database(tmp_path / "db", [FIRST]), [], threading.Event()
    await database.read(lambda db: db.set_trace_callback(statements.append))
    blocker = database.read(lambda db: busy.wait())
    writes = [database.write(lambda db: db.execute("INSERT INTO t VALUES (1)").rowcount) for _ in range(50)]
    busy.set()
    await asyncio.gather(blocker, *writes)
    database.close()
    assert statements.count("COMMIT") <= 2


async def test_a_crash_between_deleting_a_row_and_its_file_leaves_no_file(tmp_path):
    files = JobFiles(None, FolderFileStore(tmp_path), [])
    store = SqliteJobStore(tmp_path / "db")
    record = JobRecord(id="video_1", model="m", weights="w", request=REQUEST, created_at=0)
    await store.insert(record)
    (tmp_path / "output").write_bytes(b"clip")
    record.state, record.ended_at = JobState.COMPLETED, 1
    record.files = (FileInfo(width=2, height=2, num_frames=1, fps=1, nbytes=4),)
    await files.keep(record, {"video_1.mp4": tmp_path / "output"})
    await store.finish(record)
    assert await store.get("video_1") == record
    assert await store.expire(Retention(max_age_s=1), now=3) is None
    store.close()
    assert (tmp_path / "video_1.mp4").exists()

    store = SqliteJobStore(tmp_path / "db")
    await files.empty_trash(store)
    store.close()
    assert not (tmp_path / "video_1.mp4").exists()
    assert sqlite3.connect(tmp_path / "db").execute("SELECT bytes FROM total").fetchone() == (0,)


async def test_a_write_that_raises_fails_alone_in_a_shared_commit(tmp_path):
    database, busy = Database(tmp_path / "db", ["CREATE TABLE t (a UNIQUE)"]), threading.Event()
    blocker = database.read(lambda db: busy.wait())
    writes = [database.write(lambda db, a=a: db.execute("INSERT INTO t VALUES (?)", [a]).rowcount) for a in (1, 1, 2)]
    busy.set()
    _, first, repeat, last = await asyncio.gather(blocker, *writes, return_exceptions=True)
    assert (first, type(repeat), last) == (1, sqlite3.IntegrityError, 1)
    assert await database.read(lambda db: db.execute("SELECT a FROM t").fetchall()) == [(1,), (2,)]
    database.close()
