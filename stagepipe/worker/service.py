"""A worker's life: describe the pool, load it, then answer the front process while the compute thread runs."""

import gc
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

from stagepipe import logs, schema
from stagepipe.protocol import to_worker
from stagepipe.protocol.from_worker import Described, Heartbeat, Loaded, Phase, Released
from stagepipe.transport.connectors import Connectors
from stagepipe.transport.control import ControlClient
from stagepipe.worker.board import Board, Task
from stagepipe.worker.cache import KeyedConnector
from stagepipe.worker.chain import Chain, build_links, describe
from stagepipe.worker.checkpoints import Checkpoints
from stagepipe.worker.inputs import Inputs
from stagepipe.worker.memory import PeakMemory, return_free_pages
from stagepipe.worker.outbox import Outbox
from stagepipe.worker.runner import Runner
from stagepipe.worker.task_run import Tools
from stagepipe.worker.threads import run_or_exit

M = TypeVar("M", bound=to_worker.Message)


def serve(worker: str, address: str) -> None:
    control = ControlClient(address, worker)
    run_or_exit(control.send, _serve, worker, control)


def _serve(worker: str, control: ControlClient) -> NoReturn:
    setup = _await(control, to_worker.Setup)
    pool = setup.pool
    device = _check_device(pool.device)
    chain = Chain(build_links(pool))
    if "huggingface_hub" in sys.modules:
        logs.adopt("huggingface_hub")
    facts = describe(chain.links)
    control.send(Described(facts))

    load = _await(control, to_worker.Load)
    control.send(Phase("downloading"))
    chain.download()
    control.send(Phase("loading"))
    chain.load()
    gc.collect()
    gc.freeze()  # What is loaded now stays for good, and scanning it again would stall a step.
    gc.enable()
    control.send(Phase("warming up"))
    published = chain.warm_up(load.warm_up)
    return_free_pages()

    board = Board()
    connectors = Connectors(worker, device, facts.slot_bytes, pool.output_slots, setup.descriptor_socket)
    outbox = Outbox(control.send)
    checkpoints = Checkpoints(worker, setup, load.fingerprint, outbox.send)
    cache = KeyedConnector(Path(setup.cache_folder))
    listener = _Listener(control, outbox, chain, board, connectors, Inputs(pool, connectors, cache, checkpoints))
    control.send(Loaded(connectors.send_trials(pool.output_connectors), published))
    listen = (control.send, listener.listen, setup.heartbeat_s)
    threading.Thread(target=run_or_exit, args=listen, name="control", daemon=True).start()
    tools = Tools(setup, device, chain, connectors, cache, checkpoints, PeakMemory(device), outbox.send, control.send)
    Runner(tools, board).run_forever()


def _await(control: ControlClient, kind: type[M]) -> M:
    while not isinstance(message := control.receive(), kind):
        pass
    return message


def _check_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        found = f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
        raise schema.FieldError(("devices",), f"{name} cannot be used: {found}")
    return device


class _Listener:
    def __init__(
        self, control: ControlClient, outbox: Outbox, chain: Chain, board: Board, connectors: Connectors, inputs: Inputs
    ) -> None:
        self._control = control
        self._outbox = outbox
        self._chain = chain
        self._board = board
        self._connectors = connectors
        self._inputs = inputs
        self._newest_attempt = 0

    def listen(self, heartbeat_s: float) -> NoReturn:
        beat_at = 0.0
        while True:
            attempts, now = self._board.attempts(), time.monotonic()
            if attempts and now >= beat_at:
                self._outbox.send(Heartbeat(attempts))
                beat_at = now + heartbeat_s
            wait_s = min(beat_at - now, self._outbox.check() or heartbeat_s)
            if message := self._control.receive(wait_s if attempts else None):
                self._handle(message)

    def _handle(self, message: to_worker.ToWorker) -> None:
        match message:
            case to_worker.Assign() if message.attempt > self._newest_attempt:
                self._newest_attempt = message.attempt
                new = Task(message, list(message.warnings), message.watched)
                self._inputs.prefetch_all(new)
                self._board.add(new)
            case to_worker.Feed() | to_worker.Room() | to_worker.Stop() if task := self._board.get(message.attempt):
                self._update(task, message)
                self._board.wake()
            case to_worker.Watch() if task := self._board.get(message.attempt):
                task.watched = message.watched
            case to_worker.Published():
                self._chain.learn(message.values)
            case to_worker.Trial():
                self._after_prefetches(lambda: self._control.send(self._inputs.judge(message)))
            case to_worker.Forget():
                self._after_prefetches(lambda: self._connectors.forget(message.producer))
            case to_worker.UseConnector():
                self._connectors.output = self._connectors[message.connector]

    def _update(self, task: Task, message: to_worker.Feed | to_worker.Room | to_worker.Stop) -> None:
        if isinstance(message, to_worker.Feed):
            if not task.stop:
                task.warnings.extend(message.warnings)
                self._inputs.prefetch(task, message.parcel)
        elif isinstance(message, to_worker.Room):
            task.consumed = max(task.consumed, message.consumed)
        elif self._board.take(task):
            task.stop = "abort"  # So that no further chunk is fetched for it.
            self._after_prefetches(lambda: self._give_back(task))
        elif message.mode == "hand_over":
            task.hand_over = True
        elif message.mode != "recall":
            task.stop = message.mode

    def _give_back(self, task: Task) -> None:
        """Until now it had to stay in the heartbeats, or the wait for its prefetch would look like silence."""
        self._outbox.send(Released(task.assign.attempt))
        self._board.remove(task)

    def _after_prefetches(self, work: Callable[[], None]) -> None:
        self._inputs.thread.submit(run_or_exit, self._control.send, work)
