"""Runs the tests in tests/gpu, and writes each one's outcome as JSON. It needs no plugin of pytest's."""

import json
import sys
from collections import Counter
from pathlib import Path

import click
import pytest

_MESSAGE_CHARACTERS = 4000


class JsonReport:
    """A pytest plugin. It writes after every test, so a run that is cut short still leaves its results."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._tests: dict[str, dict[str, object]] = {}
        self._exit_status: int | None = None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report, 0.0)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report, report.duration)

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        self._exit_status = int(exitstatus)
        self._write()

    def _record(self, report: pytest.CollectReport | pytest.TestReport, seconds: float) -> None:
        message = report.longreprtext[-_MESSAGE_CHARACTERS:] or None
        self._tests[report.nodeid] = {"outcome": report.outcome, "seconds": round(seconds, 2), "message": message}
        self._write()

    def _write(self) -> None:
        counts = Counter(test["outcome"] for test in self._tests.values())
        report = {"version": 1, "exit_status": self._exit_status, "counts": counts, "tests": self._tests}
        self._file.write_text(json.dumps(report, indent=2))


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--json", "file", required=True, type=click.Path(dir_okay=False, path_type=Path))
@click.argument("pytest_arguments", nargs=-1)
def main(file: Path, pytest_arguments: tuple[str, ...]) -> None:
    sys.exit(pytest.main(["tests/gpu", *pytest_arguments], plugins=[JsonReport(file)]))


if __name__ == "__main__":
    main()
