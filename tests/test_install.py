"""The package works away from the checkout. The git URL installs what is committed, not the working tree."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import clips
from tests.support.server import ROOT, Server


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_generates_and_serves(tmp_path, source):
    def run(*command):
        return subprocess.run(command, check=True, cwd=tmp_path, stdout=subprocess.PIPE, text=True).stdout.strip()

    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    requirement = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    run(sys.executable, "-m", "venv", "venv")
    python, stagepipe = tmp_path / "venv/bin/python", tmp_path / "venv/bin/stagepipe"
    run(python, "-m", "pip", "install", "--quiet", "--no-deps", requirement)
    # The dependencies are borrowed. A folder added this way has its own .pth files ignored, so the checkout is not.
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import stagepipe; print(stagepipe.__file__)").startswith(str(packages))

    run(stagepipe, "generate", "demo", "a red circle moving left", "--seed", "1", "-o", "out.mp4")
    frames, _ = clips.decode_mp4((tmp_path / "out.mp4").read_bytes())
    assert (clips.colour_of(frames), clips.direction_of(frames)) == ("red", "left")
    with Server(tmp_path, "wan_t2v", flags=["--model", "demo"], command=[stagepipe], cwd=tmp_path) as server:
        frames, _ = clips.decode_mp4(server.generate("a blue square moving up", output_format="mp4"))
        assert all(server.get(path).ok for path in ("/", "/page/create/view.js", "/page/operate/operate.css"))
    assert (clips.colour_of(frames), clips.direction_of(frames)) == ("blue", "up")

    if source == "wheel":
        report = json.loads(run(stagepipe, "selftest", "--json"))
        passed = {check["name"] for check in report["checks"] if check["status"] == "passed"}
        assert passed >= {"connector.shm", "connector.tcp", "generate", "recovery", "fast", "reference"}
        assert report["passed"] and "attention" in report["attention"] and report["host"]["versions"]["stagepipe"]
