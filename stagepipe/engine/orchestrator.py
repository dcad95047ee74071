"""Drives the scheduler: workers' messages, exits and timers become its events, and its commands are carried out."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from stagepipe.config.plan import Plan
from stagepipe.config.secrets import configured_cluster_key, new_cluster_key
from stagepipe.engine.notifier import Notifier
from stagepipe.engine.replicas.connector_probe import ConnectorProbe
from stagepipe.engine.replicas.handshake import ModelHandshake, is_in_order
from stagepipe.engine.replicas.launcher import ControlTarget, Launcher
from stagepipe.engine.replicas.manager import ReplicaManager
from stagepipe.engine.replicas.memory_broker import MemoryBroker
from stagepipe.engine.replicas.remote import RemoteWorkerServer
from stagepipe.engine.replicas.state import Replica, ReplicaState
from stagepipe.engine.storage.folders import Folders
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.engine.telemetry.metrics import EngineMetrics
from stagepipe.protocol import from_worker, to_worker
from stagepipe.scheduler import commands, events
from stagepipe.scheduler.scheduler import Scheduler
from stagepipe.scheduler.state import Policy, PoolSpec
from stagepipe.transport.control.server import ControlServer
from stagepipe.transport.descriptors import DescriptorStore

_PROBE_RETRY_HEARTBEAT_LIMITS = 2  # By then a peer that failed a trial by being dead has been given up.
_EARLIEST_TIMER_S = 0.001  # uvloop rounds to milliseconds, and a timer that fired early would be set again at once.
_EXIT_WAIT_S = 30


class Orchestrator:
    """Connects the pure scheduler to the workers. Commands about jobs and their files go to `on_job_command`."""

    def __init__(
        self,
        plan: Plan,
        folders: Folders,
        launcher: Launcher,
        supervisor: TaskSupervisor,
        metrics: EngineMetrics,
        on_job_command: Callable[[commands.JobUpdate | commands.FileCommand], None],
        on_worker_exit: Callable[[str], None],
    ) -> None:
        self.scheduler = _scheduler_for(plan)
        self.manager = ReplicaManager(plan, launcher, supervisor, self.scheduler.workers, self._on_replica_state)
        self.probe = ConnectorProbe(self._send, self._reject_unreachable)
        self.handshake = ModelHandshake(
            plan, folders.layout, folders.descriptor_socket, self.manager, self.probe, self._send
        )
        self.changes = Notifier()
        self.has_started = False
        """Until then, any worker's failure is the pipeline's: a wrong config must not become a restart loop."""
        self._plan = plan
        self._folders = folders
        self._launcher = launcher
        self._supervisor = supervisor
        self._metrics = metrics
        self._on_job_command = on_job_command
        self._on_worker_exit = on_worker_exit
        self._run_scheduler = supervisor.guard(self._handle_queued_events)
        self._local: ControlServer[from_worker.FromWorker] = ControlServer(
            from_worker.FromWorker, supervisor.guard(self._on_message), self._run_scheduler
        )
        self._local.bind(folders.control_address)
        self._remote: RemoteWorkerServer | None = None
        self._descriptors = DescriptorStore(folders.descriptor_socket)
        self._memory_broker = MemoryBroker(self.manager.replicas, self._send)
        self._loop = asyncio.get_running_loop()
        self._events: deque[events.Event] = deque()
        self._timer: tuple[float, asyncio.TimerHandle] | None = None
        self._is_handling = self._is_closing = False

    @property
    def dropped_messages(self) -> int:
        return sum(server.dropped for server in self._servers)

    async def open(self) -> None:
        """Lets workers in, and starts those that are ours to start."""
        key = configured_cluster_key(self._plan) if self._plan.config.spans_hosts else None
        port = self._plan.listen
        if own_address := await self._launcher.connect():
            port, key = port or own_address, key or new_cluster_key()
        if port:
            self._remote = RemoteWorkerServer(
                self._plan,
                self._folders.layout,
                self._supervisor,
                self.manager,
                self.scheduler.workers,
                self._on_message,
                self._run_scheduler,
            )
            port = self.handshake.control_port = self._remote.listen(port, key)
        self._launcher.target = ControlTarget(self._folders.run, self._folders.control_address, port, key)
        self.manager.reconcile()
        self._supervisor.spawn(self._follow_placement())

    def handle(self, event: events.Event) -> None:
        """An event that a command gives rise to waits until the commands before it are carried out."""
        self._events.append(event)
        self._run_scheduler()

    async def stop_workers(self) -> None:
        self._is_closing = True
        self.manager.close()
        await self.changes.wait_until(lambda: not self.manager.replicas, _EXIT_WAIT_S)
        self._launcher.close()

    async def close(self) -> None:
        await self.stop_workers()
        if self._timer:
            self._timer[1].cancel()
        for server in self._servers:
            server.close()
        self._descriptors.close()

    @property
    def _servers(self) -> list[ControlServer[Any]]:
        return [self._local, self._remote.control] if self._remote else [self._local]

    def _send(self, worker: str, message: to_worker.ToWorker) -> None:
        remote = self._remote
        (remote.control if remote and remote.has_member(worker) else self._local).send(worker, message)

    def _handle_queued_events(self) -> None:
        if self._is_handling or not self._events:
            return
        self._is_handling = True
        try:
            while self._events:
                event = self._events.popleft()
                for command in self.scheduler.handle(event, self._loop.time(), more=bool(self._events)):
                    self._execute(command)
        finally:
            self._is_handling = False
            self._events.clear()
        self._set_timer()
        self.changes.notify()

    def _execute(self, command: commands.Command) -> None:
        replicas = self.manager.replicas
        match command:
            case commands.Send(worker, message):
                self._send(worker, message)
            case commands.Kill(worker, reason, is_silent):
                self.manager.kill(replicas[worker], from_worker.Fatal(f"it {reason}"), 0 if is_silent else None)
            case commands.Drained(worker):
                self.manager.kill(replicas[worker])
            case commands.DropOutputSpace(worker):
                self._descriptors.drop(worker)
                for replica in replicas.values():
                    if replica.is_ready:
                        self._send(replica.id, to_worker.ForgetProducer(worker))
            case commands.Stuck(reason):
                self._supervisor.fail(f"no progress is possible: {reason}")
            case _:
                if self.has_started:
                    self._metrics.on_command(command)
                self._on_job_command(command)

    def _set_timer(self) -> None:
        """Sets the timer again only for an earlier deadline, since one that fires too soon does no harm."""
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
            server.read_pending()
        self.handle(events.Tick())

    def _on_message(self, worker: str, message: from_worker.FromWorker) -> bool:
        """Returns False for a message that was of no use.

        Reports are only queued here. Work is given out once, after all that have come.
        """
        if isinstance(message, from_worker.Reports):
            return sum(self._on_message(worker, report) for report in message.items) > 0
        replica = self.manager.replicas.get(worker)
        if isinstance(message, from_worker.Checkpointed):
            # It counts even from a dead worker. The job and the pool are checked, because they form a path.
            if not (message.job.isidentifier() and any(pool.name == message.pool for pool in self._plan.pools)):
                return False
            self._events.append(events.Report(worker, message))
        elif replica is None or replica.state is ReplicaState.STOPPING:
            return False
        elif isinstance(message, from_worker.WorkReport):
            if isinstance(message, from_worker.Finished):
                self.manager.on_task_finished(replica)
            if self.has_started:
                self._metrics.on_report(replica.pool.name, message)
            self._events.append(events.Report(worker, message))
        elif isinstance(message, from_worker.StartupMessage):
            if not is_in_order(message, replica):
                return False
            self.handshake.handle(replica, message)
        else:
            self._on_other_message(replica, message)
        return True

    def _on_other_message(self, replica: Replica, message: from_worker.FromWorker) -> None:
        match message:
            case from_worker.TrialResult():
                self.probe.record(replica.id, message)
                self.changes.notify()
            case from_worker.OutOfMemory():
                self._memory_broker.on_out_of_memory(replica)
            case from_worker.MemoryReleased(asker):
                self._memory_broker.on_released(replica.id, asker)
            case from_worker.Leaving():
                self.manager.drain(replica)
            case from_worker.Fatal():
                self.manager.kill(replica, message)

    def _on_replica_state(self, replica: Replica, reason: str) -> None:
        match replica.state:
            case ReplicaState.IMPORTING:
                self._descriptors.expect(replica.id)
            case ReplicaState.LOADING:
                self._memory_broker.on_loading(replica)
            case ReplicaState.READY if facts := replica.facts:
                self.handle(events.WorkerReady(replica.id, replica.pool.name, facts.streams, facts.can_checkpoint))
            case ReplicaState.DRAINING:
                self.handle(events.Drain(replica.id))
            case ReplicaState.EXITED:
                self._on_exit(replica, reason)
        self.changes.notify()

    def _on_exit(self, replica: Replica, reason: str) -> None:
        self.probe.remove(replica.id)
        self._memory_broker.on_exit(replica.id)
        if self._remote:
            self._remote.on_exit(replica)
        if self._is_closing:
            return
        has_failed = replica.fatal or not replica.is_retiring
        if has_failed and not (self.has_started or replica.is_unmanaged):
            self.handshake.on_failed_start(replica, reason)
        elif has_failed:
            self._metrics.restarts.labels(replica.pool.name).inc()
        if replica.id in self.scheduler.workers:
            self.handle(events.WorkerExited(replica.id, reason))
        else:
            self._descriptors.drop(replica.id)
        self._loop.call_soon(self._on_worker_exit, replica.id)  # By then its slot has counted the failure.

    def _reject_unreachable(self, replica: Replica, why: str) -> None:
        retry_s = _PROBE_RETRY_HEARTBEAT_LIMITS * self._plan.config.timeouts.heartbeat_s
        self.manager.kill(replica, from_worker.Fatal(why), retry_s)

    async def _follow_placement(self) -> None:
        pools = await self._launcher.wait_for_better_placement()
        for replica in list(self.manager.replicas.values()):
            if replica.pool.name in pools and not replica.is_unmanaged:
                self.manager.drain(replica)


def _scheduler_for(plan: Plan) -> Scheduler:
    config = plan.config
    pools = [
        PoolSpec(
            pool.name,
            pool.credits,
            pool.max_waiting_outputs,
            pool.routing,
            pool.settings.max_batch,
            pool.settings.ranks,
        )
        for pool in plan.pools
    ]
    policy = Policy(
        heartbeat_limit_s=config.timeouts.heartbeat_s,
        max_queue_s=config.limits.max_queue_s,
        max_run_s=config.limits.max_run_s,
        max_crashes=config.recovery.max_crashes,
        order=config.scheduling.order,
        ageing=config.scheduling.ageing,
        max_preempted=config.scheduling.max_paused_jobs,
        cache_bytes=config.cache.max_bytes,
    )
    return Scheduler(pools, policy)
