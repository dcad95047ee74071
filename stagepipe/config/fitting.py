"""Fits pipelines onto their cards: adds up what each card must hold, and takes measures where that is too much."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stagepipe.admission.memory import largest_that_fit
from stagepipe.config.plan import Plan, PoolPlan
from stagepipe.protocol.connectors import CONNECTORS, ConnectorName
from stagepipe.protocol.memory import (
    CardBudget,
    Footprint,
    Measure,
    PoolCount,
    StageCount,
    gibibytes,
    shape_of,
)
from stagepipe.protocol.rules import SizeRule

CONTEXT_BYTES = round(0.45 * 2**30)
"""What CUDA itself takes in each process."""
ALLOCATOR_MARGIN = 1.2
"""torch's allocator reserves more than is alive, in blocks that it has split."""

Counts = Mapping[str, PoolCount]


@dataclass(eq=False)
class _PlacedStage:
    """Holds one stage's counts, and the measures that it has taken."""

    pool: PoolPlan
    count: StageCount
    measure: Measure | None = None

    @property
    def footprint(self) -> Footprint:
        return next((after for measure, after in self.count.measures if measure == self.measure), self.count.footprint)

    def setting(self, measure: Measure) -> str:
        options = measure.options.items()
        return " ".join(f"stages.{self.pool.name}.options.{key}={str(value).lower()}" for key, value in options)


class Fit:
    """Adds up one pipeline's use of its cards at its default shape.

    `neighbours` are the other pipelines on the host.
    """

    def __init__(self, plan: Plan, counts: Counts) -> None:
        self.plan = plan
        self.neighbours: Sequence[Fit] = ()
        self.counts = counts
        admission = plan.admission({name: count.facts for name, count in counts.items()})
        self._rules, self.job = admission.rules, admission.default_job
        self._through_host: list[PoolPlan] = []
        self._stages = [_PlacedStage(pool, count) for pool in plan.pools for count in counts[pool.name].stages]

    @property
    def fits(self) -> bool:
        return not self._overfull()

    @property
    def measures(self) -> list[str]:
        """Those taken, in the order of the stages."""
        by_stages = [f"{s.measure.description} ({s.setting(s.measure)})" for s in self._stages if s.measure]
        edges = " ".join(f"stages.{pool.settings.next}.input.connector=shm" for pool in self._through_host)
        return [*by_stages, f"hand off through host memory ({edges})"] if edges else by_stages

    @property
    def untraced(self) -> list[str]:
        """The stages on a GPU of which only the weights are counted."""
        return [s.count.uses for s in self._stages if s.footprint.working is None and _cards_of(s.pool)]

    def budgets(self, without: Sequence[PoolPlan] = ()) -> list[CardBudget]:
        """For each card in use, with the neighbours' default jobs on it. The pools `without` are left off."""
        others = [(budget, other.job) for other in self.neighbours for budget in other._own_budgets()]
        return [
            replace(own, resident_bytes=own.resident_bytes + taken)
            for own in self._own_budgets(without)
            for taken in [sum(budget.peak_bytes(job) for budget, job in others if budget.name == own.name)]
        ]

    def weight_bytes(self, card: str) -> int:
        workers = (stages for pool in self.plan.pools for stages in self._workers(pool, card))
        return sum(stage.footprint.weight_bytes for stages in workers for stage in stages)

    def alone_bytes(self, pool: PoolPlan) -> int:
        """What one replica of the pool needs on a card of its own."""
        stages = [stage for stage in self._stages if stage.pool is pool]
        return self._budget("", None, [(pool, stages)]).peak_bytes(self.job)

    def take(self, order: int, everywhere: bool = False) -> None:
        """Takes that measure in each stage that is on a card that is too full. It replaces the stage's last one."""
        for stage in self._stages if self.plan.config.memory == "auto" else ():
            for measure, after in stage.count.measures if everywhere or self._is_on_a_full_card(stage.pool) else ():
                if measure.order == order and after.weight_bytes < stage.footprint.weight_bytes:
                    stage.measure = measure

    def hand_off_through_host(self) -> None:
        """The last measure: its slots lie on the card, and a hand-off through host memory takes only milliseconds."""
        for pool in self.plan.pools if self.plan.config.memory == "auto" else ():
            best, *others = pool.settings.output_connectors or ("",)
            if best and CONNECTORS[best].on_gpu and others and self._is_on_a_full_card(pool):
                self._through_host.append(pool)

    @property
    def orders(self) -> list[int]:
        return sorted({measure.order for stage in self._stages for measure, _ in stage.count.measures if measure.order})

    def fitted_plan(self) -> Plan:
        def fitted(pool: PoolPlan) -> PoolPlan:
            options = {s.count.uses: s.measure.options for s in self._stages if s.pool is pool and s.measure}
            settings = replace(pool.settings, fitted_options=options, output_connectors=self._connectors(pool))
            return dataclasses.replace(pool, settings=settings)

        notices = tuple(f"to fit the GPU, `memory: auto` will {measure}" for measure in self.measures)
        return dataclasses.replace(
            self.plan,
            pools=tuple(map(fitted, self.plan.pools)),
            notices=self.plan.notices + notices,
            budgets=tuple(self.budgets()),
        )

    def refusal(self) -> str:
        """The figures of a pipeline that does not fit, and the changes with which it would."""
        figures = "; ".join(
            f"{card.name} has {gibibytes(card.capacity_bytes or 0)} and needs {gibibytes(card.peak_bytes(self.job))}, "
            f"of which {gibibytes(self.weight_bytes(card.name))} are weights"
            for card in self._overfull()
        )
        lines = [f"{self.plan.served_name} does not fit at {shape_of(self.job)}: {figures}."]
        if self.measures:
            lines.append(f"That is after these measures: {'; '.join(self.measures)}.")
        return "\n".join([*lines, "It would fit with any one of these:", *(f"  - {way}" for way in self._remedies())])

    def _connectors(self, pool: PoolPlan) -> tuple[ConnectorName, ...]:
        connectors = pool.settings.output_connectors
        return connectors[1:] if pool in self._through_host else connectors

    def _is_on_a_full_card(self, pool: PoolPlan) -> bool:
        return any(budget.name in _cards_of(pool) for budget in self._overfull())

    def _overfull(self, without: Sequence[PoolPlan] = ()) -> list[CardBudget]:
        return [budget for budget in self.budgets(without) if not budget.holds(self.job)]

    def _remedies(self) -> Iterator[str]:
        if self.plan.config.memory == "manual":
            automatic = dataclasses.replace(self.plan, config=replace(self.plan.config, memory="auto"))
            if fit_together([(automatic, self.counts), *((n.plan, n.counts) for n in self.neighbours)])[0].fits:
                yield "--set memory=auto"
        for stage in self._stages:
            taken = stage.measure
            for measure in (measure for measure, _ in stage.count.measures if measure.order is None):
                stage.measure = measure
                fits, stage.measure = self.fits, taken
                if fits:
                    yield f"--set {stage.setting(measure)}, to {measure.description}, which changes the result slightly"
        yield from self._smaller_defaults(())
        on_gpus = [pool for pool in self.plan.pools if _cards_of(pool)]
        light = sorted(on_gpus, key=lambda pool: self.counts[pool.name].facts.time_share)[:-1]
        for moved in (light[:count] for count in range(1, len(light) + 1)):
            flags = " ".join(f"--set stages.{pool.name}.devices=cpu" for pool in moved)
            if not self._overfull(moved):
                yield f"{flags}, which is much slower"
                break
            if moved == light:
                yield from (f"{flags} {smaller}, which is much slower" for smaller in self._smaller_defaults(moved))
        largest = max(budget.peak_bytes(self.job) for budget in self.budgets())
        yield f"a card of {gibibytes(largest)}"
        if (alone := max(map(self.alone_bytes, on_gpus))) < largest:
            yield f"a card of {gibibytes(alone)} for each worker"

    def _smaller_defaults(self, without: Sequence[PoolPlan]) -> Iterator[str]:
        for job in largest_that_fit(self.job, self._rules, self.budgets(without)):
            is_shorter = job.num_frames < self.job.num_frames
            yield "--set defaults." + (
                f"num_frames={job.num_frames}" if is_shorter else f"size={job.width}x{job.height}"
            )

    def _own_budgets(self, without: Sequence[PoolPlan] = ()) -> list[CardBudget]:
        pools, budgets = [pool for pool in self.plan.pools if pool not in without], []
        for index, card in enumerate(self.plan.cards):
            name = f"cuda:{index}"
            if workers := [(pool, stages) for pool in pools for stages in self._workers(pool, name)]:
                capacity = card.memory_mib and (card.memory_mib - card.reserved_mib) * 2**20
                budgets.append(self._budget(name, capacity, workers))
        return budgets

    def _workers(self, pool: PoolPlan, card: str) -> list[list[_PlacedStage]]:
        """The stages of each process that the pool has on that card."""
        stages = [stage for stage in self._stages if stage.pool is pool]
        return [
            [stage for stage in stages if stage.count.is_on_every_rank or card == first]
            for first in pool.devices
            if card in pool.span(first)
        ]

    def _budget(
        self, name: str, capacity: int | None, workers: Sequence[tuple[PoolPlan, list[_PlacedStage]]]
    ) -> CardBudget:
        resident, working = 0, []
        for pool, stages in workers:
            resident += CONTEXT_BYTES + sum(stage.footprint.weight_bytes for stage in stages)
            if any(CONNECTORS[name].on_gpu for name in self._connectors(pool)):
                resident += pool.settings.output_slots * self.counts[pool.name].facts.slot_bytes
            factor = ALLOCATOR_MARGIN * pool.settings.max_batch
            working.append(tuple(_times(rule, factor) for stage in stages if (rule := stage.footprint.working)))
        return CardBudget(name=name, capacity_bytes=capacity, resident_bytes=resident, workers=tuple(working))


def fit_together(pipelines: Sequence[tuple[Plan, Counts]]) -> list[Fit]:
    """Takes the measures that leave the result alone, in their order and only as far as needed."""
    fits = [Fit(plan, counts) for plan, counts in pipelines]
    for fit in fits:
        fit.neighbours = [other for other in fits if other is not fit]
    for order in sorted({order for fit in fits for order in fit.orders}):
        for fit in fits:
            fit.take(order)
    for fit in fits:
        fit.hand_off_through_host()
    return fits


def uses_known_cards(plan: Plan) -> bool:
    used = {card for pool in plan.pools for card in _cards_of(pool)}
    return any(card.memory_mib for index, card in enumerate(plan.cards) if f"cuda:{index}" in used)


def _cards_of(pool: PoolPlan) -> set[str]:
    return {card for first in pool.devices if first != "cpu" for card in pool.span(first)}


def _times(rule: SizeRule, factor: float) -> SizeRule:
    return SizeRule(
        fixed=round(rule.fixed * factor),
        per_pixel=rule.per_pixel * factor,
        per_pixel_and_frame=rule.per_pixel_and_frame * factor,
    )
