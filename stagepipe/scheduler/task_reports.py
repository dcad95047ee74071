"""Acts on what a worker reports about a job's current attempt."""

from stagepipe.protocol import from_worker as reports
from stagepipe.protocol.jobs import Failure, FileInfo, JobState
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.protocol.to_worker import ChunkAck, InputChunk
from stagepipe.scheduler import commands
from stagepipe.scheduler.lifecycle import JobLifecycle
from stagepipe.scheduler.policy import parking, retries
from stagepipe.scheduler.policy.priority import PriorityPolicy
from stagepipe.scheduler.resources import ResourceManager
from stagepipe.scheduler.state import PoolState, ScheduledJob, Task
from stagepipe.scheduler.timers import Timers


class TaskReportHandler:
    """Moves a job on as its task steps, finishes, fails or is given back."""

    def __init__(
        self, jobs: JobLifecycle, resources: ResourceManager, timers: Timers, priorities: PriorityPolicy
    ) -> None:
        self._jobs = jobs
        self._resources = resources
        self._commands = resources.outbox
        self._timers = timers
        self._priorities = priorities

    def handle(self, task: Task, message: reports.TaskReport) -> None:
        job, pool = task.job, task.worker.pool
        match message:
            case reports.Progress():
                self._mark_started(task)
                self._on_progress(task, message)
            case reports.OutputChunk():
                self._mark_started(task)
                self._on_payload(task, message.ref)
            case reports.Preview() | reports.Text() | reports.Fragment():
                self._commands.append(commands.JobLiveOutput(job.id, message))
            case reports.Consumed():
                self._on_consumed(task, message.count)
            case reports.Finished():
                self._on_finished(task, message)
            case reports.Failed():
                self._close(task)
                self._on_failed(task, message)
            case reports.Released():
                task.reported_s = message.seconds
                self._close(task, was_preempted=job in pool.preempted)
                if job.streams and not task.started and task.input is job.streams[-1] and not task.input.lost:
                    self._jobs.enqueue(job, pool)
                else:
                    self._jobs.enqueue_at_resume_point(job)
        self._jobs.save_history(job)

    def _on_progress(self, task: Task, message: reports.Progress) -> None:
        job, pool = task.job, task.worker.pool
        if message.fraction > 0:
            if (pool.index, message.fraction) > job.max_progress:
                job.max_progress = (pool.index, message.fraction)
                # A job that gets further each time is not what kills workers or the server.
                del job.failure_counts[retries.CRASH], job.failure_counts[retries.SERVER_DEATH]
            self._priorities.set_fraction_done(job, pool, message.fraction)
            self._priorities.update_key(job)
        task.has_stepped |= message.step > 0
        if message.step and not job.spec.warm_up:
            self._priorities.learn_step(task, message)
            self._priorities.age(task, message.seconds, self._jobs.now)
        job.device_s += (device_s := message.seconds * pool.spec.devices)
        self._commands.append(
            commands.JobProgressed(job.id, pool.name, message.step, message.steps, message.fraction, device_s)
        )

    def _mark_started(self, task: Task) -> None:
        if task.started:
            return
        job, worker = task.job, task.worker
        task.started, task.reclaim_mode = True, None  # A recall has come too late.
        task.started_at = self._jobs.now
        worker.pool.preempted.discard(job)
        worker.mark_changed()
        if not job.queued_in:
            self._priorities.set_job_waiting(job, False)
        if job.state is JobState.WAITING:
            job.move_to(JobState.RUNNING)
        self._timers.retime(job, self._jobs.now)
        self._commands.append(
            commands.JobStarted(job.id, worker.pool.name, worker.id, self._jobs.now - job.waiting_since)
        )

    def _close(self, task: Task, keep_file: bool = False, was_preempted: bool = False) -> None:
        if task.current:
            self._jobs.note_leaving(task, was_preempted)
        self._resources.close_task(task, keep_file)

    def _on_finished(self, task: Task, message: reports.Finished) -> None:
        job, pool = task.job, task.worker.pool
        self._mark_started(task)
        task.reported_s = message.seconds
        job.usage.peak_memory_mb = max(job.usage.peak_memory_mb, message.peak_memory_mb)
        pool.storage_failures = 0
        pool.unwritten.pop(job, None)
        pool.preempted.discard(job)
        self._priorities.set_fraction_done(job, pool, 1.0)
        self._priorities.learn_task(task)
        self._resources.settle_cache(task, message.cached)
        if isinstance(message.output, FileInfo):
            self._close(task, keep_file=True)
            self._jobs.end(job, JobState.COMPLETED)
            self._commands.append(
                commands.JobCompleted(job.id, task.attempt, message.output, message.warnings, job.usage)
            )
        else:
            assert task.output
            task.output.warnings = message.warnings
            self._on_payload(task, message.output, message.warnings)
            self._close(task)
            self._timers.retime(job, self._jobs.now)

    def _on_payload(self, task: Task, ref: PayloadRef, warnings: tuple[str, ...] = ()) -> None:
        job, output, pool = task.job, task.output, task.worker.pool
        assert output
        if ref.index < output.produced:
            return  # A repeat.
        if ref.index > output.produced:
            self._jobs.retry(job, Failure("input_lost", f"a chunk from stage '{pool.name}' went missing", pool.name))
            return
        output.refs.append(ref)
        output.produced += 1
        output.complete = ref.last
        self._timers.retime(job, self._jobs.now)
        if output.reader:
            self._wake(output.reader, InputChunk(output.reader.attempt, ref, warnings))
        if ref.index == 0:
            if not ref.last:
                self._resources.keep_stream(job, output)
            else:
                self._resources.set_input(job, output)
                if pool.index >= job.crashed_in:
                    job.crashed_in = -1
                del job.failure_counts["out_of_memory"]
            following = job.pool_after(pool)
            assert following
            job.waiting_since = self._jobs.now
            self._jobs.enqueue(job, following)

    def _on_consumed(self, task: Task, count: int) -> None:
        stream = task.input
        if stream and stream in task.job.streams and count > stream.consumed:
            self._mark_started(task)
            del stream.refs[: count - stream.consumed]
            self._timers.retime(task.job, self._jobs.now)
            if stream.writer:
                self._wake(stream.writer, ChunkAck(stream.writer.attempt, count))

    def _wake(self, task: Task, message: InputChunk | ChunkAck) -> None:
        if task.started:
            task.worker.progress_at = self._jobs.now
        self._commands.append(commands.Send(task.worker.id, message))

    def _on_failed(self, task: Task, message: reports.Failed) -> None:
        job, pool = task.job, task.worker.pool
        if message.kind == "invalid_request":
            text = f"stage '{pool.name}' refused the job: {message.message}"
            self._jobs.fail(job, Failure(message.code or message.kind, text, pool.name, message.param, is_refusal=True))
            return
        code: str = message.kind
        if message.kind == "input_lost":
            if task.had_checkpoint:
                job.checkpointed_pools.discard(pool.index)
            if job.cached_input and pool is job.route[0]:
                self._jobs.lose_cached_input(job)
            if not job.streams:
                self._resources.set_input(job, None)
        elif message.kind == "storage":
            self._wait_for_disk(job, pool)
        elif message.kind == "stage_error" and retries.blames_checkpoint(job):
            code = retries.BAD_CHECKPOINT
            job.checkpointed_pools.clear()
            self._resources.set_input(job, None)
        self._jobs.retry(job, Failure(code, f"stage '{pool.name}' failed: {message.message}", pool.name))

    def _wait_for_disk(self, job: ScheduledJob, pool: PoolState) -> None:
        """A smaller result may fit where this one does not, so others go first."""
        pool.unwritten[job] = None
        if parking.may_wait_alone_for_disk(pool):
            self._jobs.delay(job, retries.storage_wait_s(job.failure_counts["storage"] + 1))
        else:
            self._jobs.delay(job, 0.0)
            self._timers.back_off(pool, self._jobs.now)
