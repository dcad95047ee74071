"""The lean VAE beside stock Diffusers' own, at the real models' widths with random weights.

On a CPU both get one thread and small frames, and the clock is that thread's CPU time. A GPU decodes whole clips.
"""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch

from scripts.bench.comparing import OURS, Target, interleave
from scripts.bench.session import STOCK, Session
from stagepipe.stages import lean_vae
from tests.support.real_shapes import MODELS

DECODERS = {
    "Wan 2.1": ("wan21_1_3b", (192, 128, 9), (832, 480, 81), 1.3),
    "Wan 2.2": ("wan22_ti2v_5b", (192, 128, 9), (1280, 704, 61), 1.3),
    "Qwen-Image": ("qwen_image", (256, 256, 1), (1024, 1024, 1), 1.6),
}
"""Each has its model, its shapes on a CPU and on a GPU, and the speed that it must reach."""


@torch.inference_mode()
def run(session: Session) -> None:
    torch.set_num_threads(1)
    for name, (model, on_cpu, on_gpu, least) in DECODERS.items():
        width, height, frames = on_gpu if session.on_gpu else on_cpu
        vae = _build(model, "encoder", session.device)
        ratio = vae.spatial_compression_ratio
        latents = torch.randn(1, vae.config.z_dim, (frames + 3) // 4, height // ratio, width // ratio).to(vae.device)
        session.report.heading(f"{name}'s decoder at {width}x{height}x{frames}, in float32")
        levels = 127.5 * _compare(session, vae, partial(_decode, latents), Target("at least", least))
        session.report.figure("Most levels off", [levels], "levels", Target("at most", 2))
    width, height = (832, 480) if session.on_gpu else (48, 32)
    clip = torch.zeros(1, 3, 81, height, width, device=session.device)
    clip[:, :, 0].uniform_(-1, 1)
    session.report.heading(f"Wan 2.1's encoder on an image and 80 blank frames of {width}x{height}, in float32")
    _compare(session, _build("wan21_1_3b", "decoder", session.device), partial(_encode, clip), None)


def _build(model: str, without: str, device: str) -> Any:
    torch.manual_seed(0)
    _, class_name, config = MODELS[model]["vae"]
    vae = getattr(diffusers, class_name)(**config).eval()
    setattr(vae, without, torch.nn.Identity())
    return vae.to(device)


def _decode(latents: torch.Tensor, vae: Any) -> torch.Tensor:
    return vae.decode(latents).sample


def _encode(clip: torch.Tensor, vae: Any) -> torch.Tensor:
    return vae.encode(clip).latent_dist.mode()


def _compare(session: Session, stock: Any, compute: Callable[[Any], torch.Tensor], target: Target | None) -> float:
    """Reports the times, and returns the largest difference between the results."""
    lean_vae.install(lean := copy.deepcopy(stock))
    clock, results = time.perf_counter if session.on_gpu else time.thread_time, {}

    def turn(name: str, vae: Any) -> float:
        began = clock()
        results[name] = compute(vae).cpu()
        return clock() - began

    contenders = {OURS: partial(turn, OURS, lean), STOCK: partial(turn, STOCK, stock)}
    if session.on_gpu:
        interleave(contenders, 1)  # cuDNN makes its plans.
    seconds = interleave(contenders, session.rounds_or(2))
    session.report.figures(seconds, "s")
    session.report.ratio("Speed over stock", seconds[STOCK], seconds[OURS], target)
    return float((results[OURS] - results[STOCK]).abs().max())
