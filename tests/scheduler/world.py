"""Plays the engine's part around a real Scheduler: a virtual clock, connections, processes and a disk."""

import heapq
import itertools
import math
from collections import Counter, defaultdict

from stagepipe.protocol import from_worker as reports
from stagepipe.protocol.caching import CacheUse
from stagepipe.protocol.jobs import CANCELLED, CrashHistory
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.to_worker import Assign, Stop
from stagepipe.scheduler import commands, events
from stagepipe.scheduler.scheduler import Scheduler
from stagepipe.scheduler.state import PoolSpec
from tests.scheduler.audit import Audit, require
from tests.scheduler.model_worker import ModelWorker
from tests.scheduler.scenario import ENTRY_BYTES, HEARTBEAT_S

_HORIZON_S = 3000.0
_SHUTDOWN_S = 3.0


def submit_event(order, checkpoints=frozenset(), first_pool=None, history=None):
    shape = {"width": 2, "height": 2, "num_frames": 1, "fps": 1, "num_inference_steps": order.steps or 1}
    request = ResolvedRequest(prompt="", seed=0, priority=order.priority, affinity_key=order.affinity_key, **shape)
    return events.Submit(
        job=order.id,
        request=request,
        step_limit_s=order.step_limit_s,
        deadline=order.deadline,
        inherited_checkpoints=checkpoints,
        cache={first_pool: (CacheUse("output", order.prompt, ENTRY_BYTES),)} if order.prompt else {},
        may_skip_first=True,
        skipped=order.skips,
        history=history,
        tenant=order.tenant,
        group=order.group,
    )


class World:
    def __init__(self, scenario, rng, scheduler_class=Scheduler):
        self.scenario, self.stages, self.rng = scenario, scenario.stages, rng
        self.now = 0.0
        self.log = []  # (time, an event, a command or a note)
        self.counts = Counter()
        self.steps = Counter()  # (job, pool)
        self.orders = {}
        self.ends = {}
        self.workers = {}
        self.checkpoints = {}  # (job, pool) -> Position
        self.histories = defaultdict(CrashHistory)
        self.server_deaths = []  # (the job that caused it, if one did; the jobs that were on workers)
        self.worker_deaths = Counter()  # job -> the deaths that it may be blamed for
        self.down = {}  # pool -> those of its workers that will come when it is up again
        self.respawns = True
        self.exit_s = None
        """How long a Kill takes, if not left to chance."""
        self._scheduler_class = scheduler_class
        self._agenda = []
        self._ties = itertools.count()
        self._numbers = defaultdict(itertools.count)
        self._clear_at = defaultdict(float)
        self._cut_at = {}
        self._start_front()
        for at, action, *args in scenario.script:
            self.after(at, getattr(self, action), *args)

    # Time and chance

    def after(self, delay, work, *args):
        heapq.heappush(self._agenda, (self.now + delay, next(self._ties), work, args))

    def run_for(self, seconds):
        until, agenda = self.now + seconds, self._agenda
        while True:
            tick_at, work_at = self._tick_at, agenda[0][0] if agenda else math.inf
            if min(tick_at, work_at) > until:
                break
            if work_at <= tick_at:
                self.now, _, work, args = heapq.heappop(agenda)
                work(*args)
            else:
                self.now = max(self.now, tick_at)
                self.tell(events.Tick())
                require(self._tick_at > self.now, "a timer is still due after a Tick")
        self.now = until

    def finish(self):
        self.run_for(_HORIZON_S)
        while self.down:
            self.audit.check_liveness()
            self.bring_up(next(iter(self.down)))
            self.run_for(_HORIZON_S)
        self.audit.finish(self.scheduler)

    def strikes(self, fault):
        rate = self.scenario.rates.get(fault)
        if rate and self.now < self.scenario.calm_at and self.rng.random() < rate:
            self._note(fault)
            return True
        return False

    def lag(self, most_s):
        return most_s * self.rng.random() ** 3 if self.scenario.jitter else 0.001

    def step_time(self, stage):
        if self.strikes("slow step"):
            return 3 * HEARTBEAT_S
        return stage.step_s * (0.5 + self.rng.random() if self.scenario.jitter else 1)

    def _note(self, fault, *details):
        self.counts[fault] += 1
        self.log.append((self.now, " ".join((fault, *details))))

    # The front process

    def tell(self, event):
        self.log.append((self.now, event))
        self.counts["events"] += 1
        self.audit.before(event)
        for command in self.scheduler.handle(event, self.now):
            self.log.append((self.now, command))
            self.audit.check(command)
            self._carry_out(command)
        self.audit.after(self.scheduler)
        deadline = self.scheduler.next_deadline
        self._tick_at = math.inf if deadline is None else deadline

    def _carry_out(self, command):
        match command:
            case commands.JobProgressed():
                pass
            case commands.JobLeftWorker():
                self.counts["preempted"] += command.was_preempted
            case commands.Send(name, message):
                worker = self.workers[name]
                if isinstance(message, Assign):
                    self.assigned[name].append(message.attempt)
                elif isinstance(message, Stop):
                    self.counts[f"stop: {message.mode}"] += 1
                self._transmit(worker, "down", worker.act, worker.receive, message)
            case commands.Kill(name):
                self.counts["kill"] += 1
                self.after(0 if self.workers[name].is_outside else self.exit_s or self.lag(12), self.crash, name)
            case commands.Drained(name):
                worker = self.workers[name]
                self.counts["drained"] += 1
                is_idle = not (worker.alive and worker.held) or worker.troubled
                require(is_idle, f"{name} was retired while it held work")
                self.after(self.lag(0.1), self.crash, name)
            case commands.DropOutputFile(attempt):
                self.files.pop(attempt, None)
            case commands.DropCheckpoint(job, pool):
                self.checkpoints.pop((job, pool), None)
            case commands.DropCacheEntry(key):
                self.cache.discard(key)
            case commands.SaveHistory(job, history):
                self.histories[job] = history
            case commands.JobRetried(job, cause):
                self.counts[f"retry: {cause.code}"] += 1
                if cause.code == "bad_checkpoint":
                    self.checkpoints = {key: saved for key, saved in self.checkpoints.items() if key[0] != job}
            case commands.JobCompleted(job, attempt):
                self.counts["end: completed"] += 1
                self.ends[job] = command
                del self.files[attempt]
            case commands.JobFailed(job, failure):
                self.counts[f"end: {failure.code}"] += 1
                self.ends[job] = command
                for other in self.orders.values() if self.orders[job].group else ():
                    if other.group == self.orders[job].group:
                        self.after(0, self.cancel, other.id)

    def _start_front(self):
        specs = [
            PoolSpec(stage.name, stage.credits, stage.max_waiting_outputs, stage.routing, stage.max_batch)
            for stage in self.stages
        ]
        self.scheduler = self._scheduler_class(specs, self.scenario.policy)
        self.audit = Audit(self)
        self.cache = set()
        self.files = {}  # attempt -> digest
        self.assigned = defaultdict(list)
        self.checkpoints = {key: saved for key, saved in self.checkpoints.items() if key[0] not in self.ends}
        self._tick_at = math.inf
        for pool, stage in enumerate(self.stages):
            if pool in self.down:
                self.down[pool] = []
            for is_outside in [False] * stage.replicas + [True] * stage.outside:
                self.spawn(pool, is_outside)
        for order in self.orders.values():
            if order.id not in self.ends:
                self.submit(order)

    def _in_this_life(self, delay, work, *args):
        audit = self.audit
        self.after(delay, lambda: audit is self.audit and work(*args))

    def submit(self, order):
        self.orders[order.id] = order
        checkpoints = frozenset(pool for job, pool in self.checkpoints if job == order.id)
        self.tell(submit_event(order, checkpoints, self.stages[0].name, self.histories[order.id]))

    def change_terms(self, tenant):
        self._note("new terms", tenant.name)
        self.tell(events.TenantChanged(tenant))

    def cancel(self, job):
        self.tell(events.Cancel(job, CANCELLED))

    def cancel_any(self):
        if self.orders:
            self.cancel(self.rng.choice(list(self.orders)))

    def hand_over_any(self):
        """To this server, a job that another has taken is one that was cancelled."""
        if self.orders:
            self._note("hand over", job := self.rng.choice(list(self.orders)))
            self.tell(events.HandOver(job, self.rng.choice(self.stages).name))
            self.after(self.lag(20), self.cancel, job)

    def restart(self, killer=None):
        self._note("front restart")
        held = {task.job.id for worker in self.scheduler.workers.values() for task in worker.tasks.values()}
        self.server_deaths.append((killer, held))
        for worker in self.workers.values():
            worker.alive = False
        self._start_front()

    def kill_server(self, job):
        self._in_this_life(0, self.restart, job)

    def change_state(self):
        """A restart with a new release, which cannot go on from any checkpoint."""
        self._note("changed state")
        self.checkpoints = {key: saved._replace(is_outdated=True) for key, saved in self.checkpoints.items()}
        self.restart()

    def shut_down(self):
        self._note("suspend")
        self.tell(events.Suspend())
        self._in_this_life(_SHUTDOWN_S, self.restart)

    # Connections

    def send_up(self, worker, message):
        self._transmit(worker, "up", self._arrive, worker, message, self.now)

    def _arrive(self, worker, message, sent_at):
        if worker.audit is self.audit and sent_at <= self._cut_at.get(worker.id, math.inf):
            if not isinstance(message, reports.Heartbeat) and self.scheduler.workers.get(worker.id, None):
                self.counts["report from a fenced worker"] += self.scheduler.workers[worker.id].state == "fenced"
            self.tell(events.Report(worker.id, message))

    def _transmit(self, worker, direction, deliver, *args):
        """In order, except that a repeat may come at any later time."""
        delay = self.lag(0.01)
        if self.strikes("lost"):
            worker.troubled = True
            return
        if self.strikes("late"):
            delay = self.rng.random()
        if self.strikes("very late"):
            worker.troubled, delay = True, self.rng.uniform(1, 12)
        link = (worker.id, direction)
        self._clear_at[link] = at = max(self._clear_at[link], self.now + delay)
        heapq.heappush(self._agenda, (at, next(self._ties), deliver, args))
        if self.strikes("repeated"):
            heapq.heappush(self._agenda, (at + self.lag(8), next(self._ties), deliver, args))

    # Processes

    def spawn(self, pool, is_outside=False):
        if pool in self.down:
            self.down[pool].append(is_outside)
        else:
            self._start_worker(pool, is_outside)

    def _start_worker(self, pool, is_outside):
        stage = self.stages[pool]
        self.counts["outside worker"] += is_outside
        name = f"{stage.name}-{next(self._numbers[pool])}"
        self.workers[name] = ModelWorker(self, name, pool, is_outside)
        self.tell(events.WorkerReady(name, stage.name, stage.streams_from is not None, stage.can_checkpoint))
        return name

    def crash(self, name):
        """Its last messages may die with it, and the news of its exit may overtake the others."""
        worker = self.workers[name]
        if worker.alive:
            self._note("death", name)
            worker.alive, worker.troubled = False, True
            self._cut_at[name] = self.now - self.lag(0.02)
            self.audit.died(name)
            self._in_this_life(self.lag(0.5), self._reap, worker)

    def _reap(self, worker):
        self.tell(events.WorkerExited(worker.id, "died"))
        if self.respawns:
            self._in_this_life(self.lag(15), self.spawn, worker.pool, worker.is_outside)

    def scale_to_zero(self, pool=None):
        """Until all else is over, or for a while."""
        pool = self._take_down("scaled to zero", pool)
        for worker in self._alive_in(pool):
            self.tell(events.Drain(worker.id))
        if self.scenario.jitter and self.rng.random() < 0.3:
            self.after(self.lag(60), self.bring_up, pool)

    def crash_loop(self):
        """Its workers die, and the few that still become ready die at once."""
        pool = self._take_down("crash loop")
        for worker in self._alive_in(pool):
            self.crash(worker.id)
        for _ in range(self.rng.randrange(4)):
            self._in_this_life(self.lag(40), self._flap, pool)

    def bring_up(self, pool):
        for is_outside in self.down.pop(pool, ()):
            self.spawn(pool, is_outside)

    def _flap(self, pool):
        if self.down.get(pool):
            self.after(self.lag(1), self.crash, self._start_worker(pool, self.down[pool].pop()))

    def _take_down(self, fault, pool=None):
        if pool is None:
            optional = [index for index, stage in enumerate(self.stages) if stage.is_optional]
            pool = self.rng.choice(optional or range(len(self.stages)))
        self._note(fault, self.stages[pool].name)
        self.down.setdefault(pool, [])
        return pool

    def _alive_in(self, pool):
        return [worker for worker in self.workers.values() if worker.alive and worker.pool == pool]

    def freeze(self, name, seconds):
        self._note("freeze", name)
        worker = self.workers[name]
        worker.frozen = worker.troubled = True
        self.after(seconds, worker.thaw)

    def crash_any(self):
        if name := self._pick_worker():
            self.crash(name)

    def freeze_any(self):
        if name := self._pick_worker():
            self.freeze(name, self.rng.uniform(1, 9))

    def drain_any(self):
        if name := self._pick_worker():
            self.tell(events.Drain(name))

    def _pick_worker(self):
        """Busy ones are likelier."""
        names = [name for name, w in self.workers.items() if w.alive for _ in range(4 if w.held else 1)]
        return self.rng.choice(names) if names else None

    def is_cached(self, key):
        if key in self.cache and self.strikes("lost cache entry"):
            self.cache.remove(key)
        return key in self.cache

    def load_checkpoint(self, job, pool):
        if (job, pool) in self.checkpoints:
            if self.strikes("corrupt checkpoint"):
                del self.checkpoints[job, pool]
            else:
                self.counts["resumed from a checkpoint"] += 1
        return self.checkpoints.get((job, pool))
