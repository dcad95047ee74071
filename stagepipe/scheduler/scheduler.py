"""Defines the state machine that the server, the planner and the simulator all drive."""

from collections.abc import Sequence

from stagepipe.protocol import from_worker as reports
from stagepipe.protocol.jobs import Failure
from stagepipe.protocol.to_worker import SetWatched
from stagepipe.scheduler import commands, events
from stagepipe.scheduler.dispatch import Dispatcher
from stagepipe.scheduler.lifecycle import JobLifecycle
from stagepipe.scheduler.policy import deadlines, parking, retries
from stagepipe.scheduler.policy.priority import PriorityPolicy
from stagepipe.scheduler.resources import ResourceManager
from stagepipe.scheduler.state import Policy, PoolSpec, PoolState, ScheduledJob, Worker, WorkerState
from stagepipe.scheduler.task_reports import TaskReportHandler
from stagepipe.scheduler.timers import Timers


class Scheduler:
    """Turns each event into commands. It has no socket, clock or randomness."""

    def __init__(self, pools: Sequence[PoolSpec], policy: Policy) -> None:
        self.pools = [PoolState(index, spec) for index, spec in enumerate(pools)]
        self.policy = policy
        self._by_name = {pool.name: pool for pool in self.pools}
        self._resources, self._timers, priorities = (
            ResourceManager(policy.cache_bytes),
            Timers(policy),
            PriorityPolicy(self.pools, policy),
        )
        self._jobs = JobLifecycle(self.pools, policy, self._resources, self._timers, priorities)
        self._reports = TaskReportHandler(self._jobs, self._resources, self._timers, priorities)
        self.workers, self.jobs, self._commands = self._resources.workers, self._jobs.by_id, self._resources.outbox
        self.cache = self._resources.cache
        # The last pool first, because a hand-off makes room in the pool before it.
        self._dispatchers = [
            Dispatcher(pool, policy, self._resources, self._jobs.assign) for pool in reversed(self.pools)
        ]
        self._draining: list[Worker] = []

    @property
    def next_deadline(self) -> float | None:
        return self._timers.next_deadline

    @property
    def is_working(self) -> bool:
        return self._resources.open_tasks > 0

    def handle(self, event: events.Event, now: float, more: bool = False) -> list[commands.Command]:
        """With `more`, another event follows at once, so giving out work can wait for it."""
        self._jobs.now = now
        self._commands.clear()
        match event:
            case events.Report(_, reports.Checkpointed() as message):
                self._on_checkpoint(message)  # The file is there, whatever has become of its writer.
            case events.Report(worker, message) if worker in self.workers:
                self._on_report(self.workers[worker], message)
            case events.Submit():
                self._jobs.submit(event)
            case events.TenantChanged(tenant):
                self._jobs.fairness.set_terms(tenant)
            case events.Cancel(job, reason) if job in self.jobs:
                self._jobs.fail(self.jobs[job], reason)
            case events.WatchersChanged(job, watched) if job in self.jobs:
                self.jobs[job].watched = watched
                self._commands.extend(
                    commands.Send(t.worker.id, SetWatched(t.attempt, watched)) for t in self.jobs[job].tasks
                )
            case events.WorkerReady(name, pool, streams, can_checkpoint):
                self._on_ready(Worker(name, self._by_name[pool], streams, can_checkpoint))
            case events.WorkerExited(worker, reason) if worker in self.workers:
                self._on_exit(self.workers[worker], reason)
            case events.Drain(worker) if worker in self.workers:
                self._on_drain(self.workers[worker])
            case events.HandOver(job, through) if job in self.jobs:
                self._on_hand_over(self.jobs[job], self._by_name[through])
            case events.Tick():
                self._on_tick()
            case events.Suspend():
                self._on_suspend()
        if not (self._jobs.is_suspended or more):
            self._dispatch()
        for drained in [worker for worker in self._draining if not worker.is_needed]:
            self._draining.remove(drained)
            self._commands.append(commands.Drained(drained.id))
        return self._commands.copy()

    def _dispatch(self) -> None:
        self._jobs.review_all()
        for job in [job for worker in self._draining for job in parking.pinning_jobs(worker)]:
            self._resources.set_input(job, None)
            self._jobs.enqueue_at_resume_point(job)
        self._jobs.revise_priorities()
        self._jobs.settle_turns()
        for dispatcher in self._dispatchers:
            if dispatcher.pool.needs_dispatch and not dispatcher.pool.backing_off:
                dispatcher.run()
        if self.jobs and not self.is_working and (queued := sum(len(pool.queue) for pool in self.pools)):
            can_work = all((pool.workers or pool.parks_its_jobs) and not pool.backing_off for pool in self.pools)
            if can_work:
                self._commands.append(commands.Stuck(f"{queued} jobs are waiting while every worker is idle"))

    def _on_ready(self, worker: Worker) -> None:
        self.workers[worker.id], pool = worker, worker.pool
        pool.workers[worker] = None
        worker.mark_changed()
        pool.busy.update(0, len(pool.workers), self._jobs.now)
        for later in self.pools[pool.index :]:
            later.follows_stream |= worker.streams and later is not pool
            self._jobs.parking.note_workers(later)

    def _on_report(self, worker: Worker, message: reports.WorkReport) -> None:
        if worker.state is not WorkerState.READY or isinstance(message, reports.Checkpointed):
            return
        held = len(worker.tasks)
        if isinstance(message, reports.Heartbeat):
            for attempt in worker.tasks.keys() & message.attempts:
                worker.tasks[attempt].heard_at = self._jobs.now
        elif task := worker.tasks.get(message.attempt):
            task.heard_at = self._jobs.now
            # A prefetch is given back by the listener, which answers even while a step hangs.
            if not (isinstance(message, reports.Released) and task.is_prefetch):
                worker.progress_at = self._jobs.now
            if isinstance(message, reports.Progress):
                worker.steps_run = max(worker.steps_run, message.steps_run)
            if task.current:
                self._reports.handle(task, message)
            elif isinstance(message, reports.Finished | reports.Failed | reports.Released):
                self._resources.close_task(task)
            if not task.job.open_tasks:
                self._jobs.parking.track_possible_server_killer(task.job)
            self._update_busy(worker)
        if len(worker.tasks) != held:  # Otherwise its deadline has only moved later, which its timer will find.
            self._timers.watch(worker)

    def _update_busy(self, worker: Worker) -> None:
        is_busy = worker.state is WorkerState.READY and any(task.started for task in worker.tasks.values())
        if is_busy != worker.is_busy:
            worker.is_busy = is_busy
            worker.pool.busy.update(1 if is_busy else -1, len(worker.pool.workers), self._jobs.now)

    def _on_checkpoint(self, message: reports.Checkpointed) -> None:
        if job := self.jobs.get(message.job):
            job.checkpointed_pools.update(pool.index for pool in job.route if pool.name == message.pool)
            self._commands.append(commands.JobCheckpointed(job.id))
        else:
            self._commands.append(commands.DropCheckpoint(message.job, message.pool))

    def _fence(self, worker: Worker, reason: str) -> None:
        """Move the worker's jobs elsewhere. Its tasks keep their slots until it has exited."""
        worker.move_to(WorkerState.FENCED)
        self._stop_routing_to(worker)
        if worker in self._draining:
            self._draining.remove(worker)
        self._update_busy(worker)
        self._timers.watch(worker)
        name = worker.pool.name
        cause = Failure(retries.CRASH, f"stage '{name}' failed: worker {worker.id} {reason}", name)
        for task in list(worker.tasks.values()):
            if task.current:
                task.job.crashed_in = max(task.job.crashed_in, worker.pool.index)
                for other in task.job.open_tasks:
                    other.worker.mark_changed()
                self._jobs.retry(task.job, cause, blame=len(worker.tasks) == 1)
        for output in list(worker.outputs):
            job = next((holder for holder in output.holders if isinstance(holder, ScheduledJob)), None)
            if job and job.queued_in and output.lost and output is job.next_input:
                self._jobs.retry(job, Failure("input_lost", cause.message, name), blame=False)

    def _on_exit(self, worker: Worker, reason: str) -> None:
        if worker.state is WorkerState.READY:
            self._fence(worker, reason)
        if worker.state is WorkerState.FENCED:
            jobs = [task.job for task in worker.tasks.values()]
            self._resources.release_worker(worker)
            for job in jobs:
                self._jobs.parking.track_possible_server_killer(job)
                if job.state.ended:  # The worker may have saved it since, and never said so.
                    self._jobs.drop_checkpoints(job)

    def _on_drain(self, worker: Worker) -> None:
        if worker in worker.pool.workers:
            self._stop_routing_to(worker)
            self._draining.append(worker)
            for task in reversed(worker.tasks.values()):  # The running one last, so that it starts none of the others.
                self._resources.stop(task, "preempt")

    def _on_hand_over(self, job: ScheduledJob, through: PoolState) -> None:
        job.leaves_through = through.index
        self._jobs.review(job)
        for task in job.tasks:
            if task.worker.pool.index <= through.index:
                self._resources.stop(task, "preempt")

    def _stop_routing_to(self, worker: Worker) -> None:
        worker.pool.workers.pop(worker, None)
        worker.mark_changed()
        worker.pool.busy.update(0, len(worker.pool.workers), self._jobs.now)
        self._jobs.parking.note_workers(worker.pool)

    def _on_suspend(self) -> None:
        self._jobs.is_suspended = True
        for job in self.jobs.values():
            self._jobs.save_history(job)
            for task in job.tasks:
                self._resources.stop(task, "suspend")

    def _on_tick(self) -> None:
        for due in self._timers.take_due(self._jobs.now):
            if isinstance(due, PoolState):
                due.backing_off = False
            elif isinstance(due, Worker):
                self._check_on(due)
            elif (deadline := deadlines.job_deadline(due, self.policy))[0] <= self._jobs.now:
                self._jobs.fail(due, deadlines.failure_of(due, deadline[1]))
            else:
                self._jobs.review(due)
                self._jobs.reprioritize(due)

    def _check_on(self, worker: Worker) -> None:
        if any(task.blocked for task in worker.tasks.values()):
            worker.progress_at = self._jobs.now
        patience_s = self.policy.heartbeat_limit_s
        if stalled := parking.stalled_producer(worker, self._jobs.now - patience_s):
            self._jobs.delay(stalled, patience_s)
            self._jobs.enqueue_at_resume_point(stalled)
        when, key, limit_s = deadlines.worker_deadline(worker, self.policy)
        if when > self._jobs.now:
            self._timers.watch(worker)
        else:
            reason = deadlines.why_hung(key, limit_s)
            self._commands.append(commands.Kill(worker.id, reason, is_silent=key == "heartbeat_s"))
            self._fence(worker, reason)
