"""The ledger counts what can be worked out by hand, and the manual's figures are the ledger's."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional

from scripts.ledger.counting import count
from scripts.ledger.presets import count_job
from scripts.ledger.tables import rows_of

MANUAL = Path(__file__).parents[2] / "docs" / "performance.md"


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def test_products_count_as_arithmetic_and_what_lies_between_them_fuses():
    rows, weight, gain = empty(100, 8), empty(16, 8), empty(16)

    def network():
        wide = functional.silu(functional.linear(rows, weight) * gain)
        return functional.scaled_dot_product_attention(*[wide[None, None]] * 3)

    work, wide_bytes = count(network), 100 * 16 * 2
    assert work.flops == {"matrix": 2 * 100 * 8 * 16, "attention": 4 * 100 * 100 * 16}
    assert (work.traffic, work.fused_traffic) == (4 * wide_bytes + 32, 2 * wide_bytes + 32)


def test_writing_one_half_of_a_buffer_does_not_make_the_other_free_to_read():
    halves = empty(100, 16).chunk(2, dim=1)
    assert count(lambda: [half.mul_(2) for half in halves]).fused_traffic == 2 * 100 * 16 * 2


def test_a_convolution_pays_for_its_bias_and_for_channels_that_are_not_last():
    planes, kernel, size = empty(1, 8, 10, 10), empty(8, 8, 3, 3), 8 * 100 * 2
    last = [tensor.contiguous(memory_format=torch.channels_last) for tensor in (planes, kernel)]
    work = count(lambda: functional.conv2d(*last, empty(8), padding=1))
    assert (work.flops, work.traffic) == ({"convolution": 2 * 800 * 72}, 2 * size)
    assert count(lambda: functional.conv2d(planes, kernel, padding=1)).traffic == 4 * size + 2 * kernel.nbytes


def test_wan_at_480p_stays_within_its_budget():
    _, entries = count_job("fastwan", "fastwan21_1_3b", "fast", roles=("denoiser", "decoder"))
    denoiser, decoder = entries.values()
    assert denoiser.work.traffic / denoiser.units < 125e9
    assert decoder.work.traffic / decoder.units < 6.5e9 and decoder.work.peak < 3.1 * 2**30


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["fastwan", "wan_ti2v", "qwen_image"])
def test_the_manual_has_todays_counts(preset):
    counts, times = rows_of(preset)
    assert {*counts, times} <= set(MANUAL.read_text().splitlines())
