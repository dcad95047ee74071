"""Sets up one Wan transformer as the stage's options ask."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from stagepipe.stages import lora
from stagepipe.stages.base import StageContext
from stagepipe.stages.loading.components import Component
from stagepipe.stages.options import model_options
from stagepipe.stages.options.compiled_blocks import CompiledBlocks, CompiledShapes
from stagepipe.stages.options.step_cache import first_block_cache
from stagepipe.stages.options.swapping import ModelSwapper
from stagepipe.stages.wan import conditioning, lean_transformer
from stagepipe.stages.wan.family import EXPERT_FOLDERS, ExpertName, WanFamily
from stagepipe.stages.wan.lean_transformer import Timesteps
from stagepipe.stages.wan.lora_keys import LAYOUT
from stagepipe.stages.wan.options import WanDenoiserOptions, check_parallel
from stagepipe.stages.wan.shared_passes import Pass, SharedPasses
from stagepipe.stages.wan.text_attention import Attended, ImageContext, TextContext, supply_keys

_FEW_TOKENS = 2048
_TRIAL_PROMPT_TOKENS = 22


class Expert:
    """Loads and calls one transformer. A model with a single transformer has only the high-noise one."""

    def __init__(
        self,
        context: StageContext,
        family: WanFamily,
        name: ExpertName,
        loaded: lora.AdapterCache,
        swapper: ModelSwapper | None,
        compiled_shapes: CompiledShapes,
    ) -> None:
        options: WanDenoiserOptions = context.options
        model_options.check(options, parallel := context.ranks.parallel)
        if parallel.ranks > 1:
            heads = context.model.read_json(f"{EXPERT_FOLDERS[name]}/config.json").get("num_attention_heads", 40)
            check_parallel(parallel, family, heads)
        self.name = name
        self.shared_passes: SharedPasses | None = None
        self.component = Component(
            context,
            EXPERT_FOLDERS[name],
            torch.bfloat16,
            fp8=options.fp8_weights,
            fp8_matmul=options.fp8_matmul,
            offload=options.offload,
        )
        self.adapters = lora.Adapters(context, self.component, LAYOUT, loaded, name, family.rules.experts)
        self._context = context
        self._family = family
        self._swapper = swapper
        self._options = options
        self._is_fast = context.numerics == "fast"
        folds_by_default = context.device.type == "cpu" and options.backend_takes_a_bias
        self.folds = self._is_fast and (folds_by_default if options.fold_padding is None else options.fold_padding)
        self._compiled_shapes = compiled_shapes
        self._compiled: CompiledBlocks | None = None
        cache = options.step_cache
        self._first_block_threshold = cache.threshold if cache else None
        self.caches_first_block = self._first_block_threshold is not None

    def load(self) -> None:
        self.model = self.component.load(prepare=self._prepare, stays_on_host=self._swapper is not None)
        if self._swapper:
            self._swapper.add(self.model)
        self.dtype: torch.dtype = self.model.dtype
        if self._first_block_threshold is not None:
            model_options.enable_first_block_cache(self.model, self._first_block_threshold)
        if not self._context.is_counting:
            self._use_attention_backend()
            for shape in self._options.compile or ():
                with model_options.refusing("compile", f"failed for {shape}"):
                    self.compile_for(shape)
        if not self._context.ranks.is_alone:
            self.shared_passes = SharedPasses(self._context, self.name, self.model, self.forward)

    def joins_branches(self, latent_size: Sequence[int]) -> bool:
        """Whether a job on its own takes one pass for both branches. That pays where each pass is mostly overhead."""
        frames, height, width = latent_size
        tokens = frames * height * width // self._family.patch_side**2
        may_join = self._is_fast and not self.caches_first_block and self._context.ranks.is_alone
        return may_join and tokens <= _FEW_TOKENS

    def forward(self, own: Pass, skipped_tokens: int = 0) -> torch.Tensor:
        """`skipped_tokens` are those before this rank's part, if ranks split the pass."""
        compiled = self._compiled if own.may_be_compiled and not own.adapters else None
        with (
            compiled.in_use() if compiled else nullcontext(),
            lora.applied(self.model, own.adapters),
            own.text.inputs(len(self.model.blocks)) as (rows, image),
        ):
            if self._is_fast:
                velocity: torch.Tensor = self.model(own.latents, own.timestep, rows, image, skipped_tokens)
            else:
                timestep = conditioning.stock_timestep(self._family, own.timestep, own.latents)
                velocity = self.model(own.latents, timestep, rows, image, return_dict=False)[0]
        return velocity

    def compile_for(self, shape: str) -> None:
        """A block has one graph for a single prompt, and another for any number above that."""
        size = self._family.latent_size(shape)
        is_batched = self._context.max_batch > 1 and not self.caches_first_block
        for prompts in (1, 2) if is_batched or self.joins_branches(size) else (1,):
            self._trial_pass(size, prompts, is_compiled=True)

    def _prepare(self, model: Any) -> None:
        """Each wrapper goes around the last, so the compiler sees only the block's own arithmetic."""
        options = self._options
        self.adapters.prepare(model)
        if self._is_fast:
            keeps_weights = not (options.fp8_weights or options.fp8_matmul)
            lean_transformer.install(model, self._context.device, keeps_weights, not (options.offload or self._swapper))
        first = lean_transformer.FirstAttention(model.blocks[0])
        if self._compiled_shapes.may_have_any:
            self._compiled = CompiledBlocks([*model.blocks, first], _varying_sizes)
        if self._is_fast:
            first.attach()
            for block in model.blocks:
                supply_keys(block)

    def _use_attention_backend(self) -> None:
        """Only a pass shows whether it suits this device, dtype and size of head."""
        if backend := self._options.attention_backend:
            with model_options.refusing("attention_backend", f"'{backend}' does not work here"):
                self.model.set_attention_backend(backend)
                side = 4 * self._family.patch_side
                self._trial_pass((1, side, side), prompts=1, is_compiled=False)

    @torch.inference_mode()
    def _trial_pass(self, size: tuple[int, ...], prompts: int, is_compiled: bool) -> None:
        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=self.dtype, device=self._context.device)

        family = self._family
        latents = zeros(prompts, self.model.config.in_channels, *size)
        timestep = conditioning.transformer_timestep(family, zeros().float(), has_image=False)
        image = ImageContext(zeros(prompts * family.clip_images, *family.clip_shape)) if family.clip_shape else None
        text = TextContext([zeros(1, _TRIAL_PROMPT_TOKENS, family.text_width)] * prompts, image, self.folds)
        with first_block_cache(self.model, None) if self.caches_first_block else nullcontext():
            self.forward(Pass(latents, torch.cat([timestep] * prompts), text, (), is_compiled))


def _varying_sizes(
    tokens: torch.Tensor,
    to: Attended | torch.Tensor,
    timesteps: Timesteps | torch.Tensor,
    rotary: object,
    *change: torch.Tensor,
) -> Iterator[tuple[torch.Tensor, int]]:
    """The number of prompts in the pass and, where padding is folded, their length."""
    keys = (*to.text, *(to.image or ())) if isinstance(to, Attended) else (to,)
    embedded = timesteps.values if isinstance(timesteps, Timesteps) else timesteps
    yield from ((tensor, 0) for tensor in (tokens, embedded, *keys, *change))
    if isinstance(to, Attended) and to.bias is not None:
        yield from ((to.bias, 0), (to.bias, 3), (to.text[0], 1), (to.text[1], 1))
