"""What becomes of a caller's work after the caller has left."""

import asyncio
import gc

from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.errors import UnavailableError


async def test_only_an_unexpected_error_is_logged_when_nobody_waits_for_it(caplog):
    async def fail(error):
        raise error

    supervisor = TaskSupervisor(lambda reason: None)
    await asyncio.wait([supervisor.run_to_end(fail(kind("planted"))) for kind in (UnavailableError, KeyError)])
    gc.collect()
    assert caplog.messages == ["a request's work failed with KeyError: 'planted'"] and supervisor.fault is None
