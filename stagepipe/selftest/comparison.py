"""Holds a pipeline's result against stock Diffusers', and says when stock cannot do the same."""

import io
import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from stagepipe.config.plan import Plan
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.to_worker import PoolSettings
from stagepipe.selftest.report import Check

MOST_LEVELS = 2
"""Of 255. It holds where all arithmetic is float32."""
LEAST_PSNR_DB = 30.0
"""It holds where any model is in 16 bits, and on a GPU, whose float32 convolutions are TF32."""

_APPROXIMATIONS = ("step_cache", "guidance_interval", "guidance_reuse", "fp8_weights", "fp8_matmul", "vae_tile")
_OTHER_KERNELS = ("attention_backend", "compile")
_UNSET = ("none", "", "[]", "{}", "false", "no", "off")


class StockQuestion(Struct):
    """Asks the child process to run stock Diffusers."""

    pools: list[PoolSettings]
    denoiser: PoolSettings
    request: ResolvedRequest
    image: bytes | None
    should_generate: bool


class StockAnswer(Struct):
    """Says what stock Diffusers made, or why it could not."""

    dtypes: dict[str, str] = {}
    attention: str | None = None
    npy: bytes | None = None
    why_not: str | None = None


class Distance(Struct):
    """Says how far apart two results are."""

    levels: int
    psnr_db: float | None
    """None if the two are equal."""

    def __str__(self) -> str:
        return "equal" if self.psnr_db is None else f"up to {self.levels} of 255 levels off, PSNR {self.psnr_db:.1f} dB"


def distance(ours: np.ndarray, stock: np.ndarray) -> Distance:
    errors = ours.astype(np.float32) - stock
    squared = float(np.square(errors).mean(dtype=np.float64))
    return Distance(int(np.abs(errors).max()), round(10 * math.log10(255**2 / squared), 1) if squared else None)


def why_stock_differs(plan: Plan, request: ResolvedRequest) -> str | None:
    """The reason, if the config asks for other mathematics than stock's."""
    if option := next(_options_set(plan, _APPROXIMATIONS), None):
        return f"{option} approximates, so the result is not meant to equal stock's"
    if plan.config.weights:
        return "`weights` replaces a part of the checkpoint, and stock is given only the checkpoint"
    if request.loras or any(pool.settings.merged_adapters for pool in plan.pools):
        return "every job gets an adapter, and stock is given only the checkpoint"
    if request.sigmas:
        return "the defaults set `sigmas`, which stock's pipeline cannot take as they are"
    return None


def why_rounding_differs(plan: Plan) -> str | None:
    """The reason, if even `numerics: reference` runs other kernels than stock does."""
    if option := next(_options_set(plan, _OTHER_KERNELS), None):
        return f"{option} changes the rounding"
    if any(pool.settings.parallel.ulysses > 1 for pool in plan.pools):
        return "parallel.ulysses changes the rounding"
    names = {f"cuda:{index}": card.name for index, card in enumerate(plan.cards)}
    if len({names.get(pool.settings.device, "cpu") for pool in plan.pools}) > 1:
        return "the stages are on different kinds of device, and stock runs on one"
    return None


def compare(name: str, ours_npy: bytes, stock_npy: bytes, most_levels: int | None) -> Check:
    """Without `most_levels`, the bound is the PSNR's."""
    ours, stock = np.load(io.BytesIO(ours_npy)), np.load(io.BytesIO(stock_npy))
    ours = ours[None] if ours.ndim == 3 else ours
    if ours.shape != stock.shape:
        return Check(name, "failed", f"the result's shape is {ours.shape}, and stock's is {stock.shape}")
    if stock.min() == stock.max():
        return Check(name, "failed", "stock's own result is blank, so the weights or this device are faulty")
    apart = distance(ours, stock)
    if most_levels is None:
        holds, bound = apart.psnr_db is None or apart.psnr_db >= LEAST_PSNR_DB, f"at least {LEAST_PSNR_DB:g} dB"
    else:
        holds, bound = apart.levels <= most_levels, f"within {most_levels} levels" if most_levels else "bit for bit"
    figures = {"levels": apart.levels, "psnr_db": apart.psnr_db}
    return Check(name, "passed" if holds else "failed", f"against stock Diffusers: {apart} (wanted: {bound})", figures)


def _options_set(plan: Plan, names: tuple[str, ...]) -> Iterator[str]:
    """A config's values are still text here. 0 turns a switch off, but is the most that `guidance_reuse` can do."""
    for pool in plan.pools:
        for name in names:
            value = str(pool.settings.options.get(name)).lower()
            if value not in _UNSET and (value != "0" or name == "guidance_reuse"):
                yield f"stages.{pool.name}.options.{name}"
