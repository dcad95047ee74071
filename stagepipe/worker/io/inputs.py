"""Fetches a task's input while the task before it is still being computed."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import msgspec
import torch

from stagepipe.errors import PayloadError
from stagepipe.payload.flat import Flat, map_tensors
from stagepipe.protocol.from_worker import TrialResult
from stagepipe.protocol.manifest import ConnectorName, Parcel
from stagepipe.protocol.to_worker import PoolSettings, Trial
from stagepipe.transport.connectors.connector_set import Connectors
from stagepipe.worker import device
from stagepipe.worker.failures import InputLostError, breaks_the_device
from stagepipe.worker.io.cache import KeyedConnector
from stagepipe.worker.io.checkpoints import Checkpoints
from stagepipe.worker.stage_runner import Position
from stagepipe.worker.task_queue import Task

_READ_ERRORS = (OSError, PayloadError, msgspec.DecodeError)


class Inputs:
    """Whatever may have to copy or wait runs on `thread`."""

    def __init__(
        self, pool: PoolSettings, connectors: Connectors, cache: KeyedConnector, checkpoints: Checkpoints
    ) -> None:
        self._device = torch.device(pool.device)
        # A thread's device is 0 until it is set, and using a stream would make a context there.
        self.thread = ThreadPoolExecutor(1, "prefetch", partial(device.select, self._device))
        self._connectors = connectors
        self._cache = cache
        self._checkpoints = checkpoints

    def prefetch_all(self, task: Task) -> None:
        if self._costs_nothing(task):
            task.inputs.append(fetched := Future[Position]())
            try:
                fetched.set_result(self._first(task))
            except InputLostError as error:
                fetched.set_exception(error)
        else:
            task.inputs.append(self.thread.submit(self._first, task))
        for parcel in task.assign.inputs[1:]:
            self.prefetch(task, parcel)

    def prefetch(self, task: Task, parcel: Parcel) -> None:
        expected = task.parcels_heard_of
        if parcel.index >= expected:  # Otherwise it is a repeat.
            task.parcels_heard_of += 1
            task.inputs.append(self.thread.submit(self._receive, task, parcel, expected))

    def judge(self, trial: Trial) -> TrialResult:
        failures: dict[ConnectorName, str] = {}
        for parcel in trial.parcels:
            try:
                self._connectors[parcel.connector].check_trial(parcel)
            except (*_READ_ERRORS, RuntimeError, MemoryError) as error:
                if breaks_the_device(error):
                    raise
                failures[parcel.connector] = str(error)
        return TrialResult(trial.producer, failures)

    def _costs_nothing(self, task: Task) -> bool:
        """There is no input, or it is only a view. Waking the thread would take longer."""
        assign = task.assign
        return not (assign.resume or assign.cached_inputs) and all(
            self._device.type == "cpu" and parcel.last and not parcel.index and self._connectors.is_mapped(parcel)
            for parcel in assign.inputs
        )

    def _first(self, task: Task) -> Position:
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
        return Position(0, 0, {"request_id": assign.job})

    def _from_cache(self, task: Task) -> Position:
        values: Flat = {"request_id": task.assign.job}
        for use in task.assign.cached_inputs:
            if (entry := self._cache.load(use.key)) is None:
                raise InputLostError("its input is no longer in the cache")
            values |= entry[0]
            task.warnings.extend(entry[1])
        return Position(0, 0, map_tensors(values, lambda tensor: device.upload(tensor, self._device, copy=False)))

    def _receive(self, task: Task, parcel: Parcel, expected_index: int) -> Position:
        began = time.monotonic()
        if parcel.index != expected_index:
            raise InputLostError(f"chunk {expected_index} from {parcel.producer} never came")
        try:
            values = self._connectors.receive(parcel)
        except _READ_ERRORS as error:
            raise InputLostError(f"cannot read the output of {parcel.producer}: {error}") from None
        # A stream's slot is reused at once, while a stage may keep a chunk for as long as it likes.
        is_chunk = parcel.index > 0 or not parcel.last
        values = map_tensors(values, lambda tensor: device.upload(tensor, self._device, copy=is_chunk))
        task.receive_s += time.monotonic() - began
        return Position(0, 0, values)
