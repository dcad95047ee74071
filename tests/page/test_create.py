"""The Create view, in headless Chromium, with only an API key."""

import io

import pytest
from PIL import Image
from selenium.webdriver import ActionChains
from selenium.webdriver.common.keys import Keys

from tests.support.browser import HTML, LAPTOP, PHONE, until
from tests.support.editing import png
from tests.support.studio import ANIMATOR, API_KEY, EDITOR, SOUND, finished, listed, look, store

IS_ON_SCREEN = """(({top, bottom, left, right}) => top >= 0 && bottom <= innerHeight && right <= innerWidth
    && it.contains(document.elementFromPoint((left + right) / 2, (top + bottom) / 2)))(it.getBoundingClientRect())"""


@pytest.fixture
def create(studio, page):
    page.open(studio.url, key=API_KEY)
    return page


def tile(job):
    return f'.tile[data-key="{job}"]'


def fields_shown(page):
    return page.each("#composer :is(.fields, #uploads) [name]", "it.name")


def content(server, job):
    finished(server, job)
    return server.get(f"/v1/jobs/{job}/content").content


def width_of_image(page):
    return until(lambda: page.wait_until_shown("img.result").get_property("naturalWidth"))


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_progress_a_preview_cancel_and_download_are_all_on_the_screen(studio, create, size):
    seed = 2**64 - 1
    for step in (0, 2):
        studio.steering.hold("denoiser", seed, step)
    create.emulate(size)
    create.generate("a red circle\nmoving left", seed=seed)
    create.wait_for_text("#viewer .doing", "step")  # Previews are made only once the page listens.
    studio.steering.plant("go on", "denoiser", seed, 0)
    create.wait_for_text("#viewer .doing", "denoiser · step 2")
    assert until(lambda: create.wait_until_shown(".preview").get_property("naturalWidth")) == 4
    assert create.each("#screen, #viewer progress, .cancel", IS_ON_SCREEN) == [True] * 3

    studio.steering.clear()
    assert create.wait_until_playing() == 32
    assert create.each("video.result, .download", IS_ON_SCREEN) == [True] * 2
    assert create.find(".download").get_attribute("download") == f"a-red-circle-moving-left-{seed}.mp4"
    assert str(seed) in create.text("#details dl")
    assert look(studio, create.watched())["prompt"] == "a red circle\nmoving left"
    assert create.run("return document.documentElement.scrollWidth") <= size[0]


def test_the_form_is_made_from_what_each_model_takes(studio, create):
    assert create.each(".tasks span", "it.innerText") == ["Video", "Image", "Extend"]
    assert fields_shown(create) == [
        *("image", "last_frame", "video", "mask", "negative_prompt", "size", "num_frames", "n"),
        *("num_inference_steps", "guidance_scale", "seed", "fps", "sigmas"),
        *("extra_params.tiled", "extra_params.look", "extra_params.gain"),
    ]
    create.click('.tasks [data-key="image"]')
    assert {"last_frame", "video", "num_frames", "fps"}.isdisjoint(fields_shown(create))

    create.choose("[name=model]", SOUND)
    assert fields_shown(create) == ["audio_length", "n", "num_inference_steps", "seed", "output_format"]
    assert not any(map(create.shows, (".tasks", "#uploads", "#adapters")))
    create.generate("rain", audio_length=11)
    create.expected_complaints = "400"
    create.wait_for_text("#composer .error", "the limit is 10")
    create.generate("rain", audio_length=2)
    until(lambda: create.wait_until_shown("audio").get_property("duration") == 2)
    assert look(studio, create.watched())["model"] == SOUND and not create.shows("#composer .error")


def test_an_image_to_video_model_has_a_field_for_its_image(studio, create, tmp_path):
    (file := tmp_path / "a; <b id=planted>.png").write_bytes(png("red", (64, 16)))
    create.choose("[name=model]", ANIMATOR)
    create.generate("it moves")
    create.wait_for_text("#composer .error", "Add the image")
    create.find("[name=image]").send_keys(str(file))
    assert not create.shows("#composer .error") and not create.shows("[name=image]")
    create.click("#composer .primary")
    assert create.wait_until_playing() == 64
    assert studio.get(f"/v1/jobs/{create.watched()}/inputs/image").content == file.read_bytes()

    create.click(".upload button")
    with file.open("wb") as large:
        large.truncate(33 * 2**20)
    create.find("[name=image]").send_keys(str(file))
    create.generate("it is too large")
    create.wait_for_text("#composer .error", "come to 33 MiB, and this model takes 32 MiB")


def test_a_double_click_makes_one_job_and_a_cancelled_one_has_not_failed(studio, create):
    studio.steering.hold("denoiser", 7)
    create.fill(prompt=HTML, seed=7)
    ActionChains(create.browser, duration=0).click(create.find("#composer .primary")).pause(0.2).click().perform()
    create.click(".cancel")
    create.wait_for_text("#viewer .badge", "cancelled")
    assert [(job["status"], job["prompt"]) for job in listed(studio)] == [("failed", HTML)]
    create.wait_until_each(".tile .badge", "[it.innerText, it.dataset.tone]", [["cancelled", "plain"]])
    assert not create.shows("#viewer .failure") and create.text("#details .prompt") == HTML

    studio.steering.plant("raise", "denoiser", 7)
    create.generate("fails")
    create.wait_for_text("#viewer .failure", "planted failure")
    create.wait_until_each(".tile .badge", "it.dataset.tone", ["bad", "plain"])


def test_an_image_outlasts_a_bad_request_a_reload_and_the_next_job(studio, create):
    create.expected_complaints = "400"
    create.click('.tasks [data-key="image"]')
    create.generate("first", size="48x32")
    assert width_of_image(create) == 48
    first = create.watched()
    create.generate("bad", size="<b id=planted>")
    create.wait_for_text("#composer .error", "<b id=planted>")
    assert create.each("[aria-invalid]", "it.name") == ["size"] and width_of_image(create) == 48

    for step in (0, 2):
        studio.steering.hold("denoiser", 5, step)
    create.generate("second", size="16:4", seed=5)
    second = create.watched(other_than=first)
    create.reload()
    assert create.each("[name=prompt], [name=size]", "it.value") == ["second", "16:4"]
    create.wait_for_text("#viewer .doing", "step")
    studio.steering.plant("go on", "denoiser", 5, 0)
    create.wait_until_shown(".preview")
    create.generate("while the second runs", seed=6)
    third = create.watched(other_than=second)
    studio.steering.clear()
    assert [finished(studio, job)["size"] for job in (second, third)] == ["64x16", "64x16"]

    create.click(f"{tile(first)} a")
    create.wait_for_text("#details .prompt", "first")
    assert width_of_image(create) == 48


def test_each_of_several_outputs_can_be_seen_and_the_url_keeps_which(studio, create):
    name = "document.querySelector('.download').download"
    create.generate("two", n=2, seed=10)
    create.click(".outputs li:nth-child(2) a")
    create.reload()
    create.wait_until_playing()
    assert create.each(".outputs [aria-current]", f"[it.ariaLabel, {name}]") == [["Output 2 of 2", "two-11.mp4"]]
    create.wait_until_each(".outputs img, .tile img", "it.naturalWidth", [32] * 3)
    assert "2 clips" in create.text(".tile .kind")

    create.browser.execute_cdp_cmd(
        "Page.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(studio.folder)}
    )
    create.click(".download")
    until((saved := studio.folder / "two-11.mp4").exists)
    assert saved.read_bytes() == studio.get(f"/v1/jobs/{create.watched()}/content?index=1").content


def test_a_running_job_can_be_reached_behind_fifty_newer_ones(studio, page):
    studio.steering.hold("denoiser", 8)
    running = store(studio, model=SOUND, seed=8, prompt="the old one")
    newer = [store(studio, output_format="png", num_inference_steps=1) for _ in range(50)]
    finished(studio, newer[-1])
    pages = [newer[:25:-1], newer[25:1:-1], [newer[1], newer[0], running]]
    page.open(studio.url, key=API_KEY)
    for button, expected in (("older", 1), ("older", 2), ("newer", 1), ("newer", 0), ("older", 1)):
        page.click(f"#gallery .{button}")
        page.wait_until_each(".tile", "it.dataset.key", pages[expected])
    page.reload()
    page.wait_until_each(".tile", "it.dataset.key", pages[1])

    page.choose("#gallery select", "in_progress")
    page.wait_until_each(".tile", "it.dataset.key", [running])
    page.find(f"{tile(running)} a").send_keys(Keys.ENTER)
    page.wait_for_text("#details .prompt", "the old one")
    assert page.shows(".cancel")


def test_use_again_makes_the_same_bytes_and_delete_asks_first(studio, create):
    settings = {"seed": 2**63 + 1, "size": "48x32", "guidance_scale": 2, "negative_prompt": "blur", "look": "warm"}
    files = [("image", png("red")), ("image", png("blue")), ("last_frame", png("green"))]
    first = store(studio, files, lora='{"name": "oil", "scale": 0.5}', tiled=True, **settings)
    create.choose("[name=model]", SOUND)
    create.refresh_now()
    create.click(f"{tile(first)} a")
    create.click(".reuse")
    create.wait_until_each(".upload .name, #adapters .name", "it.innerText", ["Image", "Image", "Last frame", "oil"])
    create.click("#composer .primary")
    again = create.watched(other_than=first)
    assert content(studio, again) == content(studio, first)
    assert [look(studio, again)[part] for part in ("settings", "warnings")] == [look(studio, first)["settings"], []]

    create.click("#adapters .add")
    create.type("#adapters li:last-child input", "0.25")
    create.click("#adapters li:first-child button")
    create.type("[name=negative_prompt]", Keys.DELETE)
    create.generate("changed")
    changed = finished(studio, create.watched(other_than=again))
    assert (changed["lora"], changed["negative_prompt"]) == ([{"name": "ink", "scale": 0.25, "expert": None}], "")

    create.wait_for_text("#details .prompt", "changed")
    create.click(".delete")
    create.click("#confirm button:not(.primary)")
    assert len(listed(studio)) == 3
    create.click(".delete")
    create.click("#confirm .primary")
    create.wait_until_each(".tile", "it.dataset.key", [again, first])
    create.expected_complaints = "404"
    create.browser.back()
    create.wait_for_text("#screen .message", "It was deleted")


def test_a_result_can_be_masked_animated_extended_and_edited(studio, create):
    def next_job(button, source):
        create.click(button)
        create.wait_until_shown(".upload")
        if button == ".edit" and source["modality"] == "image":
            create.wait_until_each(".upload img", "it.naturalWidth", [32])
            create.click(".paint")
            brush = ActionChains(create.browser, duration=0).move_to_element(create.find(".easel"))
            brush.click_and_hold().move_by_offset(100, 0).release().perform()
            create.click("#painter .primary")
            create.wait_until_each(".upload .name", "it.innerText", ["Image", "Mask"])
        create.generate(button)
        job = finished(studio, create.watched(other_than=source["id"]))
        create.wait_for_text("#details .prompt", button)
        sent = studio.get(f"/v1/jobs/{job['id']}/inputs/{job['inputs'][0]}").content
        assert (job["model"], sent) == (EDITOR, content(studio, source["id"]))
        return job

    image = finished(studio, store(studio, output_format="png"))
    create.open(studio.url, f"create?job={image['id']}")
    masked = next_job(".edit", image)
    mask = Image.open(io.BytesIO(studio.get(f"/v1/jobs/{masked['id']}/inputs/mask").content)).convert("RGBA")
    assert [mask.getpixel((x, 512)) for x in (300, 600)] == [(0, 0, 0, 255), (255, 255, 255, 255)]
    clip = next_job(".animate", masked)
    longer = next_job(".extend", clip)
    edited = next_job(".edit", longer)
    made = [(job["inputs"], job["num_frames"]) for job in (clip, longer, edited)]
    assert made == [(["image"], 9), (["extend"], 17), (["video"], 17)]


def test_a_tenant_sees_only_its_own_jobs_and_signing_out_forgets_them(studio, page):
    page.expected_complaints = "404"
    other = finished(studio, store(studio))["id"]
    page.open(studio.url, f"create?job={other}", key=studio.tenant_key)
    page.wait_for_text("#screen .message", "belongs to another key")
    page.generate("mine")
    page.wait_until_each(".tile .prompt", "it.innerText", ["mine"])
    page.click("#forget-keys")
    page.wait_until_shown("#key")
    assert page.run("return [sessionStorage.length, localStorage.length, document.cookie]") == [0, 0, ""]
