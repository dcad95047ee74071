"""Sets up one Wan transformer as the stage's options ask."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from stagepipe.stages import lora
from stagepipe.stages.base import StageContext
from stagepipe.stages.loading.components import Component
from stagepipe.stages.options import model_options
from stagepipe.stages.options.compiled_blocks import CompiledBlocks
from stagepipe.stages.options.swapping import ModelSwapper
from stagepipe.stages.wan import conditioning
from stagepipe.stages.wan.family import EXPERT_FOLDERS, ExpertName, WanFamily
from stagepipe.stages.wan.lora_keys import LAYOUT
from stagepipe.stages.wan.options import WanDenoiserOptions, check_parallel, compiled_latent_sizes
from stagepipe.stages.wan.self_attention import RotaryAttention
from stagepipe.stages.wan.shared_passes import SharedPasses
from stagepipe.stages.wan.text_attention import Attended, CachedTextAttention, ImageContext, TextContext, supply_keys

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
    ) -> None:
        options: WanDenoiserOptions = context.options
        model_options.check(options, parallel := context.ranks.parallel)
        if parallel.ranks > 1:
            heads = context.model.read_json(f"{EXPERT_FOLDERS[name]}/config.json").get("num_attention_heads", 40)
            check_parallel(parallel, family, heads)
        self.name = name
        self.shared_passes: SharedPasses | None = None
        self.component = Component(
            context, EXPERT_FOLDERS[name], torch.bfloat16, fp8=options.fp8_weights, offload=options.offload
        )
        self.adapters = lora.Adapters(context, self.component, LAYOUT, loaded, name, family.rules.experts)
        self._context = context
        self._family = family
        self._swapper = swapper
        self._options = options
        self._is_fast = context.numerics == "fast"
        folds_by_default = context.device.type == "cpu" and options.backend_takes_a_bias
        self.folds = self._is_fast and (folds_by_default if options.fold_padding is None else options.fold_padding)
        self._compiled_sizes = {} if context.is_counting else compiled_latent_sizes(options, family)
        self._compiled: CompiledBlocks | None = None
        cache = options.step_cache
        self._first_block_threshold = cache.threshold if cache else None
        self.caches_first_block = self._first_block_threshold is not None

    def load(self) -> None:
        self.model = self.component.load(prepare=self._prepare, stays_on_host=self._swapper is not None)
        if self._swapper:
            self._swapper.add(self.model)
        self.dtype: torch.dtype = self.model.dtype
        if (backend := self._options.attention_backend) and not self._context.is_counting:
            self._use_attention_backend(backend)
        for size, shape in self._compiled_sizes.items():
            self._compile_for(size, shape)
        if self._first_block_threshold is not None:
            model_options.enable_first_block_cache(self.model, self._first_block_threshold)
        if not self._context.ranks.is_alone:
            self.shared_passes = SharedPasses(self._context, self.name, self.model, self.forward)

    def joins_branches(self, latent_size: Sequence[int]) -> bool:
        """Whether a job on its own takes one pass for both branches. That pays where each pass is mostly overhead."""
        frames, height, width = latent_size
        tokens = frames * height * width // self._family.patch_side**2
        may_join = self._is_fast and not self.caches_first_block and self._context.ranks.is_alone
        return may_join and tokens <= _FEW_TOKENS

    def forward(
        self, latents: torch.Tensor, timestep: torch.Tensor, text: TextContext, adapters: Sequence[lora.ScaledAdapter]
    ) -> torch.Tensor:
        compiled = self._compiled if not adapters and tuple(latents.shape[2:]) in self._compiled_sizes else None
        with (
            compiled.in_use() if compiled else nullcontext(),
            lora.applied(self.model, adapters),
            text.inputs(len(self.model.blocks)) as (rows, image),
        ):
            velocity: torch.Tensor = self.model(latents, timestep, rows, image, return_dict=False)[0]
        return velocity

    def _prepare(self, model: Any) -> None:
        """Each wrapper goes around the last, so the compiler sees only the block's own arithmetic."""
        self.adapters.prepare(model)
        if self._compiled_sizes:
            self._compiled = CompiledBlocks(model.blocks, _varying_sizes)
        if self._is_fast:
            for block in model.blocks:
                block.attn1.set_processor(RotaryAttention())
                block.attn2.set_processor(CachedTextAttention())
                supply_keys(block)

    def _use_attention_backend(self, backend: str) -> None:
        """Only a pass shows whether it suits this device, dtype and size of head."""
        with model_options.refusing("attention_backend", f"'{backend}' does not work here"):
            self.model.set_attention_backend(backend)
            self._trial_pass((1, 4 * self._family.patch_side, 4 * self._family.patch_side), prompts=1)

    def _compile_for(self, size: tuple[int, ...], shape: str) -> None:
        """One graph serves a single prompt, and another any number above that."""
        is_batched = self._context.max_batch > 1 and not self.caches_first_block
        with model_options.refusing("compile", f"failed for {shape}"):
            for prompts in (1, 2) if is_batched or self.joins_branches(size) else (1,):
                self._trial_pass(size, prompts)

    @torch.inference_mode()
    def _trial_pass(self, size: tuple[int, ...], prompts: int) -> None:
        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=self.dtype, device=self._context.device)

        family = self._family
        latents = zeros(prompts, self.model.config.in_channels, *size)
        timestep = conditioning.transformer_timestep(family, zeros().float(), latents, None)
        image = ImageContext(zeros(prompts * family.clip_images, *family.clip_shape)) if family.clip_shape else None
        text = TextContext([zeros(1, _TRIAL_PROMPT_TOKENS, family.text_width)] * prompts, image, self.folds)
        self.forward(latents, torch.cat([timestep] * prompts), text, ())


def _varying_sizes(
    tokens: torch.Tensor, to: Attended | torch.Tensor, timestep: torch.Tensor, rotary: object
) -> Iterator[tuple[torch.Tensor, int]]:
    """The number of prompts in the pass and, where padding is folded, their length."""
    client_job = (*to.text, *(to.image or ())) if isinstance(to, Attended) else (to,)
    yield from ((tensor, 0) for tensor in (tokens, timestep, *client_job))
    if isinstance(to, Attended) and to.bias is not None:
        yield from ((to.bias, 0), (to.bias, 3), (to.text[0], 1), (to.text[1], 1))
