"""Fetches a task's input while the task before it is still being computed."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import msgspec
import torch

from stagepipe.errors import PayloadError
from stagepipe.payload.flat import Flat, map_tensors
from stagepipe.protocol.connectors import ConnectorName
from stagepipe.protocol.from_worker import TrialResult
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.protocol.to_worker import PoolSettings, Trial
from stagepipe.transport.connectors.connector_set import ConnectorSet
from stagepipe.worker import device
from stagepipe.worker.failures import InputLostError, breaks_the_device
from stagepipe.worker.io.cache import CacheStore
from stagepipe.worker.io.checkpoints import Checkpointer
from stagepipe.worker.stage_runner import ResumePoint
from stagepipe.worker.task_queue import AssignedTask

_READ_ERRORS = (OSError, PayloadError, msgspec.DecodeError)


class InputPrefetcher:
    """Gets each task's starting point, from a checkpoint, a connector or the cache.

    Whatever may have to copy or wait runs on `thread`.
    """

    def __init__(
        self, pool: PoolSettings, connectors: ConnectorSet, cache: CacheStore, checkpoints: Checkpointer
    ) -> None:
        self._device = torch.device(pool.device)
        # A thread's device is 0 until it is set, and using a stream would make a context there.
        self.thread = ThreadPoolExecutor(1, "prefetch", partial(device.select, self._device))
        self._connectors = connectors
        self._cache = cache
        self._checkpoints = checkpoints

    def prefetch_all(self, task: AssignedTask) -> None:
        if self._costs_nothing(task):
            task.inputs.append(fetched := Future[ResumePoint]())
            try:
                fetched.set_result(self._load_start_point(task))
            except InputLostError as error:
                fetched.set_exception(error)
        else:
            task.inputs.append(self.thread.submit(self._load_start_point, task))
        for ref in task.assign.inputs[1:]:
            self.prefetch(task, ref)

    def prefetch(self, task: AssignedTask, ref: PayloadRef) -> None:
        expected = task.chunks_announced
        if ref.index >= expected:  # Otherwise it is a repeat.
            task.chunks_announced += 1
            task.inputs.append(self.thread.submit(self._receive, task, ref, expected))

    def check_trials(self, trial: Trial) -> TrialResult:
        failures: dict[ConnectorName, str] = {}
        for ref in trial.refs:
            try:
                self._connectors[ref.connector].check_trial(ref)
            except (*_READ_ERRORS, RuntimeError, MemoryError) as error:
                if breaks_the_device(error):
                    raise
                failures[ref.connector] = str(error)
        return TrialResult(trial.producer, failures)

    def _costs_nothing(self, task: AssignedTask) -> bool:
        """There is no input, or it is only a view. Waking the thread would take longer."""
        assign = task.assign
        return not (assign.resume or assign.cached_inputs) and all(
            self._device.type == "cpu" and ref.last and not ref.index and self._connectors.is_mapped(ref)
            for ref in assign.inputs
        )

    def _load_start_point(self, task: AssignedTask) -> ResumePoint:
        assign, began = task.assign, time.monotonic()
        if assign.resume and (saved := self._checkpoints.load(assign.job)):
            position, warnings = saved
            task.warnings.extend(warnings)
            if not position.step:  # It is an earlier stage's output, so this was the hand-off.
                task.receive_s += time.monotonic() - began
            return position
        if assign.inputs:
            return self._receive(task, assign.inputs[0], 0)
        if assign.cached_inputs:
            return self._from_cache(task)
        if not assign.is_first:
            raise InputLostError("its checkpoint is gone")
        return ResumePoint(0, 0, {"request_id": assign.job})

    def _from_cache(self, task: AssignedTask) -> ResumePoint:
        values: Flat = {"request_id": task.assign.job}
        for use in task.assign.cached_inputs:
            if (entry := self._cache.load(use.key)) is None:
                raise InputLostError("its input is no longer in the cache")
            values |= entry[0]
            task.warnings.extend(entry[1])
        return ResumePoint(0, 0, map_tensors(values, lambda tensor: device.upload(tensor, self._device, copy=False)))

    def _receive(self, task: AssignedTask, ref: PayloadRef, expected_index: int) -> ResumePoint:
        began = time.monotonic()
        if ref.index != expected_index:
            raise InputLostError(f"chunk {expected_index} from {ref.producer} never came")
        try:
            values = self._connectors.receive(ref)
        except _READ_ERRORS as error:
            raise InputLostError(f"cannot read the output of {ref.producer}: {error}") from None
        # A stream's slot is reused at once, while a stage may keep a chunk for as long as it likes.
        is_chunk = ref.index > 0 or not ref.last
        values = map_tensors(values, lambda tensor: device.upload(tensor, self._device, copy=is_chunk))
        task.receive_s += time.monotonic() - began
        return ResumePoint(0, 0, values)
