"""A model with no weights that takes every kind of input, and shows in its output what it was given."""

import io

import av
import numpy as np
import torch
from PIL import Image

from stagepipe import InputMode, Media, ModelRules, OmniPayload, Settings
from stagepipe.stages.extra import synthetic
from tests.support.synthetic_stages import SyntheticDenoiser

STAGES = ["synthetic.encoder", "tests.support.editing:EditingDenoiser", "tests.support.editing:EditingDecoder"]
RULES = ModelRules(
    defaults=Settings(size="32x32", num_frames=9, fps=8, num_inference_steps=4),
    tasks=("text-to-video", "image-to-video", "video-to-video", "text-to-image", "image-to-image"),
    side_multiple=8,
    frame_multiple=4,
    modes=(
        InputMode(needs=("video",), may_have=("mask",), defaults=Settings(strength=0.5), keeps_size=True),
        InputMode(),
        InputMode(needs=("image",), may_have=("last_frame",), max_images=3),
        InputMode(needs=("image", "mask"), defaults=Settings(strength=1, num_inference_steps=6), keeps_size=True),
    ),
)


class EditingDenoiser(synthetic.SyntheticDenoiser):
    def rules(self):
        return RULES

    def preview(self, job, state):
        return torch.zeros(4, 4, 3, dtype=torch.uint8)


class SteerableEditingDenoiser(EditingDenoiser, SyntheticDenoiser):
    """It also logs its steps."""


class EditingDecoder(synthetic.SyntheticDecoder):
    """The images lie side by side in the first frame, and a mask or `strength` says how much of an input is noise."""

    def warm_up(self, job):
        self.run(job, OmniPayload(latent=torch.zeros(32, dtype=torch.uint8)))

    def run(self, job, payload):
        request, noise = job.request, super().run(job, payload).media.frames.numpy()

        def pixels(pictures):
            return np.stack([picture.resize((request.width, request.height), Image.NEAREST) for picture in pictures])

        frames = pixels(video) if (video := job.video()) else noise.copy()
        if images := job.images():
            columns = np.arange(request.width)
            frames[0] = pixels(images)[columns * len(images) // request.width, :, columns].swapaxes(0, 1)
        if last_frame := job.last_frame():
            frames[-1] = pixels([last_frame])[0]
        if request.strength:
            share = request.strength * (pixels(masks)[..., None] / 255 if (masks := job.mask_frames()) else 1)
            frames = np.round(frames * (1 - share) + noise * share).astype(np.uint8)
        return OmniPayload(media=Media(frames=torch.from_numpy(frames)))


def png(colour, size=(32, 32), mode="RGB", left_half=None):
    picture = Image.new(mode, size, colour)
    if left_half is not None:
        picture.paste(left_half, (0, 0, size[0] // 2, size[1]))
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def ramp(count, size=(48, 32)):
    """Frame `i` has the level `10 * i` everywhere."""
    return np.stack([np.full((size[1], size[0], 3), 10 * index, np.uint8) for index in range(count)])


def encode_clip(
    frames, fps=12, tone_hz=None, rotation=0, container="mp4", codec="libx264", mirror=False, gap=1, delay=0
):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        video = output.add_stream(codec, fps, {"crf": "8"}, width=frames.shape[2], height=frames.shape[1])
        if rotation or mirror:
            video.set_display_rotation(rotation, mirror)
        if tone_hz:
            audio = output.add_stream("aac", 16000, layout="mono")
            times = np.arange(round(16000 * len(frames) / fps), dtype=np.float32)[None] / 16000
            sound = av.AudioFrame.from_ndarray(0.5 * np.sin(2 * np.pi * tone_hz * times), "fltp", "mono")
            sound.sample_rate, sound.pts = 16000, round(16000 * delay)
            output.mux(audio.encode(sound) + audio.encode(None))
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = gap * index
            output.mux(video.encode(frame))
        output.mux(video.encode(None))
    return file.getvalue()
