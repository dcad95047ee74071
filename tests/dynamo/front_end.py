"""Dynamo's own OpenAI front end, on the loopback port that is given. `card COMPONENT` calls a card endpoint instead."""

import asyncio
import json
import sys

from dynamo.llm import EngineType, EntrypointArgs, make_engine, run_input
from dynamo.runtime import DistributedRuntime


async def main(*arguments):
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp")
    if arguments[0] == "card":
        client = await runtime.endpoint(f"dynamo.{arguments[1]}.card").client()
        await client.wait_for_instances()
        async for reply in await client.round_robin({}):
            print(json.dumps(reply.data()))
        return
    settings = EntrypointArgs(EngineType.Dynamic, http_host="127.0.0.1", http_port=int(arguments[0]))
    await run_input(runtime, "http", await make_engine(runtime, settings))


asyncio.run(main(*sys.argv[1:]))
