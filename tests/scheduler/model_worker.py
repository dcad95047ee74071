"""A model of `stagepipe.worker`, message for message. A digest stands for the tensors, a generator for the thread."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from stagepipe.protocol import from_worker as reports
from stagepipe.protocol.jobs import FileInfo
from stagepipe.protocol.manifest import Manifest, PayloadRef
from stagepipe.protocol.to_worker import Assign, ChunkAck, InputChunk, Stop
from tests.scheduler.scenario import HEARTBEAT_S, Stage, first_digest, mix, undisturbed_outputs

MANIFEST = Manifest({}, nbytes=1000)
_FILE = FileInfo(width=2, height=2, num_frames=1, fps=1, nbytes=1)


class Position(NamedTuple):
    digest: int
    step: int = 0
    index: int = 0
    last: bool = True
    is_outdated: bool = False
    """It was saved by a release whose state the stage can no longer use."""


class EndedError(Exception):
    """Carries a kind of failure, or None for a task that was stopped."""


@dataclass(eq=False)
class Task:
    assign: Assign
    stage: Stage
    inputs: deque = field(default_factory=deque)
    """Reads that are done or still to do. Each gives a Position, or None if the input is lost."""
    chunks_announced: int = 1
    consumed: int = 0
    stop: str | None = None
    preempt: bool = False
    view: PayloadRef | None = None
    """A whole shm input is not copied, so it is read until the task ends."""
    chunks_made: int = 0
    has_checkpoint: bool = False
    output: PayloadRef | FileInfo = _FILE

    @property
    def is_last(self):
        return self.assign.next is None


class ModelWorker:
    def __init__(self, world, name, pool, is_outside=False):
        self.world, self.audit, self.id, self.pool = world, world.audit, name, pool
        self.stage = world.stages[pool]
        self.is_outside = is_outside
        self.alive = True
        self.troubled = False
        """Something has happened to it or to its messages that excuses a Kill."""
        self.poisoned_by = None
        self.frozen = False
        self.slowness = 1
        self.held = {}
        self._prefetches_early = world.rng.random() < 0.5 or not world.scenario.jitter
        self._backlog = []
        self._waiting = deque()
        self._newest_attempt = self._steps_run = 0
        self._beating = False
        self._writing = None
        self._file_done_at = 0.0
        self._thread = self._run_forever()
        self._asleep = True

    def act(self, work, *args):
        if self.frozen:
            self._backlog.append((work, args))
        elif self.alive:
            work(*args)

    def thaw(self):
        self.frozen, backlog, self._backlog = False, self._backlog, []
        for work, args in backlog:
            self.act(work, *args)

    def _after(self, delay, work, *args):
        self.world.after(delay, self.act, work, *args)

    def _send(self, message):
        self.world.send_up(self, message)

    # The listener

    def receive(self, message):
        if isinstance(message, Assign):
            if message.attempt > self._newest_attempt:
                self._accept(Task(message, self.stage.for_order(self.world.orders[message.job])))
        elif task := self.held.get(message.attempt):
            self._update(task, message)
        if self._asleep:
            self._resume()

    def _accept(self, task):
        self._newest_attempt = task.assign.attempt
        self.held[task.assign.attempt] = task
        self._waiting.append(task)
        self._queue_read(task, partial(self._first, task))
        for ref in task.assign.inputs[1:]:
            self._prefetch(task, ref)
        if not self._beating:
            self._beat()

    def _update(self, task, message):
        match message:
            case InputChunk():
                if not task.stop:
                    self._prefetch(task, message.ref)
            case ChunkAck():
                task.consumed = max(task.consumed, message.consumed)
            case Stop() if task in self._waiting:
                self._waiting.remove(task)
                del self.held[message.attempt]
                self._after(self.world.lag(0.05), self._give_back, task)
            case Stop(mode="preempt"):
                task.preempt = True
            case Stop() if message.mode != "recall":
                task.stop = message.mode

    def _give_back(self, task):
        self._finish_reads(task)
        self._send(reports.Released(task.assign.attempt))

    def _beat(self):
        self._beating = bool(self.held)
        if self.held:
            self._send(reports.Heartbeat(tuple(self.held)))
            self._after(HEARTBEAT_S, self._beat)

    # Inputs. The real prefetch thread reads at some time between the two extremes modelled here.

    def _prefetch(self, task, ref):
        if ref.index >= task.chunks_announced:
            self._queue_read(task, partial(self._read, task, ref, task.chunks_announced))
            task.chunks_announced += 1

    def _queue_read(self, task, read):
        task.inputs.append(partial(lambda result: result, read()) if self._prefetches_early else read)

    def _finish_reads(self, task):
        while task.inputs:
            task.inputs.popleft()()
        self.audit.release(task.assign.attempt)

    def _first(self, task):
        assign = task.assign
        if assign.resume and (saved := self.world.load_checkpoint(assign.job, self.stage.name)):
            return saved
        if assign.inputs:
            return self._read(task, assign.inputs[0], 0)
        if assign.cached_inputs and self.world.is_cached(assign.cached_inputs[0].key):
            self.world.counts["cache hit"] += 1
            return Position(undisturbed_outputs(self.world.stages, self.world.orders[assign.job])[0][0])
        return Position(first_digest(assign.job)) if assign.is_first and not assign.cached_inputs else None

    def _read(self, task, ref, expected):
        if ref.index != expected or not (ref.outlives_producer or self.world.workers[ref.producer].alive):
            return None
        if ref.outlives_producer and ref.last and not ref.index:
            task.view = ref
        digest = self.audit.read(task.assign, ref, keep=task.view is ref)
        return Position(digest, 0, ref.index, ref.last)

    # The compute thread. It yields how long it is busy, or None to wait for a message.

    def _resume(self):
        busy_s = next(self._thread)
        self._asleep = busy_s is None
        if not self._asleep:
            self._after(busy_s, self._resume)

    def _run_forever(self):
        while True:
            while not self._waiting:
                yield None
            task = self._waiting.popleft()
            attempt = task.assign.attempt
            try:
                yield from self._compute(task)
                self.world.cache.update(use.key for use in task.assign.cache if use.save)
                cached = {use.key: use.max_bytes for use in task.assign.cache if self.world.is_cached(use.key)}
                outcome = reports.Finished(attempt=attempt, output=task.output, cached=cached)
            except EndedError as ended:
                kind = ended.args[0]
                outcome = reports.Failed(attempt, kind, "simulated") if kind else reports.Released(attempt)
            if task.stop == "suspend" or isinstance(outcome, reports.Failed):
                self._flush()
            self._finish_reads(task)
            if task.is_last:
                self._file_done_at = max(self._file_done_at, self.world.now) + self.world.lag(0.2)
                self._after(self._file_done_at - self.world.now, self._conclude, task, outcome)
            else:
                self._conclude(task, outcome)

    def _wait(self, task, condition):
        while not (task.stop or condition()):
            yield None
        if task.stop:
            raise EndedError(None)

    def _compute(self, task):
        stage, digest, fraction = task.stage, 0, 0.0
        self._report(task, 0, fraction)
        while True:
            yield from self._wait(task, lambda: task.inputs)
            if (start := task.inputs.popleft()()) is None:
                raise EndedError("input_lost")
            if start.is_outdated:
                raise EndedError("stage_error")
            if is_streaming := start.index or not start.last:
                self._send(reports.Consumed(task.assign.attempt, start.index + 1))
            digest = start.digest if start.step else mix(digest, start.digest)
            task.has_checkpoint |= start.step > 0
            for step in range(start.step, stage.steps):
                began = self.world.now
                yield from self._step(task, step, start.last)
                digest, last = mix(digest, self.pool, step), start.last and step == stage.steps - 1
                fraction = fraction if is_streaming else (step + 1) / stage.steps
                self._report(task, step + 1, fraction, self.world.now - began)
                if stage.emits(step, start.last):
                    yield from self._emit(task, digest, last)
                if not is_streaming:
                    self._save_if_due(task, digest, step + 1)
                if task.preempt and stage.checkpoints and not (is_streaming or task.chunks_made or last):
                    self._flush()
                    raise EndedError(None)
                if task.stop and not last:
                    raise EndedError(None)
            if start.last:
                return

    def _step(self, task, step, is_last_input):
        world, job = self.world, task.assign.job
        yield world.step_time(self.stage) * self.slowness
        if task.view:
            self.audit.read(task.assign, task.view, keep=True)
        flaw = world.orders[job].flaw
        kind = flaw.kind if flaw and is_last_input and (flaw.stage, flaw.step) == (self.stage.name, step) else None
        if kind in ("crash", "kills_server", "hang"):
            world.counts[f"poison {kind}"] += 1
            self.poisoned_by, self.troubled = job, True
            if kind == "crash":
                world.crash(self.id)
            if kind == "kills_server":
                world.kill_server(job)
            while True:
                yield None
        if kind == "needs_low_memory":
            kind = None if task.assign.low_memory else "out_of_memory"
        if kind or world.strikes("out_of_memory"):
            raise EndedError(kind or "out_of_memory")
        self._steps_run += 1
        world.steps[job, self.stage.name] += 1

    def _report(self, task, step, fraction, seconds=0.0):
        progress = reports.Progress(
            attempt=task.assign.attempt,
            step=step,
            steps=task.stage.steps,
            fraction=fraction,
            steps_run=self._steps_run,
            seconds=seconds,
            is_inference_step=self.stage.can_checkpoint,
        )
        self._send(progress)

    def _emit(self, task, digest, last):
        assign, index = task.assign, task.chunks_made
        task.chunks_made += 1
        if task.is_last:
            self.world.files[assign.attempt] = digest
            return
        if index >= len(assign.slots):
            yield from self._wait(task, lambda: index - task.consumed < len(assign.slots))
        ref = task.output = PayloadRef(
            producer=self.id,
            connector="tcp" if self.is_outside else self.stage.connector,
            slot=assign.slots[index % len(assign.slots)],
            handle=b"",
            manifest=MANIFEST,
            index=index,
            last=last,
        )
        self.audit.write(assign, ref, digest)
        if not last:
            self._send(reports.OutputChunk(assign.attempt, ref))

    def _conclude(self, task, outcome):
        attempt = task.assign.attempt
        if task.is_last and isinstance(outcome, reports.Finished) and self.world.strikes("storage"):
            outcome = reports.Failed(attempt, "storage", "simulated")
        if not isinstance(outcome, reports.Finished):
            self.world.files.pop(attempt, None)
        self._send(outcome)
        del self.held[attempt]

    # Checkpoints

    def _save_if_due(self, task, digest, step):
        stage, job = self.stage, task.assign.job
        if not stage.checkpoints or task.stop == "abort":
            return
        is_due = task.stop == "suspend" or task.preempt or self.world.rng.random() < stage.checkpoints
        can_hand_on = stage.streams_from is None and not task.is_last
        if not task.chunks_made:
            if is_due:
                self._save(job, stage.name, Position(digest, step))
                task.has_checkpoint = True
        elif can_hand_on and (is_due or task.has_checkpoint or not task.output.outlives_producer):
            self._save(job, task.assign.next, Position(digest))

    def _save(self, job, pool, position):
        self._flush()
        self._writing = writing = (job, pool, position)
        self._after(self.world.lag(0.3), lambda: self._writing is writing and self._flush())

    def _flush(self):
        if self._writing:
            (job, pool, position), self._writing = self._writing, None
            self.world.checkpoints[job, pool] = position
            self.audit.saved(self.id, job, pool)
            self._send(reports.Checkpointed(job, pool))
