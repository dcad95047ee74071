"""Settles from the first workers' descriptions which model is served, and holds every later worker to that."""

from collections.abc import Callable

from stagepipe.config.plan import Plan
from stagepipe.engine.fleet import Fleet, Replica
from stagepipe.engine.served_model import ServedModel
from stagepipe.errors import StagepipeError, StartupError
from stagepipe.protocol.from_worker import Fatal
from stagepipe.protocol.rules import PoolFacts
from stagepipe.protocol.to_worker import Load, ToWorker


class Agreement:
    """Nobody downloads weights until every pool has described itself and the pipeline is known to fit."""

    def __init__(self, plan: Plan, fleet: Fleet, send: Callable[[str, ToWorker], None]) -> None:
        self.model: ServedModel | None = None
        self.startup_error: StagepipeError | None = None
        self._plan = plan
        self._fleet = fleet
        self._send = send

    def on_described(self, newcomer: Replica, facts: PoolFacts) -> None:
        newcomer.facts = facts
        self._fleet.enter(newcomer, "waiting")
        waiting = [replica for replica in self._fleet.replicas.values() if replica.phase == "waiting"]
        self.model = self.model or self._put_together(waiting)
        for replica in waiting:
            if self.model and replica.facts:
                self._release(replica, replica.facts, self.model)

    def on_failed_start(self, replica: Replica, reason: str) -> None:
        if (fatal := replica.fatal) and fatal.key is not None:
            self._fail(self._plan.stage_error(replica.pool.name, fatal.key, fatal.message))
        else:
            cause = fatal.message if fatal else f"worker {replica.id} {reason} while {replica.phase}"
            self._fail(StartupError(f"stage '{replica.pool.name}' could not start: {cause}"))

    def _release(self, replica: Replica, facts: PoolFacts, model: ServedModel) -> None:
        if facts == (wanted := model.facts[replica.pool.name]):
            largest = max(pool.slot_bytes for pool in model.facts.values())
            self._send(replica.id, Load(model.warm_up_on(replica.shown_device), model.fingerprint, largest))
            replica.phase = "downloading"
            return
        has_other_weights = (facts.weights, facts.commit) != (wanted.weights, wanted.commit)
        what = "model's weights" if has_other_weights else "stages' rules and sizes"
        advice = "give it the same files and release" if replica.joined else "the files have changed; restart"
        self._fleet.kill(replica, Fatal(f"its {what} are not the pipeline's: {advice}"))

    def _put_together(self, waiting: list[Replica]) -> ServedModel | None:
        """From each pool's first worker. A guest speaks for a pool only if we start none there."""
        speakers = {r.pool.name: r for r in reversed(waiting) if not (r.is_guest and self._fleet.seats_of(r.pool.name))}
        if len(speakers) < len(self._plan.pools):
            return None
        try:
            return ServedModel(self._plan, {name: replica.facts for name, replica in speakers.items() if replica.facts})
        except StartupError as error:
            problem = error
        except Exception as error:  # noqa: BLE001 - the rules are another process's data
            problem = StartupError(f"a stage's rules are faulty: {error!r}")
        guests = [replica for replica in speakers.values() if replica.is_guest]
        for guest in guests:
            self._fleet.kill(guest, Fatal(str(problem)))
        if not guests:
            self._fail(problem)
        return None

    def _fail(self, error: StagepipeError) -> None:
        self.startup_error = self.startup_error or error
        self._fleet.close()
