"""The jobs that have not ended: what the scheduler says about them, and how each comes to rest."""

import asyncio
import contextlib
import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from msgspec.structs import replace

from stagepipe.engine.jobs.handle import JobHandle
from stagepipe.engine.jobs.recent import RecentJobs, Timeline
from stagepipe.engine.notifier import Notifier
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.storage.database import StorageUnavailableError
from stagepipe.engine.storage.folders import Folders
from stagepipe.engine.storage.job_store import JobStore
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.engine.telemetry.metrics import EngineMetrics
from stagepipe.protocol import files
from stagepipe.protocol.events import Output, PreviewEvent, ProgressEvent
from stagepipe.protocol.from_worker import Fragment, Preview, Text
from stagepipe.protocol.jobs import Failure, FileInfo, JobRecord, JobState, Stream, Usage, state_after
from stagepipe.scheduler import commands, events

logger = logging.getLogger(__name__)

WARM_UP = "warm-up"
"""The id of the job that crosses every edge at the start."""

_COMMIT_RETRY_S = 1.0


@dataclass(eq=False)
class ActiveJob(JobHandle):
    durable: bool = False
    """It is in the store, and outlives both its client and this process."""
    checkpoints: set[tuple[str, str]] = field(default_factory=set)
    """Parts and pools whose files go once the job's end is safe."""
    model: ServedModel | None = None
    """Set once the scheduler has the job."""
    progress: Counter[int] = field(default_factory=Counter)
    written: dict[int, FileInfo] = field(default_factory=dict)
    timeline: Timeline = field(default_factory=Timeline)
    is_live: bool = False
    ending: bool = False

    @cached_property
    def parts(self) -> list[str]:
        return [self.record.part(index) for index in range(self.record.request.n)]


class JobTracker:
    def __init__(
        self,
        folders: Folders,
        store: JobStore,
        supervisor: TaskSupervisor,
        metrics: EngineMetrics,
        tell_scheduler: Callable[[events.Event], None],
    ) -> None:
        self.by_id: dict[str, ActiveJob] = {}
        self.waiting = 0
        """Jobs that no worker has begun."""
        self.stored = 0
        """Ends that have been committed."""
        self.recent = RecentJobs()
        self.changes = Notifier()
        self.metrics = metrics
        self._folders = folders
        self._store = store
        self._supervisor = supervisor
        self._tell_scheduler = tell_scheduler

    def add(self, record: JobRecord, durable: bool) -> ActiveJob:
        job = self.by_id[record.id] = ActiveJob(record, self._folders.results, durable=durable)
        job.on_watched = partial(self._tell_watched, record.id)
        if record.image_bytes:
            job.files[record.file_name("image")] = files.checkpoint_file(
                self._folders.checkpoints, record.id, files.IMAGE
            )
        if record.request.wants_trajectory:
            job.checkpoints.update((part, files.TRAJECTORY) for part in job.parts)
        self.waiting += 1
        return job

    def remove(self, job: ActiveJob) -> None:
        del self.by_id[job.record.id]
        self.waiting -= job.record.state is JobState.WAITING
        self.changes.notify()

    def schedule(self, job: ActiveJob, model: ServedModel, live: bool = True, warm_up: bool = False) -> None:
        record, request, job.model, job.is_live = job.record, job.record.request, model, live
        if not warm_up:
            self.recent.note(job, job.timeline)
        deadline = None
        if request.deadline_s is not None:
            deadline = asyncio.get_running_loop().time() + record.created_at + request.deadline_s - time.time()
        for index, part in enumerate(job.parts):
            if job.ending:
                return
            submit = events.Submit(
                job=part,
                request=request.for_output(index),
                step_limit_s=model.step_limit_s(request),
                deadline=deadline,
                checkpoints=frozenset(pool for owner, pool in job.checkpoints if owner == part),
                skipped=model.admission.skipped_pools(request),
                cache={} if warm_up else model.cache_uses(request),
                may_skip_first=model.may_skip_first_pool(request),
                image_file=str(job.path_of(record.file_name("image"))) if record.image_bytes else None,
                live=live and index == 0,
                warm_up=warm_up,
            )
            self._tell_scheduler(submit)
        if job.watchers:
            job.on_watched(True)

    def stop(self, job: ActiveJob, reason: Failure) -> None:
        """The one way in which a job is ended early, in whatever state it is."""
        if job.ending:
            return
        job.ending = True
        for part in job.parts if job.model else ():
            self._tell_scheduler(events.Cancel(part, reason))
        self._end(job, replace(job.record, state=state_after(reason), failure=reason))

    def stop_blocking(self, reason: Failure) -> None:
        """For when the wait would be open-ended. Durable jobs can afford that; a client that is waiting cannot."""
        for job in [job for job in self.by_id.values() if not job.durable]:
            self.stop(job, reason)

    def sweep_checkpoints(self) -> None:
        """After a crash, give each checkpoint that was never reported to its job, or delete it."""
        for path in self._folders.checkpoints.glob("*_*.*"):
            self.on_update(commands.DropCheckpoint(*path.name.split(".", 1)))

    def on_update(self, update: commands.JobUpdate | commands.DropCheckpoint) -> None:
        job = self.by_id.get(update.job) or self.by_id.get(update.job.rpartition("_")[0])
        if isinstance(update, commands.DropCheckpoint):
            if job:
                job.checkpoints.add((update.job, update.pool))
            else:
                self._drop_checkpoint(update.job, update.pool)
        elif job:
            self._update(job, job.parts.index(update.job), update)
            job.changes.notify()

    def _tell_watched(self, job: str, watched: bool) -> None:
        self._tell_scheduler(events.WatchersChanged(job, watched))

    def _update(self, job: ActiveJob, index: int, update: commands.JobUpdate) -> None:
        match update:
            case commands.JobStarted() | commands.JobLeftWorker():
                if isinstance(update, commands.JobStarted):
                    logger.info("started", extra={"job": update.job, "stage": update.pool, "worker": update.worker})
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
                logger.warning("trying again: %s", cause.message, extra={"job": update.job, "stage": cause.stage})
                if cause.code == "storage" and not job.durable:
                    self.stop(job, replace(cause, code=StorageUnavailableError.code))
            case commands.JobCompleted():
                self._on_output(job, index, update)
            case commands.JobFailed(_, failure, usage):
                _add_usage(job.record.usage, usage)
                self.stop(job, failure)

    def _on_progress(self, job: ActiveJob, index: int, update: commands.JobProgressed) -> None:
        record = job.record
        assert job.model
        if record.state is JobState.WAITING:
            self.waiting -= 1
            record.state = JobState.RUNNING
        job.progress[index] = max(job.progress[index], job.model.progress(update.pool, update.fraction))
        record.progress = job.progress.total() // record.request.n
        job.latest = ProgressEvent(record.id, update.pool, update.step, update.steps, record.progress)

    def _on_live_output(self, job: ActiveJob, output: Preview | Fragment) -> None:
        if isinstance(output, Preview):
            picture = Output(modality="image", format="png", data=output.png, width=output.width, height=output.height)
            job.previews.append(PreviewEvent(job.record.id, job.progress[0], picture))
            job.previews_made += 1
            return
        token = f"{self._folders.work.name}-{output.attempt}"
        if job.stream is None or job.stream.token != token:
            job.stream = Stream(token, [])
            job.files[job.record.file_name("stream")] = files.output_file(self._folders.work, output.attempt, "stream")
        job.stream.ends.append(output.end)

    def _on_output(self, job: ActiveJob, index: int, update: commands.JobCompleted) -> None:
        record = job.record
        kinds: dict[files.FileKind, bool] = {
            "output": True,
            "stream": job.is_live and not index,
            "trajectory": record.request.wants_trajectory,
        }
        for kind in [kind for kind, is_written in kinds.items() if is_written]:
            job.files[record.file_name(kind, index)] = files.output_file(self._folders.work, update.attempt, kind)
        job.written[index] = update.file
        record.warnings = list(dict.fromkeys([*record.warnings, *update.warnings]))
        _add_usage(record.usage, update.usage)
        if len(job.written) == record.request.n and not job.ending:
            job.ending = True
            written = tuple(file for _, file in sorted(job.written.items()))
            stream = job.stream if job.has_had_listener else None
            self._end(job, replace(record, state=JobState.COMPLETED, progress=100, files=written, stream=stream))

    def _end(self, job: ActiveJob, record: JobRecord) -> None:
        record.ended_at = time.time()
        if job.durable:
            self._supervisor.spawn(self._commit(job, record))
        else:
            self._announce(job, record)

    async def _commit(self, job: ActiveJob, record: JobRecord) -> None:
        """Nobody hears of the end before it is on disk, so that a job never ends twice."""
        has_complained = False
        while True:
            record = _with_files_that_exist(record, job)
            try:
                await self._store.finish(record, dict(job.files))
                break
            except StorageUnavailableError as error:
                if not has_complained:
                    logger.error("cannot record the job's end yet: %s", error, extra={"job": record.id})
                has_complained = True
                await asyncio.sleep(_COMMIT_RETRY_S)
        job.delete_files()
        self._announce(job, record)

    def _announce(self, job: ActiveJob, record: JobRecord) -> None:
        self.stored += job.durable
        self.remove(job)
        job.record = record
        if record.id != WARM_UP:
            self.metrics.on_end(record)
        job.end.notify()
        job.changes.notify()
        for part, pool in job.checkpoints:
            self._drop_checkpoint(part, pool)
        if failure := record.failure:
            level = logging.INFO if record.state is JobState.CANCELLED else logging.WARNING
            logger.log(level, "%s: %s", record.state, failure.message, extra={"job": record.id, "stage": failure.stage})
        else:
            logger.info("completed in %.2f s", record.usage.inference_time_s, extra={"job": record.id})

    def _drop_checkpoint(self, part: str, pool: str) -> None:
        path = f"{self._folders.checkpoints}/{files.checkpoint_name(part, pool)}"  # Mostly absent, so kept cheap.
        with contextlib.suppress(OSError):
            shutil.rmtree(path) if pool == files.TRAJECTORY else os.unlink(path)  # noqa: PTH108


def _with_files_that_exist(record: JobRecord, job: JobHandle) -> JobRecord:
    """Someone may have emptied a folder. Waiting would not bring the file back."""
    missing = {name for name in record.stored_files() if not job.path_of(name).exists()}
    if record.file_name("image") in missing:
        record = replace(record, image_bytes=0)
    if missing - {record.file_name("image")}:
        failure = Failure("result_lost", "the job's result was removed from the state folder before it could be stored")
        record = replace(record, state=JobState.FAILED, failure=failure, files=(), stream=None)
    return record


def _add_usage(total: Usage, part: Usage) -> None:
    for stage, seconds in part.stage_durations.items():
        total.stage_durations[stage] = total.stage_durations.get(stage, 0.0) + seconds
    total.inference_time_s += part.inference_time_s
    total.peak_memory_mb = max(total.peak_memory_mb, part.peak_memory_mb)
    total.queue_wait_s = max(total.queue_wait_s, part.queue_wait_s)
