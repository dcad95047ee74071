"""The pretend card refuses what a real one refuses. Under `-m gpu`, the same tests hold a real card to these rules."""

import contextlib

import pytest
import torch

from tests.support.rounds import Running
from tests.support.stock import SMALL, Ours

MISTAKES = {
    "add": lambda there, here: there + here,
    "matmul": lambda there, here: here @ there,
    "stack a scalar": lambda there, here: torch.stack([there[0], here[0]]),
    "a view of a result": lambda there, here: (there * 2)[:2] * here[:2],
    "index the host": lambda there, here: here[there.long()],
    "numpy": lambda there, here: there.numpy(),
    "generator": lambda there, here: torch.randn(3, device=there.device, generator=torch.Generator()),
    "pin": lambda there, here: there.pin_memory(),
}
WAITS = {
    "item": lambda there, here: there[0].item(),
    "if": lambda there, here: bool(there.any()),
    "download": lambda there, here: there.cpu(),
    "upload": lambda there, here: here.to(there.device),
    "copy_": lambda there, here: here.copy_(there),
    "tensor": lambda there, here: torch.tensor([1.0], device=there.device),
    "mask": lambda there, here: there[there > 0],
}


@contextlib.contextmanager
def waiting_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mixing_up_devices_is_an_error(gpu, mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"device|pin"):
        MISTAKES[mistake](torch.ones(3, device=gpu), torch.ones(3))


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_is_noticed(gpu, wait):
    there, here = torch.ones(3, device=gpu), torch.ones(3)
    WAITS[wait](there, here)
    with waiting_forbidden(), pytest.raises(RuntimeError, match="synchronizing"):
        WAITS[wait](there, here)


def test_what_cuda_allows_is_allowed(gpu):
    here = torch.ones(3)
    with waiting_forbidden():
        there = here.pin_memory().to(gpu, non_blocking=True) * torch.tensor(2.0)
    assert (there.device, there.is_cuda, here.is_cpu) == (torch.device(gpu), True, True)
    assert there[torch.tensor([0, 1])].cpu().numpy().tolist() == [2, 2]


def test_faults_planted_in_the_denoiser_are_caught(gpu, wan21):
    ours = Ours(wan21, numerics="fast", device=gpu)
    job = Running(ours, **SMALL | {"num_frames": 1})
    job.step()
    layer = ours.stages["denoiser"]._experts["high_noise"].model.blocks[1].ffn.net[2]

    def adds_a_tensor_from_the_host(module, inputs, output):
        return output + torch.zeros(output.shape[-1])

    def looks_for_nan(module, inputs, output):
        assert not output.isnan().any()

    for fault, message in ((adds_a_tensor_from_the_host, "same device"), (looks_for_nan, "synchronizing")):
        with layer.register_forward_hook(fault), waiting_forbidden(), pytest.raises(RuntimeError, match=message):
            job.step()
