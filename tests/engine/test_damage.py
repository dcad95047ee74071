"""Damage to one record, file, folder or checkpoint costs at most its own job."""

import contextlib
import os
import shutil
import signal
import sqlite3
from pathlib import Path

import pytest

from tests.support.server import Server, in_mount_namespace, wait_for
from tests.support.steering import Steering, steered


@pytest.fixture
def own(tmp_path):
    server = Server(tmp_path, "synthetic", *steered("synthetic"), "recovery.checkpoint_interval_s=0")
    server.steering = Steering(tmp_path)
    yield server
    server.kill_all()


def code_of(server, job):
    return (server.finish(job)["error"] or {}).get("code")


def test_folders_that_are_removed_under_the_server_are_made_again(synthetic):
    expected = synthetic.generate()
    for folder in ("unfinished", "checkpoints", "results", "crashes", "cache", "inputs"):
        shutil.rmtree(synthetic.state / folder, ignore_errors=True)
    assert synthetic.generate() == synthetic.content(synthetic.submit()) == expected
    assert (
        synthetic.sync(output_format="mp4").ok
        and synthetic.finish(synthetic.submit(output_format="mp4"))["error"] is None
    )


def test_a_result_that_is_cut_short_is_reported_lost_and_can_be_deleted(synthetic):
    job, other = (synthetic.finish(synthetic.submit())["id"] for _ in range(2))
    os.truncate(path := synthetic.state / f"results/{job}.npy", 100)
    content = synthetic.get(f"/v1/videos/{job}/content")
    assert (content.status_code, content.json()["error"]["code"]) == (422, "result_lost")
    listed = {video["id"]: video["status"] for video in synthetic.get("/v1/videos").json()["data"]}
    assert (listed[job], listed[other], code_of(synthetic, job)) == ("failed", "completed", "result_lost")
    assert synthetic.delete(f"/v1/videos/{job}").ok and not path.exists()


def test_a_preview_that_raises_does_not_fail_its_job(synthetic):
    synthetic.steering.plant("raise", "preview", seed=1)
    reply = synthetic.post("/v1/videos", json={"prompt": "a", "seed": 1, "stream": True, "num_inference_steps": 200})
    assert '"type":"completed"' in reply.text and "no more previews" in synthetic.log


def test_one_changed_byte_loses_its_own_job_and_a_changed_state_is_recomputed(own):
    """Both take a restart, so they share one."""
    own.start().wait_healthy()
    ended = [own.finish(own.submit(f"ended {number}"))["id"] for number in range(4)]
    own.steering.hold("denoiser", seed=1, step=2)
    unfinished = [own.submit(f"unfinished {number}") for number in range(2)]
    wait_for(lambda: any(own.state.glob(f"checkpoints/{unfinished[0]}*")))
    own.kill_all()
    own.steering.clear()
    with contextlib.closing(sqlite3.connect(database := own.state / "jobs.sqlite3")) as db:
        db.execute("REPLACE INTO settings VALUES ('scaling', '{')")
        db.commit()
        db.execute("VACUUM")
    data = database.read_bytes()
    for old, new in {
        b"ended 0": b"ended \xff",
        b'ended 1"': b"ended 1'",
        b"ended 2": b"ended 9",
        b"shed 1": b"shed 9",
    }.items():
        assert data.count(old) == 1
        data = data.replace(old, new)
    database.write_bytes(data)

    own.settings += ["stages.denoiser.uses=tests.support.stages:DenoiserWithAnotherState"]
    own.start().wait_healthy()
    lost = [*ended[:3], unfinished[1]]
    assert {code_of(own, job) for job in lost} == {"record_damaged"}
    assert len(own.get("/v1/videos").json()["data"]) == 6 and own.content(ended[3])
    assert own.content(unfinished[0]) == own.generate("unfinished 0")
    assert own.steering.steps("denoiser", unfinished[0])[-4:] == [0, 1, 2, 3]
    assert all(own.delete(f"/v1/videos/{job}").ok for job in lost)
    assert {path.stem for path in own.state.glob("results/*")} == {ended[3], unfinished[0]}
    own.assert_at_rest()


def test_an_earlier_runs_checkpoint_that_makes_its_stage_raise_is_recomputed(own):
    own.steering.hold("denoiser", seed=1, step=2)
    job = own.start().wait_healthy().submit()
    own.steering.wait_until_at("denoiser", job, 2)
    wait_for(lambda: any(own.state.glob("checkpoints/*")))
    own.kill_all()
    own.steering.plant("raise once", "denoiser", seed=1, step=2)
    assert own.start().wait_healthy().content(job) == own.generate()
    assert own.steering.steps("denoiser", job)[-4:] == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_job_that_gets_the_whole_server_killed_fails_and_its_neighbour_does_not(own):
    own.settings += ["stages.denoiser.replicas=2"]
    own.steering.hold("denoiser", seed=1)
    own.steering.hold("denoiser", seed=2)
    own.start().wait_healthy()
    killer, neighbour = own.submit(seed=1), own.submit(seed=2)
    own.steering.wait_until_at("denoiser", neighbour)
    own.steering.plant("kill server", "denoiser", seed=1)
    for _ in range(3):
        assert own.process.wait(120) == -signal.SIGKILL
        own.start()
    own.wait_healthy().steering.plant("none", "denoiser", seed=2)
    error = own.finish(killer)["error"]
    assert error["code"] == "worker_crashed" and "'denoiser'" in error["message"] and "died 3 times" in error["message"]
    assert own.content(neighbour)
    own.assert_at_rest()


def fill(folder):
    with pytest.raises(OSError, match="No space"), (folder / "filler").open("ab", 0) as filler:
        while True:
            filler.write(os.urandom(4096))


def test_a_result_larger_than_the_disk_fails_alone_and_a_full_disk_is_freed_through_the_server(own):
    """A shell keeps the small disk mounted, and starts the server again each time that it ends."""
    own.state.mkdir()
    prefix = in_mount_namespace(own.state, "32m")
    own.command = [*prefix[:-3], "sh", "-c", '"$@"; "$@" --set retention.max_bytes=1', "sh", *prefix[-3:]]
    own.start().wait_healthy()
    large = {"size": "1024x1024", "num_frames": 21}
    assert code_of(own, own.submit(**large)) == "result_too_large"
    assert own.sync(**large).status_code == 507
    assert own.sync().ok and own.health()["status"] == "healthy"

    jobs = [own.finish(own.submit(size="512x512"))["id"] for _ in range(6)]
    state = Path(f"/proc/{own.process.pid}/root") / own.state.relative_to("/")
    for job in jobs[:2]:
        fill(state)
        assert own.post("/v1/videos", json={"prompt": "a"}).status_code == 503
        assert own.delete(f"/v1/videos/{job}").ok and shutil.disk_usage(state).free > 3_000_000
    assert own.content(own.submit())
    fill(state)
    (first,) = own.process.children()
    first.kill()
    wait_for(lambda: own.process.children() not in ([], [first]))
    wait_for(lambda: len(own.wait_healthy().get("/v1/videos").json()["data"]) == 1)
    assert own.content(own.submit())
    own.process.children()[0].kill()
