"""Decides which jobs cannot move for now. Such a job is parked: it is in no queue, and holds no worker or credit."""

from stagepipe.scheduler.policy import retries
from stagepipe.scheduler.state import PoolState, ScheduledJob, Worker

_MOST_PARKED_FOR_DISK = 2
"""In one pool. If more jobs cannot write, the disk is at fault, and the pool backs off so as to waste no work."""


class ParkingPolicy:
    """Says what a queued job has to wait for, besides its turn."""

    def __init__(self) -> None:
        self.needs_review = False
        """Something has changed that may park some jobs, or let them go."""
        self._may_have_ended_server: dict[ScheduledJob, None] = {}
        """The jobs that were on workers when the server died, and are now under way again."""

    def obstacle(self, job: ScheduledJob, now: float) -> PoolState | None:
        """The pool that the job must wait for, if there is one."""
        assert job.queued_in
        for pool in job.route:
            if pool.parks_its_jobs and pool.index >= job.queued_in.index:
                return pool
        if job.retry_at > now or job.is_held or job.queued_in.index <= job.leaves_through:
            return job.queued_in
        if retries.may_have_ended_server(job) and any(
            retries.must_run_apart(job, other) for other in self._may_have_ended_server
        ):
            return job.queued_in
        return None

    def track_possible_server_killer(self, job: ScheduledJob) -> None:
        """Notes whether a job that was on a worker when the server died is under way again.

        Call it when the job has been queued or parked, has ended, or is no longer on any worker.
        """
        if retries.may_have_ended_server(job) and (job.open_tasks or not (job.parked_for or job.state.ended)):
            self._may_have_ended_server[job] = None
        elif job in self._may_have_ended_server:
            del self._may_have_ended_server[job]
            self.needs_review = True

    def note_skipped(self, pool: PoolState) -> None:
        self.needs_review |= not (pool.is_optional or pool.workers)
        pool.is_optional = True

    def note_workers(self, pool: PoolState) -> None:
        """Call it when a worker has joined or left the pool."""
        self.needs_review |= bool(pool.parked) or pool.parks_its_jobs


def may_wait_alone_for_disk(pool: PoolState) -> bool:
    return sum(job.parked_for is not None for job in pool.unwritten) < _MOST_PARKED_FOR_DISK


def stalled_producer(worker: Worker, since: float) -> ScheduledJob | None:
    """A job whose stream nobody has begun to read since then, while jobs that need no such reader wait behind it."""
    for task in worker.tasks.values():
        job, stream = task.job, task.output
        if task.blocked and stream and stream is job.next_input and job.waiting_since <= since:
            behind = [*worker.pool.queue, *(other.job for other in worker.tasks.values() if other.is_staying)]
            is_read = stream.reader and stream.reader.started
            if not is_read and any(job.pool_after(worker.pool) not in other.route for other in behind):
                return job
    return None


def pinning_jobs(worker: Worker) -> list[ScheduledJob]:
    """The jobs that wait for an empty pool with an input which would keep this worker from ever leaving."""
    kept = [output for output in worker.outputs if output is output.job.input and output.needs_producer]
    return [output.job for output in kept if output.job.parked_for and output.job.parked_for.parks_its_jobs]
