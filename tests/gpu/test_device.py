"""The same checks for a CPU and, where there is one, for a GPU's side streams."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stagepipe.payload import packing
from stagepipe.worker import device


@pytest.fixture(params=["cpu", "pretend", pytest.param("real", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "pretend":
        request.getfixturevalue("pretend")
    return "cpu" if request.param == "cpu" else "cuda:0"


def keep_busy(place):
    """Work that a GPU is still doing when the host has moved on."""
    square = torch.ones((4096, 4096) if place != "cpu" and torch.cuda.is_available() else (8, 8), device=place)
    for _ in range(10):
        square = square @ square / len(square)
    return square


def test_a_copy_is_of_the_values_as_they_were_when_it_began(place):
    latents = keep_busy(place)
    manifest, pieces = packing.lay_out({"latents": latents, "generator": torch.arange(4)})
    buffer = device.host_buffer(manifest.nbytes, pinned=place != "cpu")
    copied = device.start_copy(pieces, buffer)
    latents.zero_()
    copied()
    saved = packing.views(manifest, buffer)
    assert saved["latents"].eq(1).all() and saved["generator"].tolist() == [0, 1, 2, 3]


def test_a_tensor_goes_up_and_comes_down_whole(place):
    original = torch.randn(300, 200).t()
    uploaded = device.upload(original, torch.device(place), copy=True)
    assert uploaded.device == torch.device(place) and uploaded.data_ptr() != original.data_ptr()
    downloaded, copied = device.start_download(uploaded * keep_busy(place)[0, 0])
    copied()
    assert torch.equal(downloaded, original)


def test_a_lap_ends_only_when_the_device_has_done_its_work(place):
    stopwatch = device.Stopwatch(torch.device(place))
    keep_busy(place)
    assert stopwatch.lap_s() > 0
    assert place == "cpu" or torch.cuda.current_stream(place).query()


@pytest.mark.parametrize("kind", ["checkpoint", "frames"])
def test_a_thread_that_waits_for_a_copy_leaves_card_0_alone(pretend, kind):
    device.select(card := torch.device("cuda:1"))
    tensor = torch.ones(4, device=card)
    if kind == "frames":
        _, copied = device.start_download(tensor)
    else:
        copied = device.start_copy(packing.lay_out({"latents": tensor})[1], device.host_buffer(16, pinned=True))
    with ThreadPoolExecutor(1) as writer:
        writer.submit(copied).result()
    assert pretend.streams_waited_for and pretend.contexts == {1}
