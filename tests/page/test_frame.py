"""What both views share: how the page is served, keys, polling, labels, and a server that goes away."""

import re

import requests
from selenium.webdriver import ActionChains
from selenium.webdriver.common.keys import Keys

from tests.page.proxy import Proxy
from tests.support.browser import until
from tests.support.editing import png
from tests.support.studio import ADMIN_KEY, API_KEY, finished, store


def test_the_page_needs_no_key_and_is_served_under_a_strict_policy(studio):
    reply = requests.get(studio.url)
    policy = reply.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert not re.search(r'(src|href)="(/|\w+:)', reply.text)
    assert requests.get(f"{studio.url}/page/create/view.js").ok
    for name in ("missing.js", "__init__.py", "..%2Faccess.py", "create"):
        assert requests.get(f"{studio.url}/page/{name}").json()["error"]["code"] == "not_found"


def test_a_mistyped_key_costs_nothing_and_its_error_goes_with_the_right_one(studio, page):
    studio.steering.hold("denoiser", 9)
    page.browser.get(studio.url)
    page.type("#key", "wrong", Keys.ENTER)
    page.wait_for_text("#key-form .error", "did not accept")
    page.type("#key", API_KEY, Keys.ENTER)
    page.generate("in progress", seed=9)
    job = page.watched()

    page.click("nav [data-view=operate]")
    page.wait_for_text("#key-form label", "Admin key")
    assert not page.shows("#key-form .error")
    page.type("#key", "admin-kye", Keys.ENTER)
    page.wait_for_text("#key-form .error", "did not accept")
    page.click("nav [data-view=create]")
    page.wait_until_shown(".cancel")
    page.reload()
    studio.steering.clear()
    assert page.wait_until_playing() and page.watched() == job

    page.click("nav [data-view=operate]")
    page.type("#key", ADMIN_KEY, Keys.ENTER)
    page.wait_for_text(".job .prompt", "in progress")
    assert not any(page.each(".error, .banner", "it.checkVisibility()"))


def test_behind_a_proxy_create_uses_only_public_routes_and_no_url_holds_the_key(studio, page):
    page.expected_complaints = "ERR_"  # The page is still polling when the proxy goes.
    with Proxy(studio) as proxy:
        page.open(proxy.url, key=studio.tenant_key)
        page.generate("through a proxy")
        assert page.wait_until_playing()
        page.wait_until_each(".tile img", "it.naturalWidth", [32])
    assert {path.split("/")[1] for path in proxy.paths} == {"", "page", "health", "v1"}
    assert studio.tenant_key not in " ".join([*proxy.paths, page.browser.current_url])


def test_with_no_keys_create_works_through_a_proxy_and_operate_says_why_it_does_not(synthetic, page):
    page.expected_complaints = "403|ERR_"
    with Proxy(synthetic, added_headers={"X-Forwarded-For": "127.0.0.1"}) as proxy:
        page.browser.get(f"{proxy.url}/#operate")
        page.wait_for_text("#refusal", "set STAGEPIPE_ADMIN_KEY")
        page.click("nav [data-view=create]")
        page.generate("through a proxy")
        assert page.wait_until_playing()
        assert not any(map(page.shows, ("#key-form", "#refusal", "#forget-keys")))


def test_a_job_can_be_made_by_keyboard_and_every_control_has_a_name(studio, page):
    def press(*keys):
        ActionChains(page.browser, duration=0).send_keys(*keys).perform()

    def tab_to(selector):
        for _ in range(60):
            if page.run("return document.activeElement.matches(arguments[0])", selector):
                return
            press(Keys.TAB)
        raise AssertionError(f"Tab never reaches {selector}")

    def unnamed():
        roles = {"button", "link", "textbox", "combobox", "radio", "spinbutton", "progressbar", "image", "region"}
        nodes = page.browser.execute_cdp_cmd("Accessibility.getFullAXTree", {})["nodes"]
        controls = [node for node in nodes if not node["ignored"] and node["role"]["value"] in roles]
        assert len(controls) > 10
        return [node for node in controls if not node["name"]["value"].strip()]

    first = finished(studio, store(studio, [("image", png("red"))], lora="ink", n=2))["id"]
    page.browser.get(studio.url)
    page.wait_until_shown("#key")
    press(API_KEY, Keys.ENTER)
    page.wait_until_shown(".tile")
    tab_to(".tile a")
    press(Keys.ENTER)
    page.wait_until_playing()
    tab_to(".reuse")
    press(Keys.ENTER)
    page.wait_until_shown(".upload")
    press(" again")
    tab_to(".more summary")
    press(Keys.ENTER)
    assert unnamed() == []
    tab_to("#composer .primary")
    press(Keys.ENTER)
    assert finished(studio, page.watched(other_than=first))["prompt"] == "a again"
    page.open(studio.url, "operate", key=ADMIN_KEY)
    assert unnamed() == []


def test_a_hidden_tab_does_not_poll(studio, page):
    page.open(studio.url, key=API_KEY)
    # Timers fire at once from here on, so a poll that went on would be seen without waiting for it.
    page.run("""
        const [later, send] = [setTimeout, fetch];
        window.polls = {true: 0, false: 0};
        window.setTimeout = (callback) => later(callback);
        window.fetch = (path, ...rest) => ((polls[document.hidden] += path === "health"), send(path, ...rest));
    """)
    page.browser.minimize_window()
    try:
        until(lambda: page.run("return document.hidden"))
        page.browser.execute_async_script("AbortSignal.timeout(200).onabort = () => arguments[0]()")
        polls = page.run("return polls")
        assert polls["true"] == 0
    finally:
        page.browser.set_window_size(1400, 1000)
    until(lambda: page.run("return polls.false") > polls["false"])


def test_results_and_running_jobs_outlast_a_restart_and_its_errors_do_not(studio, page):
    page.expected_complaints = "503|ERR_"
    done = finished(studio, store(studio, output_format="png", prompt="before"))["id"]
    studio.steering.hold("denoiser", 11)
    page.open(studio.url, key=API_KEY)
    page.generate("across the restart", seed=11)
    page.wait_for_text("#viewer .badge", "running")
    try:
        studio.kill_all()
        page.wait_for_text("#trouble", "cannot be reached")
        page.generate("comes too late")
        page.wait_for_text("#composer .error", "cannot be reached")
        page.click(".cancel")
        page.wait_for_text("#viewer .problem", "cannot be reached")
    finally:
        studio.steering.clear()
        studio.restart()
    assert page.wait_until_playing() and page.text("#details .prompt") == "across the restart"
    page.wait_for_text("#health", "healthy")
    assert not any(page.each(".error, .banner", "it.checkVisibility()"))

    page.reload()
    page.click(f'.tile[data-key="{done}"] a')
    page.wait_until_each("img.result", "it.naturalWidth", [32])
