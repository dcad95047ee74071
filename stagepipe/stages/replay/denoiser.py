"""Takes a pipeline's denoising loop one step at a time."""

import functools
import logging
from operator import attrgetter
from typing import Any

import torch
from msgspec import Struct, field

from stagepipe.payload.flat import Flat, flatten
from stagepipe.payload.types import OmniPayload
from stagepipe.protocol.memory import FP8_WEIGHTS, OFFLOAD_BLOCKS, Measure
from stagepipe.protocol.rules import ModelRules
from stagepipe.schema import FieldError
from stagepipe.stages import lora
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion import previews
from stagepipe.stages.diffusion.decoder import with_shape
from stagepipe.stages.options import attention_kernels, model_options, step_cache
from stagepipe.stages.options.compiled_blocks import CompiledShapes, shape_of
from stagepipe.stages.options.model_options import ModelOptions, refusal
from stagepipe.stages.options.step_cache import StepCacheMemory
from stagepipe.stages.replay import codec, latents, older_checkpoints
from stagepipe.stages.replay.passes import DenoisingModel
from stagepipe.stages.replay.stage import JobPool, ReplayStage
from stagepipe.stages.replay.tape import Tape, tape_of
from stagepipe.stages.replay.turn import ModelCall, SuspendedCall, Turn, TurnOver

logger = logging.getLogger(__name__)

_TRIAL_STEP = 3
"""By then a short tape has forgotten a whole step."""
_MOST_VERDICTS = 1024


class ReplayDenoiserOptions(ModelOptions, frozen=True):
    """Holds the denoiser's options."""

    use_karras_sigmas: bool | None = None
    """In place of the scheduler's own setting."""


class ReplayState(Struct, kw_only=True):
    """Holds all that a job is between two steps."""

    tape: Tape
    step_cache: list[Any] = field(default_factory=list)
    """What the step cache remembers for each pass of a step."""
    passes: int = 0
    skipped_passes: int = 0


class ReplayDenoiser(ReplayStage):
    """Keeps the pipeline's `__call__` suspended between two steps. It replays only when a job arrives or resumes."""

    role = owner = "denoiser"
    Options = ReplayDenoiserOptions
    State = ReplayState
    ends_early = True
    uses_ranks = True
    time_share = 0.85

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        options, checkpoint = context.options, self.checkpoint
        self._check_options()
        self.denoising = {name: DenoisingModel(context, name) for name in checkpoint.denoisers}
        self.compiled_shapes = CompiledShapes(context, obstacle=self._obstacle_to_compiling())
        self._main = checkpoint.denoisers[0]
        cache = lora.AdapterCache(options.max_loaded_loras)
        self._adapters = lora.Adapters(context, self.models.components[self._main], checkpoint.hints.layout, cache)
        self._verdicts: dict[object, bool] = {}
        """Whether a short tape has been enough for a whole job, by the kind of job."""

    def rules(self) -> ModelRules:
        return self.checkpoint.rules

    def memory_measures(self) -> tuple[Measure, ...]:
        return OFFLOAD_BLOCKS, FP8_WEIGHTS

    def download(self) -> None:
        super().download()
        self._adapters.download()

    def identities(self) -> tuple[str, ...]:
        return super().identities() + self._adapters.identities()

    def prepare(self, name: str, model: Any) -> None:
        if name == self._main:
            self._adapters.prepare(model)
        self.denoising[name].prepare(model, self.compiled_shapes.may_have_any)

    def load(self) -> None:
        super().load()
        if self.checkpoint.hints.notice and not self.context.is_counting:
            logger.warning(self.checkpoint.hints.notice)
        for name, denoising in self.denoising.items() if not self.context.is_counting else ():
            denoising.set_up(self.models.models[name])
        attention_kernels.warn_of_a_slow_kernel(self.context, self.models.dtype)

    def pool_for(self, job: Job, state: ReplayState | None = None) -> "_DenoisingPool":
        adapters = {self._main: self._adapters.select(job, self.models.models[self._main])}
        return _DenoisingPool(self, job, state or ReplayState(tape=Tape()), adapters)

    def warm_up(self, job: Job) -> None:
        super().warm_up(job)
        for shape in self.context.options.compile or ():
            with model_options.refusing("compile", f"failed for {shape}"):
                self.run_dry(with_shape(job, *map(int, shape.split("x"))))
        self.compiled_shapes.add_default(job.request, functools.partial(self.run_dry, job))

    def publish(self) -> dict[str, Any]:
        return self.compiled_shapes.publish()

    def count_steps(self, job: Job) -> int:
        """Only the pipeline knows, and it may have several loops, so this follows what it has shown so far."""
        if "call" not in job.scratch:
            return job.request.num_inference_steps
        turn: Turn = job.scratch["call"].turn
        in_loop = getattr(turn.pipeline, "_num_timesteps", None) or job.request.num_inference_steps
        return max(int(in_loop), turn.tape.steps_taken + 1)

    def migrate_checkpoint(self, job: Job, values: Flat, step: int) -> Flat:
        if not step or "generator" not in values:
            return values
        return flatten(ReplayState(tape=older_checkpoints.tape_for(self, self.pool_for(job), values, step)))

    def start(self, job: Job, payload: OmniPayload) -> ReplayState:
        return ReplayState(tape=tape_of(payload))

    def step(self, job: Job, state: ReplayState, index: int) -> OmniPayload | None:
        if "call" not in job.scratch:
            job.scratch["call"] = self._resume(job, state)
        turn: Turn = job.scratch["call"].advance() if not job.scratch["call"].turn.is_over else job.scratch["call"].turn
        state.tape, kind = turn.tape, _kind_of(job)
        verdict, taken = self._verdicts.get(kind), state.tape.steps_taken
        if taken == _TRIAL_STEP and (verdict or (verdict is None and self._is_enough(job, state.tape.shortened()))):
            state.tape = turn.tape = state.tape.shortened()
        if not turn.is_over:
            return None
        if codec.has_nan(state.tape.steps[-1:]):
            raise FloatingPointError("the denoiser produced NaN")
        if state.tape.is_short and not verdict:
            self._remember(kind, self._is_enough(job, state.tape, job.scratch["pool"].ended_on_nan))
            if not self._verdicts[kind]:
                state.tape = self._start_over(job, state, taken).turn.tape
        if self.context.options.step_cache:
            job.warn(step_cache.report(state.skipped_passes, state.passes))
        return state.tape.as_payload()

    def preview(self, job: Job, state: ReplayState) -> torch.Tensor | None:
        colour_map, call = self.context.published.get(previews.COLOUR_MAP), job.scratch.get("call")
        if not (colour_map and call and call.turn.last_update):
            return None
        guess = latents.predicted_result(*call.turn.last_update)
        still = latents.middle_frame(guess, job.request, len(colour_map) - 1, self.checkpoint.ratios)
        return None if still is None else previews.paint(still, colour_map)

    def _resume(self, job: Job, state: ReplayState) -> SuspendedCall:
        call = self._replayed(job, state)
        if call.turn.is_tainted:
            self._remember(_kind_of(job), False)
            return self._start_over(job, state, state.tape.steps_taken)
        return call

    def _replayed(self, job: Job, state: ReplayState) -> SuspendedCall:
        for denoising in self.denoising.values():
            denoising.begin_job()
        job.scratch["pool"] = self.pool_for(job, state)
        call = self.begin_turn(job.scratch["pool"], state.tape)
        call.advance()
        return call

    def _start_over(self, job: Job, state: ReplayState, steps: int) -> SuspendedCall:
        """A loop can carry state that shows only late. The steps so far are then taken again, on a whole tape."""
        logger.warning(
            "a short tape is not enough for this pipeline; taking %d steps again", steps, extra={"job": job.id}
        )
        state.tape = Tape(buffers=state.tape.buffers, conditions=state.tape.conditions)
        state.step_cache, state.passes, state.skipped_passes = [], 0, 0
        call = self._replayed(job, state)
        while call.turn.tape.steps_taken < steps and not call.turn.is_over:
            call.advance()
        return call

    def _is_enough(self, job: Job, tape: Tape, may_end_on_nan: bool = True) -> bool:
        """Replays the tape, which computes nothing, and looks whether a forgotten result shows."""
        pool = self.pool_for(job)
        try:
            is_tainted = self.begin_turn(pool, tape).advance().is_tainted
        except Exception:  # noqa: BLE001 - the straight run got here, so it is the NaN that the pipeline minds
            return False
        return not is_tainted and (may_end_on_nan or not pool.ended_on_nan)

    def _remember(self, kind: object, verdict: bool) -> None:
        if len(self._verdicts) >= _MOST_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
        self._verdicts[kind] = verdict

    def _obstacle_to_compiling(self) -> str | None:
        for cls in (self.checkpoint.classes[name] for name in self.checkpoint.denoisers):
            if not getattr(cls, "_repeated_blocks", None):
                return f"Diffusers names no blocks to compile in a {cls.__name__}"
        return None

    def _check_options(self) -> None:
        options, parallel = self.context.options, self.context.ranks.parallel
        model_options.check(options, parallel)
        if options.compile and (obstacle := self._obstacle_to_compiling()):
            raise refusal("compile", obstacle)
        if parallel.guidance > 1:
            raise FieldError(("parallel", "guidance"), "needs Wan's own loop; use parallel.ulysses for this model")
        for name in self.checkpoint.denoisers:
            cls, heads = self.checkpoint.classes[name], self.checkpoint.config(name).get("num_attention_heads")
            if parallel.ulysses > 1 and not getattr(cls, "_cp_plan", None):
                raise FieldError(("parallel", "ulysses"), f"Diffusers has no plan for splitting a {cls.__name__}")
            if parallel.ulysses > 1 and isinstance(heads, int):
                model_options.check_heads(parallel, heads)


class _DenoisingPool(JobPool):
    """Takes one job's passes, with its adapters and its step cache."""

    def __init__(self, stage: ReplayDenoiser, job: Job, state: ReplayState, adapters: dict[str, Any]) -> None:
        super().__init__(stage, job)
        self.ended_on_nan = False
        """The pipeline has asked for a decode of NaN. A stand-in's statistics can cause that too."""
        self._denoising, self._state, self._adapters = stage.denoising, state, adapters
        self._decodes_in_loop = stage.checkpoint.hints.decodes_in_loop
        self._is_compiled = stage.compiled_shapes.has(shape_of(job.request))
        self._cache = stage.context.options.step_cache

    def compute(self, call: ModelCall, place_in_step: int) -> Any:
        if call.owner == "decoder":
            self.ended_on_nan |= codec.has_nan((call.args, call.kwargs))
            if not self._decodes_in_loop:
                raise TurnOver
            return (torch.zeros(1, 3, 1, 1, 1, device=self.device),)  # The decoder's pool will make the real one.
        if call.owner == "encoder":
            return self._return_to_encoder(call)
        adapters = self._adapters.get(call.component, ())
        run = functools.partial(self._denoising[call.component].run, call, adapters, self.job.warm_up)
        self._state.passes += 1
        if self._cache is None:
            return run(self._is_compiled)
        return self._through_cache(call, place_in_step, functools.partial(run, self._is_compiled))

    def _return_to_encoder(self, call: ModelCall) -> Any:
        models = self._models
        if not call.component:
            raise FieldError(
                ("uses",), f"the pipeline calls {call.method} again while it denoises, so it cannot be split"
            )
        model = models.models[call.component] if call.component in models.own else models.adopt(call.component)
        call.function = attrgetter(call.method)(model)
        return models.call(call)

    def _through_cache(self, call: ModelCall, place: int, run: Any) -> Any:
        state, index, steps = self._state, self._state.tape.steps_taken, self.job.request.num_inference_steps
        state.step_cache = remembered = [*state.step_cache, *[None] * (place + 1 - len(state.step_cache))]
        shapes = tuple(tuple(tensor.shape) for tensor in codec.tensors_in((call.args, call.kwargs)))
        # What one model computed, or computed at another size, says nothing about this pass.
        key, earlier = (call.component, shapes), remembered[place]
        earlier = earlier[1] if earlier and earlier[0] == key else None
        if self._cache.interval is None:
            with step_cache.first_block_cache(self._denoising[call.component].model, earlier) as outcome:
                result = run()
                residuals, has_skipped = outcome()
            remembered[place] = key, residuals
            state.skipped_passes += has_skipped
            return result
        taylor = step_cache.Taylor(self._cache.interval)
        template, memories = (earlier[0], [_memory_of(*values) for values in earlier[1]]) if earlier else (None, [])
        if memories and memories[0].slope is not None and index < steps and taylor.skips(index, range(steps)):
            guesses = iter([taylor.guess(memory, index, 0)[0] for memory in memories])
            state.skipped_passes += 1
            return codec.map_tensors(codec.decode(template, self.device, {}), lambda blank: next(guesses))
        encoded = codec.encode(result := run())
        outputs = codec.tensors_in(encoded)
        pairs = zip(memories or [StepCacheMemory()] * len(outputs), outputs, strict=True)
        learnt = [taylor.learn(memory, index, output) for memory, output in pairs]
        remembered[place] = (
            key,
            (codec.blank(encoded), [(one.velocity, one.slope, one.computed_step) for one in learnt]),
        )
        return result


def _memory_of(velocity: torch.Tensor, slope: torch.Tensor | None, computed_step: int) -> StepCacheMemory:
    return StepCacheMemory(velocity=velocity, slope=slope, computed_step=computed_step)


def _kind_of(job: Job) -> object:
    """All that may decide which branches a pipeline's loop takes."""
    request = job.request
    scales = request.guidance_scale, request.true_cfg_scale, request.strength, bool(request.negative_prompt)
    return request.input_kinds, request.num_frames, request.num_inference_steps, scales, *request.arguments.items()
