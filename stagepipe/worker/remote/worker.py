"""A worker that reaches the front process over the network. It joins again, weights loaded, whenever it is cut off."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from msgspec.structs import replace

from stagepipe.config.presets import DEMO_MODEL
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.from_worker import PROTOCOL_VERSION, Join, Leaving
from stagepipe.protocol.to_worker import Dismissed, Setup
from stagepipe.transport.control.client import Uplink
from stagepipe.transport.control.server import DisconnectedError

if TYPE_CHECKING:
    from stagepipe.worker.loaded_stages import Resident

logger = logging.getLogger(__name__)

_RETRY_S = 1.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True, kw_only=True)
class Orders:
    front: Address
    key: bytes | None
    stage: str
    device: str
    model: str | None
    data: Address | None
    """Where other workers reach this one. By default, a free port on the interface that leads to `front`."""
    launched_as: str | None
    """The id that a launcher gave it. That launcher replaces it, so it joins only once."""


class OutsideWorker:
    def __init__(self, orders: Orders) -> None:
        self.is_ready = False
        self._orders = orders
        self._scratch = Path(tempfile.mkdtemp(prefix="stagepipe-worker-"))
        self._resident: Resident | None = None
        self._uplink: Uplink | None = None
        self._last_id: str | None = None
        self._last_complaint = ""
        self._wait_s = _RETRY_S
        self._watchdog: threading.Timer | None = None
        self._is_leaving = False

    def run(self) -> NoReturn:
        self._watch_signals()
        if self._orders.launched_as:
            threading.Thread(target=self._die_with_launcher, daemon=True).start()
        while True:
            worker = self._orders.launched_as or f"{self._orders.stage}-{secrets.token_hex(4)}"
            self._be_a_member(worker)
            time.sleep(self._wait_s)

    def _be_a_member(self, worker: str) -> None:
        from stagepipe.worker.failures import run_or_exit  # Imports torch, which would hold up the heartbeats later.

        orders = self._orders
        join = Join(
            protocol=PROTOCOL_VERSION,
            stage=orders.stage,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=orders.device,
            replaces=self._last_id,
        )
        try:
            self._uplink = uplink = Uplink(orders.front, orders.key, worker, join, self._on_end)
        except OSError as error:
            self._on_end(Dismissed(f"{orders.front}: {error.strerror or error}", "rejoin"))
            return
        run_or_exit(uplink.send, self._serve, worker, uplink)
        uplink.close()
        self._uplink = None
        shutil.rmtree(self._scratch / worker, ignore_errors=True)
        self.is_ready = False
        if self._watchdog:
            self._watchdog.cancel()

    def _serve(self, worker: str, uplink: Uplink) -> None:
        from stagepipe.worker import loaded_stages, session
        from stagepipe.worker.io import folders

        def on_ready() -> None:
            self.is_ready = uplink.ending is None
            logger.info("ready", extra={"worker": worker})

        with contextlib.suppress(DisconnectedError):
            setup = self._as_seen_from_here(session.await_message(uplink, Setup), uplink.address)
            self._last_id, self._last_complaint = worker, ""
            logger.info("joined %s", self._orders.front, extra={"worker": worker})
            if self._resident:
                self._resident.adapt_to(setup)
            else:
                self._resident = loaded_stages.Resident(setup)
            own_folders = folders.RemoteFolders(self._scratch / worker, uplink.ask)
            session.serve(worker, uplink, setup, self._resident, own_folders, on_ready)

    def _as_seen_from_here(self, setup: Setup, front: Address) -> Setup:
        assert setup.network
        model = self._orders.model or setup.pool.model
        pool = replace(
            setup.pool,
            model=str(DEMO_MODEL) if model == "demo" else model,
            import_paths=(*setup.pool.import_paths, str(Path.cwd())),
        )
        data = self._orders.data or Address(front.reached_from(), 0)
        # A port that was given may be published under an address that is not this host's, as by Docker.
        bind = Address("::" if ":" in data.host else "0.0.0.0", data.port) if data.port and self._orders.key else data
        network = replace(setup.network, bind=tuple(bind), advertised_host=data.host, front_host=front.host)
        return replace(setup, pool=pool, network=network)

    def _on_end(self, ending: Dismissed) -> None:
        self.is_ready = False
        if ending.then == "exit" or (self._is_leaving and ending.then == "rejoin"):
            logger.info("has retired")
            self._exit(0)
        if ending.then == "fail" or self._orders.launched_as:
            logger.error("dismissed: %s", ending.reason)
            self._exit(1)
        if ending.reason != self._last_complaint:
            logger.warning("not connected, and trying again: %s", ending.reason)
            self._last_complaint = ending.reason
        self._wait_s = max(ending.after_s, _RETRY_S)
        if self._uplink and (limit_s := self._uplink.step_limit_s):  # No front process watches the step in hand now.
            self._watchdog = threading.Timer(limit_s, self._give_up, [limit_s])
            self._watchdog.start()

    def _die_with_launcher(self) -> None:
        while os.read(0, 1):
            pass
        self._exit(1)

    def _give_up(self, limit_s: float) -> None:
        logger.error("a step has not ended %g s after its job was dropped (timeouts.step_s)", limit_s)
        self._exit(1)

    def _watch_signals(self) -> None:
        """On a thread, since Python's handlers would have to wait for the step in hand."""
        heard, told = os.pipe()
        os.set_blocking(told, False)
        signal.set_wakeup_fd(told)
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)

        def watch() -> None:
            while True:
                if (number := os.read(heard, 1)[0]) in _SIGNALS:
                    self._on_signal(number)

        threading.Thread(target=watch, name="signals", daemon=True).start()

    def _on_signal(self, number: int) -> None:
        if self._is_leaving:
            self._exit(128 + number)
        self._is_leaving = True
        if not (self.is_ready and (uplink := self._uplink)):
            self._exit(0)
        logger.info("draining; a second signal exits at once")
        self.is_ready = False
        uplink.send(Leaving())

    def _exit(self, status: int) -> NoReturn:
        shutil.rmtree(self._scratch, ignore_errors=True)
        sys.stderr.flush()
        os._exit(status)
