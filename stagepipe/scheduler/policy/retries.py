"""Decides which failures a job is retried after, and how often."""

from stagepipe.protocol.jobs import CrashHistory, Failure
from stagepipe.scheduler.state import Policy, ScheduledJob

CRASH, SERVER_DEATH, BAD_CHECKPOINT = "worker_crashed", "server_died", "bad_checkpoint"

# The first retry may find the memory that another job held; the second asks the stage to use less.
_MEMORY_RETRIES = 2
_INPUT_RETRIES = 16
_LONGEST_STORAGE_WAIT_S = 30.0
_PROBATION_DEATHS = 2
"""The server's death is counted against every job that was running, so a job fails only after it has run alone."""


def may_retry(job: ScheduledJob, cause: Failure, policy: Policy) -> bool:
    count = job.failure_counts[cause.code]
    match cause.code:
        case "worker_crashed":
            return count < policy.max_crashes
        case "out_of_memory":
            return count <= _MEMORY_RETRIES
        case "input_lost":
            return count <= _INPUT_RETRIES
        case "bad_checkpoint":
            return True
        case "storage":
            return not job.spec.warm_up  # Never the job's fault. limits.max_queue_s bounds the wait.
    return False


def blames_checkpoint(job: ScheduledJob) -> bool:
    """An earlier run's checkpoint may hold a state that today's stage cannot use, so the job gets one fresh start."""
    return bool(job.spec.inherited_checkpoints) and not job.failure_counts[BAD_CHECKPOINT]


def _inherited_deaths(job: ScheduledJob) -> int:
    """The deaths of the server that counted against the job when this run began."""
    return job.spec.history.server_deaths if job.spec.history else 0


def may_have_ended_server(job: ScheduledJob) -> bool:
    return job.spec.history is not None and (job.spec.history.was_on_worker or job.spec.history.server_deaths > 0)


def must_run_apart(one: ScheduledJob, other: ScheduledJob) -> bool:
    """A job on probation runs beside no other that may be what ends the server."""
    return one is not other and max(_inherited_deaths(one), _inherited_deaths(other)) >= _PROBATION_DEATHS


def server_killer_failure(job: ScheduledJob, pool: str, policy: Policy) -> Failure | None:
    if (deaths := job.failure_counts[SERVER_DEATH]) < max(policy.max_crashes, _PROBATION_DEATHS + 1):
        return None
    message = f"stage '{pool}' failed: the whole server died {deaths} times while this job ran and got no further"
    return Failure(CRASH, message, pool)


def history_of(job: ScheduledJob, was_on_worker: bool, is_running: bool) -> CrashHistory:
    counts = job.failure_counts
    return CrashHistory(
        worker_deaths=counts[CRASH],
        server_deaths=counts[SERVER_DEATH] + is_running,
        was_on_worker=was_on_worker,
        max_progress=job.max_progress,
    )


def needs_low_memory(job: ScheduledJob) -> bool:
    return job.failure_counts["out_of_memory"] >= _MEMORY_RETRIES


def storage_wait_s(failures: int) -> float:
    return min(2.0 ** min(failures - 2, 10), _LONGEST_STORAGE_WAIT_S)
