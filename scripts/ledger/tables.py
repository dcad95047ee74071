"""Lays the ledger out as Markdown."""

from scripts.fit_table import PRESETS
from scripts.ledger.cards import CARDS
from scripts.ledger.presets import Entry, count_job

COUNTS_HEAD = "| Preset | Stage | TFLOP | Traffic, GB | Ours compiled, GB | Peak, GiB |\n|---|---|---|---|---|---|"
TIMES_HEAD = "| Preset | Job | H100: denoiser | decoder | all | Speed | 4090: all | Speed |\n" + "|---" * 8 + "|"
_UNITS = {"encoder": "", "denoiser": ", a pass", "decoder": ", a frame"}


def rows_of(preset: str) -> tuple[list[str], str]:
    """Its rows of counts, and its row of times."""
    (request, stock), (_, ours) = (count_job(preset, PRESETS[preset], numerics) for numerics in ("reference", "fast"))
    counts = [_row(f"`{preset}`", role + _UNITS[role], *_counts(stock[role], ours[role])) for role in ours]
    shape = f"{request.width}x{request.height}" + (f"x{request.num_frames}" if request.num_frames > 1 else "")
    cells = [
        _pair(stock[role].seconds(CARDS["H100"]), ours[role].seconds(CARDS["H100"])) for role in ("denoiser", "decoder")
    ]
    for card in CARDS.values():
        before, after = (sum(entry.seconds(card) for entry in side.values()) for side in (stock, ours))
        cells += [_pair(before, after), f"{before / after:.2f}x"]
    return counts, _row(f"`{preset}`", f"{shape}, {ours['denoiser'].units} passes", *cells)


def _counts(stock: Entry, ours: Entry) -> list[str]:
    return [
        _pair(*(entry.work.flops.total() / entry.units / 1e12 for entry in (stock, ours))),
        _pair(*(entry.work.traffic / entry.units / 1e9 for entry in (stock, ours))),
        _number(ours.work.fused_traffic / ours.units / 1e9) if ours.is_compiled else "",
        _pair(*(entry.work.peak / 2**30 for entry in (stock, ours))),
    ]


def _pair(stock: float, ours: float) -> str:
    return f"{_number(stock)} → {_number(ours)}"


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _row(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"
