import json
import signal
import subprocess
import sys
from functools import partial

import pytest
import uvloop
from aiohttp import test_utils, web
from PIL import Image

from stagepipe.cli.load_generator import LoadGenerator
from stagepipe.errors import StagepipeError
from stagepipe.planner.summary import summarise
from stagepipe.planner.workload import JobShape, Workload
from tests.cli.test_cli import invoke
from tests.support.server import ROOT, STAGEPIPE, free_port, wait_for

SHAPES = ("steps=2,size=64x48,frames=3,weight=3", "steps=5")
SHAPE_FLAGS = [part for shape in SHAPES for part in ("--shape", shape)]


def bench(server, *flags):
    return invoke("bench", "--url", server.url, *flags)


def steps_run(server, stage="denoiser"):
    return sum(worker["steps_run"] for worker in server.workers(stage))


def test_an_open_loop_sends_the_seeds_arrivals(synthetic):
    arrivals = Workload(jobs=12, rate=50, seed=3, shapes=tuple(map(JobShape.parse, SHAPES))).arrivals()
    before = steps_run(synthetic)
    figures = json.loads(bench(synthetic, "--rate", 50, "--jobs", 12, "--seed", 3, *SHAPE_FLAGS, "--json").stdout)
    assert (figures["completed"], figures["errors"]) == (12, {})
    assert steps_run(synthetic) - before == sum(arrival.shape.steps for arrival in arrivals)
    assert figures["latency_s_by_shape"]["steps=5"]["count"] == sum(arrival.shape.steps == 5 for arrival in arrivals)
    assert figures["duration_s"] > arrivals[-1].at
    assert list(figures["stage_s"]) == ["encoder", "denoiser", "decoder"]
    assert 0 < figures["queue_wait_s"]["mean"] < figures["latency_s"]["mean"]


def test_a_closed_loop_counts_a_failed_job_and_goes_on(synthetic):
    synthetic.steering.plant("raise", "denoiser", seed=102)
    result = bench(synthetic, "--clients", 2, "--jobs", 6, "--seed", 100, "--shape", "size=33x32", "--shape", "steps=1")
    assert result.exit_code == 0 and "rounded down to 32x32" in result.stderr
    for text in ("Completed: 5 in", "Errors: 1 stage_error", "  steps=1 ", "queue wait", "stage decoder"):
        assert text in result.stdout


def test_it_fails_if_no_job_completes(synthetic):
    synthetic.steering.plant("raise", "encoder", seed=0)
    result = bench(synthetic, "--jobs", 1, "--json")
    assert result.exit_code == 1 and json.loads(result.stdout)["latency_s"] is None


def test_ctrl_c_reports_what_has_ended_and_leaves_no_jobs(synthetic):
    synthetic.steering.hold("denoiser", seed=202)
    command = [sys.executable, "-X", "importtime", *STAGEPIPE[1:], "bench", "--url", synthetic.url]
    command += ["--clients", "1", "--seed", "200", "--json"]
    before = steps_run(synthetic, "encoder")
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job inherits SIG_IGN.
    with (
        (synthetic.folder / "bench.log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, cwd=ROOT, preexec_fn=hear_ctrl_c) as process,
    ):
        try:
            wait_for(lambda: steps_run(synthetic, "encoder") == before + 3)
            process.send_signal(signal.SIGINT)
            output, _ = process.communicate(timeout=30)
        finally:
            process.kill()
    wait_for(lambda: not any(synthetic.status()["jobs"].values()), 15)
    stderr = (synthetic.folder / "bench.log").read_text()
    assert process.returncode == 1 and json.loads(output)["completed"] == 2
    assert "interrupted after 2 of 100 jobs" in stderr and " torch\n" not in stderr


def test_a_job_that_the_server_refuses_stops_the_run(synthetic, tmp_path):
    result = bench(synthetic, "--rate", 100, "--shape", "frames=999")
    assert result.exit_code == 2 and "'frames=999': num_frames: 999 frames are too many" in result.stderr
    Image.new("RGB", (32, 32)).save(tmp_path / "first.jpg")
    result = bench(synthetic, "--image", tmp_path / "first.jpg")
    assert result.exit_code == 2 and "image" in result.stderr.partition("'default':")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--rate", 1, "--clients", 1), "either --rate"),
        (("--rate", "nan"), "nan is not between"),
        (("--rate", 0), "0 is not between"),
        (("--shape", "step=4"), "did you mean 'steps'?"),
        (("--shape", "4"), "expected KEY=VALUE"),
        (("--shape", "steps=4,steps=5"), "steps is given twice"),
        (("--shape", "size=64"), "size: expected WIDTHxHEIGHT"),
        (("--shape", "weight=0"), "weight: expected a finite number that is above 0"),
        (("--api-key-file", "nope"), "nope: cannot be read"),
        (("--image", "nope.png"), "nope.png"),
    ],
)
def test_bad_input_exits_2_with_the_cause(flags, message):
    result = invoke("bench", "--url", f"http://127.0.0.1:{free_port()}", *flags)
    assert result.exit_code == 2 and message in result.stderr


def test_an_absent_server_is_named():
    result = invoke("bench", "--url", f"127.0.0.1:{free_port()}")
    assert result.exit_code == 1 and "no stagepipe server answers" in result.stderr


def send_to_stub(answer, key, jobs):
    """For what the shared server cannot be made to say."""

    async def ready(request):
        return web.json_response({"status": "ready"})

    async def send():
        app = web.Application()
        app.add_routes([web.get("/ready", ready), web.post("/v1/videos/sync", answer)])
        async with test_utils.TestServer(app) as server:
            load = LoadGenerator(str(server.make_url("/v1")), key, None, lambda: None)
            await load.send(Workload(jobs=jobs, clients=1))
        return summarise(load.outcomes)

    return uvloop.run(send())


def test_refusals_and_broken_connections_are_counted_by_code():
    async def answer(request):
        if request.headers.get("Authorization") != "Bearer secret":
            return web.json_response({"error": {"code": "invalid_api_key", "message": "wrong key"}}, status=401)
        seed = (await request.json())["seed"]
        if seed < 2:
            return web.json_response({"error": {"code": "queue_full", "message": "full"}}, status=429)
        if seed == 2:
            request.transport.close()
        return web.Response(status=502, text="a proxy's page")

    assert send_to_stub(answer, b"secret", 4).errors == {"queue_full": 2, "connection_failed": 1, "http_502": 1}
    with pytest.raises(StagepipeError, match="wrong key; set STAGEPIPE_API_KEY"):
        send_to_stub(answer, None, 4)
