"""Follows each unfinished job through the scheduler's updates, and commits its end."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from stagepipe.config.tenants import TenantDirectory
from stagepipe.engine.jobs.following import JobFollower
from stagepipe.engine.jobs.handle import JobHandle
from stagepipe.engine.jobs.recent import RecentJobs, Timeline
from stagepipe.engine.notifier import Notifier
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.storage.job_files import JobFiles
from stagepipe.engine.storage.job_store import JobStore, StorageUnavailableError
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.engine.telemetry.metrics import EngineMetrics
from stagepipe.protocol.events import Output, PreviewEvent, ProgressEvent
from stagepipe.protocol.files import FileKind
from stagepipe.protocol.from_worker import Fragment, Preview, Text
from stagepipe.protocol.jobs import (
    CANCELLED,
    CrashHistory,
    Failure,
    FileInfo,
    JobRecord,
    JobState,
    Stream,
    Usage,
    state_after,
)
from stagepipe.scheduler import commands, events
from stagepipe.scheduler.policy.retries import BAD_CHECKPOINT

logger = logging.getLogger(__name__)

WARM_UP = "warm-up"
"""The id of the job that crosses every edge at the start."""

_COMMIT_RETRY_S = 1.0


@dataclass(eq=False)
class ActiveJob(JobHandle):
    """Adds to a handle what the tracker needs until the job has ended."""

    durable: bool = False
    """It is in the job store, and outlives this process."""
    model: ServedModel | None = None
    """It is set once the scheduler has the job."""
    skipped: frozenset[str] = frozenset()
    """The pools that are not on its route."""
    progress: Counter[int] = field(default_factory=Counter)
    written: dict[int, FileInfo] = field(default_factory=dict)
    timeline: Timeline = field(default_factory=Timeline)
    emits_fragments: bool = False
    shows_previews: bool = False
    ending: bool = False
    uploading: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Its end waits for this, or a checkpoint could reach the file store after the others have been removed."""


class JobTracker:
    """Tracks the jobs that have not ended. To the scheduler each output of a job is a job of its own, a part."""

    def __init__(
        self,
        files: JobFiles,
        store: JobStore,
        supervisor: TaskSupervisor,
        metrics: EngineMetrics,
        tenants: TenantDirectory,
        tell_scheduler: Callable[[events.Event], None],
    ) -> None:
        self.by_id: dict[str, ActiveJob] = {}
        self.waiting: Counter[str] = Counter()
        """Counts each tenant's jobs that no worker has begun."""
        self.active: Counter[str] = Counter()
        """Counts all of each tenant's jobs."""
        self.on_end: list[Callable[[ActiveJob], None]] = []
        self.on_eviction: list[Callable[[ActiveJob], None]] = []
        self.on_update: list[Callable[[ActiveJob, commands.JobUpdate | commands.SaveHistory], None]] = []
        self.follower = JobFollower(store)
        self.commit_count = 0
        """Counts the ends that have been committed."""
        self.recent = RecentJobs()
        self.changes = Notifier()
        self.metrics = metrics
        self._parts: dict[str, tuple[ActiveJob, int]] = {}
        self._files = files
        self._store = store
        self._supervisor = supervisor
        self._tenants = tenants
        self._tell_scheduler = tell_scheduler
        tenants.listeners.append(self._tell_new_terms)

    def add(self, record: JobRecord, durable: bool) -> ActiveJob:
        job = self.by_id[record.id] = ActiveJob(record, self._files.store, durable=durable)
        job.on_watched, job.staged = partial(self._tell_watched, job), self._files.inputs_of(record)
        self._parts |= {part: (job, index) for index, part in enumerate(record.parts)}
        self._count(record, 1)
        return job

    def remove(self, job: ActiveJob) -> None:
        del self.by_id[job.record.id]
        for part in job.record.parts:
            del self._parts[part]
        self._count(job.record, -1)
        self.changes.notify()

    def schedule(self, job: ActiveJob, model: ServedModel, emit_fragments: bool = True, resume: bool = False) -> None:
        """With `resume`, the job is from an earlier run, which may have left checkpoints."""
        record, request, job.model, job.emits_fragments = job.record, job.record.request, model, emit_fragments
        job.skipped, is_warm_up = model.admission.skipped_pools(request), record.id == WARM_UP
        job.shows_previews = model.content_filter_pool(request) is None
        tenant = record.origin.tenant
        if not is_warm_up:
            self.recent.note(job, job.timeline)
        deadline = None
        if request.deadline_s is not None:
            deadline = asyncio.get_running_loop().time() + record.created_at + request.deadline_s - time.time()
        for index, part in enumerate(record.parts):
            if job.ending:
                return
            submit = events.Submit(
                job=part,
                request=request.for_output(index),
                step_limit_s=model.step_limit_s(request),
                deadline=deadline,
                inherited_checkpoints=self._files.checkpointed_pools(part) if resume else frozenset(),
                skipped=job.skipped,
                cache={} if is_warm_up else model.cache_uses(request, tenant),
                may_skip_first=model.may_skip_first_pool(request),
                input_files={name: record.input_name(name) for name in record.inputs},
                emit_fragments=emit_fragments and index == 0,
                warm_up=is_warm_up,
                history=self._files.crash_history(part) if resume else CrashHistory() if job.durable else None,
                tenant=self._tenants.named(tenant) if self._tenants.path else None,
                group=record.id,
            )
            self._tell_scheduler(submit)
        if job.watchers:
            job.on_watched(True)

    def stop(self, job: ActiveJob, reason: Failure) -> None:
        """This is the one way in which a job is ended early, in whatever state it is."""
        if job.ending:
            return
        job.ending, job.is_suspended = True, False
        for part in job.record.parts if job.model else ():
            self._tell_scheduler(events.Cancel(part, reason))
        self._end(job, replace(job.record, state=state_after(reason), failure=reason))

    def evict(self, job: ActiveJob, reason: str) -> None:
        """Drops a job that is no longer this server's, and leaves its callers to follow it in the store."""
        logger.info("leaving this server: %s", reason, extra=job.record.log_tags)
        job.ending, job.follow, job.stream = True, self.follower, None
        self.remove(job)
        for part in job.record.parts if job.model else ():
            self._tell_scheduler(events.Cancel(part, CANCELLED))
        self._files.drop_staged(job.staged)
        self._files.drop_progress(job.record)
        self.recent.forget(job.record.id)
        for listener in self.on_eviction:
            listener(job)
        job.end_notifier.notify()
        job.changes.notify()

    def note_end_elsewhere(self, record: JobRecord) -> None:
        """This server has recorded the end of a job that it did not hold."""
        self.commit_count += 1
        self.changes.notify()
        for listener in self.on_end:
            listener(ActiveJob(record, self._files.store, durable=True))

    def stop_blocking(self, reason: Failure) -> None:
        """Fails the jobs that are not durable, and that need the reason's stage if it names one.

        Stored jobs can wait for a recovery, but a client cannot.
        """
        for job in [job for job in self.by_id.values() if not job.durable and reason.stage not in job.skipped]:
            self.stop(job, reason)

    def suspend(self) -> None:
        """Tells those who wait for a stored job that it will not end in this run."""
        for job in self.by_id.values():
            job.is_suspended = not job.ending
            job.end_notifier.notify()
            job.changes.notify()

    def count_waiting_for(self, pools: Set[str], tenant: str) -> int:
        """Of the tenant's jobs that no worker has begun, those that need one of these pools."""
        own = (job for job in self.by_id.values() if job.record.origin.tenant == tenant)
        return sum(job.record.state is JobState.WAITING and not pools <= job.skipped for job in own)

    def drop_orphan_files(self) -> None:
        self._files.drop_orphans(self._parts)

    def on_command(self, command: commands.JobUpdate | commands.FileCommand) -> None:
        """Applies a scheduler command. A tracked job keeps its checkpoints until its end is committed."""
        match command:
            case commands.SaveHistory(part, history):
                if part in self._parts:
                    self._files.save_crash_history(part, history)
                    self._tell_listeners(self._parts[part][0], command)
            case commands.DropOutputFile(attempt):
                self._files.drop_attempt(attempt)
            case commands.DropCacheEntry(key):
                self._files.drop_cache_entry(key)
            case commands.DropCheckpoint(part, pool):
                if part not in self._parts:
                    self._files.drop_checkpoint(part, pool)
            case commands.DropTrajectory(part):
                if part not in self._parts:
                    self._files.drop_trajectory(part)
            case commands.JobCompleted(part, attempt) if part not in self._parts:  # Another part has just failed.
                self._files.drop_attempt(attempt)
            case _ if command.job in self._parts:
                job, index = self._parts[command.job]
                self._update(job, index, command)
                self._tell_listeners(job, command)
                job.changes.notify()

    def _tell_listeners(self, job: ActiveJob, update: commands.JobUpdate | commands.SaveHistory) -> None:
        for listener in self.on_update:
            listener(job, update)

    def _count(self, record: JobRecord, change: int) -> None:
        self.active[record.origin.tenant] += change
        self.waiting[record.origin.tenant] += change * (record.state is JobState.WAITING)

    def _tell_new_terms(self) -> None:
        for name in +self.active:
            self._tell_scheduler(events.TenantChanged(self._tenants.named(name)))

    def _tell_watched(self, job: ActiveJob, watched: bool) -> None:
        has_live_output = job.shows_previews or job.record.request.enhance_prompt
        self._tell_scheduler(events.WatchersChanged(job.record.id, watched and has_live_output))

    def _update(self, job: ActiveJob, index: int, update: commands.JobUpdate) -> None:
        match update:
            case commands.JobStarted() | commands.JobLeftWorker():
                if isinstance(update, commands.JobStarted):
                    tags = job.record.log_tags | {"job": update.job}
                    logger.info("started", extra=tags | {"stage": update.pool, "worker": update.worker})
                if job.record.id != WARM_UP:
                    job.timeline.record(update)
                    self.recent.note(job, job.timeline)
            case commands.JobProgressed():
                self._on_progress(job, index, update)
            case commands.JobLiveOutput(_, Text() as text):
                if index == 0:
                    job.text = text.text
                    job.record.revised_prompt = text.text if text.is_whole else None
            case commands.JobLiveOutput(_, Preview() | Fragment() as output):
                self._on_live_output(job, output)
            case commands.JobRetried(_, cause):
                job.record.usage.attempts += 1
                job.stream = job.stream if index else None
                tags = job.record.log_tags | {"job": update.job}
                logger.warning("trying again: %s", cause.message, extra=tags | {"stage": cause.stage})
                if cause.code == "storage":
                    self._on_write_failure(job, cause)
                elif cause.code == BAD_CHECKPOINT:
                    self._files.drop_checkpoints(update.job)
            case commands.JobCompleted():
                self._on_output(job, index, update)
            case commands.JobFailed(_, failure, usage):
                _add_usage(job.record.usage, usage)
                self.stop(job, failure)

    def _on_write_failure(self, job: ActiveJob, cause: Failure) -> None:
        if self._files.is_too_large_for_disk(job.record, job.staged):
            message = f"{cause.message}; the result is too large for the state folder's disk"
            self.stop(job, Failure("result_too_large", message, cause.stage))
        elif not job.durable:
            self.stop(job, replace(cause, code=StorageUnavailableError.code))

    def _on_progress(self, job: ActiveJob, index: int, update: commands.JobProgressed) -> None:
        record = job.record
        assert job.model
        if record.state is JobState.WAITING:
            self.waiting[record.origin.tenant] -= 1
            record.state = JobState.RUNNING
        job.progress[index] = max(job.progress[index], job.model.progress(update.pool, update.fraction))
        record.usage.device_seconds += update.device_s
        record.progress = max(record.progress, job.progress.total() // record.request.n)
        job.last_progress = ProgressEvent(record.id, update.pool, update.step, update.steps, record.progress)

    def _on_live_output(self, job: ActiveJob, output: Preview | Fragment) -> None:
        if isinstance(output, Preview):
            if not job.shows_previews:
                return
            picture = Output(modality="image", format="png", data=output.png, width=output.width, height=output.height)
            job.previews.append(PreviewEvent(job.record.id, job.progress[0], picture))
            job.previews_made += 1
            return
        token = f"{self._files.layout.work.name}-{output.attempt}"
        if job.stream is None or job.stream.token != token:
            job.stream = Stream(token, [])
            job.staged[job.record.file_name("stream")] = self._files.layout.output(output.attempt, "stream")
        job.stream.ends.append(output.end)

    def _on_output(self, job: ActiveJob, index: int, update: commands.JobCompleted) -> None:
        record = job.record
        kinds: dict[FileKind, bool] = {
            "output": True,
            "stream": job.emits_fragments and not index,
            "trajectory": record.request.wants_trajectory,
        }
        for kind in [kind for kind, is_written in kinds.items() if is_written]:
            job.staged[record.file_name(kind, index)] = self._files.layout.output(update.attempt, kind)
        job.written[index] = update.file
        record.warnings = list(dict.fromkeys([*record.warnings, *update.warnings]))
        _add_usage(record.usage, update.usage)
        if len(job.written) == record.request.n and not job.ending:
            job.ending = True
            written = tuple(file for _, file in sorted(job.written.items()))
            stream = job.stream if job.has_had_listener else None
            self._end(job, replace(record, state=JobState.COMPLETED, progress=100, files=written, stream=stream))

    def _end(self, job: ActiveJob, record: JobRecord) -> None:
        record.ended_at, record.saved = time.time(), None
        if job.durable:
            self._supervisor.spawn(self._commit(job, record))
        else:
            self._announce(job, record)

    async def _commit(self, job: ActiveJob, record: JobRecord) -> None:
        """Nobody hears of the end before it is on disk, so that a job never ends twice."""
        has_complained = are_files_kept = False
        while True:
            try:
                if not are_files_kept:
                    async with job.uploading:
                        await self._files.keep(record := _with_files_that_exist(record, job), job.staged)
                    are_files_kept = True
                is_ours = await self._store.finish(record)
                break
            except StorageUnavailableError as error:
                if not has_complained:
                    logger.error("cannot record the job's end yet: %s", error.detail, extra=record.log_tags)
                has_complained = True
                await asyncio.sleep(_COMMIT_RETRY_S)
        if not is_ours:
            self.evict(job, "another server had taken or cancelled it before it ended here")
            return
        self._files.drop_staged(job.staged)
        self._announce(job, record)

    def _announce(self, job: ActiveJob, record: JobRecord) -> None:
        self.commit_count += job.durable
        self.remove(job)
        job.record = record
        for listener in self.on_end if record.id != WARM_UP else ():
            listener(job)
        job.end_notifier.notify()
        job.changes.notify()
        self._files.drop_progress(record)


def _with_files_that_exist(record: JobRecord, job: JobHandle) -> JobRecord:
    """Leaves out missing inputs, and fails the job if a result is missing. Waiting would not bring one back."""
    if not record.lease:  # With one, its inputs are in the file store already.
        inputs = {name: size for name, size in record.inputs.items() if job.path_of(record.input_name(name)).exists()}
        record = replace(record, inputs=inputs)
    if not all(job.path_of(name).exists() for name in replace(record, inputs={}).stored_files()):
        failure = Failure("result_lost", "the job's result was removed from the state folder before it could be stored")
        record = replace(record, state=JobState.FAILED, failure=failure, files=(), stream=None)
    return record


def _add_usage(total: Usage, part: Usage) -> None:
    for stage, seconds in part.stage_durations.items():
        total.stage_durations[stage] = total.stage_durations.get(stage, 0.0) + seconds
    total.inference_time_s += part.inference_time_s
    total.peak_memory_mb = max(total.peak_memory_mb, part.peak_memory_mb)
    total.queue_wait_s = max(total.queue_wait_s, part.queue_wait_s)
