"""Checks an uploaded clip in a child process, so that a bad one cannot crash, stall or bloat the front process."""

import io
import os
import signal
import subprocess
import sys

import av
import msgspec
from msgspec import Struct
from PIL import Image

from stagepipe.errors import RequestError, UnavailableError
from stagepipe.media.clips import ClipReader, clip_format
from stagepipe.protocol.inputs import MediaFacts
from stagepipe.protocol.request import Limits

TIME_LIMIT_S = 30
_LOWEST_RATE = 1000


class ProbedClip(Struct, frozen=True):
    """Holds what the child process found in a clip."""

    facts: MediaFacts
    last_frame: bytes
    """A PNG, if it was asked for."""


def probe_clip(data: bytes, limits: Limits, param: str, wants_last_frame: bool = False) -> ProbedClip:
    """It blocks until every frame has been decoded once, so a worker will not meet one that is damaged."""
    if clip_format(data) is None:
        raise _refusal(param, "is not an MP4, MOV, WebM, Matroska, AVI, GIF or .npy clip")
    numbers = (limits.max_video_pixels, limits.max_video_frames, int(wants_last_frame))
    command = [sys.executable, "-P", "-m", __name__, *map(str, numbers)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OMP_NUM_THREADS": "1"}
    try:
        done = subprocess.run(
            command,
            input=data,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            timeout=TIME_LIMIT_S,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise _refusal(param, f"the clip takes more than {TIME_LIMIT_S} s to decode; send a smaller one") from None
    except OSError as error:
        raise UnavailableError(f"no process could be started to check the clip: {error.strerror}") from None
    if done.returncode:
        raise _refusal(param, f"the clip is damaged: its decoder ended with status {done.returncode}")
    found: ProbedClip | str = msgspec.msgpack.decode(done.stdout, type=ProbedClip | str)
    if isinstance(found, str):
        raise _refusal(param, found)
    return found


def _examine(clip: ClipReader, max_pixels: int, max_frames: int, wants_last_frame: bool) -> ProbedClip | str:
    """Text says why the clip is refused."""
    too_large = f"is too large; the limit is {max_pixels} pixels a frame (limits.max_video_pixels)"
    width, height = clip.stored_size()
    if width * height > max_pixels:
        return f"a clip of {width}x{height} {too_large}"
    count, last = 0, None
    for count, last in enumerate(clip.frames(), 1):
        height, width = last.shape[:2]
        if width * height > max_pixels:
            return f"a clip of {width}x{height} {too_large}"
        if count > max_frames:
            return f"the clip has more than {max_frames} frames (limits.max_video_frames)"
    if last is None:
        return "the clip has no frames"
    picture = io.BytesIO()
    if wants_last_frame:
        Image.fromarray(last).save(picture, "PNG", compress_level=1)
        if sound_format := clip.sound_format():  # An extension keeps the sound, so that must be whole too.
            if sound_format[0] < _LOWEST_RATE:
                return f"the clip's sound has a sample rate below {_LOWEST_RATE} Hz"
            for _ in clip.sound_pieces(*sound_format):
                pass
    return ProbedClip(MediaFacts(width, height, count, clip.fps(), clip.has_sound()), picture.getvalue())


def _refusal(param: str, problem: str) -> RequestError:
    return RequestError(f"{param}: {problem}", param=param, code="invalid_video")


def _main() -> None:
    signal.alarm(TIME_LIMIT_S + 1)  # The parent may be killed before it can end this process.
    max_pixels, max_frames, wants_last_frame = map(int, sys.argv[1:])
    try:
        clip = ClipReader(sys.stdin.buffer.read(), max_pixels)
        found = _examine(clip, max_pixels, max_frames, bool(wants_last_frame))
    except (av.FFmpegError, ValueError, EOFError, OSError, OverflowError) as error:
        found = f"the clip is truncated, damaged or too large to decode ({getattr(error, 'strerror', None) or error})"
    sys.stdout.buffer.write(msgspec.msgpack.encode(found))


if __name__ == "__main__":
    _main()
