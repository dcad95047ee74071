"""Writes the last stage's output to a file on another thread, while the next chunk is being computed."""

import contextlib
import errno
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, wait
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace

from stagepipe.errors import PayloadError, StorageError
from stagepipe.media.extension import ClipJoiner
from stagepipe.media.fragments import LiveCopy
from stagepipe.media.sound import AudioBuffer, Samples, write_sound
from stagepipe.media.writers import ClipWriter, open_writer
from stagepipe.payload.flat import Flat
from stagepipe.payload.types import MOST_ACTION_VALUES
from stagepipe.protocol.files import FileLayout, with_folder
from stagepipe.protocol.jobs import Action, FileInfo, TokenCounts
from stagepipe.stages.base import Job
from stagepipe.worker import device

_CHUNKS_AHEAD = 2
_SAMPLE_RATES = range(1000, 384_001)
_STORAGE_ERRORS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EROFS,
    errno.EACCES,
    errno.EPERM,
    errno.EIO,
    errno.ENOENT,
)


class OutputFile:
    """Writes one attempt's result. `thread` must run its calls one at a time, in order."""

    def __init__(
        self,
        layout: FileLayout,
        attempt: int,
        job: Job,
        thread: Executor,
        on_fragment: Callable[[int], None] | None = None,
    ) -> None:
        self._path = partial(layout.output, attempt)
        self._job = job
        self._request = job.request
        self._joiner: ClipJoiner | None = None
        self._trajectory = job.trajectory
        self._sound = AudioBuffer()
        self._action: Action | None = None
        self._revised_prompt: str | None = None
        self._tokens: TokenCounts | None = None
        self._live = LiveCopy(self._path("stream"), on_fragment, self._sound) if on_fragment else None
        self._thread = thread
        self._writer: ClipWriter | None = None
        self._writes: deque[Future[None]] = deque()

    def put(self, output: Flat) -> None:
        while len(self._writes) >= _CHUNKS_AHEAD:
            self._writes.popleft().result()
        self._revised_prompt = output.get("revised_prompt")
        if self._request.modality == "text":
            names = [name for name in TokenCounts.__struct_fields__ if f"tokens.{name}" in output]
            self._tokens = TokenCounts(**{name: output[f"tokens.{name}"] for name in names})
            return
        if self._request.source_frames and self._joiner is None:
            # A remote worker has its copy of the file only while the task computes.
            self._joiner = ClipJoiner(self._job.inputs["extend"].read_bytes(), self._request)
        if (action := output.get("action")) is not None:
            self._action = _as_plain_data(action)
        if (audio := output.get("media.audio")) is not None:
            self._put_sound(audio, output.get("media.sample_rate"))
        if (frames := output.get("media.frames")) is not None and self._request.modality != "audio":
            self._put_frames(frames, output.get("media.fps") or self._request.fps)

    def finish(self) -> FileInfo:
        while self._writes:
            self._writes.popleft().result()
        with _storage_errors():
            with_folder(self._path())
            file_info = replace(self._finish_media(), action=self._action, revised_prompt=self._revised_prompt)
            if self._trajectory is None:
                return file_info
            return replace(file_info, trajectory_bytes=self._trajectory.write_to(self._path("trajectory")))

    def discard(self) -> None:
        wait(self._writes)
        if self._writer:
            self._writer.discard()
        with contextlib.suppress(OSError):
            self._path().unlink()

    def _put_frames(self, frames: torch.Tensor, fps: int) -> None:
        check_frames(frames)
        if frames.numel():
            self._writes.append(self._thread.submit(self._write, *device.start_download(frames), fps))

    def _put_sound(self, audio: torch.Tensor, rate: int | None) -> None:
        check_sound(audio)
        if rate is None or rate not in _SAMPLE_RATES:
            raise PayloadError(f"media.sample_rate: expected {_SAMPLE_RATES[0]} to {_SAMPLE_RATES[-1]} Hz, got {rate}")
        if audio.numel():
            samples = np.ascontiguousarray(audio.clamp(-1, 1).cpu())  # A copy, so it outlives the chunk's slot.
            self._writes.append(self._thread.submit(self._add_sound, samples, rate))

    def _add_sound(self, samples: Samples, rate: int) -> None:
        if self._joiner:
            self._sound = self._joiner.joined_sound(self._sound, samples, rate)
        else:
            self._sound.add(samples, rate)

    def _finish_media(self) -> FileInfo:
        if self._writer:
            return self._writer.finish(self._sound)
        if self._tokens is not None:
            if self._revised_prompt is None:
                raise PayloadError("the stage that offers enhance_prompt made no revised_prompt")
            return FileInfo(nbytes=self._path().write_bytes(self._revised_prompt.encode()), tokens=self._tokens)
        is_sound = self._request.modality == "audio"
        if not (is_sound and self._sound):
            key = "media.audio" if is_sound else "media.frames"
            raise PayloadError(f"the last stage made no {key}; a pipeline must end in a decoder")
        rate = write_sound(self._path(), self._sound, self._request.output_format)
        return FileInfo(nbytes=self._path().stat().st_size, sample_rate=rate, channels=self._sound.channels)

    def _write(self, on_host: torch.Tensor, copied: device.Wait, fps: int) -> None:
        copied()
        frames = on_host.numpy()
        with _storage_errors():
            if self._writer is None:
                self._writer = open_writer(
                    with_folder(self._path()), self._request, frames.shape[2], frames.shape[1], fps, self._live
                )
            for chunk in self._joiner.joined_frames(frames, self._sound) if self._joiner else (frames,):
                self._writer.write(chunk)


def _as_plain_data(action: torch.Tensor) -> Action:
    if not 0 < action.numel() <= MOST_ACTION_VALUES or not action.ndim or action.is_complex():
        raise _misshapen("action", f"an array of 1 to {MOST_ACTION_VALUES} real values", action)
    return Action(action.tolist(), tuple(action.shape), str(action.dtype).removeprefix("torch."))


def check_frames(frames: torch.Tensor) -> None:
    if frames.dtype != torch.uint8 or frames.ndim != 4 or frames.shape[3] != 3:
        raise _misshapen("media.frames", "uint8 of shape (frames, height, width, 3)", frames)


def check_sound(audio: torch.Tensor) -> None:
    if audio.dtype != torch.float32 or audio.ndim != 2 or len(audio) not in (1, 2):
        raise _misshapen("media.audio", "float32 of shape (1 or 2 channels, samples)", audio)


def _misshapen(key: str, expected: str, tensor: torch.Tensor) -> PayloadError:
    return PayloadError(f"{key}: expected {expected}, got {tensor.dtype} of shape {tuple(tensor.shape)}")


@contextlib.contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _STORAGE_ERRORS:
            raise
        raise StorageError(f"cannot write the result: {error.strerror}") from None
