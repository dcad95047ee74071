"""A model family as someone outside could write it against e1e5589. Its integers are the same on every machine."""

import os
import time
from pathlib import Path

import msgspec
import torch

import stagepipe
from stagepipe.payload.types import Media
from stagepipe.protocol.request import Settings
from stagepipe.protocol.rules import Argument, ModelRules, SizeRule
from stagepipe.stages.base import Job, Stage, StageContext


class Denoiser(Stage):
    class Options(msgspec.Struct):
        stride: int = 3

    class State(msgspec.Struct):
        latent: torch.Tensor

    def __init__(self, context: StageContext):
        super().__init__(context)
        self.stride = context.options.stride

    def rules(self):
        return ModelRules(
            defaults=Settings(width=8, height=8, num_frames=2, fps=2, num_inference_steps=6),
            tasks=("text-to-video", "image-to-video", "text-to-image"),
            trajectory_step=SizeRule(fixed=64),
            arguments={"offset": Argument(0, minimum=0, maximum=9)},
        )

    def output_size(self):
        return SizeRule(fixed=1024)

    def count_steps(self, job: Job):
        return job.request.num_inference_steps

    def start(self, job, payload):
        red = job.reference_image().getpixel((0, 0))[0] if job.request.has_image else 0
        assert job.warm_up or not job.request.has_image or job.image_file.exists()
        return self.State(
            torch.tensor([job.request.seed, len(job.request.prompt), red + job.request.arguments["offset"]])
        )

    def step(self, job, state, index):
        if folder := os.environ.get("STAGEPIPE_TEST_FOLDER"):
            with Path(folder, "steps").open("a") as log:
                log.write(f"denoiser {job.id} {index}\n")
            while Path(folder, f"fault.denoiser.{job.request.seed}.{index}").exists():
                time.sleep(0.01)
        state.latent = (state.latent * self.stride + index) % 251
        if job.trajectory:
            job.trajectory.record("latents", index, state.latent)
        if index == self.count_steps(job) - 1:
            return stagepipe.OmniPayload(latent=state.latent)
        return None


class Decoder(stagepipe.Stage):
    def run(self, job, payload):
        shape = (job.request.num_frames, job.request.height, job.request.width, 3)
        return stagepipe.OmniPayload(media=Media(frames=payload.latent.to(torch.uint8).expand(shape).contiguous()))
