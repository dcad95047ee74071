"""The control port for workers on other hosts: who may join, who is still there, and whom to listen to."""

import asyncio
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stagepipe import schema
from stagepipe.config.plan import Plan
from stagepipe.config.secrets import KEY_VARIABLES
from stagepipe.engine.replicas.file_server import FileServer
from stagepipe.engine.replicas.manager import Replica
from stagepipe.engine.replicas.validation import is_plausible
from stagepipe.engine.storage.folders import Folders
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.errors import StartupError
from stagepipe.protocol import file_transfer
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.from_worker import PROTOCOL_VERSION, Fatal, FromWorker, Hello, Join, Leaving, Ping
from stagepipe.protocol.policies import MAX_REPLICAS
from stagepipe.protocol.to_worker import Dismissed, Pong
from stagepipe.transport.control.server import ControlServer

if TYPE_CHECKING:
    from stagepipe.engine.orchestrator import Orchestrator

logger = logging.getLogger(__name__)

Heard = FromWorker | file_transfer.FileRequest

_STARTING_LIMITS = 10
"""Importing and loading can hold up every thread of a worker, and until it is ready no job waits on it."""


@dataclass
class _Member:
    replica: Replica
    heard_at: float
    timer: asyncio.TimerHandle


class RemoteWorkerServer:
    def __init__(
        self,
        plan: Plan,
        folders: Folders,
        supervisor: TaskSupervisor,
        orchestrator: "Orchestrator",
        on_message: Callable[[str, FromWorker], bool],
        on_drained: Callable[[], object],
    ) -> None:
        self.members: dict[str, _Member] = {}
        guarded = supervisor.guard(self._on_message)
        self.control: ControlServer[Heard] = ControlServer(
            Heard, lambda peer, message: bool(guarded(peer, message)), on_drained
        )
        self._pools = {pool.name: pool for pool in plan.pools}
        self._silence_s = plan.config.timeouts.heartbeat_s
        self._supervisor = supervisor
        self._orchestrator = orchestrator
        self._pass_on = on_message
        self._depot = FileServer(folders, self.members.__contains__, self._writes_result)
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

    def on_exit(self, replica: Replica) -> None:
        if member := self.members.pop(replica.id, None):
            member.timer.cancel()
            self._depot.forget(replica.id)
            reason = replica.fatal.message if replica.fatal else "the front process has let it go"
            if replica.return_after_s is None:
                self.control.send(replica.id, Dismissed(reason, "fail" if replica.fatal else "exit"))
            else:
                self.control.send(replica.id, Dismissed(reason, "rejoin", replica.return_after_s))

    def _on_message(self, peer: str, message: Heard) -> bool:
        if isinstance(message, file_transfer.FileRequest):
            self._supervisor.spawn(self._answer(peer, message))
            return True
        member = self.members.get(peer)
        if member is None:
            if isinstance(message, Join):
                return self._admit(peer, message)
            if isinstance(message, Ping):
                self.control.send(peer, Dismissed("the front process had given it up", "rejoin"))
            return False
        member.heard_at, replica = self._loop.time(), member.replica
        if isinstance(message, Ping):
            self.control.send(peer, Pong())
        elif isinstance(message, Leaving):
            self._orchestrator.drain(replica)
        elif is_plausible(message, replica, self._orchestrator.scheduler.workers.get(peer)):
            return self._pass_on(peer, message)
        else:
            self._orchestrator.fleet.kill(replica, Fatal(f"it sent a {type(message).__name__} that cannot be right"))
            return False
        return True

    def _admit(self, worker: str, join: Join) -> bool:
        fleet = self._orchestrator.fleet
        if earlier := self.members.get(join.replaces or ""):
            fleet.kill(earlier.replica, Fatal("it lost its connection"), return_after_s=0)
        if (pool := self._pools.get(join.stage)) and not pool.may_use_gpu:
            join = replace(join, device="cpu")
        if refusal := self._why_not(worker, join):
            logger.warning("refused a worker from %s: %s", schema.show(join.host), refusal)
            self.control.send(worker, Dismissed(refusal, "fail"))
            return True
        if (replica := fleet.admit(worker, self._pools[join.stage], join)) is None:
            return False
        timer = self._loop.call_later(self._silence_s, self._supervisor.guard(self._check_on), worker)
        self.members[worker] = _Member(replica, self._loop.time(), timer)
        return self._pass_on(worker, Hello())

    def _why_not(self, worker: str, join: Join) -> str | None:
        if join.protocol != PROTOCOL_VERSION:
            versions = f"it speaks protocol {join.protocol}, and the front process {PROTOCOL_VERSION}"
            return f"{versions}; install the same release of stagepipe on both"
        if join.stage not in self._pools:
            return f"there is no stage {schema.show(join.stage)}; {schema.suggest(join.stage[:100], self._pools)}"
        replicas = self._orchestrator.fleet.replicas
        is_expected = worker in replicas and replicas[worker].is_awaited
        is_named_well = is_expected or (re.fullmatch(f"{join.stage}-[0-9a-f]{{8}}", worker) and worker not in replicas)
        if not (is_named_well and re.fullmatch(r"cpu|cuda:[0-9]{1,4}", join.device) and len(join.host) <= 255):
            return "its id, device or host name is not valid"
        peers = [other for other in replicas.values() if other.pool.name == join.stage and other.id != worker]
        if len(peers) >= MAX_REPLICAS:
            return f"stage '{join.stage}' already has {MAX_REPLICAS} workers"
        for other in peers:
            if (
                other.phase != "stopping"
                and not other.is_awaited
                and (other.shown_device == "cpu") != (join.device == "cpu")
            ):
                return (
                    f"it would run on {join.device} and {other.id} runs on {other.shown_device}, so results would vary"
                )
        return None

    def _check_on(self, worker: str) -> None:
        self.control.drain()  # If this process was the one held up, the pings are waiting to be read.
        if member := self.members.get(worker):
            limit_s = self._silence_s * (_STARTING_LIMITS if member.replica.ready_at is None else 1)
            if (wait_s := member.heard_at + limit_s - self._loop.time()) > 0:
                check = self._supervisor.guard(self._check_on)
                member.timer = self._loop.call_later(min(wait_s, self._silence_s), check, worker)
            else:
                silent = Fatal(f"it sent no heartbeat for {limit_s:g} s (timeouts.heartbeat_s)")
                self._orchestrator.fleet.kill(member.replica, silent, return_after_s=0)

    async def _answer(self, peer: str, request: file_transfer.FileRequest) -> None:
        self.control.send(peer, await self._depot.answer(peer.partition("/")[0], request))

    def _writes_result(self, worker: str, attempt: int) -> bool:
        scheduled = self._orchestrator.scheduler.workers.get(worker)
        return scheduled is not None and attempt in scheduled.tasks and scheduled.tasks[attempt].output is None
