"""Sends a workload to a server. Its requests block, so the server cancels them however this process ends."""

import asyncio
import base64
import time
from collections.abc import Callable, Iterator

import aiohttp
import msgspec
from msgspec import Struct

from stagepipe.cli import admin_client
from stagepipe.errors import RequestError, StagepipeError
from stagepipe.planner.summary import Outcome
from stagepipe.planner.workload import Arrival, Workload
from stagepipe.protocol.proxies import proxy_for

_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)


class _ReplyMetrics(Struct):
    """Reads the `metrics` of a server's reply."""

    queue_wait_s: float


class _Clip(Struct):
    """Reads the reply to a job that succeeded."""

    stage_durations: dict[str, float]
    metrics: _ReplyMetrics
    warnings: list[str]


class _Error(Struct):
    """Reads an error's details."""

    code: str
    message: str


class _Refusal(Struct):
    """Reads the reply to a job that failed."""

    error: _Error


class LoadGenerator:
    """Sends each job at its time, and collects the outcomes."""

    def __init__(
        self, url: str, key: bytes | None, image: bytes | None, on_outcome: Callable[[], None], model: str | None = None
    ) -> None:
        self._named = {"model": model} if model else {}
        self.outcomes: list[Outcome] = []
        self.warnings: set[str] = set()
        self._url = url
        self._base = admin_client.base_of(url)
        self._headers = admin_client.headers_with(key)
        self._image = None if image is None else f"data:;base64,{base64.b64encode(image).decode()}"
        self._on_outcome = on_outcome

    async def send(self, workload: Workload) -> None:
        # A limit on connections would turn an open loop into a closed one. A kept one may be closed as it is reused.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(
            connector=connector, headers=self._headers, timeout=aiohttp.ClientTimeout(), proxy=proxy_for(self._base)
        ) as self._session:
            await self._require_ready()
            try:
                async with asyncio.TaskGroup() as tasks:
                    await self._start_jobs(workload, tasks)
            except* StagepipeError as errors:
                raise errors.exceptions[0] from None

    async def _require_ready(self) -> None:
        try:
            async with self._session.get(
                f"{self._base}/ready", params=self._named, timeout=_PROBE_TIMEOUT, allow_redirects=False
            ) as reply:
                body = await reply.read()
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise StagepipeError(f"no stagepipe server answers at {self._url}: {str(error) or 'timed out'}") from None
        if reply.status != 200:
            raise StagepipeError(f"{self._url} takes no jobs: {_error_in(reply.status, body).message}")

    async def _start_jobs(self, workload: Workload, tasks: asyncio.TaskGroup) -> None:
        arrivals = iter(workload.arrivals())
        if workload.clients:
            for _ in range(min(workload.clients, workload.jobs)):
                tasks.create_task(self._be_a_client(arrivals, workload.seed))
            return
        began = time.perf_counter()
        for arrival in arrivals:
            await asyncio.sleep(began + arrival.at - time.perf_counter())
            # Timed from when it was due, so that a sender that falls behind hides no latency.
            tasks.create_task(self._run_job(arrival, workload.seed, began + arrival.at))

    async def _be_a_client(self, arrivals: Iterator[Arrival], seed: int) -> None:
        for arrival in arrivals:
            await self._run_job(arrival, seed, time.perf_counter())

    async def _run_job(self, arrival: Arrival, seed: int, arrived_at: float) -> None:
        result, ended_at = await self._request(arrival, seed), time.perf_counter()
        if isinstance(result, _Clip):
            self.warnings.update(result.warnings)
            outcome = Outcome(arrival.shape, arrived_at, ended_at, result.stage_durations, result.metrics.queue_wait_s)
        else:
            outcome = Outcome(arrival.shape, arrived_at, ended_at, error=result)
        self.outcomes.append(outcome)
        self._on_outcome()

    async def _request(self, arrival: Arrival, seed: int) -> _Clip | str:
        """The reply, or an error's code. It raises for a refusal that every job like this one would get."""
        shape = arrival.shape
        fields = {
            **self._named,
            "prompt": f"a red circle moving left, take {seed}-{arrival.number}",
            "seed": seed + arrival.number,
            "num_inference_steps": shape.steps,
            "size": shape.size,
            "num_frames": shape.frames,
            "n": 1,
            "image_reference": self._image,
            "response_format": "b64_json",
        }
        try:
            async with self._session.post(f"{self._base}/v1/videos/sync", json=fields, allow_redirects=False) as reply:
                body = await reply.read()
        except (aiohttp.ClientError, OSError):
            return "connection_failed"
        if reply.status == 200:
            try:
                return msgspec.json.decode(body, type=_Clip)
            except msgspec.DecodeError:
                raise StagepipeError(f"what answers at {self._url} is no stagepipe server") from None
        error = _error_in(reply.status, body)
        if reply.status in (400, 413):
            raise RequestError(f"the server refuses the shape '{shape.label}': {error.message}")
        if error.code == "model_not_found":
            raise RequestError(error.message)
        if reply.status == 401:
            raise StagepipeError(f"{error.message}; set STAGEPIPE_API_KEY or --api-key-file")
        return error.code


def _error_in(status: int, body: bytes) -> _Error:
    try:
        return msgspec.json.decode(body, type=_Refusal).error
    except msgspec.DecodeError:
        return _Error(f"http_{status}", f"it answered {status}")
