"""Puts the clip that a job extends before the frames and the sound that the job makes."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from PIL import Image

from stagepipe.media.clips import ClipReader
from stagepipe.media.sound import AudioBuffer, Samples
from stagepipe.media.uploads import crop_to_aspect
from stagepipe.media.writers import Frames
from stagepipe.protocol.request import ResolvedRequest


class ClipJoiner:
    """Joins a source clip and its extension. The model's first frame repeats the source's last, and is left out."""

    def __init__(self, source: bytes, request: ResolvedRequest) -> None:
        self._source = ClipReader(source)
        self._count, self._fps = request.source_frames, request.fps
        self._has_frames = False
        self._samples_to_skip: int | None = None

    def joined_frames(self, frames: Frames, sound: AudioBuffer) -> Iterator[Frames]:
        """What to write for the model's next chunk. Before the first, the source's sound goes into `sound`."""
        if not self._has_frames:
            self._has_frames = True
            if not sound and (own_format := self._source.sound_format()):
                sound.add(self._source_sound(*own_format), own_format[0])
            yield from self._source_frames(frames.shape[2], frames.shape[1])
            frames = frames[1:]
        if len(frames):
            yield frames

    def joined_sound(self, sound: AudioBuffer, samples: Samples, rate: int) -> AudioBuffer:
        """Adds the model's next samples, and returns the buffer that now holds the whole sound."""
        if self._samples_to_skip is None:
            self._samples_to_skip = round(rate / self._fps)
            # A live copy that has begun with the source's own sample rate keeps the buffer that it has.
            sound = AudioBuffer() if sound else sound
            sound.add(self._source_sound(rate, len(samples)), rate)
        skipped = min(self._samples_to_skip, samples.shape[1])
        self._samples_to_skip -= skipped
        sound.add(samples[:, skipped:], rate)
        return sound

    def _source_sound(self, rate: int, channels: int) -> Samples:
        return self._source.sound(rate, channels, Fraction(self._count, self._fps))

    def _source_frames(self, width: int, height: int) -> Iterator[Frames]:
        """They are cropped as the model's reference image is, so that nothing jumps at the join."""
        for pixels in self._source.frames():
            if pixels.shape[:2] != (height, width):
                cropped = crop_to_aspect(Image.fromarray(pixels), width, height)
                pixels = np.asarray(cropped.resize((width, height), Image.Resampling.LANCZOS))
            yield pixels[None]
