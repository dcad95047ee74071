"""Runs the self-test's checks in turn. The pools and stock Diffusers never hold a card at the same time."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stagepipe.config import devices
from stagepipe.config.devices import listed_devices
from stagepipe.config.plan import Plan, PoolPlan, load_plan
from stagepipe.engine import running_engine, thread_variables
from stagepipe.errors import StagepipeError
from stagepipe.logs import LogSettings
from stagepipe.protocol.connectors import CONNECTORS
from stagepipe.protocol.events import Result
from stagepipe.selftest import comparison, pools
from stagepipe.selftest.comparison import StockAnswer, StockQuestion
from stagepipe.selftest.host import ask_torch, describe_host
from stagepipe.selftest.report import Check, PoolSummary, SelfTestReport, TorchInfo, redact

logger = logging.getLogger(__name__)


@dataclass
class _JobRun:
    """Holds the small job, as one of the two numerics ran it."""

    plan: Plan
    denoiser: PoolPlan
    fields: pools.Fields
    result: Result


class SelfTest:
    """Runs the checks, and collects them in a report.

    Construction raises ConfigError for a bad config. Whatever goes wrong after that is a failed check.
    """

    def __init__(
        self,
        config: str | None,
        model: str | None,
        overrides: Sequence[str],
        logs: LogSettings,
        on_check: Callable[[Check], None] = lambda check: None,
    ) -> None:
        self._why_no_gpu = devices.why_no_gpu(devices.visible_cards())
        if config is None:
            config = "demo"
            on_gpu = [] if self._why_no_gpu else load_plan(config).pools
            overrides = [*(f"stages.{pool.name}.devices=cuda:0" for pool in on_gpu), *overrides]
        self._config, self._model = config, model
        self._settings = [*overrides, *_on_this_host(load_plan(config, model, overrides))]
        self._fast = load_plan(config, model, [*self._settings, "numerics=fast"])
        self._logs, self._on_check = logs, on_check
        summaries = [
            PoolSummary(pool.name, pool.settings.uses, pool.settings.device, sorted(pool.settings.options))
            for pool in self._fast.pools
        ]
        self.report = SelfTestReport(host=describe_host(), model=redact(self._fast.served_name), pools=summaries)

    async def run(self) -> SelfTestReport:
        """The report is most needed after a hang or a bug, so those end the run as a failed check."""
        try:
            await self.check_host()
            await self.check_connectors()
            await self.check_model()
        except asyncio.CancelledError:
            self._add(Check("finished", "failed", "the self-test was interrupted"))
        except Exception as error:
            logger.exception("the self-test cannot go on")
            self._add(Check("finished", "failed", f"{type(error).__name__}: {error}"))
        return self.report

    async def check_host(self) -> None:
        host = self.report.host
        with self._failing("torch"):
            facts = host.torch = await asyncio.to_thread(ask_torch, "torch_facts", TorchInfo)
            detail = f"torch {facts.version} can use {len(facts.capabilities)} of {len(host.cards)} visible cards"
            self._add(Check("torch", "failed" if len(facts.capabilities) < len(host.cards) else "passed", detail))

    async def check_connectors(self) -> None:
        in_use = (pool.settings.device for pool in self._fast.pools)
        device = next((one for one in in_use if one != "cpu"), "cpu" if self._why_no_gpu else "cuda:0")
        for connector in sorted(CONNECTORS, key=lambda name: CONNECTORS[name].on_gpu):
            name = f"connector.{connector}"
            if CONNECTORS[connector].on_gpu and device == "cpu":
                self._add(Check(name, "skipped", str(self._why_no_gpu)))
                continue
            with self._failing(name):
                self._add(await pools.try_connector(name, connector, device, self._logs))

    async def check_model(self) -> None:
        fast = None
        with self._failing("generate"):
            async with running_engine(self._fast, self._logs) as engine:
                fields = pools.small_job(engine)
                fast = _JobRun(engine.plan, pools.denoiser_of(engine), fields, await pools.generate(engine, fields))
                self._note_job(fast)
                with self._failing("recovery"):
                    self._add(await pools.try_recovery("recovery", engine, fields, fast.result))
        if fast:
            await self._check_against_stock(fast)
        else:
            self._skip("the pipeline made no result", "recovery", "fast", "reference")

    async def _check_against_stock(self, fast: _JobRun) -> None:
        why_not, stock = comparison.why_stock_differs(fast.plan, fast.result.request), None
        reference = self._reference_plan(fast)
        with self._failing("fast", "stock Diffusers could not be run: "):
            stock = await asyncio.to_thread(_ask_stock, reference, fast, should_generate=not why_not)
        if stock is None:
            return self._skip("stock Diffusers made no result", "reference")
        self.report.dtypes, self.report.attention = stock.dtypes, stock.attention
        if stock.npy is None:
            return self._skip(str(stock.why_not or why_not), "fast", "reference")
        on_cpu = all(pool.settings.device == "cpu" for pool in fast.plan.pools)
        most_levels = comparison.MOST_LEVELS if on_cpu and set(stock.dtypes.values()) == {"float32"} else None
        self._add(comparison.compare("fast", fast.result.data, stock.npy, most_levels))
        if why_not := comparison.why_rounding_differs(fast.plan):
            return self._skip(why_not, "reference")
        with self._failing("reference"):
            async with running_engine(reference, self._logs) as engine:
                result = await pools.generate(engine, fast.fields)
            self._add(comparison.compare("reference", result.data, stock.npy, most_levels=0))
        return None

    def _reference_plan(self, fast: _JobRun) -> Plan:
        """Its default job is the small one: a card that fits the real one in `fast` may not in `reference`."""
        threads = max(pool.settings.threads for pool in self._fast.pools)  # They change the rounding on a CPU.
        settings = [f"stages.{pool.name}.threads={threads}" for pool in self._fast.pools]
        settings += [f"defaults.{name}={fast.fields[name]}" for name in ("size", "num_frames") if name in fast.fields]
        return load_plan(self._config, self._model, [*self._settings, *settings, "numerics=reference"])

    def _note_job(self, run: _JobRun) -> None:
        request = run.result.request
        shape = ("width", "height", "num_frames", "audio_length")
        names = (*shape, "num_inference_steps", "guidance_scale", "flow_shift", "sampler", "seed")
        self.report.job = {name: value for name in names if (value := getattr(request, name))}
        size = "x".join(f"{value:g}" for name in shape if (value := getattr(request, name)))
        detail = f"made {request.modality} of {size} in {request.num_inference_steps} steps"
        seconds = {f"{pool}_s": round(took_s, 3) for pool, took_s in run.result.stage_durations.items()}
        self._add(Check("generate", "passed", "; ".join([detail, *run.result.warnings]), {**seconds}))

    @contextlib.contextmanager
    def _failing(self, name: str, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except (StagepipeError, OSError) as error:
            self._add(Check(name, "failed", f"{prefix}{error}"))

    def _skip(self, reason: str, *names: str) -> None:
        for name in names:
            self._add(Check(name, "skipped", reason))

    def _add(self, check: Check) -> None:
        check.detail = redact(check.detail)
        self.report.checks.append(check)
        self.report.passed = all(one.status != "failed" for one in self.report.checks)
        self._on_check(check)


def _ask_stock(reference: Plan, fast: _JobRun, should_generate: bool) -> StockAnswer:
    denoiser = next(pool for pool in reference.pools if pool.name == fast.denoiser.name)
    image = fast.fields.get("image")
    question = StockQuestion(
        [pool.settings for pool in reference.pools],
        denoiser.settings,
        fast.result.request,
        image if isinstance(image, bytes) else None,
        should_generate,
    )
    return ask_torch("run_stock", StockAnswer, question, thread_variables(denoiser))


def _on_this_host(plan: Plan) -> list[str]:
    """Settings that make each pool one local worker, which saves every step and opens no port of the config's."""
    settings: dict[str, object] = {"launcher": "local", "cluster": {}}
    settings |= {"recovery.checkpoint_interval_s": 0, "recovery.max_crashes": 3}
    for stage in plan.config.stages:
        device = listed_devices(stage.devices, stage.parallel.ranks)[0]
        alone: dict[str, object] = {"replicas": 1, "devices": device, "autoscale": None, "resources": {}}
        settings |= {f"stages.{stage.name}.{key}": value for key, value in alone.items()}
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]
