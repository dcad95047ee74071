"""The state machine that the server and the simulator both drive."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

from stagepipe.protocol import from_worker as reports
from stagepipe.protocol.jobs import Failure, FileFacts, JobState, state_after
from stagepipe.protocol.manifest import Parcel
from stagepipe.protocol.to_worker import Feed, Room, Watch
from stagepipe.scheduler import commands, deadlines, events, retries, slots
from stagepipe.scheduler.costs import Shape
from stagepipe.scheduler.dispatch import Dispatcher
from stagepipe.scheduler.ledger import Ledger
from stagepipe.scheduler.ranking import Ranking
from stagepipe.scheduler.state import Job, Policy, Pool, PoolSpec, Task, Worker, WorkerState
from stagepipe.scheduler.timers import Timers


class Scheduler:
    def __init__(self, pools: Sequence[PoolSpec], policy: Policy) -> None:
        self.pools = [Pool(index, spec) for index, spec in enumerate(pools)]
        self._commands: list[commands.Command] = []
        self._ledger = Ledger(self._commands)
        self.workers = self._ledger.workers
        self.jobs: OrderedDict[str, Job] = OrderedDict()
        self.policy = policy
        self._by_name = {pool.name: pool for pool in self.pools}
        self._timers = Timers(policy)
        self._ranking = Ranking(self.pools, policy)
        # The last pool first, because a hand-off makes room in the pool before it.
        self._dispatchers = [Dispatcher(pool, policy, self._ledger, self._assign) for pool in reversed(self.pools)]
        self._numbers = itertools.count(1)
        self._draining: list[Worker] = []
        self._suspended = False
        self._now = 0.0

    @property
    def next_deadline(self) -> float | None:
        return self._timers.next_deadline

    @property
    def is_working(self) -> bool:
        return self._ledger.open_tasks > 0

    def handle(self, event: events.Event, now: float) -> list[commands.Command]:
        self._now = now
        self._commands.clear()
        match event:
            case events.Report(_, reports.Checkpointed() as message):
                self._on_checkpoint(message)  # The file is there, whatever has become of its writer.
            case events.Report(worker, message) if worker in self.workers:
                self._on_report(self.workers[worker], message)
            case events.Submit():
                self._on_submit(event)
            case events.Cancel(job, reason) if job in self.jobs:
                self._fail(self.jobs[job], reason)
            case events.Listeners(job, watched) if job in self.jobs:
                self.jobs[job].watched = watched
                self._commands.extend(
                    commands.Send(t.worker.id, Watch(t.attempt, watched)) for t in self.jobs[job].tasks
                )
            case events.WorkerReady(name, pool, streams, can_pause):
                ready = self.workers[name] = Worker(name, self._by_name[pool], streams, can_pause)
                ready.pool.workers[ready] = None
                ready.touch()
                ready.pool.busy.update(0, len(ready.pool.workers), now)
            case events.WorkerExited(worker, reason) if worker in self.workers:
                self._on_exit(self.workers[worker], reason)
            case events.Drain(worker) if worker in self.workers:
                self._on_drain(self.workers[worker])
            case events.Tick():
                self._on_tick()
            case events.Suspend():
                self._on_suspend()
        if not self._suspended:
            self._dispatch()
        for drained in [worker for worker in self._draining if not worker.is_needed]:
            self._draining.remove(drained)
            self._commands.append(commands.Drained(drained.id))
        return self._commands.copy()

    # Handing out work

    def _on_submit(self, spec: events.Submit) -> None:
        route = [pool for pool in self.pools if pool.name not in spec.skipped]
        checkpoints = {pool.index for pool in route if pool.name in spec.checkpoints}
        job = Job(spec, next(self._numbers), self._now, route, checkpoints, Shape.of(spec.request))
        self.jobs[spec.job] = job
        job.waiting_since = self._now
        self._ranking.admit(job)
        self._restart(job)

    def _enqueue(self, job: Job, pool: Pool) -> None:
        job.queued_in = pool
        if source := job.next_input:
            source.reader = None
            slots.set_waiting(source, True)  # No consumer's credit pays for it, even if one once did.
        self._rerank(job)

    def _rerank(self, job: Job) -> None:
        self._ranking.rank(job)
        if deadlines.pressed_at(job) <= self._now:
            job.is_pressed = True
            self._ranking.rank(job)
        if job.queued_in:
            job.queued_in.queue.put(job, job.rank)
            job.queued_in.has_news = True
        for task in job.tasks:
            task.worker.touch()
        if job.next_input:
            job.next_input.producer.touch()
        self._timers.retime(job, self._now)

    def _dequeue(self, job: Job) -> None:
        if job.queued_in:
            job.queued_in.queue.discard(job)
            job.queued_in.has_news = True
            job.queued_in = None

    def _dispatch(self) -> None:
        if self._ranking.needs_revision(len(self.jobs)):
            self._ranking.revise(self.jobs.values())
            for job in self.jobs.values():
                self._rerank(job)
        for dispatcher in self._dispatchers:
            if dispatcher.pool.has_news and not dispatcher.pool.backing_off:
                dispatcher.run()
        if self.jobs and not self.is_working and all(pool.workers and not pool.backing_off for pool in self.pools):
            self._commands.append(commands.Stuck(f"{len(self.jobs)} jobs are waiting while every worker is idle"))

    def _assign(self, job: Job, worker: Worker) -> Task:
        self._dequeue(job)
        if not worker.tasks:
            worker.progress_at = self._now
        may_stream = worker.streams or job.streams  # Any stage may answer each chunk with one of its own.
        slot_count = 0 if worker.pool is job.route[-1] else self.policy.stream_window if may_stream else 1
        self._ledger.open(task := Task(next(self._numbers), job, worker, self._now), slot_count)
        self._timers.watch(worker)
        return task

    # Reports from workers

    def _on_report(self, worker: Worker, message: reports.WorkReport) -> None:
        if worker.state is not WorkerState.READY or isinstance(message, reports.Checkpointed):
            return
        if isinstance(message, reports.Heartbeat):
            for attempt in worker.tasks.keys() & message.attempts:
                worker.tasks[attempt].heard_at = self._now
        elif task := worker.tasks.get(message.attempt):
            task.heard_at = self._now
            # A prefetch is given back by the listener, which answers even while a step hangs.
            if not (isinstance(message, reports.Released) and task.is_prefetch):
                worker.progress_at = self._now
            if isinstance(message, reports.Progress):
                worker.steps_run = max(worker.steps_run, message.steps_run)
            if task.current:
                self._on_task_report(task, message)
            elif isinstance(message, reports.Finished | reports.Failed | reports.Released):
                self._ledger.close(task)
            self._update_busy(worker)
        self._timers.watch(worker)

    def _update_busy(self, worker: Worker) -> None:
        is_busy = worker.state is WorkerState.READY and any(task.started for task in worker.tasks.values())
        if is_busy != worker.is_busy:
            worker.is_busy = is_busy
            worker.pool.busy.update(1 if is_busy else -1, len(worker.pool.workers), self._now)

    def _on_task_report(self, task: Task, message: reports.TaskReport) -> None:
        job, pool = task.job, task.worker.pool
        match message:
            case reports.Progress():
                self._mark_started(task)
                self._on_progress(task, message)
            case reports.Chunk():
                self._mark_started(task)
                self._on_parcel(task, message.parcel)
            case reports.Preview() | reports.Fragment():
                self._commands.append(commands.JobShowed(job.id, message))
            case reports.Consumed():
                self._on_consumed(task, message.count)
            case reports.Finished():
                self._on_finished(task, message)
            case reports.Failed():
                self._close(task)
                self._on_failed(job, pool, message)
            case reports.Released():
                self._close(task, was_preempted=job in pool.paused)
                if job.streams and not task.started and task.input is job.streams[-1] and not task.input.lost:
                    self._enqueue(job, pool)
                else:
                    self._restart(job)

    def _on_progress(self, task: Task, message: reports.Progress) -> None:
        job, pool = task.job, task.worker.pool
        if message.fraction > 0:
            if (pool.index, message.fraction) > job.furthest:
                job.furthest = (pool.index, message.fraction)
                del job.setbacks[retries.CRASH]  # A job that gets further each time is not what kills workers.
            self._ranking.set_done(job, pool, message.fraction)
            self._ranking.rank(job)
        if message.step and not job.spec.warm_up:
            self._ranking.learn_step(task, message)
            if next(iter(self.jobs.values())).running_since is None:
                self._ranking.age(message.seconds, self._now)
        self._commands.append(commands.JobProgressed(job.id, pool.name, message.step, message.steps, message.fraction))

    def _mark_started(self, task: Task) -> None:
        if task.started:
            return
        job, worker = task.job, task.worker
        task.started, task.leaving = True, None  # A recall has come too late.
        worker.pool.paused.discard(job)
        worker.touch()
        if job.state is JobState.WAITING:
            job.move_to(JobState.RUNNING)
        self._timers.retime(job, self._now)
        self._commands.append(commands.JobBegan(job.id, worker.pool.name, worker.id, self._now - job.waiting_since))

    def _close(self, task: Task, keep_file: bool = False, was_preempted: bool = False) -> None:
        if task.current:
            self._note_leaving(task, was_preempted)
        self._ledger.close(task, keep_file)

    def _note_leaving(self, task: Task, was_preempted: bool = False) -> None:
        if task.started:
            task.job.waiting_since = self._now
            self._commands.append(commands.JobLeft(task.job.id, task.worker.pool.name, was_preempted))

    def _on_checkpoint(self, message: reports.Checkpointed) -> None:
        if job := self.jobs.get(message.job):
            job.checkpoints.update(pool.index for pool in job.route if pool.name == message.pool)
        else:
            self._commands.append(commands.DropCheckpoint(message.job, message.pool))

    def _on_finished(self, task: Task, message: reports.Finished) -> None:
        job, pool = task.job, task.worker.pool
        self._mark_started(task)
        job.usage.stage_durations[pool.name] = message.seconds
        job.usage.peak_memory_mb = max(job.usage.peak_memory_mb, message.peak_memory_mb)
        pool.storage_failures = 0
        pool.paused.discard(job)
        self._ranking.set_done(job, pool, 1.0)
        self._ranking.learn_task(task)
        if isinstance(message.output, FileFacts):
            self._close(task, keep_file=True)
            self._end(job, JobState.COMPLETED)
            self._commands.append(
                commands.JobCompleted(job.id, task.attempt, message.output, message.warnings, job.usage)
            )
        else:
            assert task.output
            task.output.warnings = message.warnings
            self._on_parcel(task, message.output, message.warnings)
            self._close(task)
            self._timers.retime(job, self._now)

    def _on_parcel(self, task: Task, parcel: Parcel, warnings: tuple[str, ...] = ()) -> None:
        job, output, pool = task.job, task.output, task.worker.pool
        assert output
        if parcel.index < output.produced:
            return  # A repeat.
        if parcel.index > output.produced:
            self._retry(job, Failure("input_lost", f"a chunk from stage '{pool.name}' went missing", pool.name))
            return
        output.parcels.append(parcel)
        output.produced += 1
        output.complete = parcel.last
        if output.reader:
            self._wake(output.reader, Feed(output.reader.attempt, parcel, warnings))
        if parcel.index == 0:
            if not parcel.last:
                self._ledger.keep_stream(job, output)
            else:
                self._ledger.set_input(job, output)
                job.suspect = False
                del job.setbacks["out_of_memory"]
            following = job.pool_after(pool)
            assert following
            job.waiting_since = self._now
            self._enqueue(job, following)

    def _on_consumed(self, task: Task, count: int) -> None:
        stream = task.input
        if stream and stream in task.job.streams and count > stream.consumed:
            self._mark_started(task)
            del stream.parcels[: count - stream.consumed]
            if stream.writer:
                self._wake(stream.writer, Room(stream.writer.attempt, count))

    def _wake(self, task: Task, message: Feed | Room) -> None:
        if task.started:
            task.worker.progress_at = self._now
        self._commands.append(commands.Send(task.worker.id, message))

    # Setbacks

    def _on_failed(self, job: Job, pool: Pool, message: reports.Failed) -> None:
        if message.kind == "input_lost":
            job.checkpoints.discard(pool.index)
            if not job.streams:
                self._ledger.set_input(job, None)
        elif message.kind == "storage":
            self._timers.back_off(pool, self._now)
            self._ranking.send_to_back(job, next(self._numbers))  # A smaller result may fit where this one does not.
        self._retry(job, Failure(message.kind, f"stage '{pool.name}' failed: {message.message}", pool.name))

    def _retry(self, job: Job, cause: Failure, blame: bool = True) -> None:
        job.setbacks[cause.code] += blame
        if retries.may_retry(job, cause, self.policy):
            job.usage.attempts += 1
            self._restart(job)
            self._commands.append(commands.JobRetried(job.id, cause))
        else:
            self._fail(job, cause)

    def _restart(self, job: Job) -> None:
        """Queue the job at the furthest point that survives: a kept input, a checkpoint, or its request."""
        self._withdraw(job)
        start = max(job.checkpoints, default=job.route[0].index)
        reader = job.pool_after(job.input.producer.pool) if job.input and not job.input.lost else None
        if reader and reader.index >= start:
            start = reader.index
        else:
            self._ledger.set_input(job, None)
        for pool in job.route:
            is_midway = pool.index == start == job.furthest[0] and start in job.checkpoints
            self._ranking.set_done(job, pool, min(job.furthest[1], 0.99) if is_midway else float(pool.index < start))
            if pool.index != start:
                pool.paused.discard(job)
        self._enqueue(job, self.pools[start])

    def _fence(self, worker: Worker, reason: str) -> None:
        """Move the worker's jobs elsewhere. Its tasks keep their slots until it has exited."""
        worker.move_to(WorkerState.FENCED)
        self._unlist(worker)
        if worker in self._draining:
            self._draining.remove(worker)
        self._update_busy(worker)
        self._timers.watch(worker)
        name = worker.pool.name
        cause = Failure(retries.CRASH, f"stage '{name}' failed: worker {worker.id} {reason}", name)
        for task in list(worker.tasks.values()):
            if task.current:
                task.job.suspect = True
                self._retry(task.job, cause, blame=len(worker.tasks) == 1)
        for output in list(worker.outputs):
            job = next((holder for holder in output.holders if isinstance(holder, Job)), None)
            if job and job.queued_in and output.lost and output is job.next_input:
                self._retry(job, Failure("input_lost", cause.message, name), blame=False)

    def _on_exit(self, worker: Worker, reason: str) -> None:
        if worker.state is WorkerState.READY:
            self._fence(worker, reason)
        if worker.state is WorkerState.FENCED:
            jobs = [task.job for task in worker.tasks.values()]
            self._ledger.bury(worker)
            for job in jobs:
                if job.state.ended:  # The worker may have saved it since, and never said so.
                    self._drop_checkpoints(job)

    def _on_drain(self, worker: Worker) -> None:
        if worker in worker.pool.workers:
            self._unlist(worker)
            self._draining.append(worker)
            for task in reversed(worker.tasks.values()):  # The running one last, so that it starts none of the others.
                self._ledger.stop(task, "hand_over")

    def _unlist(self, worker: Worker) -> None:
        worker.pool.workers.pop(worker, None)
        worker.touch()
        worker.pool.busy.update(0, len(worker.pool.workers), self._now)

    def _on_suspend(self) -> None:
        self._suspended = True
        for job in self.jobs.values():
            for task in job.tasks:
                self._ledger.stop(task, "pause")

    # Time

    def _on_tick(self) -> None:
        for due in self._timers.take_due(self._now):
            if isinstance(due, Pool):
                due.backing_off = False
            elif isinstance(due, Worker):
                self._check_on(due)
            elif (deadline := deadlines.job_deadline(due, self.policy)) and deadline[0] <= self._now:
                self._fail(due, deadline[1])
            else:
                self._rerank(due)

    def _check_on(self, worker: Worker) -> None:
        if any(task.blocked for task in worker.tasks.values()):
            worker.progress_at = self._now
        when, reason = deadlines.worker_deadline(worker, self.policy)
        if when > self._now:
            self._timers.watch(worker)
        else:
            self._commands.append(commands.Kill(worker.id, reason))
            self._fence(worker, reason)

    # Letting go

    def _fail(self, job: Job, failure: Failure) -> None:
        self._end(job, state_after(failure))
        self._commands.append(commands.JobFailed(job.id, failure, job.usage))

    def _end(self, job: Job, state: JobState) -> None:
        job.move_to(state)
        del self.jobs[job.id]
        self._withdraw(job)
        self._ledger.set_input(job, None)
        for pool in job.route:
            self._ranking.set_done(job, pool, 1.0)
            if job in pool.paused:
                pool.paused.remove(job)
                pool.has_news = True
        self._timers.retime(job, self._now)
        job.usage.inference_time_s = job.ran_s
        job.usage.queue_wait_s = max(self._now - job.submitted_at - job.ran_s, 0.0)
        self._drop_checkpoints(job)

    def _drop_checkpoints(self, job: Job) -> None:
        """In every pool, because a worker may die between writing one and reporting it."""
        self._commands.extend(commands.DropCheckpoint(job.id, pool.name) for pool in self.pools)

    def _withdraw(self, job: Job) -> None:
        """Stop all that is being done for the job. From here on, reports about those attempts are stale."""
        self._dequeue(job)
        for task in reversed(job.tasks):
            if task.blocked:  # The wait for the other end was no step, and it ends here.
                task.worker.progress_at = self._now
            self._ledger.stop(task, "abort")
            self._note_leaving(task)
        job.tasks.clear()
        self._ledger.drop_streams(job)
