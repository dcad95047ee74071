"""Decides which failures a job is retried after, and how often."""

from stagepipe.protocol.jobs import Failure
from stagepipe.scheduler.state import Policy, ScheduledJob

CRASH = "worker_crashed"

# The first retry may find the memory that another job held; the second asks the stage to use less.
_MEMORY_RETRIES = 2
_INPUT_RETRIES = 16
_LONGEST_STORAGE_WAIT_S = 30.0


def may_retry(job: ScheduledJob, cause: Failure, policy: Policy) -> bool:
    count = job.failure_counts[cause.code]
    match cause.code:
        case "worker_crashed":
            return count < policy.max_crashes
        case "out_of_memory":
            return count <= _MEMORY_RETRIES
        case "input_lost":
            return count <= _INPUT_RETRIES
        case "storage":
            return not job.spec.warm_up  # Never the job's fault. limits.max_queue_s bounds the wait.
    return False


def needs_low_memory(job: ScheduledJob) -> bool:
    return job.failure_counts["out_of_memory"] >= _MEMORY_RETRIES


def storage_wait_s(failures: int) -> float:
    return min(2.0 ** min(failures - 2, 10), _LONGEST_STORAGE_WAIT_S)
