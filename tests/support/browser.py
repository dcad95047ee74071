"""Headless Chromium, and the page as a user works it."""

import os
import re
import shutil
import time

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

LAPTOP, PHONE = (1366, 650), (390, 760)
HTML = """<img src=x onerror="document.title='run'"><script>document.title='run'</script><b id=planted>&amp;</b>"""
NEEDS = "needs chromium and chromedriver on PATH (Debian: chromium, chromium-driver)"
_FLAGS = [
    "--headless",
    "--window-size=1400,1000",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Without these, Chromium starts a process for each page that is loaded, and more to draw its own address bar.
    "--disable-extensions",
    "--process-per-site",
    "--disable-features=BackForwardCache,ProactivelySwapBrowsingInstance,RenderDocument,SpareRendererForSitePerProcess,"
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,AutofillServerCommunication",
]
_WAIT_S, _LOOK_EVERY_S = 60, 0.1
_FREEZE_VIDEOS = "addEventListener('timeupdate', ({target}) => target.currentTime && target.pause(), true)"
"""Drawing a looping clip without a GPU would take most of a core."""


def start_chromium():
    """None if it is not installed."""
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        return None
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in [*_FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    # Given a driver's path, Selenium downloads nothing.
    browser = webdriver.Chrome(options, webdriver.ChromeService(driver))
    browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": _FREEZE_VIDEOS})
    return browser


def until(look, is_wanted=bool, what=""):
    """Returns what `look` sees once that is wanted. Each look is a round trip to the browser, so they are few."""
    deadline = time.monotonic() + _WAIT_S
    while not is_wanted(seen := look()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or look}; saw {seen!r}"
        time.sleep(_LOOK_EVERY_S)
    return seen


class Page:
    def __init__(self, browser):
        self.browser = browser
        self.run = browser.execute_script
        self.expected_complaints = None

    def emulate(self, size, scheme="light", scale=1):
        screen = {"width": size[0], "height": size[1], "deviceScaleFactor": scale, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def open(self, url, address="create", key=None):
        self.browser.get(f"{url}/#{address}")
        if key:
            self.type("#key", key, Keys.ENTER)
        self.wait_until_shown(f"#{address.partition('?')[0]}-view")

    def reload(self):
        self.browser.refresh()
        self.wait_until_shown("main > div:not([hidden])")

    def find(self, selector):
        return until(lambda: self.browser.find_elements(By.CSS_SELECTOR, selector), what=selector)[0]

    def wait_until_shown(self, selector):
        script = "const it = document.querySelector(arguments[0]); return it?.checkVisibility() && it"
        return until(lambda: self.run(script, selector), what=f"{selector} to be shown")

    def click(self, selector):
        element = self.wait_until_shown(selector)
        self.run("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()

    def each(self, selector, expression):
        """The value of a script for each match, which it knows as `it`."""
        return self.run(f"return [...document.querySelectorAll(arguments[0])].map((it) => {expression})", selector)

    def shows(self, selector):
        return any(self.each(selector, "it.checkVisibility()")[:1])

    def text(self, selector):
        return "".join(self.each(selector, "it.checkVisibility() ? it.innerText : ''")[:1])

    def wait_for_text(self, selector, wanted):
        until(lambda: self.text(selector), lambda text: wanted in text, f"{wanted!r} in {selector}")

    def wait_until_each(self, selector, expression, wanted):
        until(lambda: self.each(selector, expression), lambda found: found == wanted, f"{wanted} of {selector}")

    def type(self, selector, *keys):
        self.wait_until_shown(selector).send_keys(Keys.CONTROL, "a", Keys.NULL, *keys)

    def choose(self, selector, value):
        self.find(f'{selector} option[value="{value}"]').click()

    def fill(self, **fields):
        for name, value in fields.items():
            self.type(f'#composer [name="{name}"]', str(value))

    def generate(self, prompt, **fields):
        self.fill(**fields)
        self.type("[name=prompt]", prompt, Keys.CONTROL, Keys.ENTER)

    def watched(self, other_than=None):
        """The id in the URL, once there is one."""

        def job():
            found = self.run("return new URLSearchParams(location.hash.split('?')[1]).get('job')")
            return found != other_than and found

        return until(job, what="a job in the URL")

    def wait_until_playing(self):
        """Returns the video's width."""
        video = self.wait_until_shown("video.result")
        until(lambda: self.run("return arguments[0].played.length", video), what="the video to play")
        return video.get_property("videoWidth")

    def refresh_now(self):
        """Spares the wait for the next poll."""
        self.run("document.dispatchEvent(new Event('visibilitychange'))")

    def leave(self):
        """The console must be empty, but for the 401 that asks for a key and the failures that a test expects."""
        planted = self.each("#planted, img[src=x], body script", "it.outerHTML")
        if self.browser.current_url.startswith("http"):
            self.run("sessionStorage.clear()")
        self.browser.get("about:blank")
        expected = f"Failed to load.*(401|{self.expected_complaints or 401})"
        logged = [entry["message"] for entry in self.browser.get_log("browser")]
        complaints = [message for message in logged if not re.search(expected, message)]
        assert not planted and not complaints, (planted, complaints)
