"""Shares the devices among tenants by weight, and holds each tenant to its limit on running jobs.

This is start-time fair queuing. Each tenant has a clock, which counts its device seconds over its weight. A job takes
the clock's reading as its turn when it first gets a worker, and keeps that turn in every pool. The clock then moves on
by the job's predicted time, which is corrected at its end. Of the jobs that have had no worker, only each tenant's best
in each pool has a turn. So a flood is one job to the other tenants, and no event visits it.

While only one tenant has jobs, all turns are 0, and the order is what it would be with no tenants.
"""

import math

from stagepipe.protocol.tenants import Tenant
from stagepipe.scheduler.heap import KeyedHeap
from stagepipe.scheduler.state import PriorityKey, ScheduledJob, TenantState

_HEAD_START = 1e-7
"""With it, a tenant that has had less than its share beats a running job, and does not just tie with it."""
_LEAST_CHARGE_S = 0.01
"""Until a job has been measured, predictions are next to nothing."""


class FairShare:
    """Gives jobs their turns, and their places among a tenant's running jobs."""

    def __init__(self) -> None:
        self._tenants: dict[str, TenantState] = {}
        """One with no job stays until all are idle, since its clock may be ahead of the others'."""
        self._active: dict[TenantState, None] = {}
        self._unsettled: dict[TenantState, None] = {}
        self._changed: dict[ScheduledJob, None] = {}

    @property
    def _is_contended(self) -> bool:
        return len(self._active) > 1

    def set_terms(self, terms: Tenant) -> None:
        if tenant := self._tenants.get(terms.name):
            tenant.terms = terms
            self._unsettled[tenant] = None

    def admit(self, job: ScheduledJob) -> None:
        if (terms := job.spec.tenant) is None:
            return
        tenant = job.tenant = self._tenants.get(terms.name) or self._add_tenant(terms)
        self.set_terms(terms)
        if tenant not in self._active:
            if len(self._active) == 1:
                self._spread_turns(*self._active)
            self._active[tenant] = None
        tenant.parts.setdefault(job.group, {})[job] = None
        if terms.max_running_jobs is None and len(tenant.parts[job.group]) == 1:
            tenant.running.add(job.group)
        job.turn, job.is_held = math.inf, job.group not in tenant.running

    def note_queue_change(self, job: ScheduledJob) -> None:
        """Call it when the job has entered or left a queue, or its key has changed there."""
        if (tenant := job.tenant) is None or job in tenant.begun or job.state.ended:
            return
        self._unsettled[tenant] = None
        for pool, waiting in tenant.waiting.items():
            if pool is not job.queued_in or job.parked_for:
                waiting.discard(job)
        if job.parked_for and job.parked_for.parks_its_jobs:
            self._give_up_place(tenant, job)
        elif job.is_held:
            tenant.held.put(job, _own_key(job))
        elif job.queued_in and not job.parked_for:
            tenant.waiting.setdefault(job.queued_in, KeyedHeap()).put(job, _own_key(job))

    def begin(self, job: ScheduledJob) -> None:
        """The job has left its queue for a worker."""
        if (tenant := job.tenant) and job not in tenant.begun:
            tenant.begun[job] = None
            self._set_turn(job, tenant.clock if self._is_contended else 0.0)
            if self._is_contended:
                _charge(job, max(job.remaining_s, _LEAST_CHARGE_S))

    def dismiss(self, job: ScheduledJob) -> None:
        if (tenant := job.tenant) is None:
            return
        _charge(job, job.device_s)
        tenant.begun.pop(job, None)
        for heap in (tenant.held, *tenant.waiting.values()):
            heap.discard(job)
        self._unsettled[tenant] = None
        del tenant.parts[job.group][job]
        if not tenant.parts[job.group]:
            del tenant.parts[job.group]
            tenant.running.discard(job.group)
        if not tenant.parts:
            del self._active[tenant]
            if not self._active:
                self._tenants.clear()
            elif not self._is_contended:
                self._unsettled[alone := next(iter(self._active))] = None
                for other in alone.begun:
                    self._set_turn(other, 0.0)

    def settle(self) -> list[ScheduledJob]:
        """Returns the jobs whose turn has changed, or that are no longer held. Call it until there are none."""
        while self._unsettled:
            tenant = self._unsettled.popitem()[0]
            self._release_held(tenant)
            self._choose_next(tenant)
        changed, self._changed = self._changed, {}
        return [job for job in changed if not job.state.ended]

    def _add_tenant(self, terms: Tenant) -> TenantState:
        """It starts behind every other clock, and catches up when it first has a job in a queue."""
        earliest = min([0.0, *(other.clock for other in self._active)])
        tenant = self._tenants[terms.name] = TenantState(terms, earliest - _HEAD_START)
        return tenant

    def _give_up_place(self, tenant: TenantState, job: ScheduledJob) -> None:
        """A job that waits for a pool before it has begun must not keep its tenant's other jobs from running."""
        tenant.held.discard(job)
        parts = tenant.parts[job.group]
        if tenant.terms.max_running_jobs and job.group in tenant.running and tenant.begun.keys().isdisjoint(parts):
            tenant.running.remove(job.group)
            for part in parts:
                part.is_held = True
                self._changed[part] = None

    def _release_held(self, tenant: TenantState) -> None:
        while len(tenant.running) < (tenant.terms.max_running_jobs or math.inf) and (first := tenant.held.first()):
            tenant.running.add(first[0].group)
            for part in tenant.parts[first[0].group]:
                tenant.held.discard(part)
                part.is_held = False
                self._changed[part] = None

    def _choose_next(self, tenant: TenantState) -> None:
        before = tenant.next_up
        tenant.next_up = [first[0] for waiting in tenant.waiting.values() if (first := waiting.first())]
        if tenant.next_up and not before and self._is_contended:
            self._catch_up(tenant)
        for job in before:
            if job not in tenant.next_up and job not in tenant.begun:
                self._set_turn(job, math.inf)
        for job in tenant.next_up:
            self._set_turn(job, tenant.clock if self._is_contended else 0.0)

    def _catch_up(self, tenant: TenantState) -> None:
        """A tenant saves up no time while it has nothing waiting. It starts just ahead of its competitors."""
        priority = min(job.spec.request.priority for job in tenant.next_up)
        others = [other for other in self._active if other is not tenant]
        turns = [
            job.turn if job in other.begun else other.clock
            for other in others
            for job in (*other.begun, *other.next_up)
            if not (job.parked_for or job.state.ended) and job.spec.request.priority <= priority
        ]
        tenant.clock = max(tenant.clock, min(turns or [other.clock for other in others]) - _HEAD_START)

    def _spread_turns(self, tenant: TenantState) -> None:
        """A tenant that was alone has company, so the jobs that it has begun get turns of their own."""
        for job in tenant.begun:
            _charge(job, job.device_s)
        for job in sorted(tenant.begun, key=lambda job: (-sum(job.fraction_done), job.priority_key)):
            self._set_turn(job, tenant.clock)
            _charge(job, job.device_s + max(job.remaining_s, _LEAST_CHARGE_S))
        self._unsettled[tenant] = None

    def _set_turn(self, job: ScheduledJob, turn: float) -> None:
        if job.turn != turn:
            job.turn = turn
            self._changed[job] = None


def _charge(job: ScheduledJob, total_s: float) -> None:
    assert job.tenant
    job.tenant.clock += (total_s - job.charged_s) / job.tenant.terms.weight
    job.charged_s = total_s


def _own_key(job: ScheduledJob) -> PriorityKey:
    """Its priority key without its turn, which orders it among its own tenant's jobs."""
    priority, _, *rest = job.priority_key
    return (priority, *rest)
