"""Joins the scheduler to the world: messages, exits and timers become events, and commands are carried out."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from stagepipe.config.plan import Plan
from stagepipe.config.secrets import configured_cluster_key, new_cluster_key
from stagepipe.engine.notifier import Notifier
from stagepipe.engine.replicas.connector_probe import ConnectorProbe
from stagepipe.engine.replicas.handshake import ModelHandshake, Setups
from stagepipe.engine.replicas.launcher import Launch, LocalProcess, LogSettings
from stagepipe.engine.replicas.manager import Replica, ReplicaManager
from stagepipe.engine.replicas.memory_broker import MemoryBroker
from stagepipe.engine.replicas.ray_launcher import RayLauncher
from stagepipe.engine.replicas.remote import RemoteWorkerServer
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.storage.folders import Folders
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.engine.telemetry.metrics import EngineMetrics
from stagepipe.protocol import files, from_worker, to_worker
from stagepipe.scheduler import commands, events
from stagepipe.scheduler.scheduler import Scheduler
from stagepipe.scheduler.state import Policy, PoolSpec
from stagepipe.transport.control.server import ControlServer
from stagepipe.transport.descriptors import DescriptorStore

logger = logging.getLogger(__name__)

_TRIAL_RETRY_LIMITS = 2  # By then a peer that failed a trial by being dead has been given up.
_EARLIEST_TIMER_S = 0.001  # uvloop rounds to milliseconds, and a timer that fired early would be set again at once.


class Orchestrator:
    def __init__(
        self,
        plan: Plan,
        folders: Folders,
        logs: LogSettings,
        supervisor: TaskSupervisor,
        metrics: EngineMetrics,
        on_job_news: Callable[[commands.JobUpdate | commands.DropCheckpoint], None],
        on_worker_exit: Callable[[], None],
    ) -> None:
        config = plan.config
        self.scheduler = Scheduler(
            [
                PoolSpec(pool.name, pool.credits, pool.max_waiting_outputs, pool.routing, pool.settings.max_batch)
                for pool in plan.pools
            ],
            Policy(
                heartbeat_limit_s=config.timeouts.heartbeat_s,
                max_queue_s=config.limits.max_queue_s,
                max_run_s=config.limits.max_run_s,
                max_crashes=config.recovery.max_crashes,
                order=config.scheduling.order,
                ageing=config.scheduling.ageing,
                max_paused=config.scheduling.max_paused_jobs,
                cache_bytes=config.cache.max_bytes,
            ),
        )
        guarded = supervisor.guard(self._on_message)
        self._handle_events = supervisor.guard(self._handle_all)
        self._control: ControlServer[from_worker.FromWorker] = ControlServer(
            from_worker.FromWorker, lambda worker, message: bool(guarded(worker, message)), self._handle_events
        )
        self._control.bind(folders.control_address)
        self._outsiders: RemoteWorkerServer | None = None
        self._ray = RayLauncher(config, logs) if config.launcher == "ray" else None
        launch: Launch = self._ray.launch if self._ray else partial(LocalProcess, folders, logs)
        self.fleet = ReplicaManager(plan, launch, supervisor, self._on_exit)
        retry_s = _TRIAL_RETRY_LIMITS * config.timeouts.heartbeat_s
        self.trials = ConnectorProbe(
            self._send, lambda replica, why: self.fleet.kill(replica, from_worker.Fatal(why), retry_s)
        )
        self.agreement = ModelHandshake(plan, self.fleet, self._send)
        self.changes = Notifier()
        self.metrics = metrics
        self.has_started = False
        """Until then, any worker's failure is the pipeline's: a wrong config must not become a restart loop."""
        self._plan = plan
        self._folders = folders
        self._supervisor = supervisor
        self._on_job_news = on_job_news
        self._on_worker_exit = on_worker_exit
        self._setups = Setups(plan, folders)
        self._descriptors = DescriptorStore(folders.descriptor_socket)
        self._neighbours = MemoryBroker(self.fleet.replicas, self._send)
        self._loop = asyncio.get_running_loop()
        self._events: deque[events.Event] = deque()
        self._timer: tuple[float, asyncio.TimerHandle] | None = None
        self._published: dict[str, Any] = {}
        self._is_handling = self._closing = False

    @property
    def model(self) -> ServedModel | None:
        return self.agreement.model

    @property
    def dropped_messages(self) -> int:
        return sum(server.dropped for server in self._servers)

    async def open(self) -> None:
        """Let workers in, and start those that are ours to start."""
        if self._plan.config.spans_hosts:
            address, key = self._plan.listen, configured_cluster_key(self._plan)
            if self._ray:
                own_address = await self._ray.connect()
                address, key = address or own_address, key or new_cluster_key()
            assert address
            self._outsiders = RemoteWorkerServer(
                self._plan, self._folders, self._supervisor, self, self._on_message, self._handle_events
            )
            self._setups.control_port = bound = self._outsiders.listen(address, key)
            if self._ray and key:
                self._ray.send_workers_to(bound, key)
                if self._ray.pools_without_gpus:
                    self._supervisor.spawn(self._move_to_gpus(self._ray))
        self.fleet.reconcile()

    def handle(self, event: events.Event) -> None:
        """An event that a command gives rise to waits until the commands before it are carried out."""
        self._events.append(event)
        self._handle_events()

    def drain(self, replica: Replica) -> None:
        replica.is_retiring = True
        if replica.phase == "ready":
            replica.phase = "draining"
            self.handle(events.Drain(replica.id))
        elif replica.phase != "draining" and replica.id in self.fleet.replicas:
            self.fleet.kill(replica)

    async def close(self) -> None:
        self._closing = True
        self.fleet.close()
        await self.changes.wait_until(lambda: not self.fleet.replicas, timeout_s=30)
        if self._timer:
            self._timer[1].cancel()
        for server in self._servers:
            server.close()
        self._descriptors.close()

    @property
    def _servers(self) -> list[ControlServer[Any]]:
        return [self._control, self._outsiders.control] if self._outsiders else [self._control]

    async def _move_to_gpus(self, ray: RayLauncher) -> None:
        pools = ray.pools_without_gpus
        logger.warning("the Ray cluster has no GPU, so stages with 'devices: auto' run on CPUs until it gets one")
        await ray.wait_for_gpus()
        logger.warning("the Ray cluster now has a GPU, so the workers of %s are replaced", ", ".join(pools))
        for replica in list(self.fleet.replicas.values()):
            if replica.pool.name in pools and not replica.is_unmanaged:
                self.drain(replica)

    def _send(self, worker: str, message: to_worker.ToWorker) -> None:
        outsiders = self._outsiders
        (outsiders.control if outsiders and worker in outsiders.members else self._control).send(worker, message)

    def _handle_all(self) -> None:
        if self._is_handling or not self._events:
            return
        self._is_handling = True
        try:
            while self._events:
                event = self._events.popleft()
                for command in self.scheduler.handle(event, self._loop.time(), more=bool(self._events)):
                    self._carry_out(command)
        finally:
            self._is_handling = False
            self._events.clear()
        self._set_timer()
        self.changes.notify()

    def _carry_out(self, command: commands.Command) -> None:
        match command:
            case commands.Send(worker, message):
                self._send(worker, message)
            case commands.JobProgressed():
                self._on_job_news(command)
            case commands.Kill(worker, reason, is_silent):
                self.fleet.kill(
                    self.fleet.replicas[worker], from_worker.Fatal(f"it {reason}"), 0 if is_silent else None
                )
            case commands.Drained(worker):
                self.fleet.kill(self.fleet.replicas[worker])
            case commands.DropOutputSpace(worker):
                self._drop_output_space(worker)
            case commands.DropOutputFile(attempt):
                for kind in files.FILE_KINDS:
                    with contextlib.suppress(OSError):
                        files.output_file(self._folders.work, attempt, kind).unlink()
            case commands.DropCacheEntry(key):
                for name in (key, f"{key}.partial"):
                    with contextlib.suppress(OSError):
                        (self._folders.cache / name).unlink()
            case commands.Stuck(reason):
                self._supervisor.fail(f"no progress is possible: {reason}")
            case _:
                if self.has_started:
                    self.metrics.on_update(command)
                self._on_job_news(command)

    def _drop_output_space(self, worker: str) -> None:
        self._descriptors.drop(worker)
        self._broadcast(to_worker.ForgetProducer(worker))

    def _broadcast(self, message: to_worker.ToWorker) -> None:
        for replica in self.fleet.replicas.values():
            if replica.phase == "ready":
                self._send(replica.id, message)

    def _set_timer(self) -> None:
        """A timer that is too early does no harm, so it is moved only forward in time, and dropped when idle."""
        when = self.scheduler.next_deadline
        if self._timer and (when is None or when < self._timer[0]):
            self._timer[1].cancel()
            self._timer = None
        if when is not None and self._timer is None:
            delay = max(when - self._loop.time(), _EARLIEST_TIMER_S)
            self._timer = when, self._loop.call_later(delay, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        for server in self._servers:  # If this process was the one held up, the heartbeats are waiting to be read.
            server.drain()
        self.handle(events.Tick())

    def _on_message(self, worker: str, message: from_worker.FromWorker) -> bool:
        """Reports are only queued here. Work is given out once, after all that have come."""
        if isinstance(message, from_worker.Reports):
            return sum(self._on_message(worker, report) for report in message.items) > 0
        replica = self.fleet.replicas.get(worker)
        if isinstance(message, from_worker.Checkpointed) and self._is_genuine(message):
            # The file is there whatever has become of the worker since.
            self._events.append(events.Report(worker, message))
        elif replica is None or replica.phase == "stopping":
            return False
        elif isinstance(message, from_worker.WorkReport):
            if isinstance(message, from_worker.Finished):
                replica.slot.reset_backoff()
            if self.has_started:
                self.metrics.on_report(replica.pool.name, message)
            self._events.append(events.Report(worker, message))
        else:
            self._on_lifecycle_message(replica, message)
            self.changes.notify()
        return True

    def _is_genuine(self, report: from_worker.Checkpointed) -> bool:
        return report.job.isidentifier() and report.pool in (files.TRAJECTORY, *(p.name for p in self._plan.pools))

    def _on_lifecycle_message(self, replica: Replica, message: from_worker.FromWorker) -> None:
        match message:
            case from_worker.Hello() if replica.phase == "importing":
                self._descriptors.expect(replica.id)
                self._send(replica.id, self._setups.for_replica(replica, self.model))
            case from_worker.Described(facts):
                self.agreement.on_described(replica, facts)
            case from_worker.Phase(name):
                self.fleet.enter(replica, name)
                if name == "loading":
                    self._neighbours.on_loading(replica)
            case from_worker.Loaded(trials, published) if replica.facts and replica.phase == "warming up":
                self.fleet.enter(replica, "ready")
                self._published |= published
                self._broadcast(to_worker.Published(self._published))
                self.trials.add(replica, trials)
                facts = replica.facts
                self.handle(events.WorkerReady(replica.id, replica.pool.name, facts.streams, facts.can_pause))
            case from_worker.TrialResult():
                self.trials.record(replica.id, message)
            case from_worker.OutOfMemory():
                self._neighbours.on_out_of_memory(replica)
            case from_worker.MemoryReleased(asker):
                self._neighbours.on_released(replica.id, asker)
            case from_worker.Fatal():
                self.fleet.kill(replica, message)

    def _on_exit(self, replica: Replica, reason: str) -> None:
        self.trials.remove(replica.id)
        self._neighbours.on_exit(replica.id)
        if self._outsiders:
            self._outsiders.on_exit(replica)
        with contextlib.suppress(OSError):
            files.partial_checkpoint(self._folders.work, replica.id).unlink()
        if not self._closing:
            has_failed = replica.fatal or not replica.is_retiring
            if has_failed and not (self.has_started or replica.is_unmanaged):
                self.agreement.on_failed_start(replica, reason)
            elif has_failed:
                self.metrics.restarts.labels(replica.pool.name).inc()
            if worker := self.scheduler.workers.get(replica.id):
                replica.had_work = bool(worker.tasks)
                self.handle(events.WorkerExited(replica.id, reason))
            else:
                self._descriptors.drop(replica.id)
            self._loop.call_soon(self._on_worker_exit)
        self.changes.notify()
