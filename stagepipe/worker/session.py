"""Runs one membership of a pipeline: the worker describes its pool, loads it, and then takes tasks."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from stagepipe.protocol import to_worker
from stagepipe.protocol.files import FileLayout
from stagepipe.protocol.forking import LocalWorkerArgs
from stagepipe.protocol.from_worker import Described, Heartbeat, Loaded, MemoryReleased, Released
from stagepipe.transport.connectors.base import ConnectorContext
from stagepipe.transport.connectors.connector_set import ConnectorSet
from stagepipe.transport.control.client import ControlClient, DisconnectedError, join_message
from stagepipe.worker.compute_loop import ComputeLoop
from stagepipe.worker.failures import run_or_exit
from stagepipe.worker.io.cache import CacheStore
from stagepipe.worker.io.checkpoints import Checkpointer
from stagepipe.worker.io.folders import SharedFolders
from stagepipe.worker.io.inputs import InputPrefetcher
from stagepipe.worker.loaded_stages import LoadedStages
from stagepipe.worker.memory import CardMemory, PeakMemory
from stagepipe.worker.outbox import Outbox
from stagepipe.worker.stage_runner import StageRunner
from stagepipe.worker.task_queue import AssignedTask, TaskQueue
from stagepipe.worker.task_run import WorkerContext


def run_locally(args: LocalWorkerArgs) -> None:
    """A local worker has one session. If that ends, the front process starts another worker."""
    join = join_message(args.stage, args.device)
    control = ControlClient(args.control_socket, None, args.id, join, on_end=lambda ending: os._exit(1))

    def run() -> None:
        setup = control.wait_for(to_worker.Setup)
        folders = SharedFolders(FileLayout(Path(setup.state_folder), Path(setup.work_folder)))
        run_session(args.id, control, setup, LoadedStages(setup), folders)

    run_or_exit(control.send, run)


def run_session(
    worker: str,
    control: ControlClient,
    setup: to_worker.Setup,
    loaded: LoadedStages,
    folders: SharedFolders,
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    """Once disconnected, it returns or raises DisconnectedError, with nothing held but the weights."""
    pool, runner, device, facts = setup.pool, loaded.runner, loaded.device, loaded.facts
    control.send(Described(facts))
    load = control.wait_for(to_worker.Load)
    published = loaded.load(load.warm_up, control.send)

    tasks = TaskQueue()
    connectors = ConnectorSet(
        ConnectorContext(
            worker,
            device,
            facts.slot_bytes,
            pool.output_slots,
            setup.descriptor_socket,
            setup.network,
            load.max_input_bytes,
        )
    )
    outbox = Outbox(control.send)
    checkpoints = Checkpointer(worker, setup, folders, load.fingerprint, runner.state_fields, outbox.send)
    cache = CacheStore(folders)
    inputs = InputPrefetcher(pool, connectors, cache, checkpoints)
    card = CardMemory(runner.stages[0].stage.context.ranks, control.send)
    listener = _Listener(control, outbox, runner, tasks, connectors, inputs, card)
    control.send(Loaded(connectors.send_trials(pool.output_connectors), published))
    listen = (control.send, listener.listen, setup.heartbeat_s)
    threading.Thread(target=run_or_exit, args=listen, name="control", daemon=True).start()
    on_ready()
    memory = PeakMemory(device)
    context = WorkerContext(
        setup, folders, device, runner, connectors, cache, checkpoints, memory, card, outbox.send, control.send
    )
    ComputeLoop(context, tasks).run()

    context.file_thread.shutdown()
    inputs.thread.shutdown(cancel_futures=True)
    checkpoints.close()
    connectors.close()


class _Listener:
    """Handles the front process's messages and sends heartbeats, beside the compute thread."""

    def __init__(
        self,
        control: ControlClient,
        outbox: Outbox,
        runner: StageRunner,
        tasks: TaskQueue,
        connectors: ConnectorSet,
        inputs: InputPrefetcher,
        card: CardMemory,
    ) -> None:
        self._control = control
        self._outbox = outbox
        self._runner = runner
        self._tasks = tasks
        self._connectors = connectors
        self._inputs = inputs
        self._card = card
        self._newest_attempt = 0

    def listen(self, heartbeat_s: float) -> None:
        try:
            self._listen(heartbeat_s)
        except DisconnectedError:
            self._tasks.close()
            self._card.stop_waiting()

    def _listen(self, heartbeat_s: float) -> NoReturn:
        beat_at = 0.0
        while True:
            attempts, now = self._tasks.attempts(), time.monotonic()
            if attempts and now >= beat_at:
                self._outbox.send(Heartbeat(attempts))
                beat_at = now + heartbeat_s
            wait_s = min(beat_at - now, self._outbox.flush_if_due() or heartbeat_s)
            if message := self._control.receive(wait_s if attempts else None):
                self._handle(message)

    def _handle(self, message: to_worker.ToWorker) -> None:
        match message:
            case to_worker.Assign() if message.attempt > self._newest_attempt:
                self._newest_attempt = message.attempt
                new = AssignedTask(message, list(message.warnings), message.watched)
                self._inputs.prefetch_all(new)
                self._tasks.add(new)
            case to_worker.InputChunk() | to_worker.ChunkAck() | to_worker.Stop() if task := self._tasks.get(
                message.attempt
            ):
                self._update(task, message)
                self._tasks.wake()
            case to_worker.SetWatched() if task := self._tasks.get(message.attempt):
                task.watched = message.watched
            case to_worker.Published():
                self._runner.set_published(message.values)
            case to_worker.Trial():
                self._after_prefetches(lambda: self._control.send(self._inputs.check_trials(message)))
            case to_worker.ForgetProducer():
                self._after_prefetches(lambda: self._connectors.forget(message.producer))
            case to_worker.UseConnector():
                self._connectors.output = self._connectors[message.connector]
            case to_worker.ReleaseMemory():
                self._after_prefetches(lambda: self._release_memory(message.asker))
            case to_worker.NeighboursReleased():
                self._card.stop_waiting()

    def _release_memory(self, asker: str) -> None:
        """This waits for the card, so on the listener's thread it would hold up the heartbeats."""
        self._card.release()
        self._control.send(MemoryReleased(asker))

    def _update(self, task: AssignedTask, message: to_worker.InputChunk | to_worker.ChunkAck | to_worker.Stop) -> None:
        if isinstance(message, to_worker.InputChunk):
            if not task.stop:
                task.warnings.extend(message.warnings)
                self._inputs.prefetch(task, message.ref)
        elif isinstance(message, to_worker.ChunkAck):
            task.consumed = max(task.consumed, message.consumed)
        elif self._tasks.take(task):
            task.stop = "abort"  # So that no further chunk is fetched for it.
            self._after_prefetches(lambda: self._give_back(task))
        elif message.mode == "preempt":
            task.preempt = True
        elif message.mode != "recall":
            task.stop = message.mode

    def _give_back(self, task: AssignedTask) -> None:
        """Until now it had to stay in the heartbeats, or the wait for its prefetch would look like silence."""
        self._outbox.send(Released(task.assign.attempt))
        self._tasks.remove(task)

    def _after_prefetches(self, work: Callable[[], None]) -> None:
        self._inputs.thread.submit(run_or_exit, self._control.send, work)
