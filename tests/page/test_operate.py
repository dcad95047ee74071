"""The Operate view, in headless Chromium."""

import json

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.keys import Keys

from tests.page.proxy import Proxy
from tests.support.browser import HTML, PHONE, until
from tests.support.studio import ADMIN_KEY, ANIMATOR, EDITOR, SOUND, TENANT, finished, store


@pytest.fixture
def operate(studio, page):
    page.open(studio.url, "operate", key=ADMIN_KEY)
    return page


def denoiser_of(model):
    return f'.pipeline[data-key="{model}"] .stage[data-key="denoiser"]'


def status_of(server, model):
    return server.get("/admin/status", params={"model": model}).json()["stages"][-1]


def replicas(server):
    return [status_of(server, model)["replicas"] for model in (EDITOR, SOUND, ANIMATOR)]


def test_every_model_is_shown_and_a_change_goes_to_its_own(studio, operate):
    operate.expected_complaints = "400"
    assert operate.each(".pipeline h2", "it.innerText") == [EDITOR, SOUND, ANIMATOR]
    pool, problem = denoiser_of(SOUND), f'.pipeline[data-key="{SOUND}"] > .error'
    operate.type(f"{pool} input", "99999", Keys.ENTER)
    operate.click("#confirm .primary")
    operate.wait_for_text(problem, "Could not scale denoiser: replicas")
    assert operate.each(f"{pool} input", "it.value") == ["1"]
    try:
        operate.type(f"{pool} input", "2", Keys.ENTER)
        operate.wait_until_each(f"{pool} .worker", "it.dataset.state", ["idle", "idle"])
        assert replicas(studio) == [1, 2, 1] and not operate.shows(problem)

        added = status_of(studio, SOUND)["workers"][-1]
        operate.click(f'{pool} .worker[data-key="{added["id"]}"] button')
        assert not operate.shows("#confirm label")  # A CPU cannot be cordoned.
        operate.click("#confirm .primary")
        until(lambda: added["pid"] not in [worker["pid"] for worker in status_of(studio, SOUND)["workers"]])
    finally:
        studio.post("/admin/stages/denoiser/scale", params={"model": SOUND}, json={"replicas": 1})
    operate.wait_until_each(f"{pool} input", "it.value", ["1"])
    until(lambda: len(status_of(studio, SOUND)["workers"]) == 1)
    studio.wait_healthy()


def test_a_digit_typed_after_the_old_one_is_questioned(studio, operate):
    field = operate.find(f"{denoiser_of(EDITOR)} input")
    field.send_keys(Keys.END, "2", Keys.ENTER)
    operate.wait_for_text("#confirm h2", "Scale denoiser from 1 to 12?")
    operate.browser.switch_to.active_element.send_keys(Keys.ENTER)  # The focus is on the safe answer.
    until(lambda: field.get_property("value") == "1")
    assert replicas(studio) == [1, 1, 1]


def test_a_job_that_waits_for_an_empty_pool_says_so_in_both_views(studio, operate):
    try:
        operate.type(f"{denoiser_of(EDITOR)} input", "0", Keys.ENTER)
        operate.click("#confirm .primary")
        operate.wait_for_text("#trouble", f"{EDITOR}: denoiser has 0")
        until(lambda: not status_of(studio, EDITOR)["workers"])
        job = store(studio, prompt=HTML)
        until(lambda: studio.get(f"/v1/jobs/{job}").json()["waiting_for"] == "denoiser")
        operate.wait_for_text(".job .badge", "waiting")
        assert operate.text(".job .prompt") == HTML
        operate.click(".job .prompt")
        operate.wait_for_text("#viewer .doing", "waiting for denoiser")
        assert operate.each("#viewer .badge, .tile .badge", "it.innerText") == ["waiting"] * 2

        operate.click(".cancel")
        operate.click("nav [data-view=operate]")
        operate.wait_until_each(".job .badge", "[it.innerText, it.dataset.tone]", [["cancelled", "plain"]])
        assert not operate.shows(".job .error")
    finally:
        studio.post("/admin/stages/denoiser/scale", json={"replicas": 1})
        studio.wait_healthy()


def test_the_bottleneck_is_marked_and_a_refresh_disturbs_nothing(studio, operate):
    pool = denoiser_of(EDITOR)
    studio.steering.hold("denoiser", 1)
    first = store(studio, seed=1)
    operate.type(f"{pool} input", "3")
    field = operate.browser.switch_to.active_element
    last = [store(studio, seed=1, prompt=f"later {index}") for index in range(5)][-1]
    operate.find(f'.job[data-key="{last}"]')
    operate.wait_for_text(f"{pool} .mark", "bottleneck")
    operate.wait_for_text(f"{pool} .credits", "2 / 2 credits")
    operate.find(f'.job[data-key="{first}"] .lane[data-key="denoiser"] .span.running')
    assert operate.browser.switch_to.active_element == field and field.get_property("value") == "3"

    link = operate.find(f'[data-key="{last}"] .prompt')
    operate.run("arguments[0].scrollIntoView({block: 'center'}); performance.clearResourceTimings()", link)
    ActionChains(operate.browser, duration=0).click_and_hold(link).perform()
    store(studio, prompt="pushes the rows down")
    operate.refresh_now()
    until(lambda: operate.run("return performance.getEntriesByType('resource').length") > 8)
    ActionChains(operate.browser, duration=0).release().perform()
    assert operate.watched() == last


def test_memory_servers_and_tenants(studio, operate):
    for model in (EDITOR, SOUND):
        reply = studio.post(
            "/v1/jobs", {"Authorization": f"Bearer {studio.tenant_key}"}, json={"prompt": "a", "model": model}
        )
        finished(studio, reply.json()["id"])
    ended = next(row for row in studio.get("/admin/usage").json()["tenants"] if row["tenant"] == TENANT)["jobs"]
    operate.wait_until_each(f'#tenants [data-key="{TENANT}"] .ended', "it.innerText", [str(ended)])
    assert not operate.shows("#scope")  # It is for a server among others.
    assert ended >= 2 and TENANT in operate.text(".job .times")
    assert operate.each("#servers tbody tr", "it.cells[1].innerText + ' ' + it.cells[2].innerText") == [
        f"{model} ready" for model in (EDITOR, SOUND, ANIMATOR)
    ]
    assert f"{SOUND} / denoiser-" in operate.text('.device[data-key="cpu"] .legend')
    assert "iB at peak" in operate.text('.device[data-key="cpu"] .memory')


def test_gpus_on_a_phone(studio, page):
    worker = status_of(studio, SOUND)["workers"][0]["id"]
    card = {"host": None, "product": "H100", "capacity_bytes": 80 * 2**30, "counted_bytes": 30 * 2**30}
    use = {"model": SOUND, "stage": "denoiser", "id": worker, "peak_bytes": 20 * 2**30}
    cards = [
        card | {"name": "cuda:0", "cordoned": False, "workers": [use]},
        card | {"name": "cuda:1", "cordoned": True, "workers": []},
    ]
    edits = {
        "/admin/status": lambda status: status.replace(b'"cpu"', b'"cuda:0"'),
        "/admin/devices": lambda _: json.dumps({"devices": cards}).encode(),
    }
    page.expected_complaints = "400|404|ERR_"  # The page is still polling when the proxy goes.
    page.emulate(PHONE)
    with Proxy(studio, edits=edits) as proxy:
        page.open(proxy.url, "operate", key=ADMIN_KEY)
        assert page.text(".device .memory") == "20 GiB at peak · 30 GiB counted · 80 GiB in all"
        assert page.each(".stack .span", "it.style.width") == ["25%"]
        page.click(f"{denoiser_of(SOUND)} .worker button")
        page.click("#confirm input")
        page.click("#confirm .primary")
        page.wait_for_text(f'.pipeline[data-key="{SOUND}"] > .error', "only a GPU can be cordoned")
        page.click('[aria-label="Uncordon cuda:1"]')
        until(lambda: len(proxy.posts) == 2)
        assert page.run("return document.documentElement.scrollWidth") <= PHONE[0]
    drain = f"/admin/workers/{worker}/drain?model=acme%2Fsound+one"
    assert proxy.posts == [(drain, "cordon=true"), ("/admin/devices/cuda%3A1/uncordon", "")]
