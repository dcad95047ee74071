"""Runs one pool's turn at a pipeline's `__call__`, on a greenlet, so that it can be left between two steps."""

import contextlib
import contextvars
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import greenlet
import torch
from msgspec.structs import replace

from stagepipe.errors import PayloadError
from stagepipe.stages.replay import codec
from stagepipe.stages.replay.tape import SCHEDULER, Tape, TapedCall, TapedStep, step_of

Owner = Literal["encoder", "denoiser", "decoder"]

CURRENT: contextvars.ContextVar["Turn | None"] = contextvars.ContextVar("turn", default=None)
"""The turn whose `__call__` is running. It is None inside a taped call, so what that calls is not taped again."""
_ALWAYS_TAPED = (list, dict, type(None), bool, int, float)
"""A scheduler changes its lists in place, and one of second order puts plain fields back at every other step."""


@dataclass
class ModelCall:
    """Describes a call that a pipeline makes into a model, or into one of its own methods that encode prompts."""

    owner: Owner
    component: str
    method: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.component}.{self.method}" if self.component else self.method

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


class Pool(Protocol):
    """Says what a turn's pool is, and computes the calls that are not on the tape."""

    @property
    def owner(self) -> Owner: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def compute(self, call: ModelCall, place_in_step: int) -> Any:
        """It raises TurnOver if the call is another pool's."""

    def for_tape(self, call: ModelCall, result: Any) -> codec.Encoded: ...


class TurnOver(BaseException):
    """The pipeline has come to a call that is a later pool's. It is no Exception, so that no pipeline swallows it."""


class Turn:
    """Answers a pipeline's calls from the tape, and adds those that this pool computes."""

    def __init__(self, pool: Pool, tape: Tape, seed: int) -> None:
        self.tape = tape
        self.generator = torch.Generator("cpu").manual_seed(seed)
        self.is_over = False
        self.result: Any = None
        self.pipeline: Any = None
        self.is_tainted = False
        """A forgotten result has reached the last step on the tape, or the call after it."""
        self.last_update: tuple[Any, tuple[Any, ...], Any] | None = None
        """The first scheduler of the last step that was computed, its arguments and its result, for a preview."""
        self._pool = pool
        self._dtype_name = str(pool.dtype).removeprefix("torch.")
        self._seed = seed
        self._conditions = deque(TapedCall(*call) for call in tape.conditions)
        self._recorded = _calls_in(tape)
        self._checks_for_nan = tape.is_short and pool.owner == "denoiser"
        self._is_catching_up = pool.owner == "denoiser"
        self._step: list[TapedCall] = []
        self._has_stepped = self._ends_loop = False
        self._first_fields: dict[int, tuple[Any, dict[str, Any]]] = {}

    def run(self, call_pipeline: Callable[["Turn"], Any]) -> None:
        CURRENT.set(self)
        torch.manual_seed(self._seed)  # Some pipelines draw from the global generators too.
        with contextlib.suppress(TurnOver):
            self.result = call_pipeline(self)
        self._end_step()
        self.is_over = True

    def on_model_call(self, call: ModelCall) -> Any:
        if call.owner == "encoder" and self._conditions:
            return self._replay(self._conditions.popleft(), call.label)
        if call.owner == "denoiser" and (recorded := next(self._recorded, None)):
            self._look_for_nan((call.args, call.kwargs), recorded[1])
            return self._replay(recorded[0], call.label)
        if call.owner != "denoiser":
            self._ends_loop = True
        elif self._has_stepped or self._is_catching_up:
            self._look_for_nan((call.args, call.kwargs), self._is_catching_up)
            self._is_catching_up = False
            self._end_step()
            _pause(self._pool.device)
        before = self._random_state() if call.owner != "decoder" else ()
        with _untaped():
            result = self.compute(call, len(self._step))
        if call.owner != "decoder":
            after = self._random_state()
            has_drawn = not all(map(torch.equal, before, after))
            taped = TapedCall(
                call.label, self._dtype_name, self._pool.for_tape(call, result), after if has_drawn else None
            )
            if call.owner == "denoiser":
                self._step.append(taped)
            else:
                self.tape = replace(self.tape, conditions=[*self.tape.conditions, tuple(taped)])
        return result

    def compute(self, call: ModelCall, place_in_step: int) -> Any:
        return self._pool.compute(call, place_in_step)

    def on_scheduler_step(self, scheduler: Any, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        first_fields = self._first_fields.setdefault(id(scheduler), (scheduler, dict(vars(scheduler))))[1]
        if recorded := next(self._recorded, None):
            self._look_for_nan((args, kwargs), recorded[1])
            if recorded[0].value is not None:
                result, fields = self._replay(recorded[0], SCHEDULER)
                vars(scheduler).update(fields)
                return result
        with _untaped():
            result = step(*args, **kwargs)
        if not recorded and self._pool.owner == "denoiser":
            if not self._has_stepped:
                self.last_update = scheduler, (*args, *kwargs.values()), result
            value = ("tuple", codec.encode(result), _changed_fields(scheduler, first_fields))
            self._step.append(TapedCall(SCHEDULER, self._dtype_name, value, self._random_state()))
            self._has_stepped = True
        return result

    def on_new_schedule(self) -> None:
        self._ends_loop = True

    def _end_step(self) -> None:
        if self._step:
            self.tape = self.tape.with_step(TapedStep(tuple(self._step), ends_loop=self._ends_loop))
        self._step, self._has_stepped, self._ends_loop = [], False, False

    def _replay(self, recorded: TapedCall, label: str) -> Any:
        if recorded.label != label:
            raise PayloadError(f"the pipeline called {label} where the tape has {recorded.label}")
        if recorded.random_state:
            own, shared = (state.to("cpu", copy=True) for state in recorded.random_state)
            self.generator.set_state(own)
            torch.set_rng_state(shared)
        return codec.decode(recorded.value, self._pool.device, {getattr(torch, recorded.dtype): self._pool.dtype})

    def _look_for_nan(self, arguments: Any, should_be_clean: bool) -> None:
        if self._checks_for_nan and should_be_clean:
            self.is_tainted |= codec.has_nan(arguments)

    def _random_state(self) -> tuple[torch.Tensor, ...]:
        return self.generator.get_state(), torch.get_rng_state()


class SuspendedCall:
    """Owns a turn's greenlet. Dropping this object unwinds the pipeline's `__call__`, and frees what that holds."""

    def __init__(self, turn: Turn, call_pipeline: Callable[[Turn], Any]) -> None:
        self.turn = turn
        self._greenlet = greenlet.greenlet(lambda: turn.run(call_pipeline))
        self._global_state: torch.Tensor | None = None

    def advance(self) -> Turn:
        """Goes on to the next step's first pass, or to the end of the turn. The first time, it only replays."""
        outside = torch.get_rng_state()
        if self._global_state is not None:
            torch.set_rng_state(self._global_state)
        try:
            self._greenlet.parent = greenlet.getcurrent()
            self._greenlet.switch()
        finally:
            self._global_state = torch.get_rng_state()
            torch.set_rng_state(outside)
        return self.turn


def route(owner: Owner, component: str, method: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)  # Pipelines inspect signatures.
    def routed(*args: Any, **kwargs: Any) -> Any:
        if (turn := CURRENT.get()) is None:
            return function(*args, **kwargs)
        return turn.on_model_call(ModelCall(owner, component, method, function, args, kwargs))

    return routed


def _calls_in(tape: Tape) -> Iterator[tuple[TapedCall, bool]]:
    """Each with whether it is in the last step."""
    for index, step in enumerate(map(step_of, tape.steps)):
        for calls in itertools.repeat(step.calls, step.repeats):
            yield from ((call, index == len(tape.steps) - 1) for call in calls)


def _pause(device: torch.device) -> None:
    """Autocast belongs to the thread, so a pipeline that has turned it on must not leave it on for other jobs."""
    has_autocast = torch.is_autocast_enabled(device.type)
    torch.set_autocast_enabled(device.type, False)
    parent = greenlet.getcurrent().parent
    assert parent is not None
    parent.switch()
    torch.set_autocast_enabled(device.type, has_autocast)


@contextlib.contextmanager
def _untaped() -> Iterator[None]:
    token = CURRENT.set(None)
    try:
        yield
    finally:
        CURRENT.reset(token)


def _changed_fields(scheduler: Any, first: dict[str, Any]) -> codec.Encoded:
    """What cannot be taped shows as NaN if it matters."""
    fields = []
    for name, value in vars(scheduler).items():
        if type(value) in _ALWAYS_TAPED or name not in first or value is not first[name]:
            with contextlib.suppress(PayloadError):
                fields.append((name, codec.encode(value)))
    return "dict", *fields
