"""What every job store and file store must do, and what leases add."""

import asyncio
import itertools
import logging
import time

import pytest
from msgspec.structs import replace

from stagepipe import ConfigError, StartupError
from stagepipe.config.keys import Retention
from stagepipe.config.plan import load_plan
from stagepipe.config.store import check_store
from stagepipe.engine.jobs.following import as_cancelled
from stagepipe.engine.storage import s3_store
from stagepipe.engine.storage.file_store import FolderFileStore
from stagepipe.engine.storage.job_files import JobFiles
from stagepipe.engine.storage.job_store import Idempotency, JobQuery, KeyTakenError
from stagepipe.engine.storage.postgres_schema import MIGRATIONS
from stagepipe.engine.storage.postgres_store import PostgresJobStore
from stagepipe.engine.storage.sqlite_store import SqliteJobStore
from stagepipe.protocol.files import FileLayout, with_folder
from stagepipe.protocol.jobs import DAMAGED, FileInfo, JobOrigin, JobRecord, JobState, SavedProgress
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.servers import ServerStatus
from stagepipe.protocol.tenants import UsageTotals
from tests.support.shared_store import SharedStore

REQUEST = ResolvedRequest(prompt="a\0'; --", width=2, height=2, num_frames=1, fps=1, num_inference_steps=1, seed=2**63)
NUMBERS = itertools.count()
LEASE_S = 60


def job(store, weights="w", **origin):
    name, lease = f"video_{next(NUMBERS):038x}", int(isinstance(store, PostgresJobStore))
    fields = {"model": "m", "weights": weights, "request": REQUEST, "origin": JobOrigin(**origin)}
    return JobRecord(id=name, created_at=0, lease=lease, **fields)


def completed(record, at=None, nbytes=4):
    files = (FileInfo(num_frames=5, nbytes=nbytes),)
    return replace(record, state=JobState.COMPLETED, ended_at=at or time.time(), files=files)


async def stored(store, at=None, nbytes=4, **origin):
    await store.insert(record := job(store, **origin))
    record = completed(record, at, nbytes)
    assert await store.finish(record)
    return record


async def renew(store, weights="w"):
    facts = {"name": store.server, "version": "1", "model": "m", "last_seen": 0, "ready": True, "draining": False}
    return await store.renew(ServerStatus(**facts, weights=weights, jobs=0))


@pytest.fixture
async def pair():
    shared = SharedStore()
    stores = [PostgresJobStore(shared.database, "m", name, LEASE_S) for name in ("one", "two")]
    await asyncio.gather(*(store.open() for store in stores))
    await asyncio.gather(*map(renew, stores))
    yield shared, *stores
    await asyncio.gather(*(store.close() for store in stores))


@pytest.fixture(params=["sqlite", "postgres"])
async def store(request, tmp_path):
    if request.param == "sqlite":
        yield (store := SqliteJobStore(tmp_path / "db"))
        store.close()
    else:
        await (store := PostgresJobStore(SharedStore().database, "m", "one", LEASE_S)).open()
        yield store
        await store.close()


@pytest.fixture(params=["folder", "s3"])
def files(request, tmp_path, monkeypatch):
    if request.param == "folder":
        (tmp_path / "store").mkdir()
        return FolderFileStore(tmp_path / "store")
    for name, value in (shared := SharedStore()).env.items():
        monkeypatch.setenv(name, value)
    return s3_store.S3FileStore(shared.files, tmp_path / "copies")


async def test_jobs_are_found_by_id_by_key_and_a_page_at_a_time(store):
    await store.insert(first := job(store, tenant="a"), Idempotency("key", "digest"))
    second, third = await stored(store, tenant="b"), await stored(store, tenant="a")
    assert (await store.get(first.id), await store.get("video_x")) == (first, None)
    assert (await store.find_by_key("key"), await store.find_by_key("other")) == ((first, "digest"), None)
    assert await store.page(JobQuery("video", limit=2)) == [third, second]
    assert await store.page(JobQuery("video", first.id, newest_first=False, model="m")) == [second, third]
    assert await store.page(JobQuery("video", third.id, tenant="a")) == [first]
    assert await store.page(JobQuery("video", hint="unfinished")) == [first]
    assert await store.page(JobQuery("image")) == []


async def test_an_end_brings_its_usage_and_its_webhook_once_and_both_outlive_the_job(store):
    record = await stored(store, at := time.time(), tenant="a", webhook_url="http://127.0.0.1:9/x")
    assert await store.finish(record)
    await store.add_usage("a", at + 10, UsageTotals(2, 1, 0.5))
    await store.delete(record)
    assert await store.get(record.id) is None and any(name.startswith(record.id) for name in await store.trash())
    assert await store.usage() == {"a": UsageTotals(3, 6, 0.5)}
    assert (await store.usage(at, at + 10), await store.usage(until=at)) == ({"a": UsageTotals(1, 5, 0)}, {})

    async def claimed(endpoint="127.0.0.1:9"):
        return [(one.record, one.tries) for one in (await store.claim_deliveries(endpoint, 8, 60))[0]]

    assert [await claimed("127.0.0.1:10"), await claimed(), await claimed()] == [[], [(record, 1)], []]
    await store.settle_delivery(record.id, 0)
    assert await claimed() == [(record, 2)]
    await store.settle_delivery(record.id, 0)
    await store.settle_delivery(record.id, None)
    assert await claimed() == []


async def test_expiry_takes_the_oldest_and_says_why(store, caplog):
    caplog.set_level(logging.INFO, "stagepipe")
    await store.insert(unfinished := job(store))
    records = [await stored(store, at, 10**6) for at in (100, 200, 300, 400)]
    assert await store.expire(Retention(max_age_s=310, max_bytes=2_500_000), now=450) <= 610
    assert await store.page(JobQuery("video", newest_first=False)) == [unfinished, *records[2:]]
    said = {line.job: line.getMessage().rpartition(".")[2] for line in caplog.records}
    assert said == {records[0].id: "max_age_s", records[1].id: "max_bytes"}
    await store.expire(Retention(max_bytes=1), now=450)
    assert await store.page(JobQuery("video")) == [records[3], unfinished]
    await store.clear_trash(await store.trash())
    assert await store.trash() == []


async def test_files_are_replaced_whole_and_deleted_by_name_or_by_folder(files, tmp_path):
    async def read(name):
        await files.get(name, target := tmp_path / "got" / str(next(NUMBERS)))
        await files.fetch(name)
        assert files.path_of(name).exists() == target.exists()
        return target.read_bytes() if target.exists() else None

    for text in (b"old", b"new"):
        (source := tmp_path / text.decode()).write_bytes(text)
        await files.put(dict.fromkeys(("flat", "a/1/x", "a/y", "ab/x"), source))
    await files.check()
    assert [await read(name) for name in ("flat", "a/1/x", "nothing")] == [b"new", b"new", None]
    await files.delete(["flat", "a/", "nothing", "none/"])
    assert [await read(name) for name in ("flat", "a/1/x", "a/y", "ab/x")] == [None, None, None, b"new"]


@pytest.mark.parametrize("files", ["s3"], indirect=True)
async def test_fetched_copies_do_not_pile_up(files, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_store, "_COPY_BYTES", 15)
    monkeypatch.setattr(s3_store, "_SHORTEST_COPY_LIFE_S", 0)
    (tmp_path / "file").write_bytes(bytes(10))
    await files.put(dict.fromkeys("ab", tmp_path / "file"))
    await asyncio.gather(files.fetch("a"), files.fetch("a"))
    await files.fetch("b")
    assert list((tmp_path / "copies").iterdir()) == [files.path_of("b")]


async def test_a_checkpoint_is_never_ahead_of_the_recorded_steps_that_are_saved_with_it(tmp_path):
    store = FolderFileStore(tmp_path / "store")
    one, two = (JobFiles(FileLayout(tmp_path / name, tmp_path / "work"), store, ["pool"]) for name in ("one", "two"))
    record, uploaded = replace(job(None), request=replace(REQUEST, return_trajectory_latents=True), lease=1), {}

    async def upload(step):
        with_folder(one.layout.trajectory(record.id) / f"latents.{step}").write_text("")
        (tmp_path / "partial").write_text(f"after step {step}")
        (tmp_path / "partial").replace(with_folder(one.layout.checkpoint(record.id, "pool")))
        return await one.upload_progress(record, uploaded)

    record.saved = SavedProgress(await upload(0))
    await upload(1)  # Its server is lost before the record names these.
    await two.download_unfinished(record)
    assert [path.name for path in two.layout.trajectory(record.id).iterdir()] == ["latents.0"]
    assert two.layout.checkpoint(record.id, "pool").read_text() == "after step 0"


async def test_a_server_that_has_lost_a_job_can_write_nothing_about_it(pair):
    shared, one, two = pair
    await one.insert(record := job(one), Idempotency("key", "digest"))
    with pytest.raises(KeyTakenError):
        await two.insert(job(two), Idempotency("key", "digest"))
    assert await two.adopt(9, "w", False) == []
    shared.rows("UPDATE stagepipe_servers SET lapses_at = now() WHERE name = 'one'")
    assert [(other.name, other.alive, other.jobs) for other in await renew(two)] == [("one", False, 1)]
    assert await two.adopt(9, "w", False, lapsed=False) == []
    (taken,) = await two.adopt(9, "w", False)
    await one.save([(replace(record, progress=50), True)], release=True)
    await one.release(record.id, record.lease)
    assert not await one.finish(completed(record))
    assert (await one.held(), await two.held(), (await one.get(record.id)).progress) == ({}, {record.id: 2}, 0)
    assert await two.finish(ended := completed(taken)) and not await one.finish(as_cancelled(record))
    assert await one.get(record.id) == ended and (await one.usage())["default"].jobs == 1
    assert ended.stored_name(ended.file_name("output")) != record.stored_name(record.file_name("output"))


async def test_servers_that_adopt_at_once_never_get_the_same_job(pair):
    _, one, two = pair
    records = [job(one) for _ in range(60)]
    await asyncio.gather(*map(one.insert, records))
    await one.save([(record, False) for record in records], release=True)
    batches = await asyncio.gather(*(store.adopt(7, "w", False) for store in (one, two) * 6))
    assert sorted(record.id for batch in batches for record in batch) == [record.id for record in records]


async def test_a_tenants_full_queue_keeps_out_only_its_own_waiting_jobs(pair):
    _, one, two = pair
    waiting, begun, of_other = job(one, tenant="a"), job(one, tenant="a"), job(one, tenant="b")
    await asyncio.gather(*map(one.insert, (waiting, begun, of_other)))
    await one.save([(waiting, False), (begun, True), (of_other, False)], release=True)
    assert [record.id for record in await two.adopt(9, "w", False, full=["a"])] == [begun.id, of_other.id]
    assert [record.id for record in await two.adopt(9, "w", False)] == [waiting.id]


async def test_only_jobs_that_have_not_begun_go_to_an_idle_server_or_to_new_weights(pair):
    shared, one, two = pair
    begun, older, newer = job(one), job(one), job(one)
    await asyncio.gather(*map(one.insert, (begun, older, newer)))
    await one.save([(begun, True)])

    def ids(records):
        return [record.id for record in records]

    assert await two.take_waiting(9, "w", False, after_s=60) == await two.take_waiting(9, "new", False, 0) == []
    await one.save([(older, False), (newer, False)], pinned=[older.id, newer.id])
    assert await two.take_waiting(9, "w", False, 0) == []
    await one.save([(older, False), (newer, False)])
    assert ids(await two.take_waiting(1, "w", False, 0)) == [newer.id]
    assert await one.take_waiting(9, "w", False, 0) == [], "it is not taken straight back"
    await renew(two, "new")
    await one.save([(begun, True), (older, False)], release=True)
    assert await two.adopt(9, "new", False) == [] and ids(await two.adopt(9, "new", True)) == [older.id]
    shared.rows("UPDATE stagepipe_leases SET since = 'epoch'")
    assert await two.adopt(9, "new", True) == [], "a server still has its weights"
    await one.remove_server("one")
    assert ids(await two.adopt(9, "new", False)) == [begun.id], "none has, so it is taken in order to be failed"


async def test_a_damaged_record_stays_its_tenants_and_a_newer_format_is_refused(pair):
    shared, one, _ = pair
    record = await stored(one, tenant="a")
    shared.rows("UPDATE stagepipe_jobs SET record = set_byte(record, 60, 65)")
    (found,) = await one.page(JobQuery("video", tenant="a"))
    assert (found.id, found.failure, found.origin.tenant) == (record.id, DAMAGED, "a")
    shared.rows("INSERT INTO stagepipe_format VALUES (%s)", newer := len(MIGRATIONS) + 1)
    with pytest.raises(StartupError, match=f"has format {newer}"):
        await PostgresJobStore(shared.database, "m", "three", LEASE_S).open()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"database": "mysql://me:hunter2@127.0.0.1/x", "files": "/tmp"}, "store.database: expected a postgresql://"),
        ({"database": "postgresql://me:hunter2@127.0.0.1/x"}, "must share store.files"),
        ({"files": "s3://"}, "expected s3://BUCKET/PREFIX"),
        ({"files": "/not/mounted"}, "there is no /not/mounted"),
        ({"files": "/tmp", "redirect": True}, "only files in S3"),
    ],
)
def test_bad_settings_are_refused_and_no_password_is_shown(settings, cause):
    with pytest.raises(ConfigError) as refusal:
        check_store(load_plan("synthetic", overrides={"store": settings}))
    assert cause in str(refusal.value) and "hunter2" not in str(refusal.value)
