"""`stagepipe launch`."""

import logging
import os
from pathlib import Path

import click
import uvloop

from stagepipe import logs
from stagepipe.config.plan import Plan
from stagepipe.engine.launcher import LogSettings
from stagepipe.gateway.server import serve

logger = logging.getLogger(__name__)


def run(plan: Plan, host: str, port: int, state_dir: Path | None, log_level: str, log_format: str) -> None:
    logs.configure(log_level, log_format)

    def on_ready(url: str) -> None:
        url = url.replace("//0.0.0.0", "//127.0.0.1").replace("//[::]", "//[::1]")
        logger.info("ready at %s", url)
        if log_format == "text":
            click.echo(f"\nServing {plan.served_name} at {url}\nTry:")
            click.echo(f"  curl {url}/v1/videos/sync -F prompt='a red circle moving left' -o out.mp4\n")

    state_home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    state_dir = state_dir or state_home / "stagepipe" / f"{plan.document.path.stem}-{port}"
    uvloop.run(serve(plan, host, port, state_dir, LogSettings(log_level, log_format), on_ready))
