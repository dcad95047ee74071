"""`stagepipe generate demo` from a cold start beside a stock Diffusers script, and the return of a killed worker."""

import resource
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from scripts.bench.comparing import OURS, Target, in_turns, timed
from scripts.bench.session import Session
from stagepipe.config.presets import DEMO_MODEL
from tests.support.server import STAGEPIPE, Server, wait_for

PROMPT = "a red circle moving left"
STOCK = "stock Diffusers"
STOCK_SCRIPT = """
import json, sys
from pathlib import Path

import av, torch
from diffusers import WanPipeline

model, prompt, output = sys.argv[1:]
own = json.loads(Path(model, "stagepipe.json").read_text())
width, height = map(int, own["size"].split("x"))
fields = {name: own[name] for name in ("num_frames", "num_inference_steps", "guidance_scale")}
pipeline = WanPipeline.from_pretrained(model)
frames = pipeline(prompt, width=width, height=height, generator=torch.Generator().manual_seed(1), **fields).frames[0]
with av.open(output, "w") as file:
    stream = file.add_stream("libx264", 16, width=width, height=height)
    for frame in frames:
        file.mux(stream.encode(av.VideoFrame.from_ndarray((frame * 255).round().astype("uint8"))))
    file.mux(stream.encode())
"""


def children_cpu_s() -> float:
    """It includes every descendant that was waited for, and so the workers and their fork server."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def replacement_s(server: Server) -> float:
    def kill_and_wait() -> None:
        server.kill_worker("denoiser")
        wait_for(lambda: [worker["state"] for worker in server.workers("denoiser")] == ["ready"])

    server.generate()  # A worker that has finished a job is replaced with no back-off.
    return timed(kill_and_wait)


def run(session: Session) -> None:
    rounds, wall, cpu = session.rounds_or(5), defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        output = str(Path(folder, "out.mp4"))
        commands = {
            OURS: [*STAGEPIPE, "generate", "demo", PROMPT, "--seed", "1", "-o", output],
            STOCK: [sys.executable, "-c", STOCK_SCRIPT, str(DEMO_MODEL), PROMPT, output],
        }
        for name in in_turns(list(commands), rounds):
            before = children_cpu_s()
            wall[name].append(timed(lambda name=name: subprocess.run(commands[name], check=True, capture_output=True)))
            cpu[name].append(children_cpu_s() - before)
    for heading, figures, most in (("Wall time", wall, 1.1), ("CPU time", cpu, 1.3)):
        session.report.heading(f"{heading}, from a cold start to the file")
        session.report.figures(figures, "s")
        session.report.ratio("ours / stock", figures[OURS], figures[STOCK], Target("at most", most))
    with session.server("demo") as server:
        replaced = [replacement_s(server) for _ in range(rounds)]
    session.report.heading("From killing the denoiser until its replacement is ready")
    session.report.figures({OURS: replaced}, "s")
    session.report.ratio("that / the stock script", replaced, wall[STOCK], Target("at most", 0.25))
