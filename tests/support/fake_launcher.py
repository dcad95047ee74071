"""A launcher whose workers are threads with no stages. They speak the real protocol over the real socket."""

import contextlib
import threading

from stagepipe.engine.replicas.launcher import Launcher, WorkerProcess
from stagepipe.protocol import from_worker, to_worker
from stagepipe.protocol.jobs import FileInfo
from stagepipe.protocol.manifest import Manifest, PayloadRef
from stagepipe.protocol.request import Settings
from stagepipe.protocol.rules import ModelRules
from stagepipe.transport.control.client import ControlClient, DisconnectedError, join_message
from tests.admission.test_admission import pool as pool_facts

RULES = ModelRules(defaults=Settings(width=32, height=32, num_frames=1, fps=1, num_inference_steps=1))


class FakeLauncher(Launcher):
    """`stop_before` maps a worker's id to the message that it never sends, and `facts` to facts of its own."""

    def __init__(self, stop_before=(), facts=(), refuses=()):
        self.stop_before, self.facts, self.refuses = dict(stop_before), dict(facts), refuses
        self.processes = {}
        self.told_to_load = []

    def launch(self, worker, pool, device, on_exit):
        if worker in self.refuses:
            raise OSError("no more processes")
        process = self.processes[worker] = WorkerProcess(on_exit)
        process.pid = len(self.processes)
        threading.Thread(target=self._run, args=(worker, pool.name, device), daemon=True).start()
        return process

    def _run(self, worker, stage, device):
        control = ControlClient(self.target.socket, None, worker, join_message(stage, device), lambda ending: None)

        def send(message):
            while isinstance(message, self.stop_before.get(worker, ())):
                control.receive()
            control.send(message)

        with contextlib.closing(control), contextlib.suppress(DisconnectedError):
            control.wait_for(to_worker.Setup)
            send(from_worker.Described(self.facts.get(worker) or pool_facts(RULES)))
            control.wait_for(to_worker.Load)
            self.told_to_load.append(worker)
            for phase in ("downloading", "loading", "warming up"):
                send(from_worker.Phase(phase))
            send(from_worker.Loaded((), {}))
            while assign := control.wait_for(to_worker.Assign):
                send(from_worker.Finished(attempt=assign.attempt, output=_output_for(worker, assign)))


def _output_for(worker, assign):
    if not assign.slots:
        return FileInfo(nbytes=0)
    return PayloadRef(producer=worker, connector="shm", slot=assign.slots[0], handle=b"", manifest=Manifest({}, 0))


def states(engine):
    return {worker.id: worker.state for stage in engine.status().stages for worker in stage.workers}


async def settled(engine):
    """Waits until every pool has its replicas, all of them ready."""

    def is_settled():
        return engine.health().status == "healthy" and set(states(engine).values()) == {"ready"}

    assert await engine.wait_until(is_settled, 20), states(engine)
    return engine
