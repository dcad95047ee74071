"""Takes every worker from its Join to ready, and holds it to the model that the first workers described."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from stagepipe.config.plan import Plan
from stagepipe.config.secrets import new_cluster_key
from stagepipe.engine.replicas.connector_probe import ConnectorProbe
from stagepipe.engine.replicas.manager import ReplicaManager
from stagepipe.engine.replicas.state import PHASE_EVENTS, Replica, ReplicaEvent, ReplicaState
from stagepipe.engine.served_model import ServedModel
from stagepipe.errors import StagepipeError, StartupError
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.connectors import CONNECTORS
from stagepipe.protocol.files import FileLayout
from stagepipe.protocol.from_worker import PROTOCOL_VERSION, Described, Fatal, Join, Loaded, Phase, StartupMessage
from stagepipe.protocol.rules import PoolFacts
from stagepipe.protocol.to_worker import HEARTBEATS_PER_LIMIT, Load, Network, PoolSettings, Published, Setup, ToWorker

_LOOPBACK = "127.0.0.1"
_FETCH_HEARTBEAT_LIMITS = 1.5
"""A fetch outwaits the heartbeat limit, so that a lost producer is not held against its consumer."""


def is_in_order(message: StartupMessage, replica: Replica) -> bool:
    """Whether the replica's state allows the message."""
    match message:
        case Join():
            return replica.awaits_join
        case Described():
            return replica.can(ReplicaEvent.DESCRIBE)
        case Phase(name):
            return replica.can(PHASE_EVENTS[name])
        case Loaded():
            return replica.can(ReplicaEvent.BECOME_READY)


def protocol_mismatch(join: Join) -> str | None:
    if join.protocol == PROTOCOL_VERSION:
        return None
    versions = f"it speaks protocol {join.protocol}, and the front process {PROTOCOL_VERSION}"
    return f"{versions}; install the same release of stagepipe on both"


class ModelHandshake:
    """Answers Join with Setup, and Described with Load. Phase and Loaded then bring the replica to ready.

    Nobody is told to load until every pool has described itself and the pipeline is known to work.
    """

    def __init__(
        self,
        plan: Plan,
        layout: FileLayout,
        descriptor_socket: str,
        manager: ReplicaManager,
        probe: ConnectorProbe,
        send: Callable[[str, ToWorker], None],
    ) -> None:
        self.model: ServedModel | None = None
        self.startup_error: StagepipeError | None = None
        self.control_port: Address | None = None
        self._plan = plan
        self._layout = layout
        self._descriptor_socket = descriptor_socket
        self._manager = manager
        self._probe = probe
        self._send = send
        self._data_key = new_cluster_key()
        self._published: dict[str, Any] = {}

    def handle(self, replica: Replica, message: StartupMessage) -> None:
        match message:
            case Join() if mismatch := protocol_mismatch(message):
                self._manager.kill(replica, Fatal(mismatch))
            case Join():
                replica.join = message
                self._send(replica.id, self._setup_for(replica))
            case Described(facts):
                replica.facts = facts
                self._manager.apply(replica, ReplicaEvent.DESCRIBE)
                self._approve_described()
            case Phase(name):
                self._manager.apply(replica, PHASE_EVENTS[name])
            case Loaded(trials, published):
                self._published |= published
                for other in self._manager.replicas.values():
                    if other.is_ready or other is replica:
                        self._send(other.id, Published(self._published))
                self._probe.add(replica, trials)
                self._manager.apply(replica, ReplicaEvent.BECOME_READY)

    def on_failed_start(self, replica: Replica, reason: str) -> None:
        if (fatal := replica.fatal) and fatal.key is not None:
            self._fail(self._plan.stage_error(replica.pool.name, fatal.key, fatal.message))
        else:
            cause = fatal.message if fatal else f"worker {replica.id} {reason} while {replica.previous_state}"
            self._fail(StartupError(f"stage '{replica.pool.name}' could not start: {cause}"))

    def _setup_for(self, replica: Replica) -> Setup:
        config = self._plan.config
        return Setup(
            pool=self._settings_for(replica),
            descriptor_socket=self._descriptor_socket,
            state_folder=str(self._layout.state),
            work_folder=str(self._layout.work),
            checkpoint_interval_s=config.recovery.checkpoint_interval_s if config.recovery.checkpoints else None,
            heartbeat_s=config.timeouts.heartbeat_s / HEARTBEATS_PER_LIMIT,
            commit=self.model.facts[replica.pool.name].commit if self.model else None,
            network=self._network(),
        )

    def _settings_for(self, replica: Replica) -> PoolSettings:
        settings = replica.pool.on(replica.compute_device)
        if settings.device == "cpu" and len(settings.output_connectors) > 1:
            usable = tuple(name for name in settings.output_connectors if not CONNECTORS[name].on_gpu)
            settings = replace(settings, output_connectors=usable)
        if not replica.is_remote:
            return settings
        # Another host has its own packages, the demo model among them. The config's folder may be there too.
        model = "demo" if self._plan.config.model == "demo" else settings.model
        return replace(settings, model=model, import_paths=settings.import_paths[:1])

    def _network(self) -> Network | None:
        port, names = self.control_port, [name for pool in self._plan.pools for name in pool.settings.output_connectors]
        if port is None and not any(CONNECTORS[name].crosses_hosts for name in names):
            return None
        host = port.host if port else _LOOPBACK
        return Network(
            key=self._data_key,
            bind=(host, 0),
            front_host=("::1" if ":" in host else _LOOPBACK) if port and port.is_wildcard else host,
            timeout_s=self._plan.config.timeouts.heartbeat_s * _FETCH_HEARTBEAT_LIMITS,
        )

    def _approve_described(self) -> None:
        described = [one for one in self._manager.replicas.values() if one.state is ReplicaState.DESCRIBED]
        self.model = self.model or self._model_from(described)
        for replica in described:
            if self.model and replica.facts:
                self._approve(replica, replica.facts, self.model)

    def _approve(self, replica: Replica, facts: PoolFacts, model: ServedModel) -> None:
        if facts == (wanted := model.facts[replica.pool.name]):
            largest = max(pool.slot_bytes for pool in model.facts.values())
            self._send(replica.id, Load(model.warm_up_on(replica.compute_device), model.fingerprint, largest))
            self._manager.apply(replica, ReplicaEvent.APPROVE)
            return
        has_other_weights = (facts.weights, facts.commit) != (wanted.weights, wanted.commit)
        what = "model's weights" if has_other_weights else "stages' rules and sizes"
        advice = "give it the same files and release" if replica.is_remote else "the files have changed; restart"
        self._manager.kill(replica, Fatal(f"its {what} are not the pipeline's: {advice}"))

    def _model_from(self, described: list[Replica]) -> ServedModel | None:
        """Each pool's first worker describes it. An outside worker counts only in a pool where we start none."""
        counted = [one for one in described if not (one.is_unmanaged and self._manager.slots_of(one.pool.name))]
        firsts = {replica.pool.name: replica for replica in reversed(counted)}
        if len(firsts) < len(self._plan.pools):
            return None
        try:
            return ServedModel(self._plan, {name: replica.facts for name, replica in firsts.items() if replica.facts})
        except StartupError as error:
            problem = error
        except Exception as error:  # noqa: BLE001 - the rules are another process's data
            problem = StartupError(f"a stage's rules are faulty: {error!r}")
        unmanaged = [replica for replica in firsts.values() if replica.is_unmanaged]
        for replica in unmanaged:
            self._manager.kill(replica, Fatal(str(problem)))
        if not unmanaged:
            self._fail(problem)
        return None

    def _fail(self, error: StagepipeError) -> None:
        self.startup_error = self.startup_error or error
        self._manager.close()
