"""Who holds which slot of a worker's output space.

A task's output is reserved there before it starts, and stops counting against the worker at hand-off, when the
consumer's credit takes over.
"""

import heapq

from stagepipe.scheduler.state import OutputBuffer, ScheduledJob, Task


def reserve(task: Task, count: int) -> OutputBuffer:
    """The lowest free slots, so that the pages in use stay few and warm. Slot 0 is for trial transfers."""
    worker = task.worker
    while len(worker.free_slots) < count:
        worker.slot_count += 1
        heapq.heappush(worker.free_slots, worker.slot_count)
    slots = tuple(heapq.heappop(worker.free_slots) for _ in range(count))
    output = OutputBuffer(worker, task.job, slots, {task}, writer=task)
    worker.outputs[output] = None
    set_waiting(output, True)
    return output


def set_waiting(output: OutputBuffer, is_waiting: bool) -> None:
    worker = output.producer
    if is_waiting:
        worker.waiting_outputs[output] = None
    else:
        worker.waiting_outputs.pop(output, None)
        worker.peak_handed_off = max(worker.peak_handed_off, len(worker.outputs) - len(worker.waiting_outputs))
    worker.mark_changed()


def release(output: OutputBuffer, holder: ScheduledJob | Task) -> None:
    output.holders.remove(holder)
    if output.writer is holder:
        output.writer = None
    if output.reader is holder:
        output.reader = None
    if not output.holders:
        del output.producer.outputs[output]
        if output.producer.waiting_outputs:
            set_waiting(output, False)
        for slot in output.slots:
            heapq.heappush(output.producer.free_slots, slot)
