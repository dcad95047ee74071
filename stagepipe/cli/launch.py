"""Implements `stagepipe launch`."""

import asyncio
import gc
import json
import logging
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import click
import uvloop

from stagepipe import logs
from stagepipe.config.plan import Plan, load_plan
from stagepipe.config.secrets import configured_keys
from stagepipe.config.sharing import placed_together
from stagepipe.engine import Engine
from stagepipe.errors import ConfigError
from stagepipe.gateway.server import serve
from stagepipe.logs import LogSettings

logger = logging.getLogger(__name__)

_PROMPT, _IMAGE = "-F prompt='a red circle moving left'", "-F input_reference=@in.png"
_EXAMPLES = {
    "text-to-video": f"/v1/videos/sync {_PROMPT} -o out.mp4",
    "image-to-video": f"/v1/videos/sync {_PROMPT} {_IMAGE} -o out.mp4",
    "text-to-image": "/v1/images/generations -F prompt='a red circle' -F response_format=file -o out.png",
    "image-to-image": f"/v1/images/generations -F prompt='a red circle' {_IMAGE} -F response_format=file -o out.png",
    "text-to-audio": "/v1/audio/generate -F input='rain on a tin roof' -o out.wav",
}


def load_plans(
    configs: Sequence[str], model: str | None, overrides: Sequence[str], listen: Sequence[str]
) -> list[Plan]:
    """An override is for every config, unless it begins with one's name and a colon."""
    if model is not None and len(configs) > 1:
        raise ConfigError(f"--model cannot tell which config is meant; use --set {configs[0]}:model={model}")
    if len(listen) > len(configs):
        raise ConfigError(f"--listen is given {len(listen)} times; give it at most once for each config")
    own: list[list[str]] = [[] for _ in configs]
    names = [(config, Path(config).stem, Path(config).name) for config in configs]
    for override in overrides:
        prefix, _, rest = override.partition(":")
        meant = [index for index, its_names in enumerate(names) if rest and prefix in its_names]
        for index in meant or range(len(configs)):
            own[index].append(rest if meant else override)
    for settings, address in zip(own, listen, strict=False):
        settings.append(f"cluster.listen={json.dumps(address)}")  # Unquoted, [::1]:5555 would be read as a list.
    return placed_together([load_plan(config, model, settings) for config, settings in zip(configs, own, strict=True)])


def run(plans: Sequence[Plan], host: str, port: int, state_dir: Path | None, log_level: str, log_format: str) -> None:
    logs.configure(log_level, log_format)
    needs_key = bool(configured_keys(plans[0])[0] or plans[0].config.access.tenants_file)

    async def announce(engine: Engine, url: str | None, stop: asyncio.Event) -> None:
        assert url and engine.model
        url, name = url.replace("//0.0.0.0", "//127.0.0.1").replace("//[::]", "//[::1]"), engine.plan.served_name
        gc.freeze()  # What start-up made stays for good, and scanning it again would hold up requests.
        logger.info("ready at %s", url)
        if log_format == "text":
            line = example(url, engine.model.admission.rules.tasks, name if len(plans) > 1 else None)
            if needs_key:
                line += ' -H "Authorization: Bearer $STAGEPIPE_API_KEY"'
            click.echo(f"\nServing {name} at {url}\nTry:\n  {line}\n")
        await stop.wait()

    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "stagepipe"
    folders = apart(plans, [state_dir or home / f"{plan.name}-{port}" for plan in plans])
    uvloop.run(serve(plans, folders, (host, port), LogSettings(log_level, log_format), announce))


def apart(plans: Sequence[Plan], folders: Sequence[Path]) -> list[Path]:
    """Pipelines that would share a state folder each get one inside it, named after the model."""
    names = [re.sub(r"^\.", "%2E", quote(plan.served_name, safe="")) for plan in plans]
    return [
        folder / "models" / name if folders.count(folder) > 1 else folder
        for name, folder in zip(names, folders, strict=True)
    ]


def example(url: str, tasks: Sequence[str], model: str | None) -> str:
    call = next((call for task, call in _EXAMPLES.items() if task in tasks), None)
    if call is None:
        return f"curl {url}/v1/models"
    return f"curl {url}{call}" + (f" -F model={shlex.quote(model)}" if model else "")
