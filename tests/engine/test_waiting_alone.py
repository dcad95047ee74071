"""A job that cannot move holds up no job that can."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import ROOT, Server, wait_for
from tests.support.steering import Steering

OPTIONAL = ROOT / "tests/support/optional.yaml"
SMOOTH = {"enable_frame_interpolation": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("optional"), OPTIONAL, "limits.max_queued_jobs=4") as server:
        server.steering = Steering(server.folder)
        yield server


def scale(server, replicas):
    assert server.post("/admin/stages/interpolator/scale", json={"replicas": replicas}).ok
    wait_for(lambda: [worker["state"] for worker in server.workers("interpolator")] == ["ready"] * replicas)


def test_jobs_for_an_empty_optional_pool_wait_as_queued_and_take_no_place_from_the_others(server):
    plain, smooth = server.generate(), server.generate(**SMOOTH)
    scale(server, 0)
    waiting = [server.submit(**SMOOTH) for _ in range(4)]
    assert server.sync(**SMOOTH).json()["error"]["code"] == "queue_full"
    assert server.generate() == server.content(server.submit()) == plain
    status = server.status()
    assert {server.job(job)["status"] for job in waiting} == {"queued"}
    assert (status["bottleneck"], status["stages"][-1]["queued"]) == ("interpolator", 4)
    assert not any(worker["jobs"] for stage in status["stages"] for worker in stage["workers"])
    scale(server, 1)
    assert [server.content(job) for job in waiting] == [smooth] * 4
    server.assert_at_rest()


def test_an_optional_pool_in_a_crash_loop_fails_only_the_requests_that_need_it(server):
    smooth = server.generate(seed=2, **SMOOTH)
    server.steering.hold("denoiser", seed=1)
    server.steering.plant("exit", "interpolator", "load")
    with ThreadPoolExecutor() as clients:
        plain = clients.submit(server.sync)
        wait_for(lambda: server.health()["in_flight"])
        needy, stored = clients.submit(server.sync, seed=2, **SMOOTH), server.submit(seed=2, **SMOOTH)
        server.kill_worker("interpolator")
        assert needy.result().json()["error"]["code"] == "stage_unavailable"
        server.steering.plant("none", "denoiser", seed=1)
        assert plain.result().ok and server.sync().ok
    health = server.get("/health")
    assert (health.status_code, health.json()["status"]) == (200, "degraded")
    assert server.sync(**SMOOTH).status_code == 503
    server.steering.clear()
    assert server.content(stored) == smooth
    server.assert_at_rest()


def test_a_restart_without_the_stage_that_a_stored_job_asked_for_fails_that_job_alone(server):
    server.steering.hold("denoiser", seed=1)
    plain, smooth = server.submit(), server.submit(**SMOOTH)
    server.kill_all()
    server.steering.clear()
    with Server(server.folder, "synthetic") as without:
        error = without.finish(smooth)["error"]
        assert error["code"] == "config_changed" and "no interpolator stage" in error["message"]
        assert without.content(plain) == without.generate()
