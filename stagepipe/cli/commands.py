"""Defines the commands, each with its own flags."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stagepipe.cli.flags import (
    DEFAULT_URL,
    FILE,
    client_flags,
    complete_config,
    config_flags,
    gpu_memory_flag,
    log_flags,
    override_flags,
    request_flags,
    served_model_flag,
    server_flags,
    serving_flags,
    workload_flags,
    workload_of,
)
from stagepipe.cli.garbage import uncollected
from stagepipe.errors import ConfigError, RequestError, StagepipeError

if TYPE_CHECKING:
    from stagepipe.config.plan import Plan

_DEFAULT_CLIENTS = 4


class _Group(click.Group):
    """Turns stagepipe's errors into messages and exit statuses."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StagepipeError as error:
            failure = click.ClickException(str(error))
            failure.exit_code = 2 if isinstance(error, ConfigError | RequestError) else 1  # type: ignore[misc]
            raise failure from None


def _plan(config: str, model: str | None, overrides: tuple[str, ...]) -> "Plan":
    from stagepipe.config.plan import load_plan

    return load_plan(config, model, overrides)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="stagepipe")
def main() -> None:
    """Serve diffusion models with a pool of worker processes for each stage.

    CONFIG is a YAML file, a model's hub id or folder, or one of the presets that `stagepipe presets` lists.
    """


@main.command()
@click.argument("configs", metavar="CONFIG...", nargs=-1, required=True, shell_complete=complete_config)
@serving_flags
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where jobs, results and checkpoints are kept.  [default: ~/.local/state/stagepipe/CONFIG-PORT]",
)
@log_flags("info")
def launch(
    configs: tuple[str, ...], model: str | None, overrides: tuple[str, ...], listen: tuple[str, ...], **flags: Any
) -> None:
    """Start the gateway and the pools.

    With several configs, each is a pipeline of its own, and a request picks one by `model`. A --set then applies to
    all of them, unless it is written CONFIG:KEY=VALUE.
    """
    with uncollected():
        from stagepipe.cli import launch

    launch.run(launch.load_plans(configs, model, overrides, listen), **flags)


main.add_command(launch, "serve")


@main.command()
@click.argument("config", shell_complete=complete_config)
@serving_flags
@click.option("--port", type=click.IntRange(0, 65535), help="Also run the gateway, for probes, metrics and /admin.")
@click.option("--namespace", envvar="DYN_NAMESPACE", default="dynamo", show_default=True, show_envvar=True)
@click.option("--state-dir", type=click.Path(file_okay=False, path_type=Path), help="[default: a temporary folder]")
@log_flags("info")
def dynamo(config: str, model: str | None, overrides: tuple[str, ...], listen: tuple[str, ...], **flags: Any) -> None:
    """Start the pools as a worker of NVIDIA Dynamo, which its DYN_* variables lead to."""
    from stagepipe.cli import dynamo, launch

    dynamo.run(launch.load_plans([config], model, overrides, listen)[0], **flags)


@main.command()
@click.argument("config", metavar="[CONFIG]", shell_complete=complete_config)
@click.argument("prompt", metavar="PROMPT", required=False)
@override_flags
@client_flags
@click.option(
    "-o",
    "--output",
    required=True,
    type=FILE,
    help="Its extension picks the format: .mp4 for a video; .png, .jpg or .webp for an image; .wav, .flac, .mp3, .opus "
    "or .pcm for sound; .npy for the model's usual output as an array; .txt for the rewritten prompt alone.",
)
@click.option("--inline", is_flag=True, help="Run the stages in this process, with no workers.")
@request_flags
@click.option("--image", type=FILE, multiple=True, help="A reference image. Repeat it for several.")
@click.option("--mask", type=FILE, help="What to repaint: a picture's transparent parts, or else the white ones.")
@click.option("--last-frame", type=FILE, help="The picture that the clip should end on.")
@click.option("--video", type=FILE, help="A clip to edit.")
@click.option("--extend", type=FILE, help="A clip to go on from.")
@log_flags("warning")
def generate(
    config: str,
    prompt: str | None,
    model: str | None,
    overrides: tuple[str, ...],
    url: str | None,
    api_key_file: Path | None,
    wait_s: int,
    **flags: Any,
) -> None:
    """Run one job and write its file. With --url it runs on that server, and CONFIG is left out."""
    if url is None and prompt is None:
        raise click.UsageError("give both CONFIG and PROMPT, or PROMPT and --url")
    if url is not None and flags.pop("inline"):
        raise click.UsageError("--inline runs the job here, and --url on a server; give one of them")
    with uncollected():
        from stagepipe.cli import api_client, generate

    if url is None:
        generate.run(_plan(config, model, overrides), prompt=prompt, **flags)
        return
    del flags["log_level"], flags["log_format"]
    asked = {"prompt": config, "model": model} if prompt is None else {"prompt": prompt, "model": model or config}
    generate.run_on_server(api_client.client_for(url, api_key_file, wait_s), overrides, **asked, **flags)


@main.command()
@click.argument("file", type=FILE)
@click.option(
    "-o", "--output", "folder", type=click.Path(file_okay=False, path_type=Path), help="For the files and the manifest."
)
@client_flags
@click.option("--config", metavar="CONFIG", shell_complete=complete_config, help="Start these pools, with no server.")
@override_flags
@click.option("-j", "--concurrency", type=click.IntRange(1, 512), default=8, show_default=True, help="Rows at a time.")
@click.option("--encoding", default="utf-8", show_default=True, metavar="NAME", help="Of FILE.")
@click.option("--dry-run", is_flag=True, help="Print each row as it is read, and make nothing.")
@request_flags
@log_flags("warning")
def batch(**flags: Any) -> None:
    """Make every row of a prompt list once. A second run makes only what is missing.

    FILE has a prompt on each line, or is JSON Lines, or is CSV whose header names generation fields. Flags such as
    --size apply to the rows that do not set that field. It exits with 1 if any row has failed.
    """
    with uncollected():
        from stagepipe.cli.batch import command

    if not command.run(**flags):
        raise click.exceptions.Exit(1)


@main.command()
@click.option("--connect", required=True, metavar="HOST:PORT", help="The front process's --listen address.")
@click.option("--stage", required=True, metavar="NAME")
@click.option("--key-file", type=FILE, help="Or set STAGEPIPE_CLUSTER_KEY.")
@click.option("--device", default="auto", show_default=True, help="cpu, cuda:N or a GPU's UUID.")
@click.option("--model", metavar="FOLDER", help="This host's copy of the model, if its path differs.")
@click.option("--data-address", metavar="HOST[:PORT]", help="Where other workers reach this one.")
@click.option("--probe", metavar="HOST:PORT", help="Serve /liveness and /ready here.")
@click.option("--launched-as", hidden=True)
@log_flags("info")
def worker(**flags: Any) -> None:
    """Join a running pipeline as a worker of one stage."""
    from stagepipe.cli import worker

    worker.run(**flags)


@main.command()
@click.argument("file", type=FILE)
def keygen(file: Path) -> None:
    """Write a new cluster key to FILE, for the front process and all its workers."""
    from stagepipe.cli import worker

    worker.write_key(file)
    click.echo(f"Wrote {file}")


@main.group()
def tenants() -> None:
    """Change a tenants file. A server that uses it follows at once."""


@tenants.command("add")
@click.argument("name")
@click.option("--file", type=FILE, required=True, help="The file of access.tenants_file. It is made if need be.")
def add_tenant(name: str, file: Path) -> None:
    """Add the tenant NAME, and print its new key. Only the key's hash is kept."""
    from stagepipe.config.tenants import add_tenant

    click.echo(add_tenant(file, name))


@main.command()
@config_flags
@click.option("--gpus", type=click.IntRange(1, 64), help="Plan for that many cards, which need not be here.")
@gpu_memory_flag
@click.option("--json", "as_json", is_flag=True, help="Print only each card's memory and the measures, as JSON.")
def check(
    config: str,
    model: str | None,
    overrides: tuple[str, ...],
    gpus: int | None,
    gpu_memory: float | None,
    as_json: bool,
) -> None:
    """Validate a config without loading weights, and show how it would run and whether it fits."""
    from stagepipe.config.devices import planned_cards
    from stagepipe.config.plan import load_plan

    cards = planned_cards(gpus or 1, gpu_memory) if gpus or gpu_memory else None
    plan = load_plan(config, model, overrides, cards)
    with uncollected():
        from stagepipe.cli import check

    check.run(plan, as_json)


@main.command()
@config_flags
def pull(config: str, model: str | None, overrides: tuple[str, ...]) -> None:
    """Download a config's weights ahead of time."""
    plan = _plan(config, model, overrides)
    with uncollected():
        from stagepipe.worker.inline import stages_of
        from stagepipe.worker.stage_runner import StageRunner

    for pool in plan.pools:
        StageRunner(stages_of(plan, pool)).download()
        click.echo(f"{pool.name}: its files are here")


@main.command()
@click.argument("config", required=False, shell_complete=complete_config)
@click.option("--model", metavar="ID_OR_FOLDER", help="A hub id, a folder, or 'demo'.")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a config key. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON, for a bug report.")
@log_flags("warning")
def selftest(**flags: Any) -> None:
    """Check this host: each connector, a small job against stock Diffusers, and recovery from a killed worker.

    Without CONFIG it runs the demo model, on a GPU if there is one. It exits with 1 if a check fails.
    """
    from stagepipe.cli import selftest

    selftest.run(**flags)


@main.command()
def presets() -> None:
    """List the presets, each with its model and what it is for."""
    from stagepipe.cli.presets import print_presets

    print_presets()


@main.command()
@click.argument("preset", shell_complete=complete_config)
@click.argument("file", required=False, type=FILE)
def init(preset: str, file: Path | None) -> None:
    """Write a preset to FILE (default: PRESET.yaml) for editing."""
    from stagepipe import schema
    from stagepipe.config.presets import presets

    known = presets()
    if preset not in known:
        is_a_model = "/" in preset or Path(preset).is_dir()
        advice = "for a model of your own, init `diffusers` or its family's preset, and set `model` in the file"
        raise ConfigError(f"there is no preset '{preset}'; {advice if is_a_model else schema.suggest(preset, known)}")
    file = file or Path(f"{preset}.yaml")
    try:
        with file.open("xb") as target:
            target.write(known[preset].read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot write {file}: {error.strerror}") from None
    click.echo(f"Wrote {file}")


@main.command()
@server_flags
@click.option("--json", "as_json", is_flag=True, help="Print /admin/status as it is.")
def status(url: str, model: str | None, admin_key_file: Path | None, as_json: bool) -> None:
    """Show a running server's pools, queues and credits."""
    from stagepipe.cli import admin_client, status

    status.show(first := admin_client.call(url, admin_key_file, "status", model=model), as_json)
    for other in [] if model or as_json else first.get("models", [])[1:]:
        click.echo()
        status.show(admin_client.call(url, admin_key_file, "status", model=other))


@main.command()
@server_flags
@click.argument("stage")
@click.argument("replicas", type=int)
def scale(url: str, model: str | None, admin_key_file: Path | None, stage: str, replicas: int) -> None:
    """Set how many workers a running server's STAGE has."""
    from stagepipe.cli import admin_client, status

    status.show(
        admin_client.call(url, admin_key_file, "stages", stage, "scale", body={"replicas": replicas}, model=model)
    )


@main.command()
@server_flags
@click.argument("worker", required=False)
@click.option("--cordon", is_flag=True, help="Start no new worker on its GPU until `uncordon`.")
@click.option("--server", is_flag=True, help="Drain the whole server, in place of one worker.")
@click.option("--wait", is_flag=True, help="With --server, return only when it holds no job.")
def drain(
    url: str, model: str | None, admin_key_file: Path | None, worker: str | None, cordon: bool, server: bool, wait: bool
) -> None:
    """Have WORKER hand its jobs over and exit. Another takes its place.

    With --server, the server takes no more jobs, and hands those that it has to the others or finishes them.
    """
    from stagepipe.cli import admin_client, status

    if server == (worker is not None) or (cordon if server else wait):
        raise click.UsageError("give WORKER, perhaps with --cordon; or --server, perhaps with --wait")
    if worker is None:
        status.show(admin_client.drain_server(url, admin_key_file, model, wait))
    else:
        status.show(
            admin_client.call(url, admin_key_file, "workers", worker, "drain", body={"cordon": cordon}, model=model)
        )


@main.command()
@config_flags
@click.option("--state-dir", type=click.Path(file_okay=False, path_type=Path), required=True)
def copy_state(config: str, model: str | None, overrides: tuple[str, ...], state_dir: Path) -> None:
    """Copy a stopped server's state folder into the shared store that CONFIG names."""
    import asyncio

    from stagepipe import engine

    counts = asyncio.run(engine.copy_state(_plan(config, model, overrides), state_dir))
    click.echo(
        f"Copied {counts.ended} ended and {counts.unfinished} unfinished jobs; {counts.already_there} were there before"
    )


@main.command()
@server_flags
@click.argument("device")
def cordon(url: str, model: str | None, admin_key_file: Path | None, device: str) -> None:
    """Start no new worker on DEVICE (cuda:N or a UUID) until `uncordon`."""
    from stagepipe.cli import admin_client, status

    status.show(admin_client.call(url, admin_key_file, "devices", device, "cordon", body={}, model=model))


@main.command()
@server_flags
@click.argument("device")
def uncordon(url: str, model: str | None, admin_key_file: Path | None, device: str) -> None:
    """Let new workers use DEVICE (cuda:N or a UUID) again."""
    from stagepipe.cli import admin_client, status

    status.show(admin_client.call(url, admin_key_file, "devices", device, "uncordon", body={}, model=model))


@main.command()
@click.option("--url", default=DEFAULT_URL, show_default=True)
@served_model_flag
@click.option("--api-key-file", type=FILE, help="Or set STAGEPIPE_API_KEY.")
@workload_flags(str(_DEFAULT_CLIENTS))
@click.option("--image", type=FILE, help="A reference image for every job.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def bench(
    url: str, model: str | None, api_key_file: Path | None, image: Path | None, as_json: bool, **load: Any
) -> None:
    """Load a running server, and measure throughput and latency."""
    workload = workload_of(_DEFAULT_CLIENTS, **load)
    from stagepipe.cli import bench

    bench.run(workload, url, model, api_key_file, image, as_json)


@main.command()
@click.argument("profile", required=False)
@click.option("--url", help="Take the profile that this running server has measured.")
@served_model_flag
@click.option("--admin-key-file", type=FILE, help="Or set STAGEPIPE_ADMIN_KEY.")
@click.option("--gpus", type=click.IntRange(1, 64), required=True)
@gpu_memory_flag
@workload_flags(f"{_DEFAULT_CLIENTS} a GPU")
@click.option("-o", "--output", type=FILE, help="Write the advised config to this new file.")
def plan(
    profile: str | None,
    url: str | None,
    model: str | None,
    admin_key_file: Path | None,
    gpus: int,
    gpu_memory: float | None,
    output: Path | None,
    **load: Any,
) -> None:
    """Work out whether to split a model over GPUs, and how.

    PROFILE is a file or a published profile, such as wan21_14b or fastwan22_5b. A CONFIG or a model works too: its
    memory is counted, but its speed is not known.
    """
    workload = workload_of(_DEFAULT_CLIENTS * gpus, **load)
    from stagepipe.cli import plan

    if profile and not url and plan.is_config(profile):
        plan.run_for_config(profile, model, workload, gpus, gpu_memory, output)
    else:
        plan.run(plan.read_profile(profile, url, model, admin_key_file), workload, gpus, gpu_memory, output)
