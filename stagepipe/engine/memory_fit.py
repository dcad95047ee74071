"""Fits the pipelines onto this host's cards before any worker starts."""

import asyncio
import logging
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from stagepipe.config.environment import environment_without_keys
from stagepipe.config.fitting import Counts, fit_together, uses_known_cards
from stagepipe.config.plan import Plan
from stagepipe.errors import ConfigError
from stagepipe.protocol.memory import PoolCount

logger = logging.getLogger(__name__)


async def fitted(plans: Sequence[Plan]) -> list[Plan]:
    """The plans with the measures that they need. Raises ConfigError for one that cannot fit."""
    on_cards = [plan for plan in plans if uses_known_cards(plan)]
    if all(plan.config.memory == "manual" for plan in on_cards):
        return list(plans)
    logger.info("counting the GPU memory that the stages need")
    counted = [(plan, counts) for plan in on_cards if (counts := await _count(plan))]
    changed = {}
    for fit in fit_together(counted):
        if fit.plan.config.memory == "auto":
            if not fit.fits:
                raise ConfigError(f"{fit.refusal()}\nTo start all the same, add --set memory=manual")
            changed[id(fit.plan)] = fit.fitted_plan()
    return [changed.get(id(plan), plan) for plan in plans]


async def _count(plan: Plan) -> Counts | None:
    """A fault in the config or the model is left to the workers, which report it with its stage and line."""
    timeouts, pools = plan.config.timeouts, [pool.settings for pool in plan.pools]
    on_hub = [name for name in pools[0].weights.values() if not Path(name).is_absolute()]
    if on_hub:  # A file's header says how much of the card it takes.
        logger.info("downloading %s, unless the cache has them", ", ".join(on_hub))
    limit_s = timeouts.load_s + timeouts.download_s * bool(on_hub)
    with tempfile.TemporaryDirectory() as folder:
        question, answer = Path(folder, "question"), Path(folder, "answer")
        question.write_bytes(msgspec.msgpack.encode((pools, plan.config.defaults)))
        command = (sys.executable, "-P", "-m", "stagepipe.worker.memory_count", question, answer)
        process = await asyncio.create_subprocess_exec(
            *command, stderr=asyncio.subprocess.PIPE, env=environment_without_keys()
        )
        try:
            _, errors = await asyncio.wait_for(process.communicate(), limit_s)
        except TimeoutError:
            errors = f"it took longer than {limit_s:g} s (timeouts.load_s)".encode()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode == 0:
            return msgspec.msgpack.decode(answer.read_bytes(), type=dict[str, PoolCount])
    reason = errors.decode(errors="replace").strip().rpartition("\n")[2]
    logger.warning("the memory of %s was not counted, so no measures are taken: %s", plan.served_name, reason)
    return None
