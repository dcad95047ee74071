"""Prints the table of preset by card in docs/memory.md, counted from config files with the real models' shapes."""

import dataclasses
import tempfile
from pathlib import Path

from stagepipe.cli.check import counts_of
from stagepipe.config.devices import planned_cards
from stagepipe.config.fitting import Fit, fit_together
from stagepipe.config.plan import load_plan
from tests.support.real_shapes import MODELS, write_configs

CARDS_GB = (12, 16, 24, 48, 80)
PRESETS = {
    "wan_t2v": "wan21_1_3b",
    "fastwan": "fastwan21_1_3b",
    "wan_i2v": "wan21_i2v_14b",
    "wan_ti2v": "wan22_ti2v_5b",
    "wan22_t2v": "wan22_t2v_a14b",
    "wan22_t2v_experts": "wan22_t2v_a14b",
    "wan22_i2v": "wan22_i2v_a14b",
    "flux": "flux1_schnell",
    "qwen_image": "qwen_image",
    "z_image": "z_image_turbo",
}
LETTERS = {"text encoder": "E", "one expert": "X", "blocks": "B", "hand off": "H"}


def cell(fit: Fit) -> str:
    (card,) = fit.budgets()
    letters = "".join(letter for words, letter in LETTERS.items() if any(words in taken for taken in fit.measures))
    peak = f"{card.peak_bytes(fit.job) / 2**30:.1f}"
    return f"{peak} {letters}".strip() if fit.fits else f"no ({peak})"


def main() -> None:
    print("| Preset | Default shape | " + " | ".join(f"{size} GB" for size in CARDS_GB) + " |")
    print("|---" * (2 + len(CARDS_GB)) + "|")
    for preset, model in PRESETS.items():
        with tempfile.TemporaryDirectory() as folder:
            plan = load_plan(preset, str(write_configs(Path(folder), MODELS[model])), cards=planned_cards(1, None))
            counts = counts_of(plan)
        on_each = [dataclasses.replace(plan, cards=tuple(planned_cards(1, size))) for size in CARDS_GB]
        fits = [fit_together([(planned, counts)])[0] for planned in on_each]
        job = fits[0].job
        shape = f"{job.width}x{job.height}" + (f"x{job.num_frames}" if job.num_frames > 1 else "")
        print(f"| `{preset}` | {shape} | " + " | ".join(map(cell, fits)) + " |", flush=True)


if __name__ == "__main__":
    main()
