"""`stagepipe status`."""

import json
import urllib.error
import urllib.request
from typing import Any

import click

from stagepipe.cli.tables import print_table, show_bytes
from stagepipe.errors import StagepipeError

_TIMEOUT_S = 10


def run(url: str, as_json: bool) -> None:
    status = _fetch(url)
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


def _fetch(url: str) -> Any:
    base = url.rstrip("/").removesuffix("/v1")
    address = f"{base if base.startswith(('http://', 'https://')) else f'http://{base}'}/admin/status"
    try:
        with urllib.request.urlopen(address, timeout=_TIMEOUT_S) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise StagepipeError(f"{address} answered {error.code}: {error.read(500).decode(errors='replace')}") from None
    except (OSError, ValueError) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        raise StagepipeError(f"no stagepipe server answers at {url}: {cause}") from None
