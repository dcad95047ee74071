"""Implements the job store in PostgreSQL, where several servers share it.

An unfinished job has a lease, which names a server and has a number that rises whenever the job changes hands. Every
write about the job first matches that number, so one from a server that has lost the job does nothing. A server renews
all its leases at once, by renewing its own row, and only the database's clock says whether that has lapsed.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict, replace

from stagepipe.config.keys import Retention
from stagepipe.engine.storage.job_store import (
    EXPIRY_BATCH,
    USAGE_KEPT_S,
    WEBHOOK_KEPT_S,
    Delivery,
    Idempotency,
    JobQuery,
    JobStore,
    KeyTakenError,
    choose_expired,
    decode_record,
    encode_record,
    log_eviction,
    webhook_endpoint,
)
from stagepipe.engine.storage.postgres import Postgres
from stagepipe.engine.storage.postgres_schema import MIGRATIONS
from stagepipe.protocol.jobs import JobRecord, JobState
from stagepipe.protocol.servers import ServerStatus
from stagepipe.protocol.tenants import UsageTotals

_CONNECTIONS, _LEASE_CONNECTIONS = 8, 2
"""Leases have connections of their own, so that no flood of requests makes one lapse."""
_EXPIRY_POLL_S, _WEBHOOK_POLL_S = 60.0, 2.0
"""Another server may have added to either, and died."""
_REPORT_WAIT_S = 120.0
_ROW = "id, tenant, ended_at, checksum, record"
_SECOND = "interval '1 second'"

_HAS_LOST_ITS_SERVER = "server NOT IN (SELECT name FROM stagepipe_servers WHERE lapses_at > now())"
_CAN_RUN_HERE = "(weights = %(weights)s OR (%(takes_other_weights)s AND NOT has_begun))"
_CAN_RUN_NOWHERE = f"""
    since < now() - 2 * %(lease_s)s * {_SECOND} AND NOT EXISTS (
        SELECT FROM stagepipe_servers other
        WHERE other.model = lease.model AND coalesce(other.weights, lease.weights) = lease.weights
        AND lapses_at > now() - 2 * %(lease_s)s * {_SECOND}
    )"""


class PostgresJobStore(JobStore):
    """Reads and ends the jobs of any model. It submits, takes, expires and counts only those of `model`."""

    def __init__(self, url: str, model: str, server: str, lease_s: float) -> None:
        self.server = server
        self._own = {"model": model, "server": server, "lease_s": lease_s}
        self._database, self._leases = Postgres(url, _CONNECTIONS), Postgres(url, _LEASE_CONNECTIONS)

    async def open(self) -> None:
        await self._database.migrate(MIGRATIONS)
        await self._database.open()
        await self._leases.open()

    async def close(self) -> None:
        await self._database.close()
        await self._leases.close()

    # Jobs.

    async def insert(self, record: JobRecord, idempotency: Idempotency | None = None) -> None:
        if not await self._insert(record, idempotency, self.server, has_begun=False):
            raise KeyTakenError

    async def finish(self, record: JobRecord) -> bool:
        """A cancellation needs no lease, since a client may send it to any server."""
        statement = """
            WITH lease AS (
                DELETE FROM stagepipe_leases WHERE id = %(id)s AND (number = %(lease)s OR %(is_cancelled)s) RETURNING id
            ), job AS (
                UPDATE stagepipe_jobs SET ended_at = %(ended_at)s, has_failed = %(has_failed)s, bytes = %(bytes)s,
                    checksum = %(checksum)s, record = %(record)s
                WHERE id = (SELECT id FROM lease) RETURNING *
            ), usage AS (
                INSERT INTO stagepipe_usage SELECT model, ended_at, tenant, 1, %(frames)s, %(device_seconds)s FROM job
            ), webhook AS (
                INSERT INTO stagepipe_webhooks
                SELECT id, model, tenant, ended_at, checksum, record, %(endpoint)s FROM job
                WHERE %(endpoint)s::text IS NOT NULL ON CONFLICT DO NOTHING
            ), trash AS (
                INSERT INTO stagepipe_trash SELECT %(progress)s, model FROM job ON CONFLICT DO NOTHING
            )
            SELECT id FROM job UNION ALL SELECT id FROM stagepipe_jobs WHERE id = %(id)s AND record = %(record)s
        """
        values = _columns(record) | asdict(record.totals)
        values |= {"endpoint": webhook_endpoint(record), "progress": record.progress_folder}
        return bool(await self._run(statement, **values, is_cancelled=record.state is JobState.CANCELLED))

    async def get(self, job: str) -> JobRecord | None:
        rows = await self._run(f"SELECT {_ROW} FROM stagepipe_jobs WHERE id = %(id)s", id=job)
        return decode_record(*rows[0]) if rows else None

    async def find_by_key(self, key: str) -> tuple[JobRecord, str] | None:
        statement = (
            f"SELECT request_digest, {_ROW} FROM stagepipe_jobs WHERE model = %(model)s AND idempotency_key = %(key)s"
        )
        rows = await self._run(statement, key=key)
        return (decode_record(*rows[0][1:]), rows[0][0]) if rows else None

    async def page(self, query: JobQuery) -> list[JobRecord]:
        clauses = {
            "id > %(low)s AND id < %(high)s": True,
            "tenant = %(tenant)s": query.tenant,
            "model = %(of_model)s": query.model,
            "has_failed": query.hint == "failed",
            "id = ANY (ARRAY(SELECT id FROM stagepipe_leases))": query.hint == "unfinished",
        }
        where = " AND ".join(clause for clause, applies in clauses.items() if applies)
        order, (low, high) = "DESC" if query.newest_first else "ASC", query.bounds
        statement = f"SELECT {_ROW} FROM stagepipe_jobs WHERE {where} ORDER BY id {order} LIMIT {int(query.limit)}"
        rows = await self._run(statement, low=low, high=high, tenant=query.tenant, of_model=query.model)
        return [decode_record(*row) for row in rows]

    async def delete(self, record: JobRecord) -> None:
        await self._delete([record.id])

    async def expire(self, retention: Retention, now: float) -> float:
        statement = f"""
            WITH usage AS (DELETE FROM stagepipe_usage WHERE model = %(model)s AND at < %(usage_from)s),
                webhooks AS (
                    DELETE FROM stagepipe_webhooks
                    WHERE ended_at < %(owed_from)s AND due_at < to_timestamp(%(owed_from)s)
                )
            SELECT id, ended_at, bytes,
                (SELECT bytes FROM stagepipe_sizes WHERE model = %(model)s),
                (SELECT max(ended_at) FROM stagepipe_jobs WHERE model = %(model)s)
            FROM stagepipe_jobs WHERE model = %(model)s AND ended_at IS NOT NULL
            ORDER BY ended_at LIMIT {EXPIRY_BATCH + 1}
        """
        rows = await self._run(statement, usage_from=now - USAGE_KEPT_S, owed_from=now - WEBHOOK_KEPT_S)
        total, newest = rows[0][3:] if rows else (0, None)
        expired, again = choose_expired((row[:3] for row in rows), total or 0, newest, retention, now)
        for job, tenant in await self._delete(list(expired)) if expired else ():
            log_eviction(job, tenant, expired[job])
        return min(again or float("inf"), now + _EXPIRY_POLL_S)

    async def trash(self) -> list[str]:
        statement = f"SELECT file FROM stagepipe_trash WHERE model = %(model)s LIMIT {EXPIRY_BATCH}"
        return [name for (name,) in await self._run(statement)]

    async def clear_trash(self, names: Sequence[str]) -> None:
        await self._run("DELETE FROM stagepipe_trash WHERE file = ANY (%(names)s)", names=list(names))

    # Usage and webhooks.

    async def add_usage(self, tenant: str, at: float, totals: UsageTotals) -> None:
        statement = """
            INSERT INTO stagepipe_usage VALUES (%(model)s, %(at)s, %(tenant)s, %(jobs)s, %(frames)s, %(device_seconds)s)
        """
        await self._run(statement, at=at, tenant=tenant, **asdict(totals))

    async def usage(self, since: float | None = None, until: float | None = None) -> dict[str, UsageTotals]:
        source = "stagepipe_usage_totals WHERE"
        if (since, until) != (None, None):
            source = "stagepipe_usage WHERE at >= %(since)s AND at < %(until)s AND"
        sums = "tenant, sum(jobs)::bigint, sum(frames)::bigint, sum(device_seconds)"
        values = self._own | {"since": since or 0.0, "until": float("inf") if until is None else until}
        statement = f"SELECT {sums} FROM {source} model = %(model)s GROUP BY tenant"
        rows = await self._database.run(statement, values, _REPORT_WAIT_S)
        return {tenant: UsageTotals(*figures) for tenant, *figures in rows}

    async def claim_deliveries(self, endpoint: str, limit: int, claim_s: float) -> tuple[list[Delivery], float]:
        statement = f"""
            UPDATE stagepipe_webhooks SET tries = tries + 1, due_at = now() + %(claim_s)s * {_SECOND}
            WHERE id = ANY (ARRAY(
                SELECT id FROM stagepipe_webhooks
                WHERE model = %(model)s AND endpoint = %(endpoint)s AND due_at <= now()
                ORDER BY due_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
            )) RETURNING tries, {_ROW}
        """
        rows = await self._run(statement, endpoint=endpoint, limit=limit, claim_s=claim_s)
        return [Delivery(decode_record(*row), tries) for tries, *row in rows], _WEBHOOK_POLL_S

    async def settle_delivery(self, job: str, retry_in_s: float | None) -> None:
        change = f"UPDATE stagepipe_webhooks SET due_at = now() + %(wait_s)s * {_SECOND}"
        change = "DELETE FROM stagepipe_webhooks" if retry_in_s is None else change
        await self._run(f"{change} WHERE id = %(id)s", id=job, wait_s=retry_in_s)

    # Servers and their leases.

    async def renew(self, own: ServerStatus) -> list[ServerStatus]:
        """Renews this server's leases, and returns the other servers. One that has lapsed is listed for an hour."""
        statement = f"""
            WITH own AS (
                INSERT INTO stagepipe_servers VALUES (
                    %(server)s, %(model)s, %(version)s, %(weights)s, %(ready)s, %(draining)s,
                    now(), now() + %(lease_s)s * {_SECOND}
                ) ON CONFLICT (name) DO UPDATE SET weights = excluded.weights, ready = excluded.ready,
                    draining = excluded.draining, seen_at = excluded.seen_at, lapses_at = excluded.lapses_at
            ), gone AS (
                DELETE FROM stagepipe_servers WHERE lapses_at < now() - interval '1 hour' AND name != %(server)s
            )
            SELECT name, version, model, weights, extract(epoch FROM seen_at)::float8, lapses_at > now(),
                ready, draining, coalesce(jobs, 0)
            FROM stagepipe_servers
            LEFT JOIN (SELECT server, count(*) jobs FROM stagepipe_leases GROUP BY server) held ON server = name
            WHERE name != %(server)s ORDER BY name
        """
        rows = await self._leases.run(statement, asdict(own) | self._own)
        return [ServerStatus(**dict(zip(ServerStatus.__struct_fields__, row, strict=False))) for row in rows]

    async def remove_server(self, name: str) -> None:
        """Any lease that it still has lapses at once."""
        await self._leases.run("DELETE FROM stagepipe_servers WHERE name = %(name)s", {"name": name})

    async def held(self) -> dict[str, int]:
        """The number of each lease that this server has."""
        return dict(
            await self._leases.run("SELECT id, number FROM stagepipe_leases WHERE server = %(server)s", self._own)
        )

    async def save(
        self, jobs: Sequence[tuple[JobRecord, bool]], release: bool = False, pinned: Sequence[str] = ()
    ) -> None:
        """Takes unfinished jobs, each with whether its main work has begun. Those that are lost are skipped.

        No idle server takes the jobs in `pinned`, nor one that has changed hands and not been saved since.
        """
        statement = """
            WITH lease AS (
                UPDATE stagepipe_leases lease SET has_begun = new.has_begun, weights = new.weights,
                    is_pinned = new.id = ANY (%(pinned)s::text[]),
                    server = CASE WHEN NOT %(release)s THEN server END,
                    since = CASE WHEN %(release)s THEN now() ELSE since END,
                    number = number + %(release)s::int
                FROM unnest(
                    %(id)s::text[], %(lease)s::int[], %(weights)s::text[], %(has_begun)s::bool[],
                    %(checksum)s::bigint[], %(record)s::bytea[]
                ) new (id, lease, weights, has_begun, checksum, record)
                WHERE lease.id = new.id AND number = new.lease RETURNING new.*
            )
            UPDATE stagepipe_jobs job SET checksum = lease.checksum, record = lease.record
            FROM lease WHERE job.id = lease.id
        """
        rows = [_columns(record) | {"has_begun": has_begun} for record, has_begun in jobs]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        await self._run(statement, **columns, release=release, pinned=list(pinned))

    async def release(self, job: str, lease: int) -> None:
        statement = """
            UPDATE stagepipe_leases SET server = NULL, since = now(), number = number + 1
            WHERE id = %(id)s AND number = %(lease)s
        """
        await self._run(statement, id=job, lease=lease)

    async def adopt(
        self, limit: int, weights: str, takes_other_weights: bool, lapsed: bool = True, full: Sequence[str] = ()
    ) -> list[JobRecord]:
        """Takes jobs that were given up, or whose lease has lapsed. Some may be for weights that no server has.

        Of the tenants in `full`, it takes only the jobs that have begun.
        """
        is_free = f"(server IS NULL OR (%(lapsed)s AND server != %(server)s AND {_HAS_LOST_ITS_SERVER}))"
        fits = "(has_begun OR (SELECT tenant FROM stagepipe_jobs WHERE id = lease.id) != ALL (%(full)s::text[]))"
        which = f"{is_free} AND {fits} AND ({_CAN_RUN_HERE} OR {_CAN_RUN_NOWHERE}) ORDER BY has_begun DESC, id"
        values = {"takes_other_weights": takes_other_weights, "lapsed": lapsed, "full": list(full)}
        return await self._take(which, limit, weights=weights, **values)

    async def take_waiting(
        self, limit: int, weights: str, takes_other_weights: bool, after_s: float
    ) -> list[JobRecord]:
        """Takes jobs that another server has had for `after_s` and not begun. The newest are the last that it would."""
        is_waiting = f"NOT (has_begun OR is_pinned) AND since < now() - %(after_s)s * {_SECOND}"
        which = f"server != %(server)s AND {is_waiting} AND {_CAN_RUN_HERE} ORDER BY id DESC"
        return await self._take(which, limit, weights=weights, takes_other_weights=takes_other_weights, after_s=after_s)

    # Copying a state folder.

    async def insert_copy(self, record: JobRecord, idempotency: Idempotency | None, has_begun: bool) -> None:
        """It may have ended. If the store already has its key for another job, it comes without the key."""
        if not await self._insert(record, idempotency, None, has_begun):
            await self._insert(record, None, None, has_begun)

    async def copy_webhook(self, job: Delivery) -> None:
        statement = """
            INSERT INTO stagepipe_webhooks
            VALUES (%(id)s, %(model)s, %(tenant)s, %(ended_at)s, %(checksum)s, %(record)s, %(endpoint)s)
            ON CONFLICT DO NOTHING
        """
        await self._run(statement, **_columns(job.record), endpoint=webhook_endpoint(job.record) or "")

    async def copy_usage(self, source: str, rows: Sequence[Sequence[object]]) -> None:
        """Takes a time, a tenant and three figures for each row. What `source` has given before is skipped."""
        statement = """
            WITH mark AS (
                INSERT INTO stagepipe_copied_usage VALUES (%(source)s, (SELECT max(at) FROM unnest(%(0)s::float8[]) at))
                ON CONFLICT (source) DO UPDATE SET until = excluded.until
            )
            INSERT INTO stagepipe_usage SELECT %(model)s, * FROM unnest(
                %(0)s::float8[], %(1)s::text[], %(2)s::bigint[], %(3)s::bigint[], %(4)s::float8[]
            ) new (at) WHERE at > coalesce((SELECT until FROM stagepipe_copied_usage WHERE source = %(source)s), 0)
        """
        columns = {str(index): list(column) for index, column in enumerate(zip(*rows, strict=True))}
        await self._database.run(statement, self._own | columns | {"source": source}, _REPORT_WAIT_S)

    async def _insert(
        self, record: JobRecord, idempotency: Idempotency | None, holder: str | None, has_begun: bool
    ) -> bool:
        """A job with no holder counts as given up long ago."""
        statement = """
            WITH job AS (
                INSERT INTO stagepipe_jobs VALUES (
                    %(id)s, %(model)s, %(tenant)s, %(key)s, %(digest)s, %(ended_at)s, %(has_failed)s, %(bytes)s,
                    %(checksum)s, %(record)s
                ) ON CONFLICT DO NOTHING RETURNING id, ended_at
            ), lease AS (
                INSERT INTO stagepipe_leases SELECT id, %(model)s, %(weights)s, %(holder)s::text, %(lease)s,
                    CASE WHEN %(holder)s::text IS NULL THEN 'epoch' ELSE now() END, %(has_begun)s
                FROM job WHERE ended_at IS NULL
            )
            SELECT id FROM job
        """
        key, digest = (idempotency.key, idempotency.request) if idempotency else (None, None)
        values = _columns(record) | {"key": key, "digest": digest, "holder": holder, "has_begun": has_begun}
        return bool(await self._run(statement, **values))

    async def _take(self, which: str, limit: int, **values: object) -> list[JobRecord]:
        statement = f"""
            WITH taken AS (
                UPDATE stagepipe_leases SET server = %(server)s, number = number + 1, since = now(), is_pinned = true
                WHERE id = ANY (ARRAY(
                    SELECT id FROM stagepipe_leases lease WHERE model = %(model)s AND {which}
                    LIMIT %(limit)s FOR UPDATE SKIP LOCKED
                )) RETURNING id, number
            )
            SELECT number, {_ROW} FROM taken
            CROSS JOIN LATERAL (SELECT tenant, ended_at, checksum, record FROM stagepipe_jobs WHERE id = taken.id) job
            ORDER BY id
        """
        rows = await self._leases.run(statement, self._own | values | {"limit": limit})
        return [replace(decode_record(*row), lease=number) for number, *row in rows]

    async def _delete(self, jobs: list[str]) -> list[tuple[str, str]]:
        """All of a job's files lie under its id, those of servers that lost it included."""
        statement = """
            WITH job AS (
                DELETE FROM stagepipe_jobs WHERE id = ANY (%(ids)s) AND ended_at IS NOT NULL RETURNING id, tenant
            ), trash AS (INSERT INTO stagepipe_trash SELECT id || '/', %(model)s FROM job ON CONFLICT DO NOTHING)
            SELECT id, tenant FROM job
        """
        return await self._run(statement, ids=jobs)

    async def _run(self, statement: str, **values: object) -> list[Any]:
        return await self._database.run(statement, self._own | values)


def _columns(record: JobRecord) -> dict[str, Any]:
    data, checksum = encode_record(record)
    return {
        "id": record.id,
        "tenant": record.origin.tenant,
        "weights": record.weights,
        "lease": record.lease,
        "ended_at": record.ended_at,
        "has_failed": record.failure is not None,
        "bytes": len(data) + sum(record.stored_files().values()) if record.state.ended else 0,
        "checksum": checksum,
        "record": data,
    }
