"""Compares submit, list and adoption on PostgreSQL with 1,000 and with 1,000,000 stored jobs.

The calls are the server's own, to the job store, and the two databases take turns call by call. Ten tenants own the
jobs, and each has an idempotency key. The databases are analysed after they are filled, as autovacuum would do.
"""

import asyncio
import secrets
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from scripts.bench.comparing import Target, in_turns
from scripts.bench.session import Session
from stagepipe.config.keys import Retention
from stagepipe.engine.storage.job_store import Idempotency, JobQuery, encode_record
from stagepipe.engine.storage.postgres_store import PostgresJobStore
from stagepipe.protocol.jobs import FIRST_LEASE, FileInfo, JobOrigin, JobRecord, JobState
from stagepipe.protocol.request import ResolvedRequest
from tests.support.shared_store import SharedStore

SIZES = (1_000, 1_000_000)
CALLS = 100
REQUEST = ResolvedRequest(prompt="a", width=32, height=32, num_frames=5, fps=16, num_inference_steps=4, seed=1)
FILL = """
    INSERT INTO stagepipe_jobs
    SELECT id, 'm', 't' || n %% 10, md5(id), md5(id), %s, false, 0, NULL, convert_to(replace(%s, 'THE_ID', id), 'UTF8')
    FROM generate_series(1, %s) n, LATERAL (SELECT 'video_' || lpad(to_hex(n), 38, '0') id) named
"""


def new_job(name: str) -> JobRecord:
    fields = {"model": "m", "weights": "w", "request": REQUEST, "origin": JobOrigin(tenant="t3")}
    return JobRecord(id=name, created_at=time.time(), lease=FIRST_LEASE, **fields)


def ended(record: JobRecord) -> JobRecord:
    return replace(record, state=JobState.COMPLETED, ended_at=time.time(), files=(FileInfo(nbytes=1),))


async def filled(count: int) -> PostgresJobStore:
    shared, record = SharedStore(), ended(new_job("THE_ID"))
    await (store := PostgresJobStore(shared.database, "m", "bench", 15)).open()
    shared.rows(FILL, record.ended_at, encode_record(record)[0].decode(), count)
    shared.rows("ANALYZE")
    shared.rows("CHECKPOINT")
    return store


async def one_job(store: PostgresJobStore, times: dict[str, list[float]]) -> None:
    async def timed(name: str, call: Callable[[], Awaitable[object]]) -> object:
        began = time.perf_counter()
        result = await call()
        times[name].append(time.perf_counter() - began)
        return result

    async def submit() -> None:
        assert await store.find_by_key(record.id) is None
        await store.insert(record, Idempotency(record.id, "digest"))

    async def end() -> None:
        assert await store.finish(ended(replace(record, lease=record.lease + 2)))
        await store.expire(Retention(), time.time())

    record = new_job(f"video_{time.time_ns() // 1000:014x}{secrets.token_hex(12)}")
    await timed("submit", submit)
    for name, query in {
        "list, first page": JobQuery("video", limit=21),
        "list, one tenant's oldest": JobQuery("video", f"video_{500:038x}", 21, tenant="t3"),
        "list, unfinished": JobQuery("video", limit=21, hint="unfinished"),
    }.items():
        assert await timed(name, lambda query=query: store.page(query))
    await store.release(record.id, record.lease)
    assert await timed("adoption", lambda: store.adopt(64, "w", False))
    await timed("end and expiry", end)
    await store.delete(record)


async def measure(rounds: int) -> dict[str, dict[str, list[float]]]:
    stores = {f"{size:,} jobs": await filled(size) for size in SIZES}
    medians: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        times: dict[str, dict[str, list[float]]] = {size: defaultdict(list) for size in stores}
        for size in in_turns(list(stores), CALLS):
            await one_job(stores[size], times[size])
        for size, by_name in times.items():
            for name, seconds in by_name.items():
                medians[name][size].append(statistics.median(seconds))
    for store in stores.values():
        await store.close()
    return medians


def run(session: Session) -> None:
    for name, by_size in asyncio.run(measure(session.rounds_or(3))).items():
        few, many = by_size.values()
        session.report.heading(name.capitalize())
        session.report.figures(by_size, "ms", 1000)
        session.report.ratio("many / few", many, few, Target("at most", 2))
