"""Interleaved rounds, ratios with their spread, and the lines that report them."""

import operator
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import click

OURS = "stagepipe"
_RELATIONS = {"at most": operator.le, "at least": operator.ge, "over": operator.gt}
_LABEL_WIDTH = 54

Samples = Sequence[float]


@dataclass(frozen=True)
class Target:
    relation: Literal["at most", "at least", "over"]
    bound: float

    def holds(self, value: float) -> bool:
        return _RELATIONS[self.relation](value, self.bound)


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """One figure from each in every round."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for name in in_turns(list(contenders), rounds):
        figures[name].append(contenders[name]())
    return figures


def in_turns(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Every other round is backwards, so that none always follows the same other."""
    for number in range(rounds):
        yield from reversed(names) if number % 2 else names


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


class Report:
    """Each figure is the median of the rounds, followed by the lowest and the highest."""

    def __init__(self) -> None:
        self.met: list[str] = []
        self.missed: list[str] = []
        self.skipped: list[str] = []
        self.checkpoint: str | None = None
        """Which rehearsal checkpoint was served, if any."""
        self.entries: list[dict[str, object]] = []
        """Each figure and note as plain data."""
        self._heading = ""

    def heading(self, text: str) -> None:
        self._heading = text
        click.echo(f"  {text}")

    def note(self, text: str) -> None:
        self.entries.append({"heading": self._heading, "note": text})
        click.echo(f"    {text}")

    def skip(self, what: str, reason: str) -> None:
        self.skipped.append(f"{what}: {reason}")
        click.echo(f"  Skipped {what}: {reason}")

    def figures(self, figures: Mapping[str, Samples], unit: str, scale: float = 1) -> None:
        for name, samples in figures.items():
            self.figure(name, [scale * sample for sample in samples], unit)

    def ratio(self, label: str, above: Samples, below: Samples, target: Target | None = None) -> None:
        """Taken within each round, so that a drift in the machine's speed cancels."""
        self.figure(label, [one / other for one, other in zip(above, below, strict=True)], "x", target)

    def figure(self, label: str, samples: Samples, unit: str, target: Target | None = None) -> None:
        median = statistics.median(samples)
        entry = {"heading": self._heading, "label": label, "unit": unit, "median": median, "samples": list(samples)}
        self.entries.append(entry | ({"target": asdict(target), "met": target.holds(median)} if target else {}))
        unit = unit if unit in ("x", "%") else f" {unit}"
        spread = f" ({_number(min(samples))} to {_number(max(samples))})" if len(samples) > 1 else ""
        text = f"{_number(median)}{unit}{spread}"
        if target:
            is_met, rounds_met = target.holds(median), sum(map(target.holds, samples))
            text += f"; target {target.relation} {target.bound:g}{unit}: {'met' if is_met else 'MISSED'}"
            text += f", held in {rounds_met} of {len(samples)} rounds" if 0 < rounds_met < len(samples) else ""
            (self.met if is_met else self.missed).append(f"{self._heading}: {label} {text}")
        click.echo(f"    {label:{_LABEL_WIDTH}} {text}")

    def summary(self) -> None:
        if self.met or self.missed:
            click.echo(f"\n{len(self.met)} of {len(self.met) + len(self.missed)} targets met.")
        for line in [*self.missed, *(f"Skipped {line}" for line in self.skipped)]:
            click.echo(f"  {line}")


def _number(value: float) -> str:
    size = abs(value)
    return f"{value:,.{0 if size >= 1000 else 1 if size >= 100 else 2 if size >= 1 else 3}f}"
