"""Places several pipelines on one host's cards."""

import dataclasses
from collections.abc import Sequence

from stagepipe.config.plan import Plan, PoolPlan, place


def placed_together(plans: Sequence[Plan]) -> list[Plan]:
    """As if their stages were in one config: left to itself, each would give its denoiser the same card."""
    local = [plan for plan in plans if plan.cards]
    if len(local) < 2:
        return list(plans)
    is_denoiser = [pool.name in plan.denoisers for plan in local for pool in plan.pools]
    placement, _ = place([stage for plan in local for stage in plan.config.stages], is_denoiser, local[0].cards)
    chosen = iter(placement)
    return [
        dataclasses.replace(plan, pools=tuple(_moved(pool, next(chosen)) for pool in plan.pools))
        if plan.cards
        else plan
        for plan in plans
    ]


def _moved(pool: PoolPlan, devices: Sequence[str]) -> PoolPlan:
    return dataclasses.replace(pool, settings=pool.on(devices[0]), devices=tuple(devices)) if devices else pool
