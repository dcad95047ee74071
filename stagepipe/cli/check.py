"""Implements `stagepipe check`. It reads the model's config files, but no weights."""

import json
from collections import Counter
from itertools import pairwise

import click

from stagepipe.admission.resolver import Admission
from stagepipe.cli.tables import print_table, show_bytes
from stagepipe.config.fitting import Counts, Fit, fit_together, uses_known_cards
from stagepipe.config.hub import ModelUnavailableError
from stagepipe.config.plan import Plan
from stagepipe.config.secrets import configured_keys, webhook_secret
from stagepipe.config.store import check_store
from stagepipe.config.tenants import TenantDirectory
from stagepipe.errors import ConfigError, StartupError
from stagepipe.protocol.memory import shape_of
from stagepipe.scheduler.state import Policy
from stagepipe.worker.inline import stages_of
from stagepipe.worker.memory_count import count_pools
from stagepipe.worker.stage_runner import BoundStage, describe


def run(plan: Plan, as_json: bool = False) -> None:
    configured_keys(plan)
    webhook_secret(plan)
    check_store(plan)
    TenantDirectory.of(plan)
    try:
        (_report_as_json if as_json else _report)(plan)
    except ModelUnavailableError:
        raise  # The config may be right, and exit status 2 would say that it does not fit.
    except StartupError as error:
        raise ConfigError(f"{plan.document.path}: {error}") from None


def fit_of(plan: Plan) -> Fit:
    """With the measures that a launch would take."""
    return fit_together([(plan, counts_of(plan))])[0]


def counts_of(plan: Plan) -> Counts:
    for pool in plan.pools:
        stages_of(plan, pool)  # This names the line of a bad option.
    return count_pools([pool.settings for pool in plan.pools], plan.config.defaults)


def _report_as_json(plan: Plan) -> None:
    fit = fit_of(plan)
    cards = [
        {"name": budget.name, "capacity_bytes": budget.capacity_bytes, "peak_bytes": budget.peak_bytes(fit.job)}
        for budget in fit.budgets()
    ]
    is_known = all(card["capacity_bytes"] for card in cards)
    verdict = fit.fits if is_known or not fit.fits else None
    click.echo(json.dumps({"fits": verdict, "devices": cards, "measures": fit.measures, "weights_only": fit.untraced}))
    if not fit.fits:
        raise ConfigError(fit.refusal())


def _report(plan: Plan) -> None:
    bound_stages: dict[str, list[BoundStage]] = {}
    notices = list(plan.notices)
    for pool in plan.pools:
        try:
            bound_stages[pool.name] = stages_of(plan, pool)
        except ModelUnavailableError as error:
            if any(card.is_planned and card.memory_mib for card in plan.cards):
                raise  # Whether it fits was the question.
            notices.append(f"buffer sizes and weight memory are unknown: {error}")

    click.echo(f"Model: {plan.config.model or 'none'}, revision {plan.config.revision or 'main'}")
    click.echo(f"Numerics: {plan.config.numerics}")
    print_table(
        ("stage", "uses", "replicas", "devices", "dtype", "threads"),
        [
            (
                pool.name,
                " + ".join(pool.settings.uses),
                len(pool.devices),
                ", ".join(" + ".join(_name_device(plan, card) for card in pool.span(first)) for first in pool.devices),
                pool.settings.dtype,
                pool.settings.threads,
            )
            for pool in plan.pools
        ],
    )
    fit = None
    if len(bound_stages) == len(plan.pools):
        fit = fit_of(plan) if uses_known_cards(plan) or any(card.is_planned for card in plan.cards) else None
        notices += _report_sizes(fit.fitted_plan() if fit else plan, bound_stages, fit).notices
    if fit and fit.untraced:
        notices.append(f"only the weights of {', '.join(fit.untraced)} are counted, as their steps cannot be traced")
    if any(not (card.present or card.is_planned) for card in plan.cards):
        notices.append("no driver confirms the cards in CUDA_VISIBLE_DEVICES")
    click.echo()
    for notice in dict.fromkeys(notices):
        click.echo(f"Note: {notice}")
    if fit and not fit.fits:
        raise ConfigError(fit.refusal())
    if fit and uses_known_cards(plan):
        click.echo(f"It fits at {shape_of(fit.job)}, with {'these measures:' if fit.measures else 'no measures.'}")
        for measure in fit.measures:
            click.echo(f"  - {measure}")
    click.echo(f"{plan.document.path} is valid.")


def _report_sizes(plan: Plan, bound_stages: dict[str, list[BoundStage]], fit: Fit | None) -> Admission:
    facts = {name: describe(its_stages) for name, its_stages in bound_stages.items()}
    admission = plan.admission(facts)
    if len(plan.pools) > 1:
        print_table(
            ("edge", "connector", "credits", "slot size", "slots per producer"),
            [
                (
                    f"{producer.name} -> {consumer.name}",
                    ", else ".join(producer.settings.output_connectors),
                    f"{consumer.credits} per replica",
                    f"{show_bytes(facts[producer.name].slot_bytes)} ({facts[producer.name].slot_bytes} bytes)",
                    producer.settings.output_slots * (Policy.stream_window if facts[producer.name].streams else 1),
                )
                for producer, consumer in pairwise(plan.pools)
            ],
        )
    weights: Counter[str] = Counter()
    for pool in plan.pools:
        for bound in bound_stages[pool.name]:
            for first in pool.devices:
                for device in pool.span(first) if bound.stage.uses_ranks else [first]:
                    weights[device] += bound.stage.weight_bytes()
    peaks = {}
    for budget in fit.budgets() if fit else ():
        assert fit
        weights[budget.name], peaks[budget.name] = fit.weight_bytes(budget.name), show_bytes(budget.peak_bytes(fit.job))
    print_table(
        ("device", "weight memory", "counted peak", "card memory"),
        [
            (_name_device(plan, device), show_bytes(weights[device]), peaks.get(device, "-"), _capacity(plan, device))
            for device in sorted(weights)
        ],
    )
    click.echo("\nDefaults: " + ", ".join(f"{name}={value!r}" for name, value in admission.defaults.items()))
    return admission


def _name_device(plan: Plan, device: str) -> str:
    if device == "cpu" or plan.cards[0].is_planned:
        return device
    return f"{device} (physical card {plan.cards[int(device.removeprefix('cuda:'))].physical})"


def _capacity(plan: Plan, device: str) -> str:
    mebibytes = None if device == "cpu" else plan.cards[int(device.removeprefix("cuda:"))].memory_mib
    return show_bytes(mebibytes * 2**20) if mebibytes else "-"
