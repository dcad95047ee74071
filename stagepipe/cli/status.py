"""Prints a server's status."""

import json
from typing import Any

import click

from stagepipe.cli.tables import print_table, show_bytes


def show(status: Any, as_json: bool = False) -> None:
    if as_json:
        click.echo(json.dumps(status, indent=2))
        return
    if "model" in status:
        click.echo(f"Model: {status['model']}")
    click.echo(f"Jobs: {status['jobs']['queued']} queued, {status['jobs']['running']} running")
    print_table(
        ("stage", "replicas", "queued", "paused", "busy", "work ahead", ""),
        [
            (
                *(stage[key] for key in ("name", "replicas", "queued", "paused")),
                f"{stage['busy']:.0%}",
                f"{stage['backlog_s']:.1f} s",
                "bottleneck" if stage["name"] == status["bottleneck"] else "",
            )
            for stage in status["stages"]
        ],
    )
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
    if [tenant["name"] for tenant in status.get("tenants", ())] not in ([], ["default"]):
        print_table(
            ("tenant", "weight", "queued", "running", "ended", "device time"),
            [
                (
                    *(tenant[key] for key in ("name", "weight", "queued", "running")),
                    tenant["usage"]["jobs"],
                    f"{tenant['usage']['device_seconds']:.1f} s",
                )
                for tenant in status["tenants"]
            ],
        )
    if error := status.get("tenants_error"):
        click.echo(f"\nThe tenants file is not in use: {error}")
    if len(servers := status.get("servers", ())) > 1:
        print_table(
            ("server", "version", "model", "state", "jobs"),
            [(one["name"], one["version"], one["model"], _state_of(one), one["jobs"]) for one in servers],
        )
    if status["cordoned"]:
        click.echo(f"\nCordoned: {', '.join(status['cordoned'])}")


def _state_of(server: Any) -> str:
    if not server["alive"]:
        return "lost"
    return "draining" if server["draining"] else "ready" if server["ready"] else "starting"
