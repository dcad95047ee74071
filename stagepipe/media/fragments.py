"""Writes a copy of a clip as fragmented MP4, which can be played while it is still being written."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import av
from av.container import OutputContainer

from stagepipe.media.sound import AudioBuffer, SoundTrack

# A fragment for each frame. The flag frag_every_frame would do too, but beside a sound track it garbles their times.
_OPTIONS = {"movflags": "empty_moov+default_base_moof+skip_trailer", "frag_duration": "1", "flush_packets": "1"}
_LARGEST_CHUNK_BYTES = 256 * 1024
"""Give or take a frame. A chunk is what the front process holds for each listener."""


class LiveCopy:
    """Muxes the encoder's packets again, as fragments.

    Its header lists its tracks, so it has sound only if some has come by the first frame.
    """

    def __init__(self, path: Path, on_fragment: Callable[[int], None], sound: AudioBuffer) -> None:
        self._sound = sound
        self._track: SoundTrack | None = None
        self._path = path
        self._on_fragment = on_fragment
        self._container: OutputContainer | None = None
        self._reported = 0

    def add(self, stream: av.VideoStream, packet: "av.Packet[av.VideoStream]") -> None:
        if self._container is None:
            stream.container.start_encoding()  # type: ignore[attr-defined]
            self._container = av.open(str(self._path), "w", format="mp4", options=_OPTIONS)
            self._container.add_stream_from_template(stream, opaque=True)
            self._track = SoundTrack(self._container, self._sound) if self._sound else None
            self._container.start_encoding()
            self._reported = self._path.stat().st_size  # The header goes out with the first frames.
        copy = av.Packet(bytes(packet))
        copy.pts, copy.dts, copy.duration = packet.pts, packet.dts, 1
        copy.time_base, copy.is_keyframe = packet.time_base, packet.is_keyframe
        copy.stream = self._container.streams.video[0]
        if self._track:
            self._track.advance(((packet.pts or 0) + 1) * packet.time_base)
        self._container.mux(copy)
        self.report(_LARGEST_CHUNK_BYTES)

    def end_sound(self, seconds: Fraction) -> None:
        if self._track:
            self._track.finish(seconds)

    def report(self, at_least: int = 1) -> None:
        """The muxer writes a frame's fragment when the next frame comes, so this is one frame behind until closed."""
        if self._container and (size := self._path.stat().st_size) >= self._reported + at_least:
            self._reported = size
            self._on_fragment(size)

    def close(self) -> None:
        if self._container:
            self._container.close()
