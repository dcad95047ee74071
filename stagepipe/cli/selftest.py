"""Implements `stagepipe selftest`."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

import click
import uvloop

from stagepipe import logs
from stagepipe.logs import LogSettings
from stagepipe.selftest.report import Check, SelfTestReport
from stagepipe.selftest.runner import SelfTest


def run(
    config: str | None, model: str | None, overrides: Sequence[str], as_json: bool, log_level: str, log_format: str
) -> None:
    def show(check: Check) -> None:
        status = "FAILED" if check.status == "failed" else check.status
        click.echo(f"{status:<8} {check.name:<19} {check.detail}")

    logs.configure(log_level, log_format)
    test = SelfTest(config, model, overrides, LogSettings(log_level, log_format), show)
    with _stdout_to_stderr() if as_json else contextlib.nullcontext():
        report = uvloop.run(test.run())
    click.echo(report.to_json() if as_json else _summary(report))
    sys.exit(0 if report.passed else 1)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Workers inherit the descriptor, and whatever a stage printed there would spoil the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _summary(report: SelfTestReport) -> str:
    host, facts = report.host, report.host.torch
    rows = {
        "system": f"{host.system}, {host.cores} cores",
        "driver": host.driver or "none",
        "cards": ", ".join(f"{card.name} ({card.memory_mib} MiB)" for card in host.cards) or "none",
        "versions": ", ".join(f"{name} {version}" for name, version in host.versions.items() if version),
        "CUDA": facts and facts.cuda and f"{facts.cuda}, cuDNN {facts.cudnn or 'not in use'}",
        "model": f"{report.model}: " + ", ".join(f"{pool.name} on {pool.device}" for pool in report.pools),
        "dtypes": ", ".join(f"{name} {dtype}" for name, dtype in report.dtypes.items()),
        "attention": report.attention,
    }
    counts = Counter(check.status for check in report.checks)
    total = f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped."
    return "\n".join(["", *(f"{label:<10} {text}" for label, text in rows.items() if text), "", total])
