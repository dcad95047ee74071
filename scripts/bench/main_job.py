"""What a new user does: launch the unedited `wan_t2v` config, and get a video through the `openai` SDK."""

import os
import shlex
import time
import warnings
from pathlib import Path

import numpy as np

from scripts.bench import card_memory
from scripts.bench.full_size_checkpoint import PROMPT
from scripts.bench.peers.stock import Request
from scripts.bench.session import STAGES, Session, peak_mb, serving
from tests.support.clips import decode_mp4

CONFIG = "stage_configs/wan_t2v.yaml"
DEFAULT_SHAPE = {"size": "832x480", "num_frames": 81}
ON_CPU = {"size": "96x64", "num_frames": 5, "num_inference_steps": 2}
"""Small enough for a CPU that has to emulate bf16."""


def run(session: Session, folder: Path, changes: Request, output: Path | None) -> None:
    """On a GPU the request is only a prompt and a seed, so it gets the model's own size, length and steps."""
    from openai import OpenAI  # The comparisons run without it.

    report, fields = session.report, {"seed": 1, **({} if session.on_gpu else ON_CPU), **changes}
    flags = ["--model", str(folder)]
    shown = [part for setting in session.settings for part in ("--set", setting)]
    report.heading(shlex.join(["stagepipe", "launch", CONFIG, *flags, *shown]))
    visible = {"CUDA_VISIBLE_DEVICES": card_memory.card_of(session.device).uuid if session.on_gpu else ""}
    began = time.perf_counter()
    with (
        card_memory.watching(session.device) as card_mb,
        serving(CONFIG, session.settings, flags, visible) as server,
        OpenAI(base_url=f"{server.url}/v1", api_key=os.environ.get("STAGEPIPE_API_KEY", "any")) as client,
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),  # The SDK's video methods are marked so.
    ):
        report.figure("healthy after", [time.perf_counter() - began], "s")
        began = time.perf_counter()
        video = client.videos.create_and_poll(prompt=PROMPT, extra_body=fields, poll_interval_ms=200)
        assert video.status == "completed", f"the job failed: {video.error}\n{server.log[-4000:]}"
        mp4 = client.videos.download_content(video.id).read()
        report.figure("from the request to the file", [time.perf_counter() - began], "s")
        report.figures({stage: [server.metric("stage_duration_seconds_sum", stage=stage)] for stage in STAGES}, "s")
        report.figures({f"{stage}'s peak": [peak_mb(server, stage)] for stage in STAGES}, "MiB")
        assert not server.metric("worker_restarts_total"), f"a worker was started again:\n{server.log[-4000:]}"
    if card_mb:
        report.figure("the card's peak, by the driver", [max(card_mb) - card_mb[0]], "MiB")
    if output:
        output.write_bytes(mp4)
    report.note(check_playable(mp4, {**DEFAULT_SHAPE, **fields}))


def check_playable(mp4: bytes, request: Request) -> str:
    """Decodes every frame, and says what the file holds."""
    frames, fps = decode_mp4(mp4)
    count, height, width, _ = frames.shape
    found = {"size": f"{width}x{height}", "num_frames": count}
    assert found == {key: request[key] for key in found}, f"asked for {request}, but the MP4 has {found}"
    assert np.ptp(frames, axis=(1, 2)).max(axis=1).all(), "a frame is blank"
    assert count == 1 or (frames[0] != frames[-1]).any(), "the clip does not move"
    return f"The MP4 plays: {width}x{height}, {count} frames at {float(fps):g} fps, {len(mp4):,} bytes."
