"""Checks whether a well-formed message from another host could have come from a sound worker.

The scheduler trusts what it is told, so this is where a worker's bug is kept from becoming the pipeline's.
"""

from msgspec import Struct, structs

from stagepipe.engine.replicas.handshake import is_in_order
from stagepipe.engine.replicas.state import Replica
from stagepipe.protocol import from_worker
from stagepipe.protocol.jobs import FileInfo
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.scheduler.state import Task, Worker

_LARGE = 2**40
_ROUNDING = 1e-6
_TRIAL_BYTES = 4096


def is_plausible(message: from_worker.FromWorker, replica: Replica, scheduled: Worker | None) -> bool:
    match message:
        case from_worker.Reports(items):
            return all(is_plausible(item, replica, scheduled) for item in items)
        case from_worker.Loaded(trials) if not all(_is_a_trial_of(replica, ref) for ref in trials):
            return False
    if isinstance(message, from_worker.StartupMessage):
        return is_in_order(message, replica)
    if not isinstance(message, from_worker.TaskReport):
        return True
    if not _has_sane_figures(message):
        return False
    task = scheduled.tasks.get(message.attempt) if scheduled else None
    return task is None or _fits(message, task, replica)


def _is_a_trial_of(replica: Replica, ref: PayloadRef) -> bool:
    return ref.producer == replica.id and ref.manifest.nbytes <= _TRIAL_BYTES


def _has_sane_figures(struct: Struct) -> bool:
    return all(0 <= value <= _LARGE for value in structs.astuple(struct) if isinstance(value, int | float))


def _fits(report: from_worker.TaskReport, task: Task, replica: Replica) -> bool:
    match report:
        case from_worker.Progress():
            return report.step <= report.steps and report.fraction <= 1 + _ROUNDING
        case from_worker.OutputChunk(_, ref):
            return not ref.last and _is_its_own(ref, task, replica)
        case from_worker.Finished(output=FileInfo() as file):
            return task.output is None and _has_sane_figures(file)
        case from_worker.Finished(output=PayloadRef() as ref):
            return ref.last and _is_its_own(ref, task, replica)
        case from_worker.Consumed(_, count):
            return task.input is None or count <= task.input.produced
        case from_worker.Fragment():
            return task.output is None
    return True


def _is_its_own(ref: PayloadRef, task: Task, replica: Replica) -> bool:
    fits = replica.facts is not None and ref.manifest.nbytes <= replica.facts.slot_bytes
    return fits and ref.producer == replica.id and task.output is not None and ref.slot in task.output.slots
