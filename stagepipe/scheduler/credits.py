"""Who may take work, and who holds which slot.

A worker's task holds one of its credits. Its output is reserved in the worker's own output space before it starts,
and stops counting there at hand-off, when the consumer's credit takes over.
"""

import itertools

from stagepipe.scheduler.state import Job, Output, Pool, Task, Worker


def pick_worker(pool: Pool, job: Job) -> Worker | None:
    """The least loaded worker with room; among equals, the one that has waited longest."""
    candidates = [worker for worker in pool.workers if can_take(worker, job)]
    return min(candidates, key=lambda worker: (len(worker.tasks), worker.assigned_last), default=None)


def can_take(worker: Worker, job: Job) -> bool:
    spec, tasks = worker.pool.spec, worker.tasks.values()
    if len(tasks) >= spec.credits or (tasks and (job.suspect or any(task.job.suspect for task in tasks))):
        return False
    return sum(not output.handed_off for output in worker.outputs) < spec.max_waiting_outputs


def prefetches_to_recall(pool: Pool) -> list[Task]:
    """Work that waits behind a busy worker while another is idle."""
    if len(pool.workers) < 2 or not (idle := [worker for worker in pool.workers if not worker.tasks]):
        return []
    behind = [task for worker in pool.workers for task in worker.tasks.values() if task.is_prefetch and task.current]
    takers = sum(can_take(worker, behind[0].job) for worker in idle) if behind else 0
    wanted = takers - sum(task.recalled for task in behind)
    return [task for task in behind if not task.recalled][: max(wanted, 0)]


def reserve(task: Task, count: int) -> Output:
    """The lowest free slots, so that the pages in use stay few and warm. Slot 0 is for trial transfers."""
    taken = {slot for output in task.worker.outputs for slot in output.slots}
    free = (slot for slot in itertools.count(1) if slot not in taken)
    output = Output(task.worker, tuple(itertools.islice(free, count)), {task}, writer=task)
    task.worker.outputs.append(output)
    return output


def let_go(output: Output, holder: Job | Task) -> None:
    output.holders.remove(holder)
    if output.writer is holder:
        output.writer = None
    if output.reader is holder:
        output.reader = None
    if not output.holders:
        output.producer.outputs.remove(output)
