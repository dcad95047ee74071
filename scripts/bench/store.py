"""Compares start-up, submit and list on a real server with 1,000 and with 100,000 stored jobs.

Start-up is timed twice: until stored jobs are served, which is the store's part, and until health is green.
"""

import asyncio
import contextlib
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import requests
from msgspec.structs import replace

from scripts.bench.comparing import timed
from scripts.bench.session import Session
from stagepipe.engine.storage.file_store import FolderFileStore
from stagepipe.engine.storage.job_store import JobQuery
from stagepipe.engine.storage.sqlite_store import SqliteJobStore
from tests.support.server import Server, wait_for

SIZES = (1_000, 100_000)


async def fill(state: Path, count: int) -> None:
    """Copies of the one real job in the folder, each with a result file of its own."""
    store = SqliteJobStore(state / "jobs.sqlite3")
    (real,) = await store.page(JobQuery("video", limit=1))
    stamp = int(real.created_at * 1e6)
    records = [replace(real, id=f"video_{stamp - number:014x}{number:024x}") for number in range(1, count)]
    await asyncio.gather(*map(store.insert, records))
    (clip := state / "clip").write_bytes(b"")
    await FolderFileStore(state / "results").put({record.file_name("output"): clip for record in records})
    await asyncio.gather(*map(store.finish, records))
    clip.unlink()
    store.close()


def measure(server: Server, times: dict[str, list[float]]) -> None:
    def serves_jobs() -> bool:
        with contextlib.suppress(requests.ConnectionError):
            return server.get("/v1/videos").ok
        return False

    serving = timed(lambda: server.start() and wait_for(serves_jobs))
    times["start-up, to serving stored jobs"].append(serving)
    times["start-up, to healthy"].append(serving + timed(server.wait_healthy))
    oldest = server.get("/v1/videos?order=asc&limit=100").json()["last_id"]
    calls: dict[str, list[float]] = defaultdict(list)
    for _ in range(50):
        calls["submit"].append(timed(server.submit))
        wait_for(lambda: not any(server.status()["jobs"].values()))
        calls["list, first page"].append(timed(lambda: server.get("/v1/videos").raise_for_status()))
        calls["list, last pages"].append(timed(lambda: server.get(f"/v1/videos?after={oldest}").raise_for_status()))
    for name, seconds in calls.items():
        times[name].append(statistics.median(seconds))


def run(session: Session) -> None:
    with tempfile.TemporaryDirectory() as folder:
        servers = [Server(Path(folder, str(size)), "synthetic", *session.settings) for size in SIZES]
        times: list[dict[str, list[float]]] = [defaultdict(list) for _ in SIZES]
        for server, size in zip(servers, SIZES, strict=True):
            with server:
                server.finish(server.submit())
            asyncio.run(fill(server.state, size))
        for _ in range(session.rounds_or(3)):
            for server, its_times in zip(servers, times, strict=True):
                try:
                    measure(server, its_times)
                finally:
                    server.kill_all()
    for name in times[0]:
        few, many = (its_times[name] for its_times in times)
        session.report.heading(name.capitalize())
        session.report.figures({f"{SIZES[0]:,} jobs": few, f"{SIZES[1]:,} jobs": many}, "ms", 1000)
        session.report.ratio("many / few", many, few)
