"""Runs the gateway and the engines together until a signal says to stop."""

import asyncio
import contextlib
import contextvars
import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from aiohttp import web

from stagepipe import logs
from stagepipe.config.plan import Plan
from stagepipe.config.secrets import webhook_secret
from stagepipe.config.store import check_store
from stagepipe.config.tenants import TenantDirectory
from stagepipe.engine import Engine, fitted
from stagepipe.errors import StagepipeError, StartupError
from stagepipe.gateway.access import AccessControl, require_same_access
from stagepipe.gateway.app import build_app
from stagepipe.gateway.connections import ConnectionLimiter, HttpConnection
from stagepipe.gateway.lingering import ExpectedClients
from stagepipe.gateway.registry import ModelRegistry, index_by_name
from stagepipe.gateway.responses import job_view, views
from stagepipe.logs import LogSettings
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.jobs import JobRecord

logger = logging.getLogger(__name__)

_LAST_REPLIES_S = 2.0
_LINGER_CHECK_S = 0.05
_LONGEST_TCP_TIMEOUT_MS = 2**31 - 1

WhileReady = Callable[[Engine, str | None, asyncio.Event], Awaitable[None]]
"""Gets a pipeline that has started, the gateway's URL, and the signal to stop. The pipeline drains when it returns."""


async def serve(
    plans: Sequence[Plan],
    state_folders: Sequence[Path | None],
    address: tuple[str, int] | None,
    log_settings: LogSettings,
    while_ready: WhileReady,
) -> None:
    """With no `address` there is no gateway. A pipeline that cannot start ends the server only if no other can."""
    index_by_name(plans)
    require_same_access(plans)
    tenants = TenantDirectory.of(plans[0])
    for plan in plans:
        webhook_secret(plan)  # These are reported before anything slow begins.
        check_store(plan)
    plans = await fitted(plans)
    stop = _stop_on_signals()
    async with contextlib.AsyncExitStack() as cleanup:
        listener = cleanup.enter_context(_listen(*address)) if address else None
        access = _access_to(listener, plans[0], tenants) if listener else None
        engines, contexts = [], []
        for plan, folder in zip(plans, state_folders, strict=True):
            contexts.append(context := contextvars.copy_context())
            context.run(logs.MODEL.set, plan.served_name if len(plans) > 1 else None)
            engines.append(engine := context.run(Engine, plan, folder, log_settings, tenants=tenants))
            cleanup.push_async_callback(engine.close)
            await asyncio.create_task(engine.open(), context=context.copy())
            context.run(engine.send_webhooks, partial(_view_of, plan))
        url = None
        if listener and access:
            models, connections = ModelRegistry(engines), ConnectionLimiter(plans[0].config.http)
            url = await open_gateway(build_app(models, access, connections), listener, connections, cleanup)

        runs = [
            asyncio.create_task(_run(engine, url, stop, while_ready, len(engines) == 1), context=context)
            for engine, context in zip(engines, contexts, strict=True)
        ]
        grace = asyncio.create_task(_grace_period(stop, max(plan.config.timeouts.shutdown_grace_s for plan in plans)))
        cleanup.callback(grace.cancel)
        failures = await asyncio.gather(*runs)
        if url and stop.is_set():
            await _linger(models.expected_clients, connections, grace)
        for engine in engines:
            engine.jobs.dismiss_followers()
        if all(failures):
            causes = (f"{plan.served_name}: {failure}" for plan, failure in zip(plans, failures, strict=True))
            raise StartupError("\n  ".join(["no model could start", *causes]))


async def _run(
    engine: Engine, url: str | None, stop: asyncio.Event, while_ready: WhileReady, is_alone: bool
) -> StagepipeError | None:
    """One pipeline, from its start until it has drained. Returns why it could not start."""
    if url:
        logger.info("listening on %s, with jobs in %s", url, engine.state_folder)
    starting, stopping = asyncio.create_task(engine.start()), asyncio.create_task(stop.wait())
    await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    if not starting.cancel():
        try:
            starting.result()
        except StagepipeError as error:
            if is_alone:
                raise
            await engine.give_up(error)
            return error
        await while_ready(engine, url, stop)
    await engine.begin_shutdown()  # With the port still open, so that clients can fetch what finishes.
    return None


def _view_of(plan: Plan, record: JobRecord) -> views.Video:
    video = views.video_of(record, plan.config.retention.max_age_s, eta_s=None)
    return video if record.request.modality == "video" else job_view.job_of(video, record, None)


async def _grace_period(stop: asyncio.Event, seconds: float) -> None:
    await stop.wait()
    await asyncio.sleep(seconds)


async def _linger(expected: ExpectedClients, connections: ConnectionLimiter, grace: asyncio.Task[None]) -> None:
    """Keeps the port open, within the grace period, for the downloads that have begun or are about to."""
    while not grace.done() and (connections.busy or expected.wait_s > 0):
        await asyncio.wait([grace], timeout=_LINGER_CHECK_S)


def _access_to(listener: socket.socket, plan: Plan, tenants: TenantDirectory) -> AccessControl:
    access = AccessControl(plan, Address(*listener.getsockname()[:2]).is_loopback, tenants)
    if access.is_open_to_the_network:
        logger.warning("anyone who can reach this port can use it; set STAGEPIPE_API_KEY to require a key")
    return access


async def open_gateway(
    app: web.Application, listener: socket.socket, connections: ConnectionLimiter, cleanup: contextlib.AsyncExitStack
) -> str:
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_LAST_REPLIES_S)
    await runner.setup()
    cleanup.push_async_callback(runner.cleanup)
    assert runner.server
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # The kernel then drops a client that has stopped reading its reply.
        timeout_ms = min(int(1000 * connections.settings.idle_timeout_s), _LONGEST_TCP_TIMEOUT_MS)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    accept = partial(HttpConnection, runner.server, connections)
    server = await asyncio.get_running_loop().create_server(accept, sock=listener, backlog=socket.SOMAXCONN)
    cleanup.callback(server.close)
    return f"http://{Address(*listener.getsockname()[:2])}"


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(
            (host, port), family=family, dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6()
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartupError(f"cannot listen on {host} port {port}: {cause}; see --host and --port") from None


def _stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()

    def on_signal(number: int) -> None:
        if stop.is_set() and number != signal.SIGHUP:  # A terminal that closes can send two of those.
            os._exit(128 + number)  # As safe as any crash: the store is consistent, and the workers follow.
        logger.info("shutting down on %s; a second signal exits at once", signal.Signals(number).name)
        stop.set()

    # Under nohup, a hang-up is meant to be ignored.
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    return stop
