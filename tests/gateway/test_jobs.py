"""/v1/jobs, which stores, lists and follows a job of any kind; and /admin/devices."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import requests

from stagepipe.config.devices import Gpu
from stagepipe.config.plan import load_plan
from stagepipe.engine import devices_of
from stagepipe.protocol.memory import CardBudget
from tests.support.clips import decode_picture
from tests.support.editing import encode_clip, png, ramp
from tests.support.events import read_events, read_until
from tests.support.server import wait_for
from tests.support.studio import ANIMATOR, EDITOR, SOUND, finished, listed, look, store


def content(server, job, **query):
    return server.get(f"/v1/jobs/{job}/content", params=query)


@pytest.mark.parametrize(
    ("fields", "modality", "media_type"),
    [
        ({"lora": '{"name": "ink", "scale": 0.5}', "look": "warm", "sigmas": "1,0.5"}, "video", "video/mp4"),
        ({"output_format": "jpeg", "output_compression": 40, "size": "48x32"}, "image", "image/jpeg"),
        ({"model": SOUND, "audio_length": 0.25}, "audio", "audio/wav"),
    ],
)
def test_every_kind_is_stored_and_its_settings_make_it_again(studio, fields, modality, media_type):
    job = finished(studio, store(studio, n=2, **fields))
    assert (job["object"], job["modality"], job["status"], job["inputs"]) == ("job", modality, "completed", [])
    assert str(studio.folder) not in str(job)
    first, second = (content(studio, job["id"], index=index) for index in (0, 1))
    assert first.headers["Content-Type"] == media_type and first.content != second.content

    reply = studio.post("/v1/jobs", json={"model": job["model"], "prompt": job["prompt"], **job["settings"]})
    again = finished(studio, reply.json()["id"])
    assert (again["settings"], again["warnings"]) == (job["settings"], [])
    assert content(studio, again["id"], index=1).content == second.content

    thumbnail = content(studio, job["id"], variant="thumbnail", index=1)
    if modality == "audio":
        assert (thumbnail.json()["error"]["code"], job["seconds"]) == ("no_thumbnail", "0.25")
    else:
        assert "{1}x{0}".format(*decode_picture(thumbnail.content).shape) == job["size"]
    assert studio.delete(f"/v1/jobs/{job['id']}").json()["object"] == "job.deleted"
    assert look(studio, job["id"])["error"]["code"] == "job_not_found"


def test_one_cursor_pages_through_every_kind_and_model(studio):
    kinds = [{"output_format": "png"}, {"model": SOUND}, {}, {"output_format": "png"}]
    jobs = [finished(studio, store(studio, **fields))["id"] for fields in kinds] + [studio.submit()]
    for index, job in enumerate(jobs):
        assert [found["id"] for found in listed(studio, after=job)] == jobs[:index][::-1]
        assert [found["id"] for found in listed(studio, after=job, order="asc", limit=2)] == jobs[index + 1 :][:2]
    assert [found["id"] for found in studio.get("/v1/videos").json()["data"]] == [jobs[4], jobs[2]]
    assert [found["id"] for found in listed(studio, model=SOUND)] == [jobs[1]]
    for path in ("", f"/{jobs[0]}", f"/{jobs[0]}/content", f"/{jobs[0]}/inputs/image"):
        assert requests.get(f"{studio.url}/v1/jobs{path}").status_code == 401


def test_an_image_has_events_and_can_be_cancelled(studio):
    studio.steering.hold("denoiser", 3, 0)
    studio.steering.hold("denoiser", 3, 2)
    job = store(studio, output_format="png", seed=3)
    with studio.get(f"/v1/jobs/{job}/events", stream=True) as reply:
        events = read_events(reply)
        assert next(events)["modality"] == "image"
        read_until(events, "progress")
        studio.steering.plant("go on", "denoiser", 3, 0)
        read_until(events, "preview")
        assert look(studio, job)["waiting_for"] is None
        assert studio.post(f"/v1/jobs/{job}/cancel").json()["error"]["code"] == "cancelled"
        assert list(events)[-1]["type"] == "failed"
    assert studio.get("/admin/jobs").json()["jobs"][0]["error_code"] == "cancelled"


def test_a_job_names_the_pool_that_it_waits_for(studio):
    studio.steering.hold("denoiser", 4)
    jobs = [store(studio, seed=4) for _ in range(3)]  # The worker holds the second, but has not begun it.
    wait_for(lambda: [look(studio, job)["waiting_for"] for job in jobs] == [None, "denoiser", "denoiser"], 20)


def test_inputs_come_back_as_they_were_sent(studio):
    images, clip = [png("red"), png("blue")], encode_clip(ramp(5))
    job = finished(studio, store(studio, files=[("image", image) for image in images]))
    replies = [studio.get(f"/v1/jobs/{job['id']}/inputs/{name}") for name in job["inputs"]]
    assert [reply.content for reply in replies] == images
    assert replies[0].headers["Content-Type"] == "application/octet-stream"
    for name in ("mask", "mp4", "..%2Fjobs.sqlite3"):
        assert studio.get(f"/v1/jobs/{job['id']}/inputs/{name}").json()["error"]["code"] == "input_not_found"

    longer = studio.post("/v1/videos/extensions", data={"prompt": "a"}, files={"video": clip}).json()["id"]
    assert finished(studio, longer)["inputs"] == ["extend"]
    assert studio.get(f"/v1/jobs/{longer}/inputs/extend").content == clip


def test_a_model_lists_the_fields_that_have_no_default(studio):
    assert [model["optional_fields"] for model in studio.get("/v1/models").json()["data"]] == [["sigmas"], [], []]


def test_a_device_has_the_workers_of_every_model(studio):
    finished(studio, store(studio))
    (cpu,) = [device for device in studio.get("/admin/devices").json()["devices"] if device["workers"]]
    assert [worker["model"] for worker in cpu["workers"]] == [EDITOR, EDITOR, SOUND, ANIMATOR]
    assert (cpu["name"], cpu["host"]) == ("cpu", None)
    assert cpu["capacity_bytes"] > cpu["workers"][1]["peak_bytes"] > 2**20


def test_idle_cards_are_listed_and_another_hosts_card_is_kept_apart():
    plan = replace(load_plan("synthetic"), cards=(Gpu("0", "a", "H100", 1000, reserved_mib=24), Gpu("1")))
    plan = replace(plan, budgets=(CardBudget(name="cuda:0", capacity_bytes=None, resident_bytes=9, workers=()),))
    workers = [SimpleNamespace(id=f"w{pid}", pid=pid, host=f"h{pid}", device="cuda:0") for pid in (1, 2)]
    pool = SimpleNamespace(plan=plan.pools[1], workers=workers, local_pids=[1])
    snapshot = SimpleNamespace(plan=plan, pools=[pool], cordoned=["cuda:1"], peak_memory_bytes={"denoiser": 7.0})
    snapshot.model = SimpleNamespace(admission=SimpleNamespace(default_job=None))
    assert [device.counted_bytes for device in devices_of([snapshot]).devices] == [9, None, None]
    found = [
        (device.name, device.host, device.capacity_bytes, device.cordoned, [worker.id for worker in device.workers])
        for device in devices_of([snapshot]).devices
    ]
    assert found == [
        ("cuda:0", None, 976 * 2**20, False, ["w1"]),
        ("cuda:1", None, None, True, []),
        ("cuda:0", "h2", None, False, ["w2"]),
    ]
