"""A worker with a dead thread must not linger: it says why and exits, and the front process replaces it."""

import logging
import os
import time
from collections.abc import Callable
from typing import ParamSpec

from stagepipe import schema
from stagepipe.errors import StagepipeError
from stagepipe.protocol.from_worker import Fatal
from stagepipe.worker import failures

logger = logging.getLogger(__name__)

P = ParamSpec("P")

_DELIVERY_WAIT_S = 5


def run_or_exit(send: Callable[[Fatal], None], work: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
    try:
        work(*args, **kwargs)
    except BaseException as error:
        if not isinstance(error, StagepipeError):
            logger.exception("the worker cannot go on")
        send(
            Fatal(error.problem, error.path) if isinstance(error, schema.FieldError) else Fatal(failures.explain(error))
        )
        time.sleep(_DELIVERY_WAIT_S)  # The front process ends this worker as soon as it has read the message.
        os._exit(1)
