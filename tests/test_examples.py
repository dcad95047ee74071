import subprocess
import sys

import numpy as np
from click.testing import CliRunner

from stagepipe.cli import main
from tests.support import clips
from tests.support.server import ROOT


def test_the_clients(demo, tmp_path):
    for script in ("openai_client.py", "live_stream.py"):
        subprocess.run([sys.executable, ROOT / "examples" / script, demo.url], cwd=tmp_path, check=True)
    assert [len(clips.decode_mp4(path.read_bytes())[0]) for path in tmp_path.glob("*.mp4")] == [17] * 3
    assert clips.decode_picture((tmp_path / "image.png").read_bytes()).shape == (64, 64, 3)


def test_the_stage_is_found_beside_its_config(tmp_path):
    arguments = [
        ROOT / "examples/greyscale.yaml",
        "a white circle",
        "--steps",
        2,
        "--inline",
        "-o",
        tmp_path / "out.npy",
    ]
    assert CliRunner().invoke(main, ["generate", *map(str, arguments)]).exit_code == 0
    frames = np.load(tmp_path / "out.npy")
    assert frames.any() and (frames == frames[..., :1]).all()
