"""Delivers the webhooks that the job store owes, signed as Standard Webhooks prescribes."""

import asyncio
import base64
import contextlib
import hmac
import logging
import time
from collections.abc import Callable, Sequence

import aiohttp
import msgspec

from stagepipe.engine.jobs.tracker import ActiveJob
from stagepipe.engine.storage.job_store import Delivery, JobStore, StorageUnavailableError, webhook_endpoint
from stagepipe.engine.telemetry.metrics import EngineMetrics
from stagepipe.protocol.hosts import endpoints_of, listed_url
from stagepipe.protocol.jobs import JobRecord
from stagepipe.protocol.proxies import proxy_for

logger = logging.getLogger(__name__)

RETRY_WAITS_S = (2, 5, 15, 60, 300, 900, 3600, 4 * 3600, 8 * 3600)
_TIMEOUT_S = 7.0
_CLAIM_S = 9.0
"""A try whose server is killed is repeated after this long."""
_AT_ONCE = 32
"""For each endpoint, so that one that hangs holds up no other."""
_STORE_RETRY_S = 1.0


class WebhookSender:
    """Posts each ended job's event until its receiver answers 2xx, or the tries run out."""

    def __init__(
        self,
        store: JobStore,
        hosts: Sequence[str],
        secret: bytes,
        metrics: EngineMetrics,
        view_of: Callable[[JobRecord], object],
    ) -> None:
        self._store = store
        self._hosts = hosts
        self._secret = secret
        self._metrics = metrics
        self._view_of = view_of
        self._wakers = {endpoint: asyncio.Event() for endpoint in endpoints_of(hosts)}

    def on_end(self, job: ActiveJob) -> None:
        if waker := self._wakers.get(webhook_endpoint(job.record) or ""):
            waker.set()

    async def run(self) -> None:
        timeout, cookies = aiohttp.ClientTimeout(total=_TIMEOUT_S, ceil_threshold=60), aiohttp.DummyCookieJar()
        async with (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout, cookie_jar=cookies) as http,
            asyncio.TaskGroup() as tasks,
        ):
            for endpoint in self._wakers:
                tasks.create_task(self._serve(endpoint, http, tasks))

    async def _serve(self, endpoint: str, http: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        waker, sending = self._wakers[endpoint], set[asyncio.Task[None]]()
        while True:
            waker.clear()
            due: list[Delivery] = []
            wait_s = None
            try:
                if room := _AT_ONCE - len(sending):
                    due, wait_s = await self._store.claim_deliveries(endpoint, room, _CLAIM_S)
            except StorageUnavailableError:
                wait_s = _STORE_RETRY_S
            for delivery in due:
                sending.add(task := tasks.create_task(self._deliver(delivery, http)))
                task.add_done_callback(sending.discard)
                task.add_done_callback(lambda _: waker.set())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(waker.wait(), None if wait_s is None else max(wait_s, 0.01))

    async def _deliver(self, delivery: Delivery, http: aiohttp.ClientSession) -> None:
        """The log names only the endpoint, because the rest of a URL often holds a token."""
        record, tries = delivery.record, delivery.tries
        problem = await self._post(record, http)
        retry_in_s = RETRY_WAITS_S[tries - 1] if problem and tries <= len(RETRY_WAITS_S) else None
        self._metrics.webhooks.labels("retried" if retry_in_s else "given_up" if problem else "delivered").inc()
        if problem:
            plan = f"trying again in {retry_in_s} s" if retry_in_s else f"giving up after {tries} tries"
            logger.warning("the webhook to %s %s; %s", webhook_endpoint(record), problem, plan, extra=record.log_tags)
        with contextlib.suppress(StorageUnavailableError):  # It is then sent again, which receivers must expect.
            await self._store.settle_delivery(record.id, retry_in_s)

    async def _post(self, record: JobRecord, http: aiohttp.ClientSession) -> str | None:
        """Returns what went wrong."""
        if (url := listed_url(record.origin.webhook_url or "", self._hosts)) is None:
            return "is not to a host in webhooks.hosts"
        event_id, now = f"evt_{record.id.partition('_')[2]}", str(int(time.time()))
        event = {
            "id": event_id,
            "object": "event",
            "type": f"{record.request.modality}.{'failed' if record.failure else 'completed'}",
            "created_at": int(record.ended_at or 0),
            "data": self._view_of(record),
        }
        body = msgspec.json.encode(event)
        signature = base64.b64encode(hmac.digest(self._secret, f"{event_id}.{now}.".encode() + body, "sha256"))
        headers = {
            "Content-Type": "application/json",
            "webhook-id": event_id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{signature.decode()}",
        }
        try:
            proxy = await asyncio.to_thread(proxy_for, str(url))
            async with http.post(url, data=body, headers=headers, allow_redirects=False, proxy=proxy) as reply:
                return None if 200 <= reply.status < 300 else f"was answered with {reply.status}"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return f"failed with {type(error).__name__}"
