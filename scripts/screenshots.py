"""Photographs the page while the demo model works. Run it as `python -m scripts.screenshots`.

It writes the README's picture. With --all it also writes both views at laptop and phone size, light and dark.
"""

import argparse
import base64
import io
import itertools
import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.support.browser import LAPTOP, NEEDS, PHONE, Page, start_chromium
from tests.support.server import ROOT, Server
from tests.support.steering import Steering, steered

MADE = [
    "a white triangle moving up",
    "a green square moving down",
    "a purple circle moving right",
    "a yellow triangle moving left",
    "a blue square moving up",
    "a red circle moving left",
]
UNDER_WAY = ["a green circle moving right", "a yellow square moving down"]
_HELD_SEED, _HELD_STEP = 100, 12


def stage_scene(server: Server, page: Page) -> None:
    """Leaves one clip in the viewer, and two more jobs on their way."""
    for seed, prompt in enumerate(MADE[:-1]):
        server.finish(server.submit(prompt, seed=seed, output_format="mp4"))
    page.open(server.url)
    page.generate(MADE[-1], seed=7, n=3)
    server.finish(page.watched())
    page.wait_until_playing()
    (steering := Steering(server.folder)).hold("denoiser", _HELD_SEED, _HELD_STEP)
    first, _ = (server.submit(prompt, seed=_HELD_SEED, output_format="mp4") for prompt in UNDER_WAY)
    steering.wait_until_at("denoiser", first, _HELD_STEP)


def photograph(page: Page, view: str, size: tuple[int, int], scheme: str, is_whole: bool = False) -> Image.Image:
    """With `is_whole`, the picture goes on to the end of the page."""
    page.emulate(size, scheme)
    page.click(f"nav [data-view={view}]")
    page.reload()
    if view == "create":
        page.wait_until_playing()
        page.wait_until_each(".tile img[src], .outputs img[src]", "it.complete", [True] * (len(MADE) + 3))
        page.run("const video = document.querySelector('video.result'); video.pause(); video.currentTime = 0.5")
        page.wait_until_each("video.result", "it.seeking", [False])
    page.wait_until_each("html", "it.getAnimations({subtree: true}).length", [0])
    page.run("scrollTo(0, 0)")
    height = page.run("return document.documentElement.scrollHeight") if is_whole else size[1]
    clip = {"x": 0, "y": 0, "width": size[0], "height": height, "scale": 1}
    shot = page.browser.execute_cdp_cmd("Page.captureScreenshot", {"clip": clip, "captureBeyondViewport": is_whole})
    return Image.open(io.BytesIO(base64.b64decode(shot["data"]))).convert("RGB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", type=Path, metavar="FOLDER", help="where to write the other pictures")
    folder = parser.parse_args().all
    browser = start_chromium() or sys.exit(f"this {NEEDS}")
    with browser, tempfile.TemporaryDirectory() as state, Server(state, "demo", *steered("wan")) as server:
        stage_scene(server, page := Page(browser))
        photograph(page, "create", LAPTOP, "light").save(ROOT / "docs" / "page.webp", quality=90)
        if not folder:
            return
        folder.mkdir(parents=True, exist_ok=True)
        for view, size, scheme in itertools.product(("create", "operate"), (LAPTOP, PHONE), ("light", "dark")):
            picture = photograph(page, view, size, scheme, is_whole=size == PHONE)
            picture.save(folder / f"{view}-{size[0]}-{scheme}.png")


if __name__ == "__main__":
    main()
