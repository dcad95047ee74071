"""Works out when a worker counts as hung, and when a job has run out of time."""

import math

from stagepipe.protocol.jobs import Failure
from stagepipe.scheduler.state import Policy, ScheduledJob, Worker

_DEADLINE_FACTOR, _DEADLINE_MARGIN_S = 2, 1.0
_REASONS = {
    "deadline_exceeded": "its deadline_s passed",
    "queue_timeout": "it waited longer than limits.max_queue_s",
    "run_timeout": "it ran longer than limits.max_run_s",
}


def worker_deadline(worker: Worker, policy: Policy) -> tuple[float, str, float]:
    """The time at which a worker that holds work is given up on, with the limit that says so and its length."""
    heard_at, step_limit_s = math.inf, 0.0
    for task in worker.tasks.values():
        heard_at, step_limit_s = min(heard_at, task.heard_at), max(step_limit_s, task.job.spec.step_limit_s)
    silent = (heard_at + policy.heartbeat_limit_s, "heartbeat_s", policy.heartbeat_limit_s)
    return min(silent, (worker.progress_at + step_limit_s, "step_s", step_limit_s))


def why_hung(key: str, limit_s: float) -> str:
    return f"{'finished no step in' if key == 'step_s' else 'sent no heartbeat for'} {limit_s:g} s (timeouts.{key})"


def update_run_clock(job: ScheduledJob, now: float) -> None:
    """A job is running while any worker computes it. The rest, waiting for a stream too, is queue time."""
    if job.running_since is not None:
        job.ran_s += now - job.running_since
    job.running_since = now if any(task.started and not task.blocked for task in job.tasks) else None


def job_deadline(job: ScheduledJob, policy: Policy) -> tuple[float, str]:
    """When the job fails if it goes on as it is now, and with which code."""
    if job.spec.warm_up:
        return math.inf, ""
    if job.running_since is None:
        limit = job.submitted_at + job.ran_s + policy.max_queue_s, "queue_timeout"
    else:
        limit = job.running_since + (policy.max_run_s or math.inf) - job.ran_s, "run_timeout"
    return limit if job.spec.deadline is None else min(limit, (job.spec.deadline, "deadline_exceeded"))


def failure_of(job: ScheduledJob, code: str) -> Failure:
    pool = job.parked_for or job.queued_in or (job.tasks[-1].worker.pool if job.tasks else None)
    stage = pool.name if pool else None
    return Failure(code, f"the job was stopped at stage '{stage}' because {_REASONS[code]}", stage)


def urgent_at(job: ScheduledJob) -> float:
    """When a job with a deadline moves ahead of those without. Until then it waits like any other."""
    if job.spec.deadline is None or job.is_urgent:
        return math.inf
    return job.spec.deadline - _DEADLINE_FACTOR * job.remaining_s - _DEADLINE_MARGIN_S
