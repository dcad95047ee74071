"""The MP4 writer at 1280x720, which must stay ahead of a decoder on an H100.

The clip is a drifting texture with fresh grain in each frame, which is harder to encode than a generated video.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from scripts.bench.comparing import Target
from scripts.bench.session import Session
from stagepipe.media.writers import Frames, Mp4Writer
from stagepipe.protocol.request import CodecOptions

WIDTH, HEIGHT, FRAMES = 1280, 720, 81
DECODER_FRAMES_PER_S = 50
"""The ledger's prediction for Wan 2.1's decoder at this size."""


def run(session: Session) -> None:
    clip = _clip()
    wall, busy = zip(*(_write(clip) for _ in range(session.rounds_or(5))), strict=True)
    report = session.report
    report.heading(f"Writing {WIDTH}x{HEIGHT}x{FRAMES} with the default settings")
    report.figure(
        "Speed", [FRAMES / each for each in wall], "frames a second", Target("at least", DECODER_FRAMES_PER_S)
    )
    report.figure("CPU time for a frame, on all threads", [1000 * each / FRAMES for each in busy], "ms")


def _clip() -> Frames:
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(16, 240, (HEIGHT // 16, WIDTH // 16, 3), np.uint8))
    scene = np.asarray(coarse.resize((WIDTH + 3 * FRAMES, HEIGHT + FRAMES), Image.Resampling.BILINEAR))
    drifting = np.stack([scene[at : at + HEIGHT, 3 * at : 3 * at + WIDTH] for at in range(FRAMES)])
    return drifting + random.integers(0, 6, (FRAMES, HEIGHT, WIDTH, 1), np.uint8)


def _write(clip: Frames) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        wall, busy = time.perf_counter(), time.process_time()
        writer = Mp4Writer(Path(folder, "clip.mp4"), WIDTH, HEIGHT, 16, CodecOptions())
        for chunk in np.split(clip, range(1, FRAMES, 4)):
            writer.write(chunk)
        writer.finish()
        return time.perf_counter() - wall, time.process_time() - busy
