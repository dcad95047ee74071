"""What each worker is told when it arrives."""

from msgspec.structs import replace

from stagepipe.config.plan import Plan
from stagepipe.config.secrets import new_cluster_key
from stagepipe.engine.fleet import Replica
from stagepipe.engine.folders import Folders
from stagepipe.engine.served_model import ServedModel
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.to_worker import HEARTBEATS_PER_LIMIT, Network, PoolSettings, Setup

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
