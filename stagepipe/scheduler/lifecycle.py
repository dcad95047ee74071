"""Moves a job into a queue, onto a worker, back after a failure, and to its end."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

from stagepipe.protocol.jobs import Failure, JobState, state_after
from stagepipe.scheduler import commands, events
from stagepipe.scheduler.costs import Shape
from stagepipe.scheduler.policy import deadlines, retries
from stagepipe.scheduler.policy.fairness import FairShare
from stagepipe.scheduler.policy.parking import ParkingPolicy
from stagepipe.scheduler.policy.priority import PriorityPolicy
from stagepipe.scheduler.resources import ResourceManager, set_counts_against_producer
from stagepipe.scheduler.state import Policy, PoolState, ScheduledJob, Task, Worker
from stagepipe.scheduler.timers import Timers


class JobLifecycle:
    """Owns the scheduler's jobs, and every change of their place."""

    def __init__(
        self,
        pools: Sequence[PoolState],
        policy: Policy,
        resources: ResourceManager,
        timers: Timers,
        priorities: PriorityPolicy,
    ) -> None:
        self.by_id: OrderedDict[str, ScheduledJob] = OrderedDict()
        self.now = 0.0
        """The time of the event in hand."""
        self.parking = ParkingPolicy()
        self.fairness = FairShare()
        self.is_suspended = False
        self._pools = pools
        self._policy = policy
        self._resources = resources
        self._commands = resources.outbox
        self._timers = timers
        self._priorities = priorities
        self._numbers = itertools.count(1)

    def submit(self, spec: events.Submit) -> None:
        route = [pool for pool in self._pools if pool.name not in spec.skipped]
        checkpoints = {pool.index for pool in route if pool.name in spec.inherited_checkpoints}
        job = ScheduledJob(spec, next(self._numbers), self.now, route, checkpoints, Shape.of(spec.request))
        self.by_id[spec.job] = job
        job.waiting_since = self.now
        if history := spec.history:
            job.saved_history, job.max_progress = history, history.max_progress
            job.failure_counts.update(
                {retries.CRASH: history.worker_deaths, retries.SERVER_DEATH: history.server_deaths}
            )
        for pool in self._pools:
            if pool.name in spec.skipped:
                self.parking.note_skipped(pool)
        uses = spec.cache.get(route[0].name, ()) if spec.may_skip_first and len(route) > 1 else ()
        if uses and route[0].index not in checkpoints and all(self._resources.cache.query(use.key) for use in uses):
            self._resources.set_cached_input(job, uses)
            skipped = route.pop(0)
            skipped.cache_hits += 1
            job.usage.stage_durations[skipped.name] = 0.0
        self._priorities.admit(job)
        self.fairness.admit(job)
        furthest = next((pool for pool in route if (pool.index, 1.0) > job.max_progress), route[-1])
        if failure := retries.server_killer_failure(job, furthest.name, self._policy):
            self.fail(job, failure)
        else:
            self.enqueue_at_resume_point(job)

    def enqueue(self, job: ScheduledJob, pool: PoolState) -> None:
        """Puts the job in the pool's queue, or parks it if it could not get to its end from there."""
        job.queued_in = pool
        obstacle = job.parked_for = self.parking.obstacle(job, self.now)
        if obstacle and job.streams:  # The producer would be held for as long as the job is parked.
            self.enqueue_at_resume_point(job)
            return
        if obstacle:
            obstacle.parked[job] = None
            pool.preempted.discard(job)
            pool.needs_dispatch = True
        self.parking.track_possible_server_killer(job)
        self._priorities.set_job_waiting(job, not obstacle)
        if source := job.next_input:
            source.reader = None
            # No consumer's credit pays for it, even if one once did. A parked one must not stop its producer.
            set_counts_against_producer(source, not obstacle)
        self.reprioritize(job)

    def review(self, job: ScheduledJob) -> None:
        """Parks a queued job, or lets a parked one go, if that is called for now."""
        if (pool := job.queued_in) and self.parking.obstacle(job, self.now) is not job.parked_for:
            self._dequeue(job)
            self.enqueue(job, pool)
        elif job.is_held:
            self.fairness.note_queue_change(job)  # It may be parked for the same pool, but for another reason.

    def review_all(self) -> None:
        while self.parking.needs_review:
            self.parking.needs_review = False
            for job in self.by_id.values():
                self.review(job)

    def settle_turns(self) -> None:
        while changed := self.fairness.settle():
            for job in changed:
                self.review(job)
                self.reprioritize(job)

    def delay(self, job: ScheduledJob, wait_s: float) -> None:
        """The job is parked for this long when it is next queued, and others then go first."""
        job.retry_at = self.now + wait_s
        self._priorities.send_to_back(job, next(self._numbers))

    def save_history(self, job: ScheduledJob, next_worker: Worker | None = None) -> None:
        """With `next_worker`, it is about to be assigned. Its first step may end the server before any report comes."""
        if not job.saved_history or job.state.ended:
            return
        is_on_worker = bool(job.tasks or next_worker) and not self.is_suspended
        is_first_in_line = (next_worker and not next_worker.tasks) or any(not task.is_prefetch for task in job.tasks)
        # It stays under suspicion until it has been tried in this run.
        was_on_worker = is_on_worker or (job.state is JobState.WAITING and retries.may_have_ended_server(job))
        if (history := retries.history_of(job, was_on_worker, is_on_worker and is_first_in_line)) != job.saved_history:
            job.saved_history = history
            self._commands.append(commands.SaveHistory(job.id, history))

    def reprioritize(self, job: ScheduledJob) -> None:
        self._priorities.update_key(job)
        if deadlines.urgent_at(job) <= self.now:
            job.is_urgent = True
            self._priorities.update_key(job)
        if job.queued_in and not job.parked_for:
            job.queued_in.queue.put(job, job.priority_key)
            job.queued_in.needs_dispatch = True
        self.fairness.note_queue_change(job)
        for task in job.tasks:
            task.worker.mark_changed()
        if source := job.next_input:
            source.producer.mark_changed()
        self._timers.retime(job, self.now)

    def revise_priorities(self) -> None:
        if self._priorities.needs_revision(len(self.by_id)):
            self._priorities.revise(self.by_id.values())
            for job in self.by_id.values():
                self.reprioritize(job)

    def assign(self, job: ScheduledJob, worker: Worker) -> Task:
        self._dequeue(job)
        if not worker.tasks:
            worker.progress_at = self.now
        self.save_history(job, worker)
        may_stream = worker.streams or job.streams  # Any stage may answer each chunk with one of its own.
        slot_count = 0 if worker.pool is job.route[-1] else self._policy.stream_window if may_stream else 1
        self._resources.open_task(task := Task(next(self._numbers), job, worker, self.now), slot_count)
        self._timers.watch(worker)
        self.fairness.begin(job)
        self.settle_turns()
        return task

    def lose_cached_input(self, job: ScheduledJob) -> None:
        for use in job.cached_input:
            self._resources.cache.report_lost(use.key)
        self._resources.set_cached_input(job, ())
        job.route = [pool for pool in self._pools if pool.name not in job.spec.skipped]

    def retry(self, job: ScheduledJob, cause: Failure, blame: bool = True) -> None:
        job.failure_counts[cause.code] += blame
        if retries.may_retry(job, cause, self._policy):
            job.usage.attempts += 1
            self.enqueue_at_resume_point(job)
            self._commands.append(commands.JobRetried(job.id, cause))
        else:
            self.fail(job, cause)

    def enqueue_at_resume_point(self, job: ScheduledJob) -> None:
        """Queue the job at the furthest point that survives: a kept input, a checkpoint, or its request."""
        self._withdraw(job)
        start = max(job.checkpointed_pools, default=job.route[0].index)
        reader = job.pool_after(job.input.producer.pool) if job.input and not job.input.lost else None
        if reader and reader.index >= start:
            start = reader.index
        else:
            self._resources.set_input(job, None)
        for pool in job.route:
            is_midway = pool.index == start == job.max_progress[0] and start in job.checkpointed_pools
            self._priorities.set_fraction_done(
                job, pool, min(job.max_progress[1], 0.99) if is_midway else float(pool.index < start)
            )
            if pool.index != start:
                pool.preempted.discard(job)
        self.enqueue(job, self._pools[start])
        self.save_history(job)

    def fail(self, job: ScheduledJob, failure: Failure) -> None:
        self.end(job, state_after(failure))
        self._commands.append(commands.JobFailed(job.id, failure, job.usage))

    def end(self, job: ScheduledJob, state: JobState) -> None:
        job.move_to(state)
        del self.by_id[job.id]
        self._withdraw(job)
        self._resources.set_input(job, None)
        self._resources.set_cached_input(job, ())
        self._priorities.dismiss(job)
        self.fairness.dismiss(job)
        self.parking.track_possible_server_killer(job)
        for pool in job.route:
            pool.unwritten.pop(job, None)
            if job in pool.preempted:
                pool.preempted.remove(job)
                pool.needs_dispatch = True
        self._timers.retime(job, self.now)
        job.usage.inference_time_s = job.ran_s
        job.usage.queue_wait_s = max(self.now - job.submitted_at - job.ran_s, 0.0)
        self.drop_checkpoints(job)

    def drop_checkpoints(self, job: ScheduledJob) -> None:
        """In every pool, because a worker may die between writing one and reporting it."""
        self._commands.extend(commands.DropCheckpoint(job.id, pool.name) for pool in self._pools)

    def note_leaving(self, task: Task, was_preempted: bool = False) -> None:
        if not task.started:
            return
        job, pool = task.job, task.worker.pool.name
        seconds = self.now - task.started_at if task.reported_s is None else task.reported_s
        job.usage.stage_durations[pool] = job.usage.stage_durations.get(pool, 0.0) + seconds
        job.waiting_since = self.now
        self._commands.append(commands.JobLeftWorker(job.id, pool, was_preempted))

    def _dequeue(self, job: ScheduledJob) -> None:
        if job.parked_for:
            job.parked_for.parked.pop(job, None)
            job.parked_for = None
        if job.queued_in:
            job.queued_in.queue.discard(job)
            job.queued_in.needs_dispatch = True
            job.queued_in = None
            self.fairness.note_queue_change(job)

    def _withdraw(self, job: ScheduledJob) -> None:
        """Stop all that is being done for the job. From here on, reports about those attempts are stale."""
        self._dequeue(job)
        for task in reversed(job.tasks):
            if task.blocked:  # The wait for the other end was no step, and it ends here.
                task.worker.progress_at = self.now
            self._resources.stop(task, "abort")
            self.note_leaving(task)
        job.tasks.clear()
        self._resources.drop_streams(job)
