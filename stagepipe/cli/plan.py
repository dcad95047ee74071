"""Implements `stagepipe plan`."""

import os
from collections.abc import Iterator
from pathlib import Path

import click

from stagepipe.cli import admin_client
from stagepipe.cli.tables import print_table
from stagepipe.config.devices import planned_cards
from stagepipe.config.document import Document
from stagepipe.config.fitting import Fit
from stagepipe.config.plan import load_plan
from stagepipe.config.presets import expand, presets
from stagepipe.errors import ConfigError, RequestError
from stagepipe.planner import config_file, placements, sizing, sources
from stagepipe.planner.advice import NO_FIT, Advice, Prediction, advise
from stagepipe.planner.placements import PlacedPool
from stagepipe.planner.profile import Profile, StageProfile
from stagepipe.planner.sources import counted_profile
from stagepipe.planner.workload import JobShape, Workload
from stagepipe.scheduler.policy.autoscaler import TARGET_UTILISATION

_MOST_GPUS = 64


def read_profile(name: str | None, url: str | None, model: str | None, admin_key_file: Path | None) -> Profile:
    if name and not url:
        return sources.load_profile(name)
    if url and not name:
        measured = admin_client.call(url, admin_key_file, "profile", model=model, expected={"version", "stages"})
        return sources.parse_profile(measured, url)
    raise RequestError(f"give either --url or a PROFILE: a file, or one of {', '.join(sources.published())}")


def is_config(name: str) -> bool:
    """Whatever is neither a profile nor a bare unknown word is a config, a preset or a model."""
    if os.path.isfile(path := expand(name)):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        data = Document(path).data
        stages = data.get("stages")
        return "version" not in data and isinstance(stages, list) and any("uses" in (s or ()) for s in stages)
    return name not in sources.published() and (name in presets() or "/" in name or os.path.isdir(path))  # noqa: PTH112


def run_for_config(
    name: str, model: str | None, workload: Workload, gpus: int, card_gb: float | None, output: Path | None
) -> None:
    """Counted memory decides the layout. The first that fits with the fewest measures is advised."""
    if workload.rate or workload.shapes != (JobShape(),):
        raise RequestError("--rate and --shape need a profile or --url: a config does not say how fast its stages are")
    from stagepipe.cli.check import counts_of  # Imports torch.

    plan = load_plan(name, model, cards=planned_cards(_MOST_GPUS, None))
    if wide := [pool.name for pool in plan.pools if pool.settings.ranks > 1]:
        raise RequestError(f"the planner gives a replica one card, but '{wide[0]}' sets `parallel`; use `check`")
    fit = Fit(plan, counts_of(plan))
    orders = iter(fit.orders if plan.config.memory == "auto" else ())
    while True:
        profile = counted_profile(fit)
        try:
            advice = advise(profile, workload, gpus, card_gb)
            break
        except RequestError as error:
            if error.code != NO_FIT or (order := next(orders, None)) is None:
                raise
            fit.take(order, everywhere=True)
    click.echo(f"Profile: {profile.source}")
    click.echo(f"GPUs: {gpus}" + (f" x {card_gb:g} GB" if card_gb else ""))
    rows = [(pool.name, len(pool.cards), _devices(pool), _figure(_gigabytes(pool))) for pool in advice.choice.placement]
    print_table(("pool", "replicas", "devices", "counted GB"), rows)
    click.echo(f"\n{_verdict(profile, advice, card_gb)}")
    for measure in fit.measures:
        click.echo(f"Note: nothing fits unless `memory: auto` may {measure}")
    click.echo("Note: no speed is known, so replicas follow each stage's usual share of a job; --url measures it")
    for note in _memory_notes(profile, card_gb):
        click.echo(f"Note: {note}")
    if output:
        _write(profile, advice.choice, output)


def _gigabytes(pool: PlacedPool) -> float:
    return sum(stage.known_gb for stage in pool.stages)


def run(profile: Profile, workload: Workload, gpus: int, card_gb: float | None, output: Path | None) -> None:
    if output:
        config_file.require_config(profile)
    advice = advise(profile, workload, gpus, card_gb)
    click.echo(f"Profile: {profile.source or 'no source given'}")
    click.echo(f"Workload: {workload.describe()}")
    click.echo(f"GPUs: {gpus}" + (f" x {card_gb:g} GB" if card_gb else ""))
    _print_layouts({"monolith": advice.monolith, "best split": advice.split})
    click.echo(f"\n{_verdict(profile, advice, card_gb)}")
    if workload.rate:
        _print_sizing(profile, workload.rate, workload, advice)
    for note in _notes(profile, workload, advice, card_gb):
        click.echo(f"Note: {note}")
    if output:
        _write(profile, advice.choice, output)


def _print_layouts(layouts: dict[str, Prediction | None]) -> None:
    shown = {name: prediction for name, prediction in layouts.items() if prediction}
    print_table(
        ("layout", "jobs/s", "at full load", "p50 s", "p95 s", "p99 s"),
        [
            (name, *map(_figure, (p.summary.jobs_per_s, p.capacity, p.latency_s.p50, p.latency_s.p95, p.latency_s.p99)))
            for name, p in shown.items()
        ],
    )
    print_table(
        ("layout", "pool", "replicas", "devices", "utilisation"),
        [
            (name, pool.name, len(pool.cards), _devices(pool), f"{prediction.utilisation[pool.name]:.0%}")
            for name, prediction in shown.items()
            for pool in prediction.placement
        ],
    )


def _figure(value: float) -> str:
    return f"{value:.4g}" if value < 1000 else f"{value:.0f}"


def _devices(pool: PlacedPool) -> str:
    first, last = pool.cards[0], pool.cards[-1]
    return "cpu" if first is None else f"cuda:{first}" if first == last else f"cuda:{first}-{last}"


def _verdict(profile: Profile, advice: Advice, card_gb: float | None) -> str:
    verdict = _verdict_if_it_fits(profile, advice, card_gb)
    if card_gb and _of_unknown_memory(profile):
        return f"{verdict}\nThis holds only if that layout fits, which this profile cannot tell; `stagepipe check` can."
    return verdict


def _of_unknown_memory(profile: Profile) -> list[str]:
    return [stage.name for stage in profile.stages if stage.gpu and stage.memory_gb is None]


def _verdict_if_it_fits(profile: Profile, advice: Advice, card_gb: float | None) -> str:
    whole, split = advice.monolith, advice.split
    if whole is None:
        needed = placements.memory_gb(placements.monolith(profile, 1))
        return f"Verdict: split. The monolith needs {needed:g} GB, and a card has {card_gb:g}."
    if split is None:
        if len(profile.stages) == 1:
            return "Verdict: none. The profile has one stage; measure a server that has a pool for each."
        return "Verdict: do not split. There is no second card to move a stage to."
    ratio = f"the best split serves {split.capacity / whole.capacity:.2f} times the monolith's jobs"
    if advice.choice is whole:
        return f"Verdict: do not split. At full load {ratio}."
    idle = " and ".join(stage.name for stage in profile.stages if not stage.gpu)
    return f"Verdict: split. At full load {ratio}, as no card waits for {idle}."


def _print_sizing(profile: Profile, rate: float, workload: Workload, advice: Advice) -> None:
    if rate > advice.choice.capacity:
        limit = f"more than these GPUs can serve, which is {_figure(advice.choice.capacity)}"
        click.echo(f"{rate:g} jobs a second is {limit}: the queue would grow without end.")
    counts = sizing.replicas_for(profile, rate, workload.shapes)
    whole = sizing.replicas_needed(sum(sizing.mean_seconds(profile, workload.shapes).values()), rate)
    listed = ", ".join(f"{name} {count}" for name, count in counts.items())
    target = f"{rate:g} a second at {TARGET_UTILISATION:.0%} utilisation"
    click.echo(f"Fewest replicas for {target}: {listed}" + (f"; or monolith {whole}." if advice.monolith else "."))


def _memory_notes(profile: Profile, card_gb: float | None) -> Iterator[str]:
    if unknown := _of_unknown_memory(profile):
        beyond = " beyond the weights" * any(stage.weights_gb for stage in profile.stages)
        yield f"the memory of {', '.join(unknown)} is unknown, not checked{beyond}"
    if card_gb is None and any(stage.known_gb for stage in profile.stages):
        yield "no memory is checked without --gpu-memory"


def _notes(profile: Profile, workload: Workload, advice: Advice, card_gb: float | None) -> Iterator[str]:
    yield from _memory_notes(profile, card_gb)
    if any(None in pool.cards for pool in advice.choice.placement):
        yield "each replica on the CPU is taken to have cores of its own"
    usual = profile.volume_of(JobShape())
    measured = [{timing.volume or usual for timing in stage.times} for stage in profile.stages if _takes_time(stage)]
    for shape in workload.shapes:
        if any(profile.volume_of(shape) not in volumes for volumes in measured):
            yield f"the size of '{shape.label}' was not measured, so its times are scaled from other sizes"


def _takes_time(stage: StageProfile) -> bool:
    return any(timing.once_s or timing.step_s for timing in stage.times)


def _write(profile: Profile, choice: Prediction, output: Path) -> None:
    text, notes = config_file.render(profile, choice.placement)
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}") from None
    for note in notes:
        click.echo(f"Note: {note}")
    click.echo(f"Wrote {output}")
