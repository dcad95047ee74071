"""Runs a recipe's phases, and saves enough that an interrupted run ends with the same weights."""

import json
import time
from pathlib import Path
from random import Random
from statistics import fmean

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from scripts.train_demo import model
from scripts.train_demo.recipe import Phase, Recipe

STATE_FILE = "training-state.safetensors"
LOG_EVERY_STEPS = 200


class OtherRunError(Exception):
    """The folder holds something that this run must not overwrite."""


class Training:
    def __init__(self, folder: Path, scale: float, seed: int, save_every_s: float = 120) -> None:
        self.folder, self.seed, self.save_every_s = folder, seed, save_every_s
        self.flags = f"--scale {scale} --seed {seed}"
        torch.manual_seed(seed)
        self.recipe = Recipe(model.untrained(), scale, seed)
        self.done = {phase.name: 0 for phase in self.recipe.phases}
        self.earlier_cpu_s = 0.0
        if (folder / STATE_FILE).exists():
            self._restore()
        elif folder.exists() and any(path.name != f"{STATE_FILE}.part" for path in folder.iterdir()):
            raise OtherRunError(f"{folder} is not empty, and holds no training to go on with")
        folder.mkdir(parents=True, exist_ok=True)
        self.saved_at = time.monotonic()

    def run(self) -> None:
        for phase in self.recipe.phases:
            self._run_phase(phase)
        self._save()
        model.export(self.recipe.pipeline, *self.recipe.statistics, self.folder)
        (self.folder / STATE_FILE).unlink()

    def log(self, text: str) -> None:
        print(f"[{self._cpu_s() / 60:5.1f} CPU min] {text}", flush=True)

    def _run_phase(self, phase: Phase) -> None:
        losses, since = [], time.process_time()
        for step in range(self.done[phase.name], phase.steps):
            # Each step has its own seed, so no generator needs saving.
            rng = Random(f"{self.seed} {phase.name} {step}")
            torch.manual_seed(rng.getrandbits(63))
            loss = phase.run(step, rng)
            if phase.optimiser:
                phase.optimiser.descend(loss, step, phase.steps)
            losses.append(loss.item() if phase.optimiser else 0)
            self.done[phase.name] = step + 1
            if len(losses) == LOG_EVERY_STEPS or step + 1 == phase.steps:
                pace = f"{(time.process_time() - since) / len(losses):.3f} CPU s a step"
                quality = f", loss {fmean(losses):.4f}" if phase.optimiser else ""
                self.log(f"{phase.name} {step + 1}/{phase.steps}: {pace}{quality}")
                losses, since = [], time.process_time()
            if time.monotonic() - self.saved_at >= self.save_every_s:
                self._save()

    def _cpu_s(self) -> float:
        return self.earlier_cpu_s + time.process_time()

    def _weights_and_latents(self) -> dict[str, Tensor]:
        tensors = {"latents": self.recipe.latents}
        for name in ("vae", "transformer", "text_encoder"):
            tensors |= getattr(self.recipe.pipeline, name).named_parameters(prefix=name)
        return tensors

    def _save(self) -> None:
        tensors = self._weights_and_latents()
        for phase in self.recipe.phases:
            if phase.optimiser:
                tensors |= {f"{phase.name}/{key}": value for key, value in phase.optimiser.state().items()}
        partial = self.folder / f"{STATE_FILE}.part"
        save_file(tensors, partial, {"flags": self.flags, "done": json.dumps(self.done), "cpu_s": str(self._cpu_s())})
        partial.replace(self.folder / STATE_FILE)
        self.saved_at = time.monotonic()

    def _restore(self) -> None:
        with safe_open(self.folder / STATE_FILE, "pt") as file:
            notes, names = file.metadata(), file.keys()
            if notes["flags"] != self.flags:
                raise OtherRunError(f"{self.folder} holds a training that was started with {notes['flags']}")
            saved = {name: file.get_tensor(name).clone() for name in names}
        for name, tensor in self._weights_and_latents().items():
            tensor.detach().copy_(saved[name])
        for phase in self.recipe.phases:
            if phase.optimiser:
                prefix = f"{phase.name}/"
                phase.optimiser.restore({n.removeprefix(prefix): saved[n] for n in names if n.startswith(prefix)})
        self.done, self.earlier_cpu_s = json.loads(notes["done"]), float(notes["cpu_s"])
        self.log(f"going on from {self.done}")
