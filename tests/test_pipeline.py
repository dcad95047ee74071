"""The Python API."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import stagepipe
from stagepipe import UnavailableError
from tests.support.clips import decode_mp4
from tests.support.server import wait_for
from tests.support.steering import Steering, steered

STEERED = dict(setting.split("=") for setting in steered("synthetic"))

SCRIPT = """
import sys, stagepipe
with stagepipe.Pipeline("synthetic") as pipe:
    pipe.generate("a red circle moving left", seed=1).save("out.mp4")
assert "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def steering(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAGEPIPE_TEST_FOLDER", str(folder := tmp_path_factory.mktemp("pipeline")))
        yield Steering(folder)


@pytest.fixture(scope="module")
def pipe(steering):
    with stagepipe.Pipeline("synthetic", overrides=STEERED) as pipe:
        yield pipe


def test_a_plain_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert decode_mp4((tmp_path / "out.mp4").read_bytes())[0].shape == (5, 32, 32, 3)


def test_stream_yields_typed_events_and_ends_with_the_result(pipe):
    first, *live, last = pipe.stream(stagepipe.GenerationRequest(prompt="a", seed=1), num_frames=3)
    assert (first.type, {event.type for event in live}, last.type) == ("queued", {"progress", "chunk"}, "completed")
    chunks, progress = ([event for event in live if event.type == kind] for kind in ("chunk", "progress"))
    assert [chunk.output.chunk_index for chunk in chunks] == list(range(len(chunks)))
    assert (decode_mp4(b"".join(chunk.output.data for chunk in chunks))[0] == decode_mp4(last.result.data)[0]).all()
    assert [event.progress for event in progress] == sorted(event.progress for event in progress)
    assert last.result.data == pipe.generate("a", seed=1, num_frames=3).data
    assert (last.result.num_frames, last.result.seed, last.result.job_id) == (3, 1, first.job_id)


def test_one_result_type_serves_images_and_several_outputs(pipe, tmp_path):
    result = pipe.generate("a", seed=4, n=2, output_format="jpeg")
    assert [(one.modality, one.seed, one.fps) for one in result.outputs] == [("image", 4, None), ("image", 5, None)]
    assert (
        result.outputs[1].save(tmp_path / "second.jpg").read_bytes()
        == pipe.generate("a", seed=5, output_format="jpeg").data
    )


async def test_it_works_where_an_event_loop_is_already_running(pipe):
    assert pipe.generate("as in a notebook").format == "mp4"


def test_errors_name_their_cause(pipe, steering, tmp_path):
    with pytest.raises(stagepipe.RequestError, match="did you mean 'seed'"):
        pipe.generate("a", sed=1)
    with pytest.raises(stagepipe.RequestError, match="set output_format"):
        pipe.generate("a").save(tmp_path / "out.npy")
    steering.plant("raise", "decoder", seed=5)
    with pytest.raises(stagepipe.JobError, match="planted failure") as raised:
        list(pipe.stream("a", seed=5))
    assert (raised.value.code, raised.value.stage) == ("stage_error", "decoder")
    with pytest.raises(stagepipe.UnavailableError, match="not running"):
        stagepipe.Pipeline("synthetic").generate("a")


def test_leaving_a_stream_cancels_its_job(pipe, steering):
    steering.hold("denoiser", seed=6, step=2)
    for event in pipe.stream("a", seed=6, num_inference_steps=100):
        if event.type == "progress" and (event.stage, event.step) == ("denoiser", 2):
            steering.wait_until_at("denoiser", event.job_id, 2)
            break
    wait_for(lambda: not pipe._pipeline._engine._tracker.by_id)
    steering.clear()
    pipe.generate("the next job")
    assert steering.steps("denoiser", event.job_id) == [0, 1, 2]


async def test_the_async_twin_cancels_with_its_task_and_fails_jobs_when_closed(steering):
    steering.hold("denoiser", seed=7)
    async with stagepipe.AsyncPipeline("synthetic", overrides=STEERED) as pipe:
        results = await asyncio.gather(*(pipe.generate("a", seed=seed % 2) for seed in range(6)))
        assert len({result.data for result in results}) == 2
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pipe.generate("a", seed=7), 0.2)
        assert not pipe._engine._tracker.by_id
        stream = pipe.stream("a", seed=7)
        await anext(stream)
    with pytest.raises(stagepipe.JobError, match="shut down"):
        async for _ in stream:
            pass


def test_every_export_exists_and_nothing_else_is_promised():
    assert all(getattr(stagepipe, name) for name in stagepipe.__all__)
    assert not hasattr(stagepipe, "Engine")


def test_close_during_another_threads_start_ends_that_start_with_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEPIPE_TEST_FOLDER", str(tmp_path))
    Steering(tmp_path).hold("denoiser", "load")
    pipeline = stagepipe.Pipeline("synthetic", overrides=dict(setting.split("=") for setting in steered("synthetic")))
    before = set(psutil.Process().children())
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(pipeline.start)
        wait_for(lambda: set(psutil.Process().children()) - before)
        pipeline.close()
        with pytest.raises(UnavailableError, match="closed while it was starting"):
            starting.result(60)


FORKING = """
import os, stagepipe
with stagepipe.Pipeline("synthetic") as pipeline:
    if not os.fork():
        try:
            pipeline.generate("a")
        except stagepipe.UnavailableError as error:
            print(error.code, flush=True)
        pipeline.close()
        os._exit(0)
    os.wait()
    print(len(pipeline.generate("a").outputs))
"""


def test_a_forked_child_gets_an_error_and_leaves_its_parents_pools_alone():
    script = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, timeout=120)
    assert script.stdout.split() == ["forked", "1"], script.stderr
