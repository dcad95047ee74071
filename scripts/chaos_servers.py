"""Puts two servers on real PostgreSQL and S3 behind HAProxy, and checks every job's bytes against an undisturbed run.

`faults` kills servers and wipes their state folders, freezes them past their lease, and crashes the database. It exits
with 1 if a job was lost, ended twice or had wrong bytes, or if one repeated a step from before its last upload.

`rollout` replaces both servers in turn under OpenAI SDK clients that never retry, and exits with 1 if a request failed.
"""

import base64
import contextlib
import itertools
import json
import random
import shutil
import signal
import tempfile
import threading
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import openai
import requests

from tests.support.clips import data_url
from tests.support.editing import encode_clip, png, ramp
from tests.support.receiver import Receiver
from tests.support.server import Server, run_cli, wait_for
from tests.support.shared_store import Proxy, SharedStore, lose_host, signal_all

CLIENTS = 8
LEASE_S = 3
HUNG_AFTER_S = 300
SECRET = "whsec_" + base64.b64encode(b"only for the chaos run").decode()
SETTINGS = [
    "stages.denoiser.uses=tests.support.editing:SteerableEditingDenoiser",
    "stages.decoder.uses=tests.support.editing:EditingDecoder",
    "stages.denoiser.options={step_ms: 25, output_bytes: 20000}",
    "recovery.checkpoint_interval_s=0.1",
    "scheduling.order=fifo",
    f"store.lease_s={LEASE_S}",
]


def _case(seed: int) -> tuple[str, dict[str, Any], dict[str, bytes]]:
    """A route, its fields and its files. Each kind of input has a long job, for faults to find half done."""
    data = {"prompt": "a circle", "seed": seed, "num_inference_steps": 80 if seed % 9 == 0 else 2 + seed % 5}
    clip = encode_clip(ramp(5, (32, 32)) + seed, fps=2)
    mask = data_url(png(0, mode="L", left_half=255))
    return [
        ("/v1/videos", data, {}),
        ("/v1/videos", data, {"input_reference": png((seed, 0, 0))}),
        ("/v1/videos/edits", data | {"mask": mask}, {"video": clip}),
        ("/v1/videos/extensions", data | {"seconds": "4"}, {"video": clip}),
    ][seed % 4]


CASES = [_case(seed) for seed in range(36)]


def _undisturbed(server: Server, route: str, data: dict[str, Any], files: dict[str, bytes]) -> bytes:
    """The job is deleted, so that the store holds only those of the clients."""
    job = server.post(route, data=data, files=files).json()["id"]
    content: bytes = server.content(job)
    server.delete(f"/v1/videos/{job}").raise_for_status()
    return content


class Cluster:
    """Holds the servers, the services around them, and what each case should give."""

    def __init__(self, folder: Path, receiver: Receiver, patience_s: int, cleanup: contextlib.ExitStack) -> None:
        self.store, self.receiver, self.steps_file = SharedStore(), receiver, folder / "steps"
        settings = [*SETTINGS, f"webhooks.hosts=['{receiver.host}']"]
        options = {"env": {"STAGEPIPE_WEBHOOK_SECRET": SECRET}, "flags": ["--log-format=json"]}
        self.servers = [self.store.server(folder, name, *settings, **options) for name in ("one", "two")]
        for server in self.servers:
            cleanup.callback(server.start().kill_all)
        first, _ = (server.wait_healthy() for server in self.servers)
        self.expected = [_undisturbed(first, *case) for case in CASES]
        assert len(set(self.expected)) == len(CASES)
        self.url = Proxy(self.servers, patience_s).url
        self.problems: list[str] = []
        self.counts: Counter[str] = Counter()

    def report(self) -> None:
        for name, count in sorted(self.counts.items()):
            click.echo(f"{count:>8}  {name}")
        for problem in self.problems[:20]:
            click.echo(f"PROBLEM: {problem}")
        if self.problems:
            raise click.ClickException(f"{len(self.problems)} problems; the logs are in {self.steps_file.parent}")
        click.echo("No problem was found.")


@contextlib.contextmanager
def running_cluster(patience_s: int) -> Iterator[Cluster]:
    folder = Path(tempfile.mkdtemp(prefix="chaos-servers-"))
    with contextlib.ExitStack() as cleanup:
        cluster = Cluster(folder, cleanup.enter_context(Receiver()), patience_s, cleanup)
        yield cluster
        cluster.report()
    shutil.rmtree(folder)


@contextlib.contextmanager
def clients(run_job: Callable[[int], None], goes_on: Callable[[int], bool]) -> Iterator[None]:
    """Each takes the next job's number for as long as `goes_on` says so."""
    numbers, has_failed = itertools.count(), threading.Event()

    def run() -> None:
        while not has_failed.is_set() and goes_on(number := next(numbers)):
            run_job(number)

    with ThreadPoolExecutor(CLIENTS) as threads:
        running = [threads.submit(run) for _ in range(CLIENTS)]
        try:
            yield
        except BaseException:
            has_failed.set()
            raise
        for one in running:
            one.result()


class FaultRun:
    """Drives clients that retry, as clients must, while the faults strike."""

    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.cluster, self.random = cluster, random.Random(seed)
        self.ends: dict[str, dict[str, Any]] = {}
        self.uploads: list[tuple[str, int, int]] = []
        """A job whose server was lost, its uploaded step, and how long the log of steps was then."""

    def run_job(self, number: int) -> None:
        route, data, files = CASES[case := number % len(CASES)]
        data, key = data | {"webhook_url": self.cluster.receiver.url}, {"Idempotency-Key": uuid.uuid4().hex}
        try:
            job = self._call("POST", route, data=data, files=files, headers=key).json()
            deadline = time.monotonic() + HUNG_AFTER_S
            while job["status"] in ("queued", "in_progress"):
                assert time.monotonic() < deadline, f"{job['id']} hung"
                time.sleep(0.2)
                job = self._call("GET", f"/v1/videos/{job['id']}").json()
            self.ends[job["id"]] = job
            content = self._call("GET", f"/v1/videos/{job['id']}/content").content
            assert content == self.cluster.expected[case], f"{job['id']} has wrong bytes"
        except AssertionError as error:
            self.cluster.problems.append(str(error))

    def kill(self) -> None:
        lose_host(server := self._busiest())
        self._note_uploads()
        server.start().wait_healthy()

    def freeze(self) -> None:
        name = self._name_of(server := self._busiest())
        signal_all(server, signal.SIGSTOP)
        try:
            self._note_uploads()
            has_lapsed = "SELECT 1 FROM stagepipe_servers WHERE name = %s AND lapses_at < now() - interval '2 s'"
            wait_for(lambda: self.cluster.store.rows(has_lapsed, name) or time.sleep(0.2))
        finally:
            signal_all(server, signal.SIGCONT)

    def restart_database(self) -> None:
        self.cluster.store.postgres.stop()
        time.sleep(self.random.choice((0, 1, LEASE_S + 1)))
        self.cluster.store.postgres.start()

    def check(self) -> None:
        cluster, store, ends = self.cluster, self.cluster.store, self.ends
        wait_for(lambda: not store.rows("SELECT 1 FROM stagepipe_webhooks") or time.sleep(0.2), what="the webhooks")
        announced = [json.loads(post.body)["data"] for post in cluster.receiver.posts]
        lines = [line for server in cluster.servers for line in server.log.splitlines()]
        logged = Counter(json.loads(line)["job"] for line in lines if '"outcome"' in line and line.endswith("}"))
        stored = {job for (job,) in store.rows("SELECT id FROM stagepipe_jobs")}
        ((counted,),) = store.rows("SELECT sum(jobs) FROM stagepipe_usage")
        checks = {
            "stored, but not what the clients got": stored ^ ends.keys(),
            "never announced": ends.keys() - {job["id"] for job in announced},
            "announced with another end": [
                (job["id"], name) for job in announced for name in job if job[name] != ends.get(job["id"], {}).get(name)
            ],
            "logged as ended twice": [job for job, count in logged.items() if count > 1],
            "counted more or less than once in the usage": counted - len(CASES) - len(ends),
            "a server's traceback": [line for line in lines if "Traceback" in line][:1],
            "no half-done job was moved": not any(step for _, step, _ in self.uploads),
        }
        cluster.problems += [f"{name}: {found}" for name, found in checks.items() if found]
        steps = cluster.steps_file.read_text()
        for job, uploaded, since in self.uploads:
            later = [int(row.split()[2]) for row in steps[since:].splitlines() if row.startswith(f"denoiser {job} ")]
            if min(later, default=uploaded) < uploaded:
                cluster.problems.append(f"{job} went back to step {min(later)}, but step {uploaded} was uploaded")
            cluster.counts["half-done jobs that went on from an upload"] += uploaded > 0 and bool(later)
        taken = Counter(tuple(row.split()[1:]) for row in steps.splitlines() if row.startswith("denoiser "))
        cluster.counts.update(
            {
                "jobs": len(ends),
                "denoising steps": len(taken),
                "denoising steps that were repeated": taken.total() - len(taken),
                "webhooks that were repeated": len(announced) - len(ends),
                "jobs that a server found it had lost": sum("another server ha" in line for line in lines),
            }
        )

    def _call(self, method: str, path: str, **options: Any) -> requests.Response:
        deadline = time.monotonic() + HUNG_AFTER_S
        while time.monotonic() < deadline:
            with contextlib.suppress(requests.RequestException):
                reply = requests.request(method, self.cluster.url + path, timeout=30, **options)
                if reply.status_code not in (502, 503, 504):
                    assert reply.ok, f"{method} {path}: {reply.status_code} {reply.text}"
                    return reply
            time.sleep(0.3)
        raise AssertionError(f"{method} {path} never got an answer")

    def _name_of(self, server: Server) -> str:
        return str(server.status()["servers"][0]["name"])

    def _busiest(self) -> Server:
        """One that has a half-done job, if that comes about soon."""
        by_name = {self._name_of(server.wait_healthy()): server for server in self.cluster.servers}
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            for job, name in self.cluster.store.rows("SELECT id, server FROM stagepipe_leases WHERE has_begun"):
                if name in by_name and 0 < self.cluster.store.uploaded_step(job) < 50:
                    return by_name[name]
            time.sleep(0.1)
        return self.random.choice(self.cluster.servers)

    def _note_uploads(self) -> None:
        for (job,) in self.cluster.store.rows("SELECT id FROM stagepipe_leases WHERE has_begun"):
            self.uploads.append((job, self.cluster.store.uploaded_step(job), self.cluster.steps_file.stat().st_size))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--jobs", default=1000, show_default=True, help="It goes on until it has this many, and all the faults.")
@click.option("--rounds", default=5, show_default=True, help="How often each kind of fault strikes.")
@click.option("--seed", default=0, show_default=True)
def faults(jobs: int, rounds: int, seed: int) -> None:
    with running_cluster(patience_s=LEASE_S + 2) as cluster:
        run, is_calm = FaultRun(cluster, seed), threading.Event()
        strikes = [run.kill, run.freeze, run.restart_database] * rounds
        run.random.shuffle(strikes)
        with clients(run.run_job, lambda number: number < jobs or not is_calm.is_set()):
            for number, strike in enumerate(strikes):
                due = jobs * (number + 0.5) / (len(strikes) + 1)
                wait_for(lambda due=due: len(run.ends) >= due or cluster.problems, 2 * HUNG_AFTER_S, "jobs to end")
                click.echo(f"{strike.__name__} after {len(run.ends)} jobs")
                strike()
                cluster.counts[f"faults: {strike.__name__}"] += 1
            is_calm.set()
        run.check()


@main.command()
@click.option("--rounds", default=1, show_default=True, help="How often both servers are replaced.")
def rollout(rounds: int) -> None:
    warnings.simplefilter("ignore", DeprecationWarning)
    with running_cluster(patience_s=60) as cluster:
        sdk, is_done = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="any", max_retries=0), threading.Event()
        calls = {
            "/v1/videos": sdk.videos.create,
            "/v1/videos/edits": sdk.videos.edit,
            "/v1/videos/extensions": partial(sdk.videos.extend, seconds="4"),
        }

        def run_job(number: int) -> None:
            route, data, files = CASES[case := number % len(CASES)]
            try:
                job = calls[route](prompt=data["prompt"], extra_body=data, **files)
                job = sdk.videos.poll(job.id)
                assert sdk.videos.download_content(job.id).read() == cluster.expected[case], f"{job.id} has wrong bytes"
                cluster.counts["jobs"] += 1
            except (openai.OpenAIError, AssertionError) as error:
                cluster.problems.append(repr(error))

        def wait_for_more_jobs() -> None:
            enough = cluster.counts["jobs"] + 2 * CLIENTS
            wait_for(lambda: cluster.counts["jobs"] >= enough or cluster.problems, HUNG_AFTER_S, "jobs to end")

        with clients(run_job, lambda number: not (is_done.is_set() or cluster.problems)):
            for number, server in enumerate(cluster.servers * rounds):
                wait_for_more_jobs()
                if number % 2 == 0:  # The other is only sent SIGTERM, as Kubernetes would do.
                    assert run_cli("drain", "--server", "--wait", "--url", server.url).returncode == 0
                server.process.terminate()
                assert server.process.wait() == 0
                lose_host(server)
                server.start().wait_healthy()
                cluster.counts["servers replaced"] += 1
            wait_for_more_jobs()
            is_done.set()
        cluster.counts["jobs handed over"] = sum(server.log.count("it is handed over") for server in cluster.servers)


if __name__ == "__main__":
    main()
