"""A fault inside the front process. It is planted from within, so this engine runs in the test's own process."""

import asyncio
import contextlib
import socket

import aiohttp
import pytest

from stagepipe.config.plan import load_plan
from stagepipe.engine.engine import Engine
from stagepipe.gateway.access import AccessControl
from stagepipe.gateway.app import build_app
from stagepipe.gateway.connections import ConnectionLimiter
from stagepipe.gateway.registry import ModelRegistry
from stagepipe.gateway.server import open_gateway
from stagepipe.logs import LogSettings
from stagepipe.scheduler.policy.worker_index import WorkerIndex

MONOLITH = {"stages": [{"name": "all", "uses": ["synthetic.encoder", "synthetic.denoiser", "synthetic.decoder"]}]}


@pytest.fixture
async def engine():
    engine = Engine(load_plan("synthetic", overrides=MONOLITH), None, LogSettings())
    await engine.open()
    yield engine
    await engine.close()


@contextlib.asynccontextmanager
async def client_of(engine, on_loopback=True):
    connections = ConnectionLimiter(engine.plan.config.http)
    app = build_app(ModelRegistry([engine]), AccessControl(engine.plan, on_loopback), connections)
    async with contextlib.AsyncExitStack() as cleanup:
        url = await open_gateway(app, socket.create_server(("127.0.0.1", 0)), connections, cleanup)
        yield await cleanup.enter_async_context(aiohttp.ClientSession(url))


async def test_a_dead_task_fails_liveness(engine):
    async def dies():
        raise KeyError("planted")

    async with client_of(engine) as client:
        assert (await client.get("/liveness")).status == 200
        await asyncio.wait([engine._supervisor.spawn(dies())])
        reply = await client.get("/liveness")
        assert reply.status == 503 and "planted" in await reply.text()


async def test_a_bug_that_one_request_meets_breaks_only_that_request(engine, monkeypatch):
    await engine.start()
    async with client_of(engine) as client:
        with monkeypatch.context() as patch:
            patch.setattr(engine._store, "insert", None)
            assert (await client.post("/v1/videos", json={"prompt": "a"})).status == 500
        assert not engine._tracker.by_id
        assert (await client.post("/v1/videos/sync", json={"prompt": "a"})).status == 200


async def test_a_state_with_no_way_forward_is_reported_not_spun_on(engine, monkeypatch):
    await engine.start()
    monkeypatch.setattr(WorkerIndex, "can_take", lambda self, worker, job: False)
    async with client_of(engine) as client:
        reply = await client.post("/v1/videos/sync", json={"prompt": "a"})
        assert reply.status == 500 and "no progress is possible" in await reply.text()
        assert [(await client.get(path)).status for path in ("/liveness", "/ready", "/health")] == [503] * 3


async def test_admin_is_not_served_beyond_loopback(engine):
    async with client_of(engine, on_loopback=False) as client:
        assert (await client.get("/admin/status")).status == 403
