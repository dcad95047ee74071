"""Defines the flags that several commands take."""

import re
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import CompletionItem

if TYPE_CHECKING:
    from stagepipe.planner.workload import Workload

Command = Callable[..., None]

DEFAULT_URL = "http://127.0.0.1:8000"
FILE = click.Path(dir_okay=False, path_type=Path)
served_model_flag = click.option("--model", metavar="NAME", help="Which of the server's models, if it has several.")


def complete_config(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
    """A shell can offer either our words or its own files, so the files come once no preset matches."""
    from stagepipe.config.presets import presets

    names = [CompletionItem(name) for name in presets() if name.startswith(incomplete)]
    return names or [CompletionItem(incomplete, type="file")]


def config_flags(command: Command) -> Command:
    return click.argument("config", shell_complete=complete_config)(override_flags(command))


def override_flags(command: Command) -> Command:
    set_help = "Override a config key, e.g. stages.denoiser.replicas=2. Repeatable."
    command = click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help=set_help)(command)
    return click.option("--model", metavar="ID_OR_FOLDER", help="A hub id, a folder, or 'demo'.")(command)


def serving_flags(command: Command) -> Command:
    listen_help = "Take outside workers here: short for --set cluster.listen=ADDRESS. One for each CONFIG, in order."
    command = click.option("--host", default="127.0.0.1", show_default=True)(command)
    command = click.option("--listen", multiple=True, metavar="ADDRESS", help=listen_help)(command)
    return override_flags(command)


def log_flags(level: str) -> Callable[[Command], Command]:
    levels, formats = click.Choice(["debug", "info", "warning", "error"], False), click.Choice(["text", "json"])
    level_flag = click.option("--log-level", type=levels, default=level, show_default=True)
    format_flag = click.option("--log-format", type=formats, default="text", show_default=True)
    return lambda command: level_flag(format_flag(command))


def server_flags(command: Command) -> Command:
    command = click.option("--admin-key-file", type=FILE, help="Or set STAGEPIPE_ADMIN_KEY.")(command)
    command = served_model_flag(command)
    return click.option("--url", default=DEFAULT_URL, show_default=True)(command)


def request_flags(command: Command) -> Command:
    flags = [
        click.option("--size", metavar="WxH"),
        click.option("--num-frames", metavar="N"),
        click.option("--audio-length", metavar="SECONDS", help="For a model that makes sound alone."),
        click.option("--steps", "num_inference_steps", metavar="N"),
        click.option("--guidance-scale", metavar="X"),
        click.option("--negative-prompt", metavar="TEXT"),
        click.option("--enhance-prompt/--no-enhance-prompt", default=None, help="Use the config's rewriter stage."),
        click.option("--seed", metavar="N"),
        click.option("-n", metavar="N", help="How many outputs to make, with a seed and a file for each."),
        click.option("--strength", metavar="X", help="How far an edit may stray from its input, up to 1."),
    ]
    return reduce(lambda inner, flag: flag(inner), reversed(flags), command)


def client_flags(command: Command) -> Command:
    flags = [
        click.option("--url", help="Use the server that is running there. --model then names one of its models."),
        click.option("--api-key-file", type=FILE, help="Or set STAGEPIPE_API_KEY."),
        click.option(
            "--wait",
            "wait_s",
            type=click.IntRange(0),
            default=900,
            show_default=True,
            metavar="SECONDS",
            help="How long to wait for a server that is restarting or loading.",
        ),
    ]
    return reduce(lambda inner, flag: flag(inner), reversed(flags), command)


class Positive(click.ParamType):  # type: ignore[type-arg]
    """Reads a positive, finite number. click's FloatRange lets NaN through."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = click.FLOAT.convert(value, param, ctx)
        if not 1e-6 <= number <= 1e6:
            self.fail(f"{value} is not between 0.000001 and 1000000.", param, ctx)
        return number


class _CardSize(Positive):
    """Reads a card's memory in GB of 2^30 bytes, as cards are sold."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        found = re.fullmatch(r"(.*?)\s*(?:([GM])(?:i?B)?)?", str(value).strip(), re.IGNORECASE | re.DOTALL)
        assert found
        return super().convert(found[1], param, ctx) / (2**10 if found[2] in ("M", "m") else 1)


gpu_memory_flag = click.option("--gpu-memory", type=_CardSize(), metavar="SIZE", help="Of each card, such as 24GB.")


def workload_flags(default_clients: str) -> Callable[[Command], Command]:
    flags = [
        click.option("--rate", type=Positive(), help="Open loop: Poisson arrivals, in jobs a second."),
        click.option(
            "--clients",
            type=click.IntRange(1, 10_000),
            help=f"Closed loop: each sends a job when its last has ended.  [default: {default_clients}]",
        ),
        click.option("--jobs", type=click.IntRange(1, 10**6), help="[default: 10 a client, and at least 100]"),
        click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True),
        click.option(
            "--shape",
            "shapes",
            multiple=True,
            metavar="KEY=VALUE,...",
            help="A kind of job, e.g. steps=4,size=64x64,frames=9,weight=3. Repeatable.",
        ),
    ]
    return lambda command: reduce(lambda inner, flag: flag(inner), reversed(flags), command)


def workload_of(
    default_clients: int, rate: float | None, clients: int | None, jobs: int | None, seed: int, shapes: tuple[str, ...]
) -> "Workload":
    from stagepipe.planner.workload import JobShape, Workload

    if rate is None and clients is None:
        clients = default_clients
    mix = tuple(map(JobShape.parse, shapes)) or (JobShape(),)
    return Workload(jobs=jobs or max(10 * (clients or 0), 100), rate=rate, clients=clients, seed=seed, shapes=mix)
