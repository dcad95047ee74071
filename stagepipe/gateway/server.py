"""Runs the gateway and the engine together until a signal says to stop."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path

from aiohttp import web

from stagepipe.config.plan import Plan
from stagepipe.engine.engine import Engine
from stagepipe.engine.launcher import LogSettings
from stagepipe.errors import StartupError
from stagepipe.gateway import openapi, replies
from stagepipe.gateway.access import Access
from stagepipe.gateway.admin import Admin
from stagepipe.gateway.generation import GENERATION_GROUPS
from stagepipe.gateway.page import Page
from stagepipe.gateway.service import Service

logger = logging.getLogger(__name__)

_LAST_REPLIES_S = 2.0
_LONGEST_HEADER = 32 * 1024  # A browser sends the cookies of every app on localhost.


def build_app(engine: Engine, access: Access) -> web.Application:
    app = web.Application(middlewares=[replies.errors_as_json, access.check])
    app.on_response_prepare.extend([replies.add_request_id, access.add_cors_headers])
    routes = [route for group in (*GENERATION_GROUPS, Service, Admin) for route in group(engine).routes()]
    contract = openapi.document(routes)

    async def publish_contract(request: web.Request) -> web.Response:
        return replies.json_reply(contract)

    app.add_routes([web.route(route.method, route.path, route.handler) for route in routes])
    app.add_routes([web.get("/openapi.json", publish_contract), *Page().routes()])
    return app


async def serve(
    plan: Plan, host: str, port: int, state_folder: Path, logs: LogSettings, on_ready: Callable[[str], None]
) -> None:
    stop = _stop_on_signals()
    async with contextlib.AsyncExitStack() as cleanup:
        listener = cleanup.enter_context(_listen(host, port))
        address, port = listener.getsockname()[:2]
        access = Access(plan, ipaddress.ip_address(address).is_loopback)
        if access.is_open_to_the_network:
            logger.warning("anyone who can reach this port can use it; set STAGEPIPE_API_KEY to require a key")
        engine = Engine(plan, state_folder, logs)
        cleanup.push_async_callback(engine.close)
        await engine.open()

        app = build_app(engine, access)
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            max_field_size=_LONGEST_HEADER,
            shutdown_timeout=_LAST_REPLIES_S,
        )
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        logger.info("listening on %s, with jobs in %s", url, engine.folders.state)

        starting, stopping = asyncio.create_task(engine.start()), asyncio.create_task(stop.wait())
        cleanup.callback(stopping.cancel)
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not starting.cancel():
            starting.result()
            on_ready(url)
            await stopping
        await engine.drain()  # With the port still open, so that clients can fetch what finishes.


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartupError(f"cannot listen on {host} port {port}: {cause}; see --host and --port") from None


def _stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()

    def on_signal(number: int) -> None:
        if stop.is_set():
            os._exit(128 + number)  # As safe as any crash: the store is consistent, and the workers follow.
        logger.info("shutting down; a second signal exits at once")
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    return stop
