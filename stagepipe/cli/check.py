"""`stagepipe check`. It reads the model's config files, but no weights."""

from collections import Counter
from itertools import pairwise

import click

from stagepipe.cli.tables import print_table, show_bytes
from stagepipe.config.hub import ModelUnavailableError
from stagepipe.config.plan import Plan
from stagepipe.config.secrets import configured_keys
from stagepipe.errors import ConfigError, StartupError
from stagepipe.protocol.admission import Admission
from stagepipe.scheduler.state import Policy
from stagepipe.worker.chain import Link, describe
from stagepipe.worker.inline import links_of


def run(plan: Plan) -> None:
    configured_keys(plan)
    try:
        _report(plan)
    except StartupError as error:
        raise ConfigError(f"{plan.document.path}: {error}") from None


def _report(plan: Plan) -> None:
    links: dict[str, list[Link]] = {}
    notices = list(plan.notices)
    for pool in plan.pools:
        try:
            links[pool.name] = links_of(plan, pool)
        except ModelUnavailableError as error:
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
    if len(links) == len(plan.pools):
        notices += _report_sizes(plan, links).notices
    if any(not card.present for card in plan.cards):
        notices.append("no driver confirms the cards in CUDA_VISIBLE_DEVICES")
    click.echo()
    for notice in dict.fromkeys(notices):
        click.echo(f"Note: {notice}")
    click.echo(f"{plan.document.path} is valid.")


def _report_sizes(plan: Plan, links: dict[str, list[Link]]) -> Admission:
    facts = {name: describe(its_links) for name, its_links in links.items()}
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
        for link in links[pool.name]:
            for first in pool.devices:
                for device in pool.span(first) if link.stage.uses_ranks else [first]:
                    weights[device] += link.stage.weight_bytes()
    print_table(
        ("device", "weight memory", "card memory"),
        [
            (_name_device(plan, device), show_bytes(weights[device]), _capacity(plan, device))
            for device in sorted(weights)
        ],
    )
    click.echo("\nDefaults: " + ", ".join(f"{name}={value!r}" for name, value in admission.defaults.items()))
    return admission


def _name_device(plan: Plan, device: str) -> str:
    if device == "cpu":
        return device
    return f"{device} (physical card {plan.cards[int(device.removeprefix('cuda:'))].physical})"


def _capacity(plan: Plan, device: str) -> str:
    mebibytes = None if device == "cpu" else plan.cards[int(device.removeprefix("cuda:"))].memory_mib
    return show_bytes(mebibytes * 2**20) if mebibytes else "-"
