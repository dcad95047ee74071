"""The web page, in headless Chromium."""

import contextlib
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from tests.support.server import Server, wait_for

FLAGS = [
    "--headless",
    "--window-size=1280,1000",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HTML = """<img src=x onerror="document.title='run'"><script>document.title='run'</script><b id=planted>&amp;</b>"""
DENOISER = '.stage[data-key="denoiser"]'


class Page:
    def __init__(self, browser):
        self.browser = browser
        self.run = browser.execute_script
        self.expected_complaints = None

    def open(self, url):
        self.browser.get(f"{url}/")
        self.wait_for_text("#health", "healthy")

    def find(self, selector):
        return wait_for(lambda: self.browser.find_elements(By.CSS_SELECTOR, selector), 20, selector)[0]

    def count(self, selector):
        return self.run("return document.querySelectorAll(arguments[0]).length", selector)

    def shows(self, selector):
        return self.run("return document.querySelector(arguments[0])?.checkVisibility()", selector)

    def text(self, selector):
        script = (
            "const found = document.querySelector(arguments[0]); return found?.checkVisibility() && found.innerText"
        )
        return self.run(script, selector) or ""

    def wait_for_text(self, selector, wanted):
        with contextlib.suppress(AssertionError):
            wait_for(lambda: wanted in self.text(selector), 20)
        assert wanted in self.text(selector)

    def type(self, selector, *keys):
        self.find(selector).send_keys(Keys.CONTROL, "a", Keys.NULL, *keys)

    def generate(self, prompt, **fields):
        for name, value in fields.items():
            self.type(f"[name={name}]", str(value))
        self.type("[name=prompt]", prompt, Keys.CONTROL, Keys.ENTER)

    def wait_until_playing(self):
        """Returns the video's width."""
        time = "return document.querySelector('video').currentTime"
        first = wait_for(lambda: self.run(time), 30, "the video to start")
        wait_for(lambda: self.run(time) > first, 10, "the video to advance")
        assert self.shows("video")
        return self.find("video").get_property("videoWidth")

    def polls(self):
        return self.run("return performance.getEntriesByName(new URL('health', location)).length")

    def refresh_now(self):
        """Spares the wait for the next poll."""
        self.run("document.dispatchEvent(new Event('visibilitychange'))")


class Proxy(ThreadingHTTPServer):
    """Serves `server` under a prefix. `edit_status` stands in for hardware that the machine may lack."""

    def __init__(self, server, added_headers=None, edit_status=None):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream, self.added_headers, self.edit_status = server, added_headers or {}, edit_status
        self.url = f"http://127.0.0.1:{self.server_port}/prefix"
        self.posts = []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Forward(BaseHTTPRequestHandler):
    def forward(self):
        proxy, path = self.server, self.path.removeprefix("/prefix")
        if path == self.path:
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "POST":
            proxy.posts.append((path, body.decode()))
        reply = proxy.upstream.request(self.command, path, dict(self.headers) | proxy.added_headers, data=body)
        self.send_response(reply.status_code)
        for name in {"Content-Type", "Content-Security-Policy"} & set(reply.headers):
            self.send_header(name, reply.headers[name])
        self.end_headers()
        is_edited = proxy.edit_status and path == "/admin/status"
        with contextlib.suppress(ConnectionError):
            self.wfile.write(proxy.edit_status(reply.content) if is_edited else reply.content)
        return None

    do_GET = do_POST = forward

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH (Debian: chromium, chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in [*FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    # Given a driver's path, Selenium downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """The console must stay empty, but for the failed requests that a test expects."""
    page = Page(browser)
    yield page
    browser.get("about:blank")
    expected = page.expected_complaints
    complaints = [entry["message"] for entry in browser.get_log("browser")]
    assert [line for line in complaints if not (expected and re.search(f"Failed to load.*({expected})", line))] == []


def test_the_page_is_served_under_a_strict_policy(synthetic):
    reply = synthetic.get("/")
    policy = reply.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert not re.search(r'(src|href)="(/|\w+:)', reply.text)
    for name in ("missing.js", "__init__.py", "..%2Faccess.py"):
        assert synthetic.get(f"/page/{name}").json()["error"]["code"] == "not_found"


def test_a_prompt_shows_a_preview_and_then_plays(demo, page):
    seed = 2**64 - 1
    for step in (0, 2):
        demo.steering.hold("denoiser", seed, step)
    page.open(demo.url)
    page.generate("a red circle moving left, new to the prompt cache", seed=seed, num_inference_steps=4)
    page.wait_for_text("#viewer .state", "step")  # Previews are made only once the page listens.
    demo.steering.plant("go on", "denoiser", seed, 0)
    page.wait_for_text("#viewer .state", "denoiser · step 2 of 4")
    wait_for(lambda: page.shows("#viewer img") and page.find("#viewer img").get_property("naturalWidth"), 20)

    page.refresh_now()
    page.wait_for_text(".job[aria-current] .badge", "running")
    page.find('.job[aria-current] .lane[data-key="denoiser"] .span.running')
    page.wait_for_text(f"{DENOISER} .credits", "1 / 2 credits")
    page.wait_for_text(f"{DENOISER} .doing", "1 job")

    demo.steering.clear()
    assert page.wait_until_playing() == 64
    assert f"seed {seed}" in page.text("#viewer .state")
    page.wait_for_text(".job[aria-current] .badge", "completed")
    assert page.count(".job[aria-current] .lane:has(.span:not(.running))") == 3


def test_html_stays_text_and_a_listed_job_can_be_watched_and_cancelled(synthetic, page):
    page.expected_complaints = "400|404"
    synthetic.steering.hold("denoiser", 7)
    synthetic.generate("blocking")
    done = synthetic.submit(HTML, output_format="mp4")
    synthetic.finish(done)
    page.open(synthetic.url)
    page.generate(HTML, seed=7)
    page.wait_for_text("#viewer .prompt", HTML)
    page.wait_for_text(".job[aria-current] .prompt", HTML)
    page.find("#viewer .cancel").click()
    page.wait_for_text("#viewer .state", "Cancelled")
    synthetic.steering.clear()

    page.find(f'.job[data-key="{done}"] .prompt').send_keys(Keys.ENTER)
    assert page.wait_until_playing()
    assert page.text("#viewer .prompt") == HTML

    page.find(f'.job[data-key="{done}"] + .job .prompt').click()
    page.wait_for_text("#viewer .placeholder", "was a blocking request")

    page.generate("x", size="<b id=planted>")
    page.wait_for_text("#generate form .error", "<b id=planted>")
    assert page.find("[name=size]").get_attribute("aria-invalid") == "true"
    assert (page.browser.title, page.count("#planted, img[src=x], body script")) == ("stagepipe", 0)


def test_scaling_and_draining(synthetic, page):
    page.expected_complaints = "400"
    page.open(synthetic.url)
    page.type(f"{DENOISER} input", "99999", Keys.ENTER)
    page.wait_for_text("#pipeline > .error", "Could not scale denoiser. Error 400: replicas")
    try:
        page.type(f"{DENOISER} input", "2", Keys.ENTER)
        wait_for(lambda: page.count(f"{DENOISER} .worker") == 2, 20)
        assert len(synthetic.workers("denoiser")) == 2
        assert page.text(f"{DENOISER} .credits") == "0 / 4 credits"
        assert not page.shows("#pipeline > .error")

        added = synthetic.workers("denoiser")[-1]
        page.find(f'.worker[data-key="{added["id"]}"] button').click()
        assert not page.shows("#confirm label")  # A CPU cannot be cordoned.
        page.find("#confirm .primary").click()
        wait_for(lambda: added["pid"] not in [worker["pid"] for worker in synthetic.workers("denoiser")], 20)
    finally:
        synthetic.post("/admin/stages/denoiser/scale", json={"replicas": 1})
    wait_for(lambda: page.find(f"{DENOISER} input").get_property("value") == "1", 20)


def test_the_bottleneck_is_marked_and_a_refresh_disturbs_nothing(synthetic, page):
    synthetic.steering.hold("denoiser", 1)
    first = synthetic.submit("first")
    page.open(synthetic.url)
    page.type(f"{DENOISER} input", "3")
    field = page.browser.switch_to.active_element
    for _ in range(5):
        last = synthetic.submit("later")
    page.refresh_now()
    page.find(f'.job[data-key="{last}"]')
    page.wait_for_text(f"{DENOISER} .mark", "bottleneck")
    assert page.count(".bottleneck") == 1
    assert page.browser.switch_to.active_element == field
    assert field.get_property("value") == "3"

    webdriver.ActionChains(page.browser, duration=0).click_and_hold(page.find(f'[data-key="{last}"] .prompt')).perform()
    synthetic.submit("pushes the rows down")
    polls = page.polls()
    page.refresh_now()
    wait_for(lambda: page.polls() > polls, 20)
    webdriver.ActionChains(page.browser, duration=0).release().perform()
    page.wait_for_text("#viewer .prompt", "later")
    assert synthetic.job(first)["status"] == "in_progress"


def test_a_hidden_tab_does_not_poll(synthetic, page):
    page.open(synthetic.url)
    # Timers fire at once from here on, so a poll that went on would be seen without waiting a second for it.
    page.run("""
        const [later, send] = [setTimeout, fetch];
        window.sentWhileHidden = 0;
        window.setTimeout = (callback) => later(callback);
        window.fetch = (...given) => ((sentWhileHidden += document.hidden), send(...given));
    """)
    page.browser.minimize_window()
    try:
        wait_for(lambda: page.run("return document.hidden"), 20)
        page.browser.execute_async_script("AbortSignal.timeout(200).onabort = () => arguments[0]()")
        assert page.run("return sentWhileHidden") == 0
        polls = page.polls()
    finally:
        page.browser.set_window_size(1280, 1000)
    wait_for(lambda: page.polls() > polls, 20)


def test_behind_a_proxy_with_admin_disabled_the_prompt_box_works(synthetic, page):
    page.expected_complaints = "403|CONNECTION_RE(FUSED|SET)"
    with Proxy(synthetic, added_headers={"X-Forwarded-For": "127.0.0.1"}) as proxy:
        page.open(proxy.url)
        for panel in ("#pipeline", "#jobs"):
            page.wait_for_text(f"{panel} .unavailable", "set STAGEPIPE_ADMIN_KEY")
        page.generate("through a proxy")
        assert page.wait_until_playing()
        assert not page.shows("#key-form")


def test_a_gpu_can_be_cordoned_and_uncordoned_on_a_narrow_screen(synthetic, page):
    def with_gpus(status):
        return status.replace(b'"cpu"', b'"cuda:0"').replace(b'"cordoned":[]', b'"cordoned":["cuda:1"]')

    page.expected_complaints = "400|404|CONNECTION_RE(FUSED|SET)"  # The page is still polling when the proxy goes.
    worker = synthetic.workers("denoiser")[0]["id"]
    screen = {"width": 360, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    try:
        with Proxy(synthetic, edit_status=with_gpus) as proxy:
            page.open(proxy.url)
            page.find(f"{DENOISER} .worker button").click()
            page.find("#confirm input").click()
            page.find("#confirm .primary").click()
            page.wait_for_text("#pipeline > .error", "only a GPU can be cordoned")
            page.find(".cordoned button").click()
            wait_for(lambda: len(proxy.posts) == 2, 20)
            assert page.run("return document.documentElement.scrollWidth") <= screen["width"]
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert proxy.posts == [(f"/admin/workers/{worker}/drain", "cordon=true"), ("/admin/devices/cuda%3A1/uncordon", "")]


def test_keys_a_full_queue_and_a_server_that_stops(tmp_path, page):
    page.expected_complaints = "401|429|503|ERR_"
    keys = {"STAGEPIPE_API_KEY": "api-kéy", "STAGEPIPE_ADMIN_KEY": "admin-key"}
    with Server(tmp_path, "synthetic", "limits.max_queued_jobs=1", env=keys, key="admin-key") as server:
        assert requests.get(f"{server.url}/page/main.js").ok
        page.open(server.url)
        page.type("#key", "wrong", Keys.ENTER)
        page.wait_for_text("#key-form .error", "did not accept")
        page.type("#key", "api-kéy", Keys.ENTER)
        page.wait_for_text("#key-form label", "need the admin key")
        page.generate("with a key")
        assert page.wait_until_playing()
        page.type("#key", "admin-key", Keys.ENTER)
        page.wait_for_text(".job .prompt", "with a key")

        page.open(server.url)
        page.type('.stage[data-key="encoder"] input', "0", Keys.ENTER)
        assert not page.shows("#key-form")
        page.find("#confirm .primary").click()
        page.wait_for_text("#trouble", "encoder has 0")
        page.generate("waits")
        page.wait_for_text("#viewer .state", "Queued")
        page.generate("finds the queue full")
        page.wait_for_text("#generate form .error", "Error 429")

        server.process.terminate()
        wait_for(lambda: server.health()["status"] == "stopping")
        page.generate("comes too late")
        page.wait_for_text("#generate form .error", "Error 503")
    page.refresh_now()
    page.wait_for_text("#trouble", "cannot be reached")
    page.wait_for_text("#viewer > .error", "cannot be reached")
    page.find("#forget-key").click()
    assert page.run("return sessionStorage.length + localStorage.length") == 0
