import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from stagepipe.protocol.from_worker import Progress, Released
from stagepipe.scheduler.scheduler import Scheduler
from stagepipe.scheduler.state import PoolState
from tests.scheduler.audit import ViolationError
from tests.scheduler.simulator import simulate

SEEDS = range(500)


def sweep(scheduler_class=Scheduler):
    return sum((simulate(seed, scheduler_class).counts for seed in SEEDS), Counter())


def test_seeds_pass_and_meet_every_kind_of_fault():
    faults = {"death", "freeze", "kill", "report from a fenced worker", "front restart", "suspend", "poison crash"}
    faults |= {"poison hang", "lost", "late", "repeated", "corrupt checkpoint", "resumed from a checkpoint"}
    faults |= {f"stop: {mode}" for mode in ("abort", "suspend", "recall", "preempt")} | {
        "drained",
        "preempted",
        "cache hit",
        "lost cache entry",
    }
    faults |= {f"retry: {code}" for code in ("worker_crashed", "out_of_memory", "input_lost", "storage")}
    faults |= {"scaled to zero", "crash loop", "waited for a pool", "outside worker", "poison kills_server"}
    faults |= {"changed state", "retry: bad_checkpoint", "hand over", "new terms"}
    ends = ("completed", "cancelled", "deadline_exceeded", "queue_timeout", "run_timeout", "stage_error")
    faults |= {f"end: {code}" for code in (*ends, "out_of_memory", "worker_crashed")}
    assert faults - sweep().keys() == set()


@pytest.mark.parametrize("seed", [2519, 19185, 30663, 42322, 73583])
def test_rare_meetings_of_faults(seed):
    """A stopped step that ends the server, a parked job on a draining worker, and a suspect's stopped task."""
    assert simulate(seed).counts["end: completed"]


def test_a_seed_replays_identically_in_another_process():
    def trace(seed, hash_seed):
        command = [sys.executable, "-m", "tests.scheduler.simulator", "--seed", str(seed)]
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        root = Path(__file__).parents[2]
        return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=True).stdout

    eventful = max(range(30), key=lambda seed: simulate(seed).counts["death"])
    first = trace(eventful, "1")
    assert "WorkerExited" in first
    assert first == trace(eventful, "2")


def test_seeds_replay_identically_in_one_process():
    for seed in range(50):
        assert simulate(seed).log == simulate(seed).log


def test_a_planted_credit_leak_is_found():
    class Leaky(Scheduler):
        def _on_report(self, worker, message):
            if not isinstance(message, Released):
                super()._on_report(worker, message)

    with pytest.raises(ViolationError, match="credits not conserved"):
        sweep(Leaky)


def test_slots_freed_before_their_fenced_reader_exits_are_found():
    class Hasty(Scheduler):
        def _fence(self, worker, reason):
            super()._fence(worker, reason)
            for task in worker.tasks.values():
                if task.input:
                    self._resources._release_hold(task.input, task)
                    task.input = None

    with pytest.raises(ViolationError, match=r"two owners|while it is in use"):
        sweep(Hasty)


def test_a_job_that_holds_a_worker_while_it_waits_for_an_empty_pool_is_found(monkeypatch):
    monkeypatch.setattr(PoolState, "parks_its_jobs", False)
    with pytest.raises(ViolationError, match=r"their route is up|hold workers"):
        sweep()


def test_heeding_a_stale_attempt_is_found():
    class Credulous(Scheduler):
        def _on_report(self, worker, message):
            if isinstance(message, Progress) and (task := worker.tasks.get(message.attempt)) and not task.current:
                self._reports.handle(task, message)
            super()._on_report(worker, message)

    with pytest.raises(ViolationError, match="after the job's end"):
        sweep(Credulous)
