"""Implements `stagepipe dynamo`."""

from pathlib import Path

import uvloop

from stagepipe import logs
from stagepipe.config.plan import Plan
from stagepipe.errors import StartupError
from stagepipe.gateway.server import serve
from stagepipe.logs import LogSettings


def run(
    plan: Plan, namespace: str, host: str, port: int | None, state_dir: Path | None, log_level: str, log_format: str
) -> None:
    try:
        from stagepipe.dynamo.worker import DynamoWorker
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "dynamo":
            raise
        raise StartupError("this needs the 'dynamo' extra: in a clone, run pip install '.[dynamo]'") from None
    logs.configure(log_level, log_format)

    async def main() -> None:
        address = None if port is None else (host, port)
        await serve([plan], [state_dir], address, LogSettings(log_level, log_format), DynamoWorker(namespace).serve)

    uvloop.run(main())
