"""Serves the control port, through which workers on other hosts join."""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from stagepipe import schema
from stagepipe.config.environment import KEY_VARIABLES
from stagepipe.config.plan import Plan
from stagepipe.engine.replicas.file_server import FileServer
from stagepipe.engine.replicas.handshake import protocol_mismatch
from stagepipe.engine.replicas.manager import ReplicaManager
from stagepipe.engine.replicas.state import Replica, ReplicaState
from stagepipe.engine.replicas.validation import is_plausible
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.errors import StartupError
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.file_transfer import FileRequest
from stagepipe.protocol.files import FileLayout
from stagepipe.protocol.from_worker import Fatal, FromWorker, Join, Ping
from stagepipe.protocol.policies import MAX_REPLICAS
from stagepipe.protocol.to_worker import Dismissed, Pong
from stagepipe.scheduler.state import Worker
from stagepipe.transport.control.server import ControlServer

logger = logging.getLogger(__name__)

_STARTING_HEARTBEAT_LIMITS = 10
"""Importing and loading can hold up every thread of a worker, and until it is ready no job waits on it."""


@dataclass
class _Member:
    """Records when a remote worker was last heard from."""

    replica: Replica
    heard_at: float
    timer: asyncio.TimerHandle


class RemoteWorkerServer:
    """Admits remote workers, drops the silent ones, and serves their files.

    Their other messages are validated, and then go to `on_message` as a local worker's do.
    """

    def __init__(
        self,
        plan: Plan,
        layout: FileLayout,
        supervisor: TaskSupervisor,
        manager: ReplicaManager,
        scheduled: Mapping[str, Worker],
        on_message: Callable[[str, FromWorker], bool],
        on_batch_end: Callable[[], object],
    ) -> None:
        self.control: ControlServer[FromWorker | FileRequest] = ControlServer(
            FromWorker | FileRequest, supervisor.guard(self._on_message), on_batch_end
        )
        self._members: dict[str, _Member] = {}
        self._pools = {pool.name: pool for pool in plan.pools}
        self._silence_s = plan.config.timeouts.heartbeat_s
        self._supervisor = supervisor
        self._manager = manager
        self._scheduled = scheduled
        self._forward = on_message
        self._files = FileServer(layout, self.has_member, self._writes_result)
        self._loop = asyncio.get_running_loop()

    def listen(self, address: Address, key: bytes | None) -> Address:
        if key is None and not address.is_loopback:
            how = f"make one with `stagepipe keygen`, and set {KEY_VARIABLES['cluster']} or cluster.key_file"
            raise StartupError(f"listening for workers on {address}, beyond loopback, needs a cluster key; {how}")
        try:
            bound = self.control.listen(address, key)
        except OSError as error:
            raise StartupError(f"cannot listen for workers on {address}: {error.strerror or error}") from None
        logger.info("listening for workers on %s", bound)
        return bound

    def has_member(self, worker: str) -> bool:
        return worker in self._members

    def on_exit(self, replica: Replica) -> None:
        if member := self._members.pop(replica.id, None):
            member.timer.cancel()
            self._files.abort_uploads(replica.id)
            reason = replica.fatal.message if replica.fatal else "the front process has let it go"
            if replica.rejoin_after_s is None:
                self.control.send(replica.id, Dismissed(reason, "fail" if replica.fatal else "exit"))
            else:
                self.control.send(replica.id, Dismissed(reason, "rejoin", replica.rejoin_after_s))

    def _on_message(self, peer: str, message: FromWorker | FileRequest) -> bool:
        if isinstance(message, FileRequest):
            self._supervisor.spawn(self._answer(peer, message))
            return True
        member = self._members.get(peer)
        if member is None:
            if isinstance(message, Join):
                return self._admit(peer, message)
            if isinstance(message, Ping):
                self.control.send(peer, Dismissed("the front process had given it up", "rejoin"))
            return False
        member.heard_at, replica = self._loop.time(), member.replica
        if isinstance(message, Ping):
            self.control.send(peer, Pong())
            return True
        if replica.state is ReplicaState.STOPPING or is_plausible(message, replica, self._scheduled.get(peer)):
            return self._forward(peer, message)
        self._manager.kill(replica, Fatal(f"it sent a {type(message).__name__} that cannot be right"))
        return False

    def _admit(self, worker: str, join: Join) -> bool:
        if earlier := self._members.get(join.replaces or ""):
            self._manager.kill(earlier.replica, Fatal("it lost its connection"), rejoin_after_s=0)
        if (pool := self._pools.get(join.stage)) and not pool.may_use_gpu:
            join = replace(join, device="cpu")
        if refusal := protocol_mismatch(join) or self._why_refuse(worker, join):
            logger.warning("refused a worker from %s: %s", schema.show(join.host), refusal)
            self.control.send(worker, Dismissed(refusal, "fail"))
            return True
        if self._manager.is_closed:
            return False
        replica = self._manager.replicas.get(worker) or self._manager.add_unmanaged(worker, self._pools[join.stage])
        timer = self._loop.call_later(self._silence_s, self._supervisor.guard(self._check_heartbeat), worker)
        self._members[worker] = _Member(replica, self._loop.time(), timer)
        return self._forward(worker, join)

    def _why_refuse(self, worker: str, join: Join) -> str | None:
        if join.stage not in self._pools:
            return f"there is no stage {schema.show(join.stage)}; {schema.suggest(join.stage[:100], self._pools)}"
        replicas = self._manager.replicas
        if launched := replicas.get(worker):
            is_named_well = launched.is_remote and launched.awaits_join
        else:
            is_named_well = bool(re.fullmatch(f"{join.stage}-[0-9a-f]{{8}}", worker))
        if not (is_named_well and re.fullmatch(r"cpu|cuda:[0-9]{1,4}", join.device) and len(join.host) <= 255):
            return "its id, device or host name is not valid"
        peers = [other for other in replicas.values() if other.pool.name == join.stage and other.id != worker]
        if len(peers) >= MAX_REPLICAS:
            return f"stage '{join.stage}' already has {MAX_REPLICAS} workers"
        for other in peers:
            has_device = other.state is not ReplicaState.STOPPING and not (other.is_remote and other.awaits_join)
            if has_device and (other.compute_device == "cpu") != (join.device == "cpu"):
                where = f"it would run on {join.device} and {other.id} runs on {other.compute_device}"
                return f"{where}, so results would vary"
        return None

    def _check_heartbeat(self, worker: str) -> None:
        self.control.read_pending()  # If this process was the one held up, the pings are waiting to be read.
        if member := self._members.get(worker):
            limit_s = self._silence_s * (_STARTING_HEARTBEAT_LIMITS if member.replica.ready_at is None else 1)
            if (wait_s := member.heard_at + limit_s - self._loop.time()) > 0:
                check = self._supervisor.guard(self._check_heartbeat)
                member.timer = self._loop.call_later(min(wait_s, self._silence_s), check, worker)
            else:
                silent = Fatal(f"it sent no heartbeat for {limit_s:g} s (timeouts.heartbeat_s)")
                self._manager.kill(member.replica, silent, rejoin_after_s=0)

    async def _answer(self, peer: str, request: FileRequest) -> None:
        self.control.send(peer, await self._files.answer(peer.partition("/")[0], request))

    def _writes_result(self, worker: str, attempt: int) -> bool:
        scheduled = self._scheduled.get(worker)
        return scheduled is not None and attempt in scheduled.tasks and scheduled.tasks[attempt].output is None
