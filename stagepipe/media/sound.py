"""Writes sound, as a file of its own or as a clip's AAC track."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from numpy.typing import NDArray

from stagepipe.errors import PayloadError

Samples = NDArray[np.float32]
"""(channels, samples), from -1 to 1."""

_CODECS = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "pcm": ("s16le", "pcm_s16le"),
}
"""By output format: a container and a codec."""
_BITS_PER_S_AND_CHANNEL = 96_000
_MOST_BITS_PER_SAMPLE = 4
_BLOCK_SAMPLES = 2**15
_OPUS_RATE = 48_000
"""Players decode Opus at this rate, whichever it was made at."""


class AudioBuffer:
    """Holds all of a job's sound so far. It is small beside frames, so it is kept whole."""

    def __init__(self) -> None:
        self.rate = self.channels = 0
        self._pieces: list[Samples] = []

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def add(self, samples: Samples, rate: int) -> None:
        if self and (len(samples), rate) != (self.channels, self.rate):
            first = f"{self.channels} at {self.rate} Hz"
            raise PayloadError(f"media.audio: a chunk of {len(samples)} channels at {rate} Hz follows one of {first}")
        self.rate, self.channels = rate, len(samples)
        self._pieces.append(samples)

    def samples(self) -> Samples:
        if len(self._pieces) > 1:
            self._pieces = [np.concatenate(self._pieces, axis=1)]
        return self._pieces[0]


class SoundTrack:
    """Encodes a sound into a container, at its own rate if the codec has that, or else the next above."""

    def __init__(self, container: OutputContainer, sound: AudioBuffer, codec: str = "aac") -> None:
        self._container, self._sound = container, sound
        rates = [_OPUS_RATE] if codec == "libopus" else av.Codec(codec, "w").audio_rates or [sound.rate]
        self.rate = min((rate for rate in rates if rate >= sound.rate), default=max(rates))
        self._layout = "mono" if sound.channels == 1 else "stereo"
        stream = container.add_stream(codec, self.rate)
        assert isinstance(stream, av.AudioStream)
        stream.layout = self._layout
        stream.bit_rate = sound.channels * min(_BITS_PER_S_AND_CHANNEL, _MOST_BITS_PER_SAMPLE * self.rate)
        self._stream = stream
        self._encoded = 0

    def advance(self, seconds: Fraction) -> None:
        """Encode up to this time, or as far as the sound has come."""
        self._encode(self._sound.samples()[:, self._encoded : round(seconds * self._sound.rate)])

    def finish(self, seconds: Fraction) -> None:
        """The track is cut, or filled with silence, to end at this time."""
        self.advance(seconds)
        missing = round(seconds * self._sound.rate) - self._encoded
        self._encode(np.zeros((self._sound.channels, missing), np.float32))
        self._container.mux(self._stream.encode(None))

    def _encode(self, samples: Samples) -> None:
        for start in range(0, samples.shape[1], _BLOCK_SAMPLES):
            block = np.ascontiguousarray(samples[:, start : start + _BLOCK_SAMPLES])
            frame = av.AudioFrame.from_ndarray(block, format="fltp", layout=self._layout)
            frame.sample_rate, frame.time_base = self._sound.rate, Fraction(1, self._sound.rate)
            frame.pts = self._encoded
            self._encoded += frame.samples
            self._container.mux(self._stream.encode(frame))


def write_sound(path: Path, sound: AudioBuffer, output_format: str) -> int:
    """Returns the file's sample rate."""
    if output_format == "npy":
        with path.open("wb") as file:
            np.save(file, sound.samples())
        return sound.rate
    container_format, codec = _CODECS[output_format]
    # Without bitexact, Ogg draws a random serial number.
    with av.open(str(path), "w", format=container_format, options={"fflags": "+bitexact"}) as container:
        track = SoundTrack(container, sound, codec)
        track.finish(Fraction(sound.samples().shape[1], sound.rate))
    return track.rate


def add_track(clip: Path, sound: AudioBuffer, seconds: Fraction) -> int:
    """Returns the track's rate. It is added to the finished MP4, so the bytes do not depend on when the sound came."""
    with av.open(str(clip), format="mp4") as silent:
        clip.unlink()  # It is read on from the open file, and a crash leaves no second one behind.
        with av.open(str(clip), "w", format="mp4", options={"movflags": "+faststart"}) as container:
            video = container.add_stream_from_template(silent.streams.video[0], opaque=True)
            track = SoundTrack(container, sound)
            for packet in silent.demux(video=0):
                if packet.dts is not None:
                    track.advance(packet.dts * packet.time_base)
                    packet.stream = video
                    container.mux(packet)
            track.finish(seconds)
    return track.rate
