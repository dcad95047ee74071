"""Turns a clip's first frame, and maybe its last, to a VAE latent and, for Wan 2.1, CLIP embeddings."""

import torch
from PIL import Image

from stagepipe.errors import StartupError
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages import lean_vae
from stagepipe.stages.base import StageContext
from stagepipe.stages.diffusion.pixels import LatentScale
from stagepipe.stages.loading.components import Component, component_class
from stagepipe.stages.wan import internals
from stagepipe.stages.wan.family import WanFamily


class ImageEncoder:
    """Encodes a job's given frames: the first, or the first and the last."""

    def __init__(self, context: StageContext, family: WanFamily) -> None:
        self._context = context
        self._family = family
        self._is_fast = context.numerics == "fast"
        self._vae_component = Component(context, "vae", torch.float32, dtype=context.options.vae_dtype)
        self._clip_component = Component(context, "image_encoder", torch.float32) if family.clip_shape else None

    def components(self) -> tuple[str, ...]:
        return ("vae", "image_encoder", "image_processor") if self._clip_component else ("vae",)

    def weight_bytes(self) -> int:
        clip_bytes = self._clip_component.weight_bytes() if self._clip_component else 0
        return self._vae_component.weight_bytes(without="decoder") + clip_bytes

    def load(self) -> None:
        self._vae = self._vae_component.load(without="decoder", prepare=lean_vae.install if self._is_fast else None)
        from diffusers.video_processor import VideoProcessor

        self._resizer = VideoProcessor(vae_scale_factor=self._family.spatial_ratio)
        self._scale = LatentScale(self._vae, torch.float32)
        if self._clip_component and not self._context.is_counting:
            self._clip = self._clip_component.load()
            folder = self._context.model.folder / "image_processor"
            try:
                processor = component_class(self._context, "image_processor")
                self._clip_processor = processor.from_pretrained(folder, local_files_only=True)
            except (OSError, ValueError) as error:
                raise StartupError(f"cannot load {folder}: {error}") from None

    def embedding(self, frames: list[Image.Image]) -> torch.Tensor | None:
        if not self._clip_component:
            return None
        inputs = self._clip_processor(images=frames, return_tensors="pt").to(self._context.device)
        penultimate: torch.Tensor = self._clip(**inputs, output_hidden_states=True).hidden_states[-2]
        return penultimate

    def latent(self, frames: list[Image.Image], request: ResolvedRequest) -> torch.Tensor:
        """Of the first frame alone, or of a clip that is grey wherever no frame is given."""
        resized = (self._resizer.preprocess(frame, height=request.height, width=request.width) for frame in frames)
        clip = [pixels.to(self._context.device, self._vae.dtype) for pixels in resized]
        if self._family.image_input == "channels":
            clip[1:1] = [torch.zeros_like(clip[0])] * (request.num_frames - len(frames))
        if not self._is_fast:
            return self._scale.normalised(internals.encode_video(self._vae, torch.stack(clip, dim=2)))
        means, _ = lean_vae.encode(self._vae, clip).chunk(2, dim=1)
        return self._scale.normalised(means)
