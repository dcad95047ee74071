"""Runs a worker that reaches the front process over the network.

It joins again, weights loaded, whenever it is cut off.
"""

import contextlib
import logging
import os
import secrets
import shutil
import signal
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
from stagepipe.protocol.from_worker import Leaving
from stagepipe.protocol.to_worker import Dismissed, Setup
from stagepipe.transport.control.client import ControlClient, DisconnectedError, join_message

if TYPE_CHECKING:
    from stagepipe.worker.loaded_stages import LoadedStages

logger = logging.getLogger(__name__)

_RETRY_S = 1.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True, kw_only=True)
class RemoteWorkerArgs:
    """Holds the flags of `stagepipe worker`."""

    front: Address
    key: bytes | None
    stage: str
    device: str
    model: str | None
    data: Address | None
    """Where other workers reach this one. By default, a free port on the interface that leads to `front`."""
    launched_as: str | None
    """The id that a launcher gave it. That launcher replaces it, so it joins only once."""


class RemoteWorker:
    """Runs one session after another, until it is dismissed or told to leave."""

    def __init__(self, args: RemoteWorkerArgs) -> None:
        self.is_ready = False
        self._args = args
        self._scratch = Path(tempfile.mkdtemp(prefix="stagepipe-worker-"))
        self._loaded: LoadedStages | None = None
        self._control: ControlClient | None = None
        self._last_id: str | None = None
        self._last_complaint = ""
        self._wait_s = _RETRY_S
        self._watchdog: threading.Timer | None = None
        self._is_leaving = False

    def run(self) -> NoReturn:
        self._watch_signals()
        if self._args.launched_as:
            threading.Thread(target=self._die_with_launcher, daemon=True).start()
        while True:
            worker = self._args.launched_as or f"{self._args.stage}-{secrets.token_hex(4)}"
            self._join_and_serve(worker)
            time.sleep(self._wait_s)

    def _join_and_serve(self, worker: str) -> None:
        from stagepipe.worker.failures import run_or_exit  # Imports torch, which would hold up the heartbeats later.

        args = self._args
        join = join_message(args.stage, args.device, replaces=self._last_id)
        try:
            self._control = control = ControlClient(args.front, args.key, worker, join, self._on_end)
        except OSError as error:
            self._on_end(Dismissed(f"{args.front}: {error.strerror or error}", "rejoin"))
            return
        run_or_exit(control.send, self._serve, worker, control)
        control.close()
        self._control = None
        shutil.rmtree(self._scratch / worker, ignore_errors=True)
        self.is_ready = False
        if self._watchdog:
            self._watchdog.cancel()

    def _serve(self, worker: str, control: ControlClient) -> None:
        from stagepipe.worker import loaded_stages, session
        from stagepipe.worker.remote import folders

        def on_ready() -> None:
            self.is_ready = control.ending is None
            logger.info("ready", extra={"worker": worker})

        with contextlib.suppress(DisconnectedError):
            setup = self._localize(control.wait_for(Setup), control.address)
            self._last_id, self._last_complaint = worker, ""
            logger.info("joined %s", self._args.front, extra={"worker": worker})
            if self._loaded:
                self._loaded.adapt_to(setup)
            else:
                self._loaded = loaded_stages.LoadedStages(setup)
            own_folders = folders.RemoteFolders(self._scratch / worker, control.ask)
            session.run_session(worker, control, setup, self._loaded, own_folders, on_ready)

    def _localize(self, setup: Setup, front: Address | str) -> Setup:
        assert setup.network and isinstance(front, Address)
        model = self._args.model or setup.pool.model
        pool = replace(
            setup.pool,
            model=str(DEMO_MODEL) if model == "demo" else model,
            import_paths=(*setup.pool.import_paths, str(Path.cwd())),
        )
        data = self._args.data or Address(front.reached_from(), 0)
        # A port that was given may be published under an address that is not this host's, as by Docker.
        bind = Address("::" if ":" in data.host else "0.0.0.0", data.port) if data.port and self._args.key else data
        network = replace(setup.network, bind=tuple(bind), advertised_host=data.host, front_host=front.host)
        return replace(setup, pool=pool, network=network)

    def _on_end(self, ending: Dismissed) -> None:
        self.is_ready = False
        if ending.then == "exit" or (self._is_leaving and ending.then == "rejoin"):
            logger.info("has retired")
            self._exit(0)
        if ending.then == "fail" or self._args.launched_as:
            logger.error("dismissed: %s", ending.reason)
            self._exit(1)
        if ending.reason != self._last_complaint:
            logger.warning("not connected, and trying again: %s", ending.reason)
            self._last_complaint = ending.reason
        self._wait_s = max(ending.after_s, _RETRY_S)
        if self._control and (limit_s := self._control.step_limit_s):  # No front process watches the step in hand now.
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
        if not (self.is_ready and (control := self._control)):
            self._exit(0)
        logger.info("draining; a second signal exits at once")
        self.is_ready = False
        control.send(Leaving())

    def _exit(self, status: int) -> NoReturn:
        shutil.rmtree(self._scratch, ignore_errors=True)
        sys.stderr.flush()
        os._exit(status)
