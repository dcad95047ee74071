"""Predicts a time from counts. docs/performance.md says where each rate comes from."""

from dataclasses import dataclass

from scripts.ledger.counting import Work


@dataclass(frozen=True)
class Card:
    teraflops: dict[str, float]
    """What is sustained, by the kinds of `Work.flops`. Convolutions in float32 use TF32, and matrix products do not."""
    terabytes_per_s: float

    def seconds(self, work: Work, is_compiled: bool) -> float:
        arithmetic = sum(flops / self.teraflops[kind] for kind, flops in work.flops.items())
        return (arithmetic + (work.fused_traffic if is_compiled else work.traffic) / self.terabytes_per_s) / 1e12


def _card(attention: float, matrix: float, convolution: float, float32: float, terabytes_per_s: float) -> Card:
    halves = {"attention": attention, "matrix": matrix, "convolution": convolution}
    wholes = {"attention float32": float32, "matrix float32": float32, "convolution float32": convolution / 2}
    return Card(halves | wholes, terabytes_per_s)


CARDS = {
    "H100": _card(attention=600, matrix=680, convolution=500, float32=50, terabytes_per_s=2.7),
    "4090": _card(attention=140, matrix=150, convolution=125, float32=50, terabytes_per_s=0.85),
}
