"""Defines the tape: the results of a job's model calls so far. It is both the payload and the checkpoint.

A whole tape grows with every step. A short one keeps the last step whole, and of the others only the shapes, but for
the schedulers' results in the step before the last and at the end of each earlier loop. The forgotten results are
replayed as NaN, which those scheduler results then replace. If a loop carries any other state, the NaN shows it.
"""

from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from stagepipe.errors import PayloadError
from stagepipe.payload.types import OmniPayload
from stagepipe.stages.replay import codec

PAYLOAD_KEY = "tape"
SCHEDULER = "scheduler"
"""The label of a scheduler's step."""


class TapedCall(NamedTuple):
    """Holds the result of one call."""

    label: str
    dtype: str
    """The denoiser's dtype as the recording pool took it. Another pool casts what has it to its own."""
    value: codec.Encoded
    """A scheduler's is its result and its fields, or None where it is to be computed again."""
    random_state: Any = None
    """The generators' states afterwards, if they matter."""


class TapedStep(NamedTuple):
    """Holds the calls of one denoising step, or the shapes of those of several that are alike."""

    calls: tuple[TapedCall, ...]
    repeats: int = 1
    ends_loop: bool = False


class Tape(Struct, kw_only=True):
    """Holds plain tuples, so that it is made of payload values. Replace its lists; never change them in place."""

    buffers: list[Any] = []
    """Each is a model's name and its small saved buffers, which pipelines read: latent statistics, mostly."""
    conditions: list[Any] = []
    """The encoder's calls."""
    steps: list[Any] = []
    is_short: bool = False

    @property
    def steps_taken(self) -> int:
        return sum(step[1] for step in self.steps)

    def with_step(self, step: TapedStep) -> "Tape":
        longer = msgspec.structs.replace(self, steps=[*self.steps, _plain(step)])
        return longer.shortened(first=len(self.steps) - 2) if self.is_short else longer

    def shortened(self, first: int = 0) -> "Tape":
        """The steps before `first` are short already."""
        first = max(first, 0)
        steps = self.steps[:first]
        for index in range(first, len(self.steps)):
            step, from_end = step_of(self.steps[index]), len(self.steps) - 1 - index
            if from_end:
                keeps_state = from_end == 1 or step.ends_loop
                step = step._replace(calls=tuple(_forgotten(call, keeps_state) for call in step.calls))
                if not keeps_state and steps and _are_alike(steps[-1], step):
                    step = step._replace(repeats=step.repeats + steps.pop()[1])
            steps.append(_plain(step))
        return msgspec.structs.replace(self, steps=steps, is_short=True)

    def as_value(self) -> tuple[Any, ...]:
        return msgspec.structs.astuple(self)

    def as_payload(self) -> OmniPayload:
        return OmniPayload(cache={PAYLOAD_KEY: self.as_value()})


def tape_of(payload: OmniPayload) -> Tape:
    if PAYLOAD_KEY not in payload.cache:
        raise PayloadError("there is no tape; this model's encoder, denoiser and decoder must run in that order")
    return Tape(**dict(zip(Tape.__struct_fields__, payload.cache[PAYLOAD_KEY], strict=True)))


def step_of(plain: tuple[Any, ...]) -> TapedStep:
    return TapedStep(tuple(TapedCall(*call) for call in plain[0]), *plain[1:])


def _plain(step: TapedStep) -> tuple[Any, ...]:
    return tuple(map(tuple, step.calls)), step.repeats, step.ends_loop


def _forgotten(call: TapedCall, keeps_state: bool) -> TapedCall:
    if call.label == SCHEDULER:
        return call if keeps_state else TapedCall(SCHEDULER, call.dtype, None)
    return TapedCall(call.label, call.dtype, codec.blank(call.value))


def _are_alike(earlier: tuple[Any, ...], step: TapedStep) -> bool:
    return not earlier[2] and not codec.tensors_in((earlier, step.calls)) and earlier[0] == _plain(step)[0]
