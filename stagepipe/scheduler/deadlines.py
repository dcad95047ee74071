"""When a worker counts as hung, and when a job has run out of time."""

import math

from stagepipe.protocol.jobs import Failure
from stagepipe.scheduler.state import Job, Policy, Worker

_DEADLINE_FACTOR, _DEADLINE_MARGIN_S = 2, 1.0


def worker_deadline(worker: Worker, policy: Policy) -> tuple[float, str]:
    """The time at which a worker that holds work is given up on, and why."""
    tasks = worker.tasks.values()
    silent_at = min(task.heard_at for task in tasks) + policy.heartbeat_limit_s
    step_limit_s = max(task.job.spec.step_limit_s for task in tasks)
    if silent_at <= worker.progress_at + step_limit_s:
        return silent_at, f"sent no heartbeat for {policy.heartbeat_limit_s:g} s (timeouts.heartbeat_s)"
    return worker.progress_at + step_limit_s, f"finished no step in {step_limit_s:g} s (timeouts.step_s)"


def update_run_clock(job: Job, now: float) -> None:
    """A job is running while any worker computes it. The rest of its life, between stages too, is queue time."""
    if job.running_since is not None:
        job.ran_s += now - job.running_since
    job.running_since = now if any(task.started for task in job.tasks) else None


def job_deadline(job: Job, policy: Policy) -> tuple[float, Failure] | None:
    stage = job.queued_in.name if job.queued_in else job.tasks[-1].worker.pool.name if job.tasks else None
    limits = []
    if job.spec.deadline is not None:
        limits.append((job.spec.deadline, "deadline_exceeded", "its deadline_s passed"))
    if job.running_since is None:
        when = job.submitted_at + job.ran_s + policy.max_queue_s
        limits.append((when, "queue_timeout", "it waited longer than limits.max_queue_s"))
    elif policy.max_run_s is not None:
        when = job.running_since + policy.max_run_s - job.ran_s
        limits.append((when, "run_timeout", "it ran longer than limits.max_run_s"))
    if not limits or job.spec.warm_up:
        return None
    when, code, reason = min(limits)
    return when, Failure(code, f"the job was stopped at stage '{stage}' because {reason}", stage)


def pressed_at(job: Job) -> float:
    """When a job with a deadline moves ahead of those without. Until then it waits like any other."""
    if job.spec.deadline is None or job.is_pressed:
        return math.inf
    return job.spec.deadline - _DEADLINE_FACTOR * job.remaining_s - _DEADLINE_MARGIN_S
