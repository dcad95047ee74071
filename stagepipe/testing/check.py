"""Holds a stage to what the runtime relies on when it retries, pauses, moves and mixes jobs."""

import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from stagepipe.config.plan import load_plan
from stagepipe.errors import RequestError, StagepipeError
from stagepipe.testing import differences
from stagepipe.testing.harness import Case, StageHarness
from stagepipe.worker.io.output_file import check_frames, check_sound

_FIRST_JOB = {"prompt": "a red circle moving left", "seed": 1}
_SECOND_JOB = {"prompt": "the blue square is going to the top", "seed": 2}
_ADVICE = {
    "input_changed": "A retry reads the input again, so work on a copy.",
    "bad_output": "The last stage's output is written to a file as it is.",
    "not_deterministic": "Seed a generator of the job's own from job.request.seed, and keep nothing in globals.",
    "resume_differs": "Put all that the next step needs in the State. job.scratch starts empty after a resume.",
    "state_leaks": "Keep what belongs to a job in its state or in job.scratch, not on the stage or its modules.",
    "jobs_alike": "Either a global keeps the first job's result, or `second` must change a field that the stage reads.",
}


class StageCheckError(StagepipeError, AssertionError):
    """A stage has failed `check_stage`. `code` names the rule that the stage broke."""


class Checked(NamedTuple):
    """Counts what `check_stage` has tried."""

    steps: int
    """Of the first job, over all of its chunks."""
    resumes: int
    """How many checkpoints it was resumed from. None are taken of a stage that has no `State` or follows a stream."""


def check_stage(
    config: str | os.PathLike[str],
    stage: str,
    *,
    model: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
    second: Mapping[str, object] | None = None,
    **settings: object,
) -> Checked:
    """Raise StageCheckError unless the stage is deterministic, resumes exactly, and keeps its inputs and jobs apart.

    `stage` is a pool's name or a `uses` entry of the config, and the stages before it make its inputs. `config`,
    `model` and `overrides` are as for `Pipeline`. Two jobs are run, with different prompts and seeds: `settings` are
    generation fields for both, and `second` are those in which the second job differs further.
    """
    plan = load_plan(os.fspath(config), None if model is None else os.fspath(model), overrides or {})
    threads = torch.get_num_threads()
    try:
        with tempfile.TemporaryDirectory() as folder:
            rig = StageHarness(plan, stage, Path(folder))
            cases = rig.case(_FIRST_JOB | settings), rig.case({**settings, **_SECOND_JOB, **(second or {})})
            field = rig.stage_index.stage.only_if
            if field and not all(case.request.value_of(field) for case in cases):
                raise RequestError(f"{field}: jobs skip {rig.stage_index.name} unless it is set", param=field)
            return _StageChecker(rig).run(*cases)
    finally:
        torch.set_num_threads(threads)


class _StageChecker:
    """Runs the checks on one stage."""

    def __init__(self, rig: StageHarness) -> None:
        self._rig = rig

    def run(self, first: Case, second: Case) -> Checked:
        rig = self._rig
        expected, steps, checkpoints = self._run_and_save(first)
        with self._blaming("not_deterministic", "the same job on another fresh instance"):
            _compare(expected, rig.start(rig.fresh(), first).finish())
        for step, checkpoint in checkpoints.items():
            with self._blaming("resume_differs", f"resumed on a fresh instance after step {step} of {steps}"):
                _compare(expected, rig.resume(rig.fresh(), first, checkpoint).finish())
        expected_second = rig.start(rig.fresh(), second).finish()
        if not differences.between(expected, expected_second, "result"):
            raise self._error("jobs_alike", "two different jobs gave the same result, so a leak would not show")
        self._check_leaks([(first, expected), (second, expected_second)])
        return Checked(steps, len(checkpoints))

    def _run_and_save(self, case: Case) -> tuple[dict[str, object], int, dict[int, Path]]:
        runner, steps, checkpoints = self._rig.fresh(), 0, {}
        run = self._rig.start(runner, case)
        originals = [values | {"request_id": run.job.id} for values in case.inputs]
        for steps, result in enumerate(run.steps, 1):
            with self._blaming("input_changed", f"after step {steps}"):
                _compare({"inputs": originals}, {"inputs": run.inputs})
            if self._rig.is_last and result.output:
                with self._blaming("bad_output", f"after step {steps}"):
                    for key, check in (("media.frames", check_frames), ("media.audio", check_sound)):
                        if key in result.output:
                            check(result.output[key])
            if len(case.inputs) == 1 and runner.can_save(0) and result.output is None:
                with self._blaming("resume_differs", f"saving the state after step {steps}"):
                    checkpoints[steps] = self._rig.save(runner, run.job, result)
        return run.finish(), steps, checkpoints

    def _check_leaks(self, jobs: list[tuple[Case, dict[str, object]]]) -> None:
        rig, runner = self._rig, self._rig.fresh()
        runner.warm_up(rig.admission.minimal_job)
        turns = ("a job after the warm-up", "a job after another job", "a job that is run a second time")
        for turn, (case, expected) in zip(turns, itertools.cycle(jobs)):
            with self._blaming("state_leaks", turn):
                _compare(expected, rig.start(runner, case).finish())
        with self._blaming("state_leaks", "two jobs that take turns step by step"):
            runs = [rig.start(runner, case) for case, _ in jobs]
            for _ in itertools.zip_longest(*(run.steps for run in runs)):
                pass
            for run, (_, expected) in zip(runs, jobs, strict=True):
                _compare(expected, run.finish())

    @contextmanager
    def _blaming(self, code: str, situation: str) -> Iterator[None]:
        """The stage has run this job before, so an exception now is as much a difference as a wrong value."""
        try:
            yield
        except _DifferenceError as difference:
            raise self._error(code, f"{situation}: {difference}") from None
        except Exception as error:
            raise self._error(code, f"{situation}: {type(error).__name__}: {error}") from error

    def _error(self, code: str, problem: str) -> StageCheckError:
        return StageCheckError(f"{self._rig.stage_index.name}: {problem}. {_ADVICE[code]}", code=code)


class _DifferenceError(Exception):
    """Two results that must be equal are not."""


def _compare(expected: Mapping[str, object], found: Mapping[str, object]) -> None:
    for name in expected:
        if difference := differences.between(expected[name], found[name], name):
            raise _DifferenceError(difference)
