"""Two real servers on real PostgreSQL and S3. The tests share them, and those that end one come last."""

import io
import json
import shutil
import signal
import subprocess
import sys

import pytest
import requests
from click.testing import CliRunner
from PIL import Image

from stagepipe.cli import main
from tests.promises.test_e1e5589 import RELEASED, submit
from tests.service.conftest import SECRET, STAGES
from tests.support.events import joined_chunks, read_events, read_until
from tests.support.receiver import Receiver
from tests.support.server import Server, free_port, run_cli, wait_for
from tests.support.shared_store import BUCKET, SECRET_KEY, SharedStore, lose_host, signal_all
from tests.support.steering import Steering

LEASE_S = 3
SETTINGS = [STAGES, "recovery.checkpoint_interval_s=0", f"store.lease_s={LEASE_S}", "timeouts.heartbeat_s=60"]


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    store, folder = SharedStore(), tmp_path_factory.mktemp("cluster")
    with Receiver() as store.receiver:
        settings, env = [*SETTINGS, f"webhooks.hosts=['{store.receiver.host}']"], {"STAGEPIPE_WEBHOOK_SECRET": SECRET}
        one = store.server(folder, "one", *settings, env=env)
        two = store.server(folder, "two", *settings, "store.redirect=true", env=env)
        try:
            yield store, one.start(), two.start()
        finally:
            one.kill_all()
            two.kill_all()


@pytest.fixture
def cluster(_cluster):
    _, *servers = _cluster
    for server in servers:
        (server if server.process.poll() is None else server.start()).wait_healthy()
    for server in servers:
        wait_for(lambda server=server: sum(s["alive"] and s["ready"] for s in server.status()["servers"]) == 2)
    yield _cluster
    servers[0].steering.clear()
    for server in servers:
        assert SECRET_KEY not in server.log and "Traceback" not in server.log.replace("planted", "")
        if server.process.poll() is None:
            server.assert_at_rest()


def half_done(store, server, seed, **fields):
    """A job with an image, whose third step is held, once its checkpoint is in the store."""
    server.steering.hold("denoiser", seed, 2)
    job = submit(server, seed, num_inference_steps=6, **fields)["id"]
    wait_for(lambda: store.uploaded_step(job) == 2, what="the upload")
    return job


def held_by(server):
    return sum(server.status()["jobs"].values())


def test_any_server_answers_for_any_job(cluster):
    store, one, two = cluster
    job, key = half_done(store, one, 1, output_format="mp4"), {"Idempotency-Key": "shared"}
    with two.get(f"/v1/videos/{job}/events", stream=True) as reply:
        progress = read_until(events := read_events(reply), "progress")[-1]
        assert (progress["stage"], progress["step"], two.job(job)["status"]) == ("denoiser", 2, "in_progress")
        assert [listed["id"] for listed in two.get("/v1/videos?status=in_progress").json()["data"]] == [job]
        one.steering.clear()
        rest = list(events)
    assert rest[-1]["type"] == "completed" and joined_chunks(rest) == one.content(job) == two.content(job)
    redirect = two.get(f"/v1/videos/{job}/content", allow_redirects=False)
    direct = requests.get(redirect.headers["Location"], headers={"Range": "bytes=4-7"}, timeout=30)
    assert (redirect.status_code, direct.content, direct.headers["Content-Type"]) == (302, b"ftyp", "video/mp4")
    assert Image.open(io.BytesIO(two.get(f"/v1/videos/{job}/content?variant=thumbnail").content)).format == "WEBP"
    assert two.get(f"/v1/jobs/{job}/inputs/image").content.startswith(b"\x89PNG")
    remix = two.post(f"/v1/videos/{job}/remix", json={"prompt": "a cat"}).json()["id"]
    assert one.content(remix) == one.content(job)
    first, second = (server.post("/v1/videos/sync", json={"prompt": "keyed"}, headers=key) for server in (one, two))
    assert first.ok and first.content == second.content
    assert two.delete(f"/v1/videos/{job}").ok and one.get(f"/v1/videos/{job}").status_code == 404
    assert store.objects(job) == []
    model = one.get("/v1/models").json()["data"][0]
    for shown in (one.health(), *two.status()["servers"]):
        assert (shown["version"], shown["weights"]) == (model["version"], model["weights"]) != (None, None)


def test_the_page_shows_both_servers_and_plays_the_others_clip_in_spite_of_redirects(cluster, page):
    _, one, two = cluster
    one.finish(job := one.submit("made on the first", output_format="mp4"))
    page.open(two.url, f"create?job={job}")
    assert page.wait_until_playing()
    page.open(two.url, "operate")
    names = {server["is_this_one"]: server["name"] for server in two.status()["servers"]}
    rows = page.each("#servers tbody tr", "[it.cells[0].innerText.trim(), it.cells[2].innerText]")
    assert sorted(rows) == sorted([[names[False], "ready"], [f"{names[True]} this one", "ready"]])
    assert names[True] in page.text("#scope")


def test_a_cancel_through_another_server_ends_the_job_at_once_and_stops_its_work(cluster):
    store, one, two = cluster
    job = half_done(store, one, 2, webhook_url=store.receiver.url)
    cancelled = two.post(f"/v1/videos/{job}/cancel").json()
    assert cancelled == one.job(job) and cancelled["error"]["code"] == "cancelled"
    wait_for(lambda: not held_by(one))
    one.steering.clear()
    assert json.loads(wait_for(lambda: store.receiver.about(job))[0].body)["type"] == "video.failed"
    wait_for(lambda: store.objects(job) == [f"{job}/{job}.image"])
    assert one.steering.steps("denoiser", job) == [0, 1, 2]


def test_an_idle_server_takes_the_jobs_that_another_has_not_begun(cluster):
    store, one, _ = cluster
    first, waiting = half_done(store, one, 3), [one.submit(seed=4, num_inference_steps=9) for _ in range(6)]
    assert {one.content(job) for job in waiting} == {one.content(waiting[0])}
    assert one.job(first)["status"] == "in_progress" and held_by(one) == 1
    assert all(one.steering.steps("denoiser", job) == list(range(9)) for job in waiting)


def test_an_idle_server_leaves_a_job_that_is_being_encoded(cluster):
    """Otherwise two idle servers would take a job with a slow encoder from each other for ever."""
    store, one, _ = cluster
    one.steering.hold("encoder", 10)
    one.steering.wait_until_at("encoder", slow := one.submit("slow to encode", seed=10))
    assert one.content(one.submit("behind it", seed=11)), "the other server takes this one"
    assert store.rows("SELECT number FROM stagepipe_leases WHERE id = %s", slow) == [(1,)]
    one.steering.clear()
    assert one.content(slow) and one.steering.steps("encoder", slow) == [0]


def test_the_command_line_follows_a_redirect_to_the_bucket(cluster, tmp_path):
    _, one, two = cluster
    arguments = ["generate", "--url", two.url, "a cat", "--seed", "12", "-o", str(tmp_path / "cat.mp4")]
    done = CliRunner().invoke(main, arguments, env={"STAGEPIPE_API_KEY": "not-for-the-bucket"})
    assert done.exit_code == 0, done.output
    assert (tmp_path / "cat.mp4").read_bytes() == one.content(one.get("/v1/videos").json()["first_id"])


def test_an_edit_is_not_made_by_another_model_than_its_clips(cluster):
    store, one, _ = cluster
    job = one.finish(one.submit())["id"]
    of_other = "convert_to((convert_from(record, 'UTF8')::jsonb || %s)::text, 'UTF8')"
    change = f"UPDATE stagepipe_jobs SET checksum = NULL, record = {of_other} WHERE id = %s"
    store.rows(change, '{"model": "elsewhere"}', job)
    for path in ("edits", "extensions", f"{job}/remix"):
        error = one.post(f"/v1/videos/{path}", json={"prompt": "a", "video": {"id": job}}).json()["error"]
        assert error["code"] == "model_not_found" and "elsewhere" in error["message"]


def test_while_the_database_is_away_jobs_go_on_and_new_ones_are_refused(cluster):
    store, one, two = cluster
    job, adoptions = half_done(store, one, 5), two.metric("adoptions_total")
    store.postgres.stop()
    try:
        for server in (one, two):
            wait_for(lambda server=server: server.health()["status"] == "degraded")
            reply = server.post("/v1/videos", json={"prompt": "a"})
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "storage_unavailable")
        one.steering.clear()
        one.steering.wait_until_at("decoder", job)
        assert one.job(job)["status"] == "in_progress" and one.sync().ok and one.get("/liveness").ok
        assert one.get(f"/v1/videos/{job}/content").status_code == 503, "another server may have ended it"
    finally:
        store.postgres.start()
    two.wait_healthy()
    assert two.content(job) == one.wait_healthy().content(submit(one, 5, num_inference_steps=6)["id"])
    assert one.steering.steps("denoiser", job) == list(range(6)) and two.metric("adoptions_total") == adoptions


def test_a_server_that_wakes_after_its_lease_cannot_end_the_job_again(cluster):
    store, one, two = cluster
    job, before = half_done(store, one, 6), one.get("/admin/usage").json()["jobs"]
    one.process.suspend()  # Its workers go on, so it finds the job nearly done when it wakes.
    try:
        wait_for(lambda: one.steering.steps("denoiser", job) == [0, 1, 2, 2])
        one.steering.clear()
        ended, content = two.finish(job), two.content(job)
    finally:
        signal_all(one, signal.SIGCONT)
    wait_for(lambda: not held_by(one))
    assert (one.job(job), one.content(job), one.get("/admin/usage").json()["jobs"]) == (ended, content, before + 1)
    wait_for(lambda: len(store.objects(job)) == 2)


@pytest.mark.slow
def test_while_the_bucket_is_away_jobs_wait_to_end_and_new_ones_are_refused(cluster):
    store, one, two = cluster
    job = half_done(store, one, 7)
    store.s3.process.suspend()
    try:
        one.steering.clear()
        wait_for(lambda: one.health()["status"] == "degraded")
        assert one.post("/v1/videos", json={"prompt": "a"}).status_code == 503
        assert two.job(job)["status"] == "in_progress"
    finally:
        store.s3.process.resume()
    assert two.content(job) and one.steering.steps("denoiser", job) == list(range(6))


def test_a_lost_hosts_job_goes_on_from_its_last_upload(cluster):
    store, one, two = cluster
    job = half_done(store, one, 8, return_trajectory_latents=True)
    lose_host(one)
    one.steering.clear()
    again = submit(two, 8, num_inference_steps=6, return_trajectory_latents=True)["id"]
    assert two.content(job) == two.content(again) and one.steering.steps("denoiser", job) == [0, 1, 2, 2, 3, 4, 5]
    ours, fresh = (two.get(f"/v1/videos/{name}/content?variant=trajectory").content for name in (job, again))
    assert ours == fresh and [server["alive"] for server in two.status()["servers"]] == [True, False]


def test_a_drained_server_hands_its_jobs_over_and_the_last_one_finishes_them(cluster):
    store, one, two = cluster
    job = half_done(store, one, 9)
    one.steering.hold("denoiser", 9, 4)
    with one.get(f"/v1/videos/{job}/events", stream=True) as reply:
        assert one.post("/admin/drain").json()["servers"][0]["draining"]
        refusal = one.post("/v1/videos", json={"prompt": "a"})
        assert (refusal.json()["error"]["code"], one.get("/ready").status_code) == ("draining", 503)
        wait_for(lambda: any(server["draining"] for server in two.status()["servers"]))
        (one.steering.folder / "fault.denoiser.9.2").unlink()
        assert run_cli("drain", "--server", "--wait", "--url", one.url).returncode == 0
        one.steering.wait_until_at("denoiser", job, 4)
        assert (held_by(one), held_by(two)) == (0, 1)
        late = two.submit(seed=13)
        assert two.post("/admin/drain").ok
        # This is what is left of a job that one server gave up just as the other began to drain too.
        store.rows("UPDATE stagepipe_leases SET server = NULL, number = number + 1 WHERE id = %s", late)
        one.steering.clear()
        assert list(read_events(reply))[-1]["type"] == "completed"
    assert one.content(job) and one.steering.steps("denoiser", job) == list(range(6)) and one.content(late)
    for server in (one, two):
        server.process.terminate()
    assert [server.process.wait() for server in (one, two)] == [0, 0]
    assert store.rows("SELECT count(*) FROM stagepipe_servers WHERE lapses_at > now()") == [(0,)]


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_jobs_that_have_not_begun_may_run_on_new_weights(tmp_path, is_shared):
    settings = [*SETTINGS, "served_name=m", "recovery.run_on_new_weights=true", "timeouts.shutdown_grace_s=0"]
    server = SharedStore().server(tmp_path, ".", *settings) if is_shared else Server(tmp_path, "synthetic", *settings)
    with server:
        (steering := Steering(tmp_path)).plant("spin 2", "denoiser", 1, 1)
        steering.wait_until_at("denoiser", begun := server.submit(), 1)
        waiting, weights = server.submit(seed=2, num_inference_steps=50), server.health()["weights"]
        server.process.terminate()
        assert server.process.wait() == 0
        server.settings.append("revision=newer")
        assert server.restart().health()["weights"] != weights
        assert server.finish(begun)["error"]["code"] == "model_changed"
        assert server.content(waiting) and "other weights" in server.job(waiting)["warnings"][0]


def test_a_state_folder_from_e1e5589_is_copied_whole(tmp_path):
    store, config = SharedStore(), RELEASED / "family.yaml"
    server = store.server(tmp_path, "new", config=config)
    shutil.copytree(RELEASED / "state", tmp_path / "old")
    flags = [f"--set={setting}" for setting in store.settings]
    # This one is where a server keeps it that has `store.files` and no `store.database`.
    result = next((tmp_path / "old/results").glob("*.npy"))
    store.s3.client.upload_file(str(result), BUCKET, f"{store.name}/{result.name}")
    result.unlink()
    for said in ("Copied 1 ended and 2 unfinished jobs; 0", "Copied 0 ended and 0 unfinished jobs; 3"):
        done = run_cli("copy-state", config, "--state-dir", tmp_path / "old", *flags, env=store.env)
        assert said in done.stdout, done.stderr
    shutil.rmtree(tmp_path / "old")
    with server:
        jobs = [job["id"] for job in server.get("/v1/videos?order=asc&limit=3").json()["data"]]
        again = [submit(server, seed, return_trajectory_latents=True)["id"] for seed in (1, 2, 3)]
        assert list(map(server.content, jobs)) == list(map(server.content, again))
        assert server.steering.steps("denoiser", jobs[1]) == [4, 5]
        ours, fresh = (server.get(f"/v1/videos/{j}/content?variant=trajectory").content for j in (jobs[1], again[1]))
        image = server.get(f"/v1/jobs/{jobs[0]}/inputs/image").content
        data, key = {"prompt": "a cat", "seed": 1, "output_format": "npy"}, {"Idempotency-Key": "kept"}
        repeat = server.post("/v1/videos", data=data, files={"input_reference": image}, headers=key)
        assert ours == fresh and repeat.json()["id"] == jobs[0]


@pytest.mark.slow
def test_a_start_names_what_is_wrong_with_the_store(tmp_path):
    store = SharedStore()
    away = f"store.database=postgresql://me:hunter2@127.0.0.1:{free_port()}/x"
    (server := store.server(tmp_path, "away", away)).assert_fails_to_start("cannot open store.database")
    assert "hunter2" not in server.log
    store.server(tmp_path, "bucket", "store.files=s3://missing").assert_fails_to_start("store.files", "NoSuchBucket")
    shutil.copytree(RELEASED / "state", (server := store.server(tmp_path, "used")).state)
    server.assert_fails_to_start("copy-state")
    server.settings.remove(f"store.database={store.database}")
    server.assert_fails_to_start("move them to store.files")


def test_the_front_process_imports_no_extra_that_is_not_configured():
    code = "import sys, stagepipe.cli.launch; print({'psycopg', 'boto3', 'opentelemetry'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "set()"
