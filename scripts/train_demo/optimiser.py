"""Muon on the hidden matrices and AdamW on the rest, with clipping and linear decay."""

from collections import defaultdict

import torch
from torch import Tensor, nn

MUON_RATE, MOMENTUM = 0.01, 0.95
WARM_UP_STEPS = 50


class Optimiser:
    def __init__(self, modules: list[nn.Module], adam_rate: float) -> None:
        named = [pair for module in modules for pair in module.named_parameters()]
        self.parameters = [parameter for _, parameter in named]
        self.muon = Muon([parameter for name, parameter in named if _is_hidden(name, parameter)], {"lr": MUON_RATE})
        others = [parameter for name, parameter in named if not _is_hidden(name, parameter)]
        self.adam = torch.optim.AdamW(others, adam_rate, betas=(0.9, 0.99), weight_decay=0, fused=True)

    def descend(self, loss: Tensor, step: int, steps: int) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, 1, error_if_nonfinite=True, foreach=True)
        for part in (self.muon, self.adam):
            part.param_groups[0]["lr"] = part.defaults["lr"] * min((step + 1) / WARM_UP_STEPS, 1) * (1 - step / steps)
            part.step()
            part.zero_grad()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{index}.{name}": value
            for index, parameter in enumerate(self.parameters)
            for part in (self.muon, self.adam)
            for name, value in part.state.get(parameter, {}).items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for key, value in state.items():
            index, name = key.split(".")
            part = self.muon if name == "momentum" else self.adam
            part.state[self.parameters[int(index)]][name] = value


class Muon(torch.optim.Optimizer):
    """torch.optim.Muon takes no convolutions, and works in bf16, which is very slow on a CPU that lacks it."""

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                momentum.lerp_(parameter.grad, 1 - MOMENTUM)
                direction = parameter.grad.lerp(momentum, MOMENTUM).flatten(1)
                by_shape[direction.shape].append((parameter, direction))
        for (rows, columns), pairs in by_shape.items():
            parameters, directions = zip(*pairs, strict=True)
            for parameter, update in zip(parameters, _orthogonalise(torch.stack(directions)), strict=True):
                parameter.sub_(update.reshape_as(parameter), alpha=group["lr"] * max(1, rows / columns) ** 0.5)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations, which bring every singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def _is_hidden(name: str, parameter: Tensor) -> bool:
    in_a_block = "blocks." in name or "mid_block." in name
    return in_a_block and name.endswith("weight") and parameter.ndim > 1
