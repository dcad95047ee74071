"""Settles from the first workers' descriptions which model is served, and holds every later worker to that."""

from collections.abc import Callable

from msgspec.structs import replace

from stagepipe.config.plan import Plan
from stagepipe.config.secrets import new_cluster_key
from stagepipe.engine.replicas.manager import Replica, ReplicaManager
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.storage.folders import Folders
from stagepipe.errors import StagepipeError, StartupError
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.from_worker import Fatal
from stagepipe.protocol.rules import PoolFacts
from stagepipe.protocol.to_worker import HEARTBEATS_PER_LIMIT, Load, Network, PoolSettings, Setup, ToWorker


class ModelHandshake:
    """Nobody downloads weights until every pool has described itself and the pipeline is known to fit."""

    def __init__(self, plan: Plan, fleet: ReplicaManager, send: Callable[[str, ToWorker], None]) -> None:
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
        speakers = {
            r.pool.name: r for r in reversed(waiting) if not (r.is_unmanaged and self._fleet.slots_of(r.pool.name))
        }
        if len(speakers) < len(self._plan.pools):
            return None
        try:
            return ServedModel(self._plan, {name: replica.facts for name, replica in speakers.items() if replica.facts})
        except StartupError as error:
            problem = error
        except Exception as error:  # noqa: BLE001 - the rules are another process's data
            problem = StartupError(f"a stage's rules are faulty: {error!r}")
        guests = [replica for replica in speakers.values() if replica.is_unmanaged]
        for guest in guests:
            self._fleet.kill(guest, Fatal(str(problem)))
        if not guests:
            self._fail(problem)
        return None

    def _fail(self, error: StagepipeError) -> None:
        self.startup_error = self.startup_error or error
        self._fleet.close()


_LOOPBACK = "127.0.0.1"
_FETCH_LIMITS = 1.5
"""A fetch outwaits the heartbeat limit, so that a lost producer is not held against its consumer."""


class Setups:
    def __init__(self, plan: Plan, folders: Folders) -> None:
        self.control_port: Address | None = None
        self._plan = plan
        self._folders = folders
        self._data_key = new_cluster_key()

    def for_replica(self, replica: Replica, model: ServedModel | None) -> Setup:
        config = self._plan.config
        return Setup(
            pool=self._settings(replica),
            descriptor_socket=self._folders.descriptor_socket,
            work_folder=str(self._folders.work),
            cache_folder=str(self._folders.cache),
            checkpoint_folder=str(self._folders.checkpoints),
            checkpoint_interval_s=config.recovery.checkpoint_interval_s if config.recovery.checkpoints else None,
            heartbeat_s=config.timeouts.heartbeat_s / HEARTBEATS_PER_LIMIT,
            commit=model.facts[replica.pool.name].commit if model else None,
            network=self._network(),
        )

    def _settings(self, replica: Replica) -> PoolSettings:
        settings = replica.pool.on(replica.shown_device)
        if settings.device == "cpu" and len(settings.output_connectors) > 1:
            settings = replace(
                settings, output_connectors=tuple(c for c in settings.output_connectors if c != "cuda_ipc")
            )
        if not replica.joined:
            return settings
        # Another host has its own packages, the demo model among them. The config's folder may be there too.
        model = "demo" if self._plan.config.model == "demo" else settings.model
        return replace(settings, model=model, import_paths=settings.import_paths[:1])

    def _network(self) -> Network | None:
        port = self.control_port
        if port is None and not any("tcp" in pool.settings.output_connectors for pool in self._plan.pools):
            return None
        host = port.host if port else _LOOPBACK
        return Network(
            key=self._data_key,
            bind=(host, 0),
            front_host=("::1" if ":" in host else _LOOPBACK) if port and port.is_wildcard else host,
            timeout_s=self._plan.config.timeouts.heartbeat_s * _FETCH_LIMITS,
        )
