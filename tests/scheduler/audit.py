"""The invariants, judged from what workers really hold and touch rather than from the scheduler's books."""

import math
from collections import Counter, defaultdict

from stagepipe.protocol import from_worker as reports
from stagepipe.protocol.to_worker import Assign, InputChunk
from stagepipe.scheduler import commands, events
from tests.scheduler.scenario import ENTRY_BYTES, Order, undisturbed_outputs


class ViolationError(AssertionError):
    pass


def require(holds, problem, *details):
    if not holds:
        raise ViolationError(problem.format(*details))


class Audit:
    """For one life of the front process."""

    def __init__(self, world):
        self.world = world
        self._credits = {}  # worker -> attempt -> job, from the Assign until the front hears that it is over
        self._killed = set()
        self._arenas = {}  # worker -> slot -> (job, chunk index, digest)
        self._touching = {}  # attempt -> the (worker, slot, role)s that it may still touch
        self._users = defaultdict(set)  # (worker, slot, role) -> attempts
        self._submitted_at = {}
        self._cancelled = set()
        self._failures = Counter()  # (job, kind)
        self._unheard = {}  # (job, pool) -> the worker that wrote this checkpoint after the job's end
        self._suspended = False
        self._is_whole = [len(chunks) == 1 for chunks in undisturbed_outputs(world.stages, Order("any"))[:-1]] + [True]
        self._parked = defaultdict(set)  # worker -> the jobs that have been parked with an output of its
        self._running = set()  # (job, pool)
        self._most_running = Counter()  # by tenant
        self._begun = {}  # job -> order

    # What workers do

    def write(self, assign, ref, digest):
        readers = self._users[ref.producer, ref.slot, "read"]
        require(not readers, "two owners: {} was written while attempts {} may read it", ref, readers)
        self._arenas[ref.producer][ref.slot] = (assign.job, ref.index, digest)

    def read(self, assign, ref, keep):
        require(ref.producer in self._arenas, "{} was read after its arena was dropped", ref)
        job, index, digest = self._arenas[ref.producer][ref.slot]
        require((job, index) == (assign.job, ref.index), "{} found chunk {} of {}", assign, index, job)
        if not keep:
            self._users[ref.producer, ref.slot, "read"].discard(assign.attempt)
        return digest

    def release(self, attempt):
        for use in self._touching.pop(attempt, ()):
            self._users[use].discard(attempt)

    def died(self, worker):
        for attempt in self.world.assigned[worker]:
            self.release(attempt)

    def saved(self, worker, job, pool):
        if job in self.world.ends:
            self._unheard[job, pool] = worker

    # What the scheduler hears

    def before(self, event):
        match event:
            case events.Report(worker, reports.Finished() | reports.Failed() | reports.Released() as message):
                if worker not in self._killed and (job := self._credits.get(worker, {}).pop(message.attempt, None)):
                    self._failures[job, getattr(message, "kind", None)] += 1
            case events.Report(_, reports.Checkpointed(job, pool)):
                self._unheard.pop((job, pool), None)
            case events.Submit():
                self._submitted_at[event.job] = self.world.now
                self._note_terms(event.tenant)
            case events.TenantChanged(tenant):
                self._note_terms(tenant)
            case events.Cancel(job):
                self._cancelled.add(job)
            case events.WorkerReady(worker):
                self._credits[worker], self._arenas[worker] = {}, {}
            case events.WorkerExited(worker):
                if worker not in self._killed:
                    self._count_crash(worker)
                jobs = self._credits.pop(worker).values()
                self._unheard = {key: by for key, by in self._unheard.items() if by != worker or key[0] not in jobs}
            case events.Suspend():
                self._suspended = True

    def _note_terms(self, tenant):
        """A limit that is lowered stops no job, so the highest that a tenant has had is what holds."""
        if tenant:
            self._most_running[tenant.name] = max(self._most_running[tenant.name], tenant.max_running_jobs or math.inf)

    def _count_crash(self, worker):
        """A job may be blamed for any death except one that another job caused."""
        for job in self._credits[worker].values():
            self.world.worker_deaths[job] += self.world.workers[worker].poisoned_by in (None, job)

    # What the scheduler says

    def check(self, command):
        match command:
            case commands.Send(worker, message):
                require(worker in self._credits and worker not in self._killed, "{} to a lost worker", command)
                if isinstance(message, Assign):
                    self._check_assign(self.world.workers[worker], message)
                elif isinstance(message, InputChunk):
                    self._use(message.attempt, (message.ref.producer, message.ref.slot, "read"))
            case commands.JobStarted(job, pool) | commands.JobLeftWorker(job, pool):
                was_running = (job, pool) in self._running
                require(was_running == isinstance(command, commands.JobLeftWorker), "{} out of turn", command)
                self._running ^= {(job, pool)}
            case commands.JobProgressed() | commands.JobRetried():
                require(command.job not in self.world.ends, "{} after the job's end", command)
            case commands.JobCompleted() | commands.JobFailed():
                require(command.job not in self.world.ends, "{} ended twice", command.job)
                require(self._is_earned(command), "an end that the job did not earn: {}", command)
            case commands.Kill(worker):
                require(self.world.workers[worker].troubled, "a healthy worker was killed: {}", command)
                self._count_crash(worker)
                self._killed.add(worker)
            case commands.DropOutputSpace(worker):
                in_use = any(attempts for use, attempts in self._users.items() if use[0] == worker)
                require(not (in_use or self.world.workers[worker].alive), "{} while it is in use", command)
                require(self._arenas.pop(worker, None) is not None, "{} a second time", command)
            case commands.Stuck():
                require(False, "{}", command)

    def _check_assign(self, worker, assign):
        require(assign.job not in self.world.ends and not self._suspended, "{} should not have begun", assign)
        order = self._begun[assign.job] = self.world.orders[assign.job]
        if order.tenant:
            own = [
                one
                for one in self._begun.values()
                if one.tenant.name == order.tenant.name and one.id not in self.world.ends
            ]
            groups = {one.group or one.id for one in own}
            require(len(groups) <= self._most_running[order.tenant.name], "a tenant runs too many jobs: {}", groups)
        held = self._credits[worker.id]
        held[assign.attempt] = assign.job
        require(len(held) <= worker.stage.credits, "credits exceeded: {} holds {}", worker.id, held)
        for slot in assign.slots:
            users = self._users[worker.id, slot, "read"] | self._users[worker.id, slot, "write"]
            require(not users, "two owners: slot {} of {} is given out while {} may touch it", slot, worker.id, users)
        if assign.slots and self._is_whole[worker.pool] and self._is_whole[worker.pool + 1]:
            self._check_slots(worker, assign)
        if worker.alive:
            self._touching[assign.attempt] = []
        for slot in assign.slots:
            self._use(assign.attempt, (worker.id, slot, "write"))
        for ref in assign.inputs:
            self._use(assign.attempt, (ref.producer, ref.slot, "read"))

    def _check_slots(self, worker, assign):
        """Beside the usual room, a worker keeps one output for each job that is parked."""
        stages = self.world.stages
        self._note_parked()
        consumers = stages[worker.pool + 1 :] if stages[worker.pool + 1].is_optional else [stages[worker.pool + 1]]
        if len(consumers) > 1 and any(stage.streams_from is not None for stage in stages):
            return
        waiting = worker.stage.max_waiting_outputs + self.world.scenario.policy.max_preempted
        credits = sum(stage.credits * (stage.replicas + stage.outside) for stage in consumers)
        may_stream = any(stage.streams_from is not None for stage in stages[: worker.pool + 1])
        width = self.world.scenario.policy.stream_window if may_stream else 1
        room = (waiting + credits + len(self._parked[worker.id])) * width
        require(max(assign.slots) <= room, "{} is beyond the {} slots of {}", assign, room, worker.id)

    def _note_parked(self):
        for pool in self.world.scheduler.pools:
            for job in pool.parked:
                if job.input:
                    self._parked[job.input.producer.id].add(job.id)

    def _use(self, attempt, use):
        if attempt in self._touching:
            self._touching[attempt].append(use)
            self._users[use].add(attempt)

    def _is_earned(self, end):
        world, job = self.world, end.job
        if isinstance(end, commands.JobCompleted):
            return world.files.get(end.attempt) == undisturbed_outputs(world.stages, world.orders[job])[-1][-1]
        policy, code, deadline = world.scenario.policy, end.failure.code, world.orders[job].deadline
        flaw = world.orders[job].flaw
        age = world.now - self._submitted_at[job] + 1e-6
        return (code == "cancelled" or end.failure.stage is not None) and {
            "cancelled": job in self._cancelled,
            "deadline_exceeded": deadline is not None and world.now >= deadline,
            "queue_timeout": age >= policy.max_queue_s,
            "run_timeout": policy.max_run_s is not None and age >= policy.max_run_s,
            "stage_error": self._failures[job, code] >= 1 and flaw is not None and flaw.kind == code,
            "out_of_memory": self._failures[job, code] >= 3,
            "worker_crashed": self._has_caused_deaths(job),
        }.get(code, False)

    def _has_caused_deaths(self, job):
        """Of workers, or of the server. No job fails for server deaths that were all another job's doing."""
        world = self.world
        if world.worker_deaths[job] >= world.scenario.policy.max_crashes:
            return True
        killers = [killer for killer, held in world.server_deaths if job in held]
        return len(killers) >= 3 and (job in killers or None in killers or len(set(killers)) > 1)

    def check_liveness(self):
        """Long after the last fault: every job whose route is up has ended, and the others hold no worker."""
        world = self.world
        down = {world.stages[pool].name for pool in world.down}
        late = [job for job, order in world.orders.items() if job not in world.ends and down <= order.skips]
        # A job that waits for a pool keeps its place among its tenant's running jobs, if it has begun.
        stuck = {one.tenant.name for job, one in self._begun.items() if one.tenant and job not in world.ends}
        late = [
            job for job in late if not (world.scheduler.jobs[job].is_held and world.orders[job].tenant.name in stuck)
        ]
        require(not late, "their route is up, but these never ended: {}", late)
        held = {name: list(jobs.values()) for name, jobs in self._credits.items() if jobs}
        require(not held, "jobs that wait for a pool hold workers: {}", held)
        world.counts["waited for a pool"] += len(world.orders) - len(world.ends)

    def after(self, scheduler):
        for name, held in self._credits.items():
            booked = scheduler.workers[name].tasks
            if booked.keys() != held.keys():
                require(False, "credits not conserved: {} holds {}, booked {}", name, list(held), list(booked))
        self._note_parked()
        in_use = len(self.world.cache) * ENTRY_BYTES
        require(in_use <= scheduler.cache.nbytes <= scheduler.policy.cache_bytes, "the cache is over its budget")
        for pool in scheduler.pools:
            require(len(pool.preempted) <= scheduler.policy.max_preempted, "too many jobs are paused in {}", pool.name)
            for job in pool.parked:
                require(not job.tasks and job not in job.queued_in.queue, "{} is parked, yet has a place", job.id)
            ahead = [job for job in scheduler.jobs.values() if job.fraction_done[pool.index] < 1]
            backlog_s = sum(job.predicted_s[pool.index] * (1 - job.fraction_done[pool.index]) for job in ahead)
            require(pool.jobs_ahead == len(ahead) and abs(pool.backlog_s - backlog_s) < 1e-6, "a backlog has drifted")
            if pool.queue and not (pool.backing_off or self._suspended):
                idle = [
                    w.id for w in pool.workers if not w.tasks and len(w.waiting_outputs) < pool.spec.max_waiting_outputs
                ]
                require(not idle, "{} are idle while jobs wait", idle)

    def finish(self, scheduler):
        world = self.world
        alive = {name for name in self._credits if world.workers[name].alive}
        # Only a sweep of the folder can find a file that came after its job's end and whose report was lost.
        unheard = [key for key in world.checkpoints if key in self._unheard]
        world.counts["checkpoint left for the engine's sweep"] += len(unheard)
        leftovers = {
            "jobs that never ended": [job for job in world.orders if job not in world.ends or job in scheduler.jobs],
            "queued jobs": [pool.name for pool in scheduler.pools if len(pool.queue) or pool.parked or pool.unwritten],
            "tasks": [name for name in alive if self._credits[name] or world.workers[name].held],
            "outputs": [worker.id for worker in scheduler.workers.values() if worker.outputs],
            "paused jobs": [job.id for pool in scheduler.pools for job in pool.preempted],
            "busy pools": [pool.name for pool in scheduler.pools if pool.busy.workers],
            "jobs that never left a worker": self._running,
            "held cache entries": [key for key, entry in scheduler.cache._entries.items() if entry.holders],
            "tenants": scheduler._jobs.fairness._tenants,
            "timers": [] if scheduler.next_deadline is None else [scheduler.next_deadline],
            "dead workers": scheduler.workers.keys() - alive,
            "arenas": self._arenas.keys() - alive,
            "checkpoints": [key for key in world.checkpoints if key not in unheard],
            "output files": world.files,
        }
        for kind, left in leftovers.items():
            require(not left, "left at the end: {} {}", kind, sorted(left))
