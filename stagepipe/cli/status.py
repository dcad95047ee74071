"""`stagepipe status`."""

import json
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any

import click

from stagepipe.cli.tables import print_table, show_bytes
from stagepipe.config.secrets import read_key
from stagepipe.errors import StagepipeError

_TIMEOUT_S = 10


def run(url: str, admin_key_file: Path | None, as_json: bool) -> None:
    status = _fetch(url, read_key("admin", admin_key_file))
    if as_json:
        click.echo(json.dumps(status, indent=2))
        return
    click.echo(f"Jobs: {status['jobs']['queued']} queued, {status['jobs']['running']} running")
    print_table(("stage", "replicas", "queued"), [(s["name"], s["replicas"], s["queued"]) for s in status["stages"]])
    print_table(
        ("worker", "state", "pid", "device", "jobs", "steps run"),
        [
            (worker["id"], worker["state"], worker["pid"], worker["device"], len(worker["jobs"]), worker["steps_run"])
            for stage in status["stages"]
            for worker in stage["workers"]
        ],
    )
    print_table(
        ("edge", "connector", "credits in use", "bytes in use"),
        [
            (
                f"{edge['from']} -> {edge['to']}",
                edge["connector"],
                f"{edge['credits_in_use']} of {edge['credits']}",
                show_bytes(edge["bytes_in_use"]),
            )
            for edge in status["edges"]
        ],
    )


def _fetch(url: str, key: bytes | None) -> Any:
    base = url.rstrip("/").removesuffix("/v1")
    address = f"{base if base.startswith(('http://', 'https://')) else f'http://{base}'}/admin/status"
    headers = {"Authorization": f"Bearer {key.decode('latin-1')}"} if key else {}
    try:
        with urllib.request.urlopen(urllib.request.Request(address, headers=headers), timeout=_TIMEOUT_S) as response:
            status = json.load(response)
    except urllib.error.HTTPError as error:
        raise StagepipeError(f"{address} answered {error.code}: {error.read(500).decode(errors='replace')}") from None
    except (OSError, ValueError, HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        raise StagepipeError(f"no stagepipe server answers at {url}: {cause}") from None
    if not (isinstance(status, dict) and status.keys() >= {"jobs", "stages", "edges"}):
        raise StagepipeError(f"what answers at {url} is no stagepipe server")
    return status
