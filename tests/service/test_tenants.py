"""Keys, isolation, limits and usage, on a real server."""

import hashlib
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from stagepipe import ConfigError
from stagepipe.cli import main
from stagepipe.config.plan import load_plan
from stagepipe.config.tenants import TenantDirectory
from stagepipe.gateway.access import AccessControl
from stagepipe.gateway.app import build_app
from stagepipe.gateway.connections import ConnectionLimiter
from stagepipe.gateway.registry import ModelRegistry
from tests.support.server import wait_for

SECRET = "alices-secret"
HASH = "a" * 64


def every_route(tmp_path):
    """From the router itself, so that a new route is walked too."""
    plan = load_plan("synthetic")
    models = ModelRegistry([SimpleNamespace(plan=plan, scratch_folder=tmp_path)])
    app = build_app(models, AccessControl(plan, True), ConnectionLimiter(plan.config.http))
    return [(route.method, route.resource.canonical) for route in app.router.routes()]


def test_a_second_tenant_learns_nothing_of_the_first_on_any_route(service, tmp_path):
    alice, bob, key = service.alice, service.bob, {"Idempotency-Key": "the same"}
    own = {"prompt": SECRET, "user": SECRET, "metadata": {"note": SECRET}, "seed": 77}
    done = alice.post("/v1/videos", json=own, headers=key).json()["id"]
    content = alice.content(done)
    image = alice.post("/v1/images/generations", json=own | {"response_format": "url"}).json()["data"][0]["url"]
    service.steering.hold("decoder", 78)
    service.steering.wait_until_at("decoder", running := alice.submit(SECRET, seed=78))
    hers = [done, running, image.split("/")[-2]]

    def as_bob(method, route, job):
        """With her id wherever one can stand, and with the digits that tell two replies apart taken out."""
        path = route.replace("{id}", job).replace("{name}", "denoiser").replace("{device}", "cuda:0")
        body = {"prompt": "mine", "video": {"id": job}} if method == "POST" else None
        reply = bob.request(method, f"{path}?after={job}&order=asc&tenant=alice", json=body, headers=key)
        assert "alice" not in reply.text + str(reply.headers), (method, route)
        return reply.status_code, reply.text.replace(job, "ID").replace(job[:30], "ID")

    routes = every_route(tmp_path)
    assert {("GET", "/v1/videos/{id}/events"), ("GET", "/admin/usage"), ("GET", "/")} <= set(routes)
    for method, route in routes:
        for job in hers:
            unknown = job[:-1] + ("0" if job[-1] != "0" else "1")
            status, text = as_bob(method, route, job)
            assert (status, text) == as_bob(method, route, unknown), (method, route)
            assert not any(other in text for other in hers)
            assert status in (401, 403) if route.startswith(("/admin", "/metrics")) else status < 500
            assert status == 404 or "{id}" not in route or route.startswith("/admin")
    assert bob.get("/v1/videos?status=in_progress").json()["data"] == []
    assert [(one.health()["in_flight"]) for one in (bob, service.calling_with(None), alice, service)] == [0, 0, 1, 1]

    service.steering.clear()
    his = bob.finish(bob.post("/v1/videos", json=own, headers=key).json()["id"])
    assert his["id"] != done and his["stage_durations"]["encoder"] > 0, "her prompt's cache entry would show"
    assert bob.finish(bob.submit(SECRET))["stage_durations"]["encoder"] == 0
    assert alice.post("/v1/videos", json=own, headers=key).json()["id"] == done
    assert (alice.content(done), alice.finish(running)["status"]) == (content, "completed")
    assert {done, running} <= {job["id"] for job in alice.get("/v1/videos").json()["data"]}
    assert {done, his["id"]} <= {job["id"] for job in service.get("/v1/videos").json()["data"]}
    assert image.startswith("https://video.example.com/api/v1/images/image_")
    assert service.calling_with(None).get(image.partition("/api")[2]).ok, "a browser has no key"


def test_the_single_key_is_the_default_tenant_and_other_keys_are_refused(service):
    old = service.calling_with("old-key")
    job = old.finish(old.submit())["id"]
    assert [one.get(f"/v1/videos/{job}").status_code for one in (old, service, service.bob)] == [200, 200, 404]
    assert old.get(f"/v1/videos/{service.bob.submit()}").status_code == 404
    assert old.get("/metrics").ok and old.get("/admin/status").status_code == 401
    for key in (None, "wrong", hashlib.sha256(service.keys["bob"].encode()).hexdigest()):
        assert [service.calling_with(key).get(path).status_code for path in ("/v1/videos", "/metrics")] == [401, 401]


def test_a_flood_delays_only_its_sender(service):
    alice, bob = service.alice, service.bob
    service.set_terms("alice", "max_queued_jobs: 30")
    service.steering.hold("denoiser", 5, 1)
    service.steering.wait_until_at("denoiser", first := alice.submit(seed=5, num_inference_steps=50), 1)
    flood = []
    while (reply := alice.post("/v1/videos", json={"prompt": "more", "num_inference_steps": 100})).ok:
        flood.append(reply.json()["id"])
    assert (reply.status_code, "max_queued_jobs" in reply.text, service.tenant("alice")["queued"]) == (429, True, 30)
    his = bob.submit(num_inference_steps=200)
    wait_for(lambda: his in service.workers("denoiser")[0]["jobs"])
    for job in flood[8:]:
        alice.delete(f"/v1/videos/{job}")
    service.steering.clear()
    bob.finish(his)
    steps = [line.split()[1] for line in (service.folder / "steps").read_text().splitlines() if "denoiser" in line]
    assert steps[steps.index(first) :][:3] == [first, first, his]


def test_terms_are_followed_as_the_file_changes_and_a_bad_edit_keeps_the_last(service):
    def refusal(**fields):
        reply = service.bob.post("/v1/videos", json={"prompt": "a", **fields})
        return reply.status_code, reply.json().get("error") and reply.json()["error"]["param"]

    assert [refusal(priority=-1), refusal(priority=0)] == [(403, "priority"), (200, None)]
    source = service.bob.finish(service.bob.submit(num_inference_steps=9))["id"]
    service.set_terms("bob", "deny: [size, sigmas, extra_params.filtered, user]\n  min_priority: 3")
    assert refusal(width=64) == (403, "width") and refusal(extra_body={"filtered": True})[1] == "extra_params.filtered"
    assert refusal(user="u") == (403, "user") and refusal(priority=2) == (403, "priority")
    assert service.bob.post(f"/v1/videos/{source}/remix", json={"prompt": "b"}).status_code == 403
    plain = service.bob.finish(service.bob.submit(filtered=False))["id"]
    assert service.bob.post(f"/v1/videos/{plain}/remix", json={"prompt": "b"}).ok

    service.tenants_file.write_text(f"bob: {{key_sha256: [{service.keys['bob']}]}}")
    assert refusal(width=64) == (403, "width") and service.alice.get("/v1/videos").ok
    assert "tenants.yaml:1: bob.key_sha256" in service.status()["tenants_error"] and "last good one" in service.log
    service.tenants_file.write_text(service.first_tenants.partition("bob:")[0])
    assert refusal()[0] == 401 and service.status()["tenants_error"] is None


def test_jobs_beyond_a_tenants_limit_wait_until_it_is_raised(service):
    service.set_terms("alice", "max_running_jobs: 1")
    service.steering.hold("decoder", 6)
    first, second = (service.alice.submit(seed=seed) for seed in (6, 7))
    service.steering.wait_until_at("decoder", first)
    service.steering.wait_until_at("denoiser", service.bob.submit(), 3)
    assert service.alice.job(second)["status"] == "queued"
    assert [service.tenant("alice")[name] for name in ("queued", "running", "max_running_jobs")] == [1, 1, 1]
    service.set_terms("alice", "max_running_jobs: 2")
    wait_for(lambda: service.alice.job(second)["status"] == "in_progress")


def test_usage_outlives_the_job_and_counts_blocking_requests(service):
    def usage(**query):
        return service.get("/admin/usage", params=query).json()

    before, since = usage(tenant="bob"), time.time()
    service.steering.plant("spin 0.1", "denoiser", 8)
    job = service.bob.finish(service.bob.submit(seed=8, n=2, num_frames=3, user="u-1", metadata={"order": [1, "\0"]}))
    assert (job["user"], job["metadata"]) == ("u-1", {"order": [1, "\0"]})
    service.bob.delete(f"/v1/videos/{job['id']}")
    service.bob.generate(num_frames=7)
    service.alice.generate(num_frames=1)
    his = usage(tenant="bob", since=since)
    assert (his["jobs"], his["frames"]) == (2, 13) and 0.1 <= his["device_seconds"] < time.time() - since
    assert [(one["tenant"], one["frames"]) for one in usage(since=since)["tenants"]] == [("alice", 1), ("bob", 13)]
    assert usage(tenant="bob", until=since)["jobs"] == before["jobs"] == service.tenant("bob")["usage"]["jobs"] - 2
    assert usage(since="2999-01-01T00:00:00+02:00")["jobs"] == 0 and usage(since="soon")["error"]["param"] == "since"


def test_labels_come_in_a_form_and_are_bounded(service):
    form = {"prompt": "a", "user": "7", "metadata": '{"a": 1}'}
    assert service.bob.post("/v1/videos", data=form).json()["metadata"] == {"a": 1}
    assert service.bob.post("/v1/videos", data={"prompt": "a", "metadata[a]": "b"}).json()["metadata"] == {"a": "b"}
    for name, value in (("metadata", {"a": "b" * 20_000}), ("metadata", [1])):
        assert service.bob.post("/v1/videos", json={"prompt": "a", name: value}).json()["error"]["param"] == name
    for user in ("u" * 2000, {"id": 7}):
        job = service.bob.post("/v1/videos", json={"prompt": "a", "user": user}).json()
        assert job["user"] is None and job["warnings"][0].startswith("user was ignored")


@pytest.mark.parametrize("before", [None, "# ours\n", "{}", f"# ours\n007: {{key_sha256: {HASH}}}"])
def test_the_command_adds_a_tenant_and_keeps_only_the_hash(tmp_path, before):
    if before is not None:
        (tmp_path / "t.yaml").write_text(before)
    arguments = ["tenants", "add", "no", "--file", str(tmp_path / "t.yaml")]
    key, text = CliRunner().invoke(main, arguments).stdout.strip(), (tmp_path / "t.yaml").read_text()
    assert TenantDirectory(tmp_path / "t.yaml").owner_of(hashlib.sha256(key.encode()).hexdigest()) == "no"
    assert key not in text and ("# ours" in text) == ("# ours" in (before or ""))
    assert CliRunner().invoke(main, arguments).exit_code == 2 and (tmp_path / "t.yaml").read_text() == text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "write {} for none"),
        ("a: {weight: 2}", "key_sha256"),
        (f"a: {{key_sha256: [{HASH}], weight: 0}}", "a.weight"),
        (f"a: {{key_sha256: [{HASH}], deny: [loras]}}", "did you mean 'lora'"),
        (f"a: {{key_sha256: [{HASH}]}}\nb: {{key_sha256: [{HASH.upper()}]}}", "2: b.key_sha256: 'a' has the same key"),
        (f"a b: {{key_sha256: [{HASH}]}}", "a letter or digit"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "t.yaml").write_text(text)
    with pytest.raises(ConfigError) as refusal:
        TenantDirectory(tmp_path / "t.yaml")
    assert cause in str(refusal.value)
