"""LTX-2 steers its prediction of the result away from up to three weaker ones, by other amounts for video and sound."""

from dataclasses import dataclass

import torch

from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.rules import Argument

SCALES = {
    "stg_scale": Argument(1.0, minimum=0, maximum=1000),
    "modality_scale": Argument(3.0, minimum=0, maximum=1000),
    "guidance_rescale": Argument(0.7, minimum=0, maximum=1),
    "audio_guidance_scale": Argument(7.0, minimum=0, maximum=1000),
    "audio_stg_scale": Argument(1.0, minimum=0, maximum=1000),
    "audio_modality_scale": Argument(3.0, minimum=0, maximum=1000),
    "audio_guidance_rescale": Argument(0.7, minimum=0, maximum=1),
}


@dataclass(frozen=True)
class Guidance:
    """Holds the weights of one stream's guidance."""

    weights: dict[str, float]
    """By weaker pass: on the `negative` prompt, with one block `perturbed`, or with video and sound `isolated`."""
    rescale: float

    def guided(self, x0: dict[str, torch.Tensor]) -> torch.Tensor:
        """`x0` holds what each pass predicts, the ordinary one under `plain`."""
        plain = guided = x0["plain"]
        for name, weight in self.weights.items():
            if name in x0:
                guided = guided + weight * (plain - x0[name])
        if not self.rescale:
            return guided
        contrast = plain.std(dim=[1, 2], keepdim=True) / guided.std(dim=[1, 2], keepdim=True)
        return self.rescale * (guided * contrast) + (1 - self.rescale) * guided


def guidance_of(request: ResolvedRequest) -> dict[str, Guidance]:
    """By stream. As in Diffusers, a scale of 0 for the sound means the video's."""
    scales = {name: float(request.arguments[name]) for name in SCALES} | {"guidance_scale": request.guidance_scale or 0}

    def with_prefix(prefix: str) -> Guidance:
        names = "guidance_scale", "stg_scale", "modality_scale", "guidance_rescale"
        text, block, modality, rescale = (scales[prefix + name] or scales[name] for name in names)
        return Guidance({"negative": text - 1, "perturbed": block, "isolated": modality - 1}, rescale)

    return {"video": with_prefix(""), "audio": with_prefix("audio_")}


def needs_pass(request: ResolvedRequest, name: str) -> bool:
    return any(guidance.weights[name] > 0 for guidance in guidance_of(request).values())
