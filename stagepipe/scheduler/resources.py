"""Tracks which task holds each credit and output slot.

A task's output is reserved in its worker's slots before it starts. It stops counting against that worker at hand-off,
when the consumer's credit takes over.
"""

import heapq
from collections.abc import Mapping

from msgspec.structs import replace

from stagepipe.protocol.caching import CacheUse
from stagepipe.protocol.to_worker import Assign, Stop, StopMode
from stagepipe.scheduler import commands
from stagepipe.scheduler.cache import CacheIndex
from stagepipe.scheduler.policy import retries
from stagepipe.scheduler.state import OutputBuffer, ScheduledJob, Task, Worker, WorkerState


class ResourceManager:
    """Opens and closes tasks, and queues the commands that tell workers so."""

    def __init__(self, cache_bytes: int) -> None:
        self.workers: dict[str, Worker] = {}
        """One that has exited stays until nothing refers to its slots."""
        self.open_tasks = 0
        self.outbox: list[commands.Command] = []
        self.cache = CacheIndex(cache_bytes, lambda key: self.outbox.append(commands.DropCacheEntry(key)))

    def open_task(self, task: Task, slot_count: int) -> None:
        """Take a credit, hand the job's input over and reserve room for the output."""
        job, worker, source = task.job, task.worker, task.job.next_input
        worker.tasks[task.attempt] = task
        worker.last_attempt = task.attempt
        worker.mark_changed()
        self.open_tasks += 1
        job.tasks.append(task)
        job.open_tasks.append(task)
        task.may_resume = not job.streams and (bool(job.checkpointed_pools) or job.was_retried)
        task.had_checkpoint = worker.pool.index in job.checkpointed_pools
        if source:
            source.holders.add(task)
            task.input, source.reader = source, task
            set_counts_against_producer(source, False)
        if slot_count:
            task.output = _reserve_slots(task, slot_count)
        following = job.pool_after(worker.pool)
        assignment = Assign(
            attempt=task.attempt,
            job=job.id,
            request=job.spec.request,
            inputs=tuple(source.refs) if source else (),
            slots=task.output.slots if task.output else (),
            is_first=worker.pool is job.route[0],
            next=following.name if following else None,
            step_limit_s=job.spec.step_limit_s,
            cache=tuple(self._plan_cache_use(task, use) for use in job.spec.cache.get(worker.pool.name, ())),
            cached_inputs=job.cached_input if worker.pool is job.route[0] else (),
            input_files=job.spec.input_files,
            emit_fragments=job.spec.emit_fragments,
            watched=job.watched,
            warnings=source.warnings if source else (),
            resume=task.may_resume,
            low_memory=retries.needs_low_memory(job),
            warm_up=job.spec.warm_up,
        )
        self.outbox.append(commands.Send(worker.id, assignment))

    def close_task(self, task: Task, keep_file: bool = False) -> None:
        """The worker has let go of the task: its credit returns."""
        del task.worker.tasks[task.attempt]
        task.worker.mark_changed()
        self.open_tasks -= 1
        task.job.open_tasks.remove(task)
        while task.to_cache:
            self.cache.finish(task.to_cache.pop(), None)
        if task.current:
            task.job.tasks.remove(task)
        for output in filter(None, (task.input, task.output)):
            self._release_hold(output, task)
        if task.output is None and not keep_file:
            self.outbox.append(commands.DropOutputFile(task.attempt))
        if task.job.state.ended and task.job.spec.request.wants_trajectory:
            self.outbox.append(commands.DropTrajectory(task.job.id))

    def settle_cache(self, task: Task, sizes: Mapping[str, int]) -> None:
        """`sizes` has the entries that a finished task found or saved."""
        for use in task.job.spec.cache.get(task.worker.pool.name, ()):
            if use.key in task.to_cache:
                task.to_cache.remove(use.key)
                self.cache.finish(use.key, sizes.get(use.key))
            elif use.key in task.expected_in_cache and use.key not in sizes:
                self.cache.report_lost(use.key)

    def set_cached_input(self, job: ScheduledJob, uses: tuple[CacheUse, ...]) -> None:
        for use in uses:
            self.cache.hold(use.key)
        for use in job.cached_input:
            self.cache.release(use.key)
        job.cached_input = uses

    def reclaim(self, task: Task, mode: StopMode) -> None:
        task.reclaim_mode = mode
        self.stop(task, mode)

    def stop(self, task: Task, mode: StopMode) -> None:
        task.worker.mark_changed()
        if task.worker.state is WorkerState.READY:
            self.outbox.append(commands.Send(task.worker.id, Stop(task.attempt, mode)))

    def keep_stream(self, job: ScheduledJob, stream: OutputBuffer) -> None:
        stream.holders.add(job)
        job.streams.append(stream)

    def set_input(self, job: ScheduledJob, output: OutputBuffer | None) -> None:
        """Keep this output in place of all that led up to it."""
        self.drop_streams(job)
        if job.input:
            self._release_hold(job.input, job)
        job.input = output
        if output:
            output.holders.add(job)

    def drop_streams(self, job: ScheduledJob) -> None:
        while job.streams:
            self._release_hold(job.streams.pop(), job)

    def release_worker(self, worker: Worker) -> None:
        """The process is gone, so its tasks no longer need their slots."""
        for task in list(worker.tasks.values()):
            self.close_task(task)
        worker.move_to(WorkerState.EXITED)
        self._forget_if_unused(worker)

    def _plan_cache_use(self, task: Task, use: CacheUse) -> CacheUse:
        if self.cache.query(use.key):
            task.expected_in_cache.append(use.key)
        elif self.cache.allocate(use.key, use.max_bytes):
            task.to_cache.append(use.key)
            return replace(use, save=True)
        return use

    def _release_hold(self, output: OutputBuffer, holder: ScheduledJob | Task) -> None:
        _release_slots(output, holder)
        self._forget_if_unused(output.producer)

    def _forget_if_unused(self, worker: Worker) -> None:
        if worker.state is WorkerState.EXITED and not worker.outputs:
            del self.workers[worker.id]
            self.outbox.append(commands.DropOutputSpace(worker.id))


def _reserve_slots(task: Task, count: int) -> OutputBuffer:
    """The lowest free slots, so that the pages in use stay few and warm. Slot 0 is for trial transfers."""
    worker = task.worker
    while len(worker.free_slots) < count:
        worker.slot_count += 1
        heapq.heappush(worker.free_slots, worker.slot_count)
    slots = tuple(heapq.heappop(worker.free_slots) for _ in range(count))
    output = OutputBuffer(worker, task.job, slots, {task}, writer=task)
    worker.outputs[output] = None
    set_counts_against_producer(output, True)
    return output


def set_counts_against_producer(output: OutputBuffer, counts: bool) -> None:
    """Says whether the output counts against its producer's `max_waiting_outputs`."""
    worker = output.producer
    if counts:
        worker.waiting_outputs[output] = None
    else:
        worker.waiting_outputs.pop(output, None)
        if (held := len(worker.outputs) - len(worker.waiting_outputs)) > worker.peak_handed_off:
            parked = sum(other.job.parked_for is not None for other in worker.outputs)
            worker.peak_handed_off = max(worker.peak_handed_off, held - parked)
    worker.mark_changed()


def _release_slots(output: OutputBuffer, holder: ScheduledJob | Task) -> None:
    output.holders.remove(holder)
    if output.writer is holder:
        output.writer = None
    if output.reader is holder:
        output.reader = None
    if not output.holders:
        del output.producer.outputs[output]
        if output.producer.waiting_outputs:
            set_counts_against_producer(output, False)
        for slot in output.slots:
            heapq.heappush(output.producer.free_slots, slot)
