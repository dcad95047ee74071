"""Steps from one noise level to the next.

A solver serves one job, and can be rebuilt from the job's state at any step.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stagepipe.stages.diffusion import internals
from stagepipe.stages.diffusion.internals import SolverMemory
from stagepipe.stages.options.no_waiting import no_waiting

NO_RESPACING: dict[str, object] = {
    "shift_terminal": None,
    "use_karras_sigmas": False,
    "use_exponential_sigmas": False,
    "use_beta_sigmas": False,
}
"""The settings under which a scheduler leaves its sigmas alone once it has shifted them."""


class Solver:
    """Wraps one of Diffusers' flow-matching schedulers. `schedule` holds further arguments of its `set_timesteps`."""

    def __init__(self, scheduler: Any, steps: int, device: torch.device, **schedule: object) -> None:
        with no_waiting(device):
            scheduler.set_timesteps(steps, device=device, **schedule)
        self.scheduler = scheduler
        self.timesteps: torch.Tensor = scheduler.timesteps
        self.sigmas: torch.Tensor = scheduler.sigmas
        """The noise level before each step, and after the last."""
        self._device = device
        self._has_begun = False

    def step(
        self,
        latents: torch.Tensor,
        velocity: torch.Tensor,
        index: int,
        memory: SolverMemory,
        generator: torch.Tensor | None,
    ) -> tuple[torch.Tensor, SolverMemory, torch.Tensor | None]:
        """The latents, the memory and the generator's state after this step. The arguments are left as they are."""
        if not self._has_begun:
            internals.restore_solver(self.scheduler, memory, index)
            self._has_begun = True
        randomness = {}
        if generator is not None and self.scheduler.config.get("stochastic_sampling"):
            randomness["generator"] = generator_at(generator)
        with no_waiting(self._device):
            latents = self.scheduler.step(velocity, self.timesteps[index], latents, **randomness).prev_sample
        if randomness:
            generator = randomness["generator"].get_state()
        return latents, internals.solver_memory(self.scheduler), generator


class Noise:
    """All of a job's noise comes from one generator on the CPU, so that a seed gives the same on every device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator = torch.Generator("cpu").manual_seed(seed)
        self._device = device

    def draw(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        noise = torch.randn(shape, generator=self.generator, dtype=dtype)
        with no_waiting(self._device):
            return noise.to(self._device)


def generator_at(state: torch.Tensor) -> torch.Generator:
    return torch.Generator("cpu").set_state(state.to("cpu", copy=True))


def predict_x0(latents: torch.Tensor, velocity: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
    """The result that the model predicts at this noise level."""
    return latents.float() - sigma * velocity


def linear_sigmas(steps: int) -> np.ndarray[Any, Any]:
    return np.linspace(1.0, 1 / steps, steps)


def fixed_shift(shift: float) -> dict[str, object]:
    """The settings under which a scheduler shifts its sigmas by this much, and does nothing else to them."""
    return {"shift": shift, "flow_shift": shift, "use_dynamic_shifting": False} | NO_RESPACING
