"""Sets a batch up from its flags."""

from pathlib import Path
from typing import Any

import click
import uvloop

from stagepipe import logs
from stagepipe.cli.api_client import client_for
from stagepipe.cli.batch.makers import Maker, OwnPools
from stagepipe.cli.batch.prompt_list import read_prompt_list
from stagepipe.cli.batch.runner import Batch, show_rows
from stagepipe.cli.request_fields import request_defaults
from stagepipe.config.plan import load_plan
from stagepipe.logs import LogSettings


def run(
    file: Path,
    folder: Path | None,
    url: str | None,
    config: str | None,
    model: str | None,
    overrides: tuple[str, ...],
    api_key_file: Path | None,
    wait_s: float,
    concurrency: int,
    encoding: str,
    dry_run: bool,
    log_level: str,
    log_format: str,
    **fields: Any,
) -> bool:
    """True if no row is left to make."""
    if dry_run:
        return show_rows(file, read_prompt_list(file, encoding))
    if folder is None or (url is None) == (config is None):
        raise click.UsageError("give -o FOLDER, and either --url for a running server or --config to start the pools")
    logs.configure(log_level, log_format)
    prompts = read_prompt_list(file, encoding)
    maker: Maker
    if config is not None:
        maker = OwnPools(load_plan(config, model, overrides), LogSettings(log_level, log_format))
        overrides = tuple(override for override in overrides if override.startswith("defaults"))
    else:
        maker, fields["model"] = client_for(str(url), api_key_file, wait_s), model
    return uvloop.run(Batch(file, folder, maker, request_defaults(overrides, fields), concurrency).run(prompts))
