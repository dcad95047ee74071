"""Schemathesis against /openapi.json: no 5xx, and no reply outside the schema."""

import subprocess
import sys
from pathlib import Path

from tests.support.server import Server

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
LIMITS = "limits={max_pixels: 4096, max_frames: 9, max_steps: 4}"
MONOLITH = "stages=[{name: all, uses: [synthetic.encoder, synthetic.denoiser, synthetic.decoder, video.interpolator]}]"


def test_generated_requests_get_only_what_the_contract_allows(tmp_path):
    with Server(tmp_path, "synthetic", LIMITS, MONOLITH) as server:
        server.finish(server.submit(output_format="mp4"))
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--checks", CHECKS, "--phases", "fuzzing,stateful", "--max-examples", "15", "--seed", "1"]
        command += ["--exclude-path-regex", "/(scale|drain)$"]  # It would start up to 1,024 processes, or stop all.
        done = subprocess.run(
            [*command, "--suppress-health-check", "all"], capture_output=True, text=True, cwd=tmp_path
        )
        assert done.returncode == 0, done.stdout[-6000:]
        assert "a stream failed" not in server.log, "that is a 500 after the status has been sent"
        server.assert_at_rest()
