"""Kills, freezes and restarts a real server under load, and checks every job's bytes against an undisturbed run.

It goes on until the time has passed and all the counts are reached, and exits 1 if any job was lost, hung or wrong, or
if memory, descriptors or disk grew. The restarts all come in the first third, so that a leak has time to show.

The `combined` config has a decoder that streams, an optional pool that is emptied and made to crash-loop, an autoscaled
denoiser, an outside worker, and jobs with two outputs. In each outage, the jobs whose route is up must go on ending.
"""

import contextlib
import hashlib
import random
import shutil
import signal
import statistics
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import psutil
import requests

from tests.support.outside import WITH_KEY, Worker
from tests.support.server import ROOT, Server, free_port, is_gone, wait_for
from tests.support.steering import Steering

CLIENTS = 6
HUNG_AFTER_S = 180
FEWEST_SAMPLES = 40
RETAINED_BYTES = 2_000_000
SETTINGS = [
    "stages.denoiser.replicas=2",
    "recovery.checkpoint_interval_s=0",
    "timeouts.heartbeat_s=3",
    "timeouts.shutdown_grace_s=0.2",
    f"retention.max_bytes={RETAINED_BYTES}",
]
SYNTHETIC_SETTINGS = [
    "stages.encoder.options={step_ms: 10, output_bytes: 500000}",
    "stages.denoiser.options={step_ms: 20, output_bytes: 1000000}",
    "stages.decoder.options={step_ms: 30}",
]
COMBINED_SETTINGS = ["stages.denoiser.autoscale={min: 1, max: 3, target_wait_s: 0.2, scale_down_s: 5}"]
REQUESTS = [
    {"prompt": f"a {colour} circle moving left", "seed": seed, "num_inference_steps": 4 + seed, "output_format": kind}
    | {"size": "32x32", "num_frames": 5}
    for colour in ("red", "blue")
    for seed in range(8)
    for kind in ("mp4", "npy")
]
SMOOTH = "enable_frame_interpolation"
COMBINED_REQUESTS = [
    fields | {SMOOTH: index % 3 == 0, "n": 1 + (index % 5 == 0)} for index, fields in enumerate(REQUESTS)
]


class Chaos:
    cases = REQUESTS

    def __init__(self, server: Server, seed: int) -> None:
        self.server = server
        self.random = random.Random(seed)
        self.expected = [self._undisturbed(fields) for fields in self.cases]
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.restarts: Counter[str] = Counter()
        self.samples: list[dict[str, float]] = []
        self.done = threading.Event()
        self._lock = threading.Lock()

    def client(self, seed: int) -> None:
        choices = random.Random(seed)
        while not self.done.is_set():
            outcome = self.one_job(choices.randrange(len(self.cases)))
            with self._lock:
                self.outcomes[outcome] += 1

    def close(self) -> None:
        self.done.set()

    def strike(self) -> None:
        workers = [worker for stage in self.server.status()["stages"] for worker in stage["workers"]]
        if self.random.random() < 0.1:
            for fork_server in self.server.process.children():
                fork_server.kill()
                self.faults["SIGKILL of the fork server"] += 1
        number = self.random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
        for worker in self.random.sample(workers, self.random.choice([1, 1, 1, 2])):
            process = psutil.Process(worker["pid"])
            process.send_signal(number)
            self.faults[number.name] += 1
        if number == signal.SIGSTOP and self.random.random() < 0.3:
            time.sleep(self.random.uniform(0, 4))  # It wakes up just before, or just after, it is given up on.
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        else:
            wait_for(
                lambda: is_gone(process) or process.pid not in self._pids(),
                HUNG_AFTER_S,
                "a hurt worker to be replaced",
            )
        wait_for(self._is_whole, HUNG_AFTER_S, "the pools to recover")

    def restart(self) -> None:
        way = ["SIGKILL of all", "SIGKILL of the front", "SIGTERM"][self.restarts.total() % 3]
        front = self.server.process
        if way == "SIGTERM":
            front.terminate()
            assert front.wait(60) == 0, "SIGTERM must exit 0"
        for process in {*self.server.descendants(), *self._workers()} if way == "SIGKILL of all" else []:
            process.kill()
        self.server.restart()
        self.restarts[way] += 1
        self.samples.clear()

    def sample(self) -> None:
        sizes = []
        for path in self.server.state.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(path.stat().st_size)
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [self.server.process, *self._workers()]
            self.samples.append(
                {
                    "front memory, MB": processes[0].memory_info().rss / 1e6,
                    "all memory, MB": sum(process.memory_info().rss for process in processes) / 1e6,
                    "processes": len(processes),
                    "descriptors": sum(process.num_fds() for process in processes),
                    "disk, MB": sum(sizes) / 1e6,
                }
            )

    def _undisturbed(self, fields: dict[str, Any]) -> list[bytes]:
        seeds = range(fields["seed"], fields["seed"] + fields.get("n", 1))
        return [hashlib.sha256(self.server.generate(**fields | {"seed": seed, "n": 1})).digest() for seed in seeds]

    def _workers(self) -> list[psutil.Process]:
        """One that has outlived its fork server is no descendant of the front process."""
        return list(map(psutil.Process, self._pids()))

    def _pids(self) -> list[int]:
        return [worker["pid"] for stage in self.server.status()["stages"] for worker in stage["workers"]]

    def _is_whole(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            states = {process.status() for process in self._workers()}
            is_hurt = states & {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE}
            return not is_hurt and self.server.health()["status"] == "healthy"
        return False

    def one_job(self, index: int) -> str:
        deadline = time.monotonic() + HUNG_AFTER_S
        try:
            headers = {"Idempotency-Key": uuid.uuid4().hex}
            video = self._ask("POST", "/v1/videos", deadline, json=self.cases[index], headers=headers).json()
            while video["status"] in ("queued", "in_progress"):
                time.sleep(0.1)
                video = self._ask("GET", f"/v1/videos/{video['id']}", deadline).json()
            if video["status"] == "failed":
                return f"failed ({video['error']['message']})"
            paths = [f"/v1/videos/{video['id']}/content?index={output}" for output in range(video["n"])]
            contents = [self._ask("GET", path, deadline).content for path in paths]
        except TimeoutError:
            return "hung"
        except requests.HTTPError as error:
            return f"lost ({error.response.status_code})"
        if [hashlib.sha256(content).digest() for content in contents] != self.expected[index]:
            return "wrong"
        return "right after a retry" if video["metrics"]["attempts"] > 1 else "right"

    def _ask(self, method: str, path: str, deadline: float, **options: Any) -> requests.Response:
        while time.monotonic() < deadline:
            with contextlib.suppress(
                requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError
            ):
                reply = requests.request(method, self.server.url + path, timeout=30, **options)
                if reply.status_code != 503:
                    reply.raise_for_status()
                    return reply
            time.sleep(0.2)
        raise TimeoutError


class CombinedChaos(Chaos):
    cases = COMBINED_REQUESTS

    def __init__(self, server: Server, seed: int, control_address: str) -> None:
        super().__init__(server, seed)
        self._steering = Steering(server.folder)
        self._start_outsider = partial(Worker, server.folder, control_address, "decoder")
        self._outsider = self._start_outsider()
        self._outsider.wait_joined(server)

    def close(self) -> None:
        super().close()
        self._outsider.__exit__()

    def strike(self) -> None:
        chance = self.random.random()
        if chance < 0.1:
            self._scale_interpolator(0)
            self._expect_plain_jobs_to_end("optional pool scaled to 0")
            self._scale_interpolator(1)
        elif chance < 0.2:
            self._steering.plant("exit", "interpolator", "load")
            self.server.kill_worker("interpolator")
            wait_for(lambda: self.server.health()["stages"][-1]["status"] == "crash_loop", HUNG_AFTER_S)
            self._expect_plain_jobs_to_end("optional pool in a crash loop")
            self._steering.clear()
        else:
            with contextlib.suppress(psutil.NoSuchProcess):  # The autoscaler may have retired it just now.
                super().strike()
        wait_for(self._is_whole, HUNG_AFTER_S, "the pools to recover")
        self._replace_outsider()

    def restart(self) -> None:
        super().restart()
        self._replace_outsider()

    def _replace_outsider(self) -> None:
        """The server cannot kill one that is frozen. It wakes up to find itself dropped, and joins again."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._outsider.process.resume()
        wait_for(lambda: self._outsider.process.poll() is not None or self._outsider.entry(self.server), HUNG_AFTER_S)
        if self._outsider.process.poll() is not None:
            self._outsider = self._start_outsider()
            self._outsider.wait_joined(self.server)
            self.faults["outside worker replaced"] += 1

    def _scale_interpolator(self, replicas: int) -> None:
        self.server.post("/admin/stages/interpolator/scale", json={"replicas": replicas}).raise_for_status()
        wait_for(lambda: len(self.server.workers("interpolator")) == replicas, HUNG_AFTER_S)

    def _expect_plain_jobs_to_end(self, fault: str) -> None:
        self.faults[fault] += 1
        plain = [index for index, fields in enumerate(self.cases) if not fields[SMOOTH]]
        for index in self.random.sample(plain, 8):
            outcome = self.one_job(index)
            with self._lock:
                self.outcomes[outcome] += 1
        assert self.server.get("/health").status_code == 200


def report_growth(samples: list[dict[str, float]]) -> bool:
    """The second quarter is the baseline: by then retention and SQLite's log have reached their bounds."""
    usual = statistics.mode(sample["processes"] for sample in samples) if samples else 0
    samples = [sample for sample in samples if sample["processes"] == usual]  # The autoscaler changes their number.
    if len(samples) < FEWEST_SAMPLES:
        click.echo("The run was too short to judge growth.")
        return True
    quarter, is_flat = len(samples) // 4, True
    for name, slack in {"front memory, MB": 3, "all memory, MB": 30, "descriptors": 8, "disk, MB": 3}.items():
        early, late = (
            statistics.median(s[name] for s in part) for part in (samples[quarter:][:quarter], samples[-quarter:])
        )
        click.echo(f"{name}: {early:.1f} early, {late:.1f} late, {max(s[name] for s in samples):.1f} at most")
        is_flat &= late <= early + max(slack, 0.05 * early)
    return is_flat


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--config", type=click.Choice(["combined", "synthetic", "demo"]), default="combined")
@click.option("--seconds", default=900)
@click.option("--jobs", default=2000)
@click.option("--faults", default=100, help="Kills and stops of workers.")
@click.option("--restarts", default=10)
@click.option("--seed", default=0)
def main(config: str, seconds: int, jobs: int, faults: int, restarts: int, seed: int) -> None:
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    click.echo(f"The server's log is {folder / 'log'}")
    settings, control = SETTINGS + (SYNTHETIC_SETTINGS if config != "demo" else []), f"127.0.0.1:{free_port()}"
    if is_combined := config == "combined":
        settings += [*COMBINED_SETTINGS, "stages.decoder.options.step_ms=6", f"cluster.listen={control}"]
    with contextlib.ExitStack() as stack:
        source = ROOT / "tests/support/optional.yaml" if is_combined else config
        server = stack.enter_context(Server(folder, source, *settings, env=WITH_KEY))
        chaos = CombinedChaos(server, seed, control) if is_combined else Chaos(server, seed)
        stack.callback(chaos.close)
        pool, began = stack.enter_context(ThreadPoolExecutor(CLIENTS)), time.monotonic()
        clients = [pool.submit(chaos.client, seed * CLIENTS + number) for number in range(CLIENTS)]
        try:
            while True:
                elapsed = time.monotonic() - began
                counts_reached = chaos.outcomes.total() >= jobs and chaos.faults.total() >= faults
                if (
                    elapsed >= seconds and counts_reached and chaos.restarts.total() >= restarts
                ) or elapsed > 4 * seconds:
                    break
                time.sleep(chaos.random.uniform(1, 3))
                chaos.sample()
                if chaos.restarts.total() < min(restarts, int(3 * elapsed / seconds * restarts)):
                    chaos.restart()
                else:
                    chaos.strike()
        finally:
            chaos.done.set()
        for client in clients:
            client.result()
        server.assert_at_rest()
        decisions = sum("scaling from" in line and "denoiser" in line for line in server.log.splitlines())

    click.echo(f"{time.monotonic() - began:.0f} s on '{config}'")
    for name, counts in {"jobs": chaos.outcomes, "faults": chaos.faults, "restarts": chaos.restarts}.items():
        click.echo(f"{counts.total()} {name}: {dict(counts)}")
    click.echo(f"{decisions} times the denoiser was scaled")
    is_flat = report_growth(chaos.samples)
    if not (is_flat and counts_reached and all(outcome.startswith("right") for outcome in chaos.outcomes)):
        raise click.ClickException("the run failed")
    shutil.rmtree(folder)
    click.echo("No job was lost, hung or wrong.")


if __name__ == "__main__":
    main()
