"""Every test that wants a card is in this folder, which needs pytest and nothing else of the dev extra.

A test that is marked `gpu` needs a real card. One that uses the fixture `gpu` runs twice: on a real card, under that
mark, and on a pretend one, without it.
"""

import pytest
import torch

from stagepipe.worker import device
from tests.support.pretend_gpu import PretendGpus


@pytest.fixture
def pretend(monkeypatch):
    """Two pretend cards, for a test of what cannot be seen or planted on a real one."""
    if torch.cuda.is_available():
        pytest.skip("there is a real card, which libraries would find")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    device._side_stream.cache_clear()
    with PretendGpus().installed() as gpus:
        yield gpus


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """The name of a card."""
    if request.param == "pretend":
        request.getfixturevalue("pretend")
    return "cuda:0"
