"""Drives any Transformers causal language model a token at a time, with fixed instructions."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from stagepipe.config.presets import with_variables
from stagepipe.errors import StartupError
from stagepipe.payload.packing import ALIGNMENT
from stagepipe.schema import FieldError
from stagepipe.stages.base import StageContext
from stagepipe.stages.loading.components import library
from stagepipe.stages.loading.key_names import refuse_extra_keys
from stagepipe.stages.model_files import ModelFiles

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
_WEIGHTS = "model*.safetensors"
_SMALL_PARAMETERS = 10**9
_LOCAL = {"local_files_only": True, "trust_remote_code": False}
# Some chat templates tell the model today's date, which would make a result depend on the day.
_FIXED_DATE = """{%- macro strftime_now(format) -%}
{{ format|replace("%Y", "2025")|replace("%m", "01")|replace("%d", "01")|replace("%b", "Jan")|replace("%B", "January") }}
{%- endmacro %}"""


class LanguageModel:
    """Wraps a model and its tokenizer. Nothing is read until it is asked for, and the weights only by `load`."""

    def __init__(self, context: StageContext, name: str, revision: str | None, instructions: str) -> None:
        if "$" in name and not any((folder / Path(name).expanduser()).is_dir() for folder in context.search_folders):
            name = with_variables(name, ("options", "model"))
        self._context = context
        self._name, self._revision = name, revision
        self._instructions = instructions
        folders = [folder / Path(name).expanduser() for folder in context.search_folders]
        self._own_folder = next((folder.resolve() for folder in folders if folder.is_dir()), None)
        if not self._own_folder and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise FieldError(("options", "model"), f"there is no folder {name}")

    def identity(self) -> str:
        if self._own_folder:
            return ModelFiles(str(self._own_folder), self._revision).identity(".")
        from stagepipe.config.hub import identity_of

        return identity_of(self._name, self._folder.name, [*_SMALL_FILES, _WEIGHTS])

    def download(self) -> None:
        if not self._own_folder and self._folder:
            self._fetch([_WEIGHTS])

    def weight_bytes(self) -> int:
        return self._parameters * self._dtype.itemsize

    def load(self) -> None:
        self._model, report = self._read(
            "AutoModelForCausalLM", dtype=self._dtype, use_safetensors=True, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise StartupError(f"{self._name} is missing {len(missing)} weights, among them {', '.join(missing[:3])}")
        refuse_extra_keys(report["unexpected_keys"], self._model, self._name)
        self._model.eval().requires_grad_(False).to(self._context.device)
        ends = self._model.generation_config.eos_token_id
        self.end_tokens = frozenset(ends if isinstance(ends, list) else [ends])

    @cached_property
    def context_tokens(self) -> int | None:
        return getattr(self._config, "max_position_embeddings", None)

    @cached_property
    def prefix(self) -> list[int]:
        """The tokens that every request starts with, or none if their cache could not be shared."""
        if not self.has_plain_cache:
            return []
        one, other = self.encode("a"), self.encode("Z")
        shared = next((at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right), 0)
        return one[: max(shared - 1, 0)]  # The last may merge with the start of a prompt.

    def prefix_bytes(self) -> int:
        """An upper bound, with latent attention counted as if it were not compressed."""
        config, heads = self._config, self._config.num_attention_heads
        width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
        values = len(self.prefix) * (getattr(config, "num_key_value_heads", None) or heads) * width
        return int(2 * config.num_hidden_layers * (values * self._dtype.itemsize + ALIGNMENT))

    @cached_property
    def has_plain_cache(self) -> bool:
        """Keys and values by position in every layer, as opposed to a recurrent state."""
        caches = library("transformers").cache_utils
        kinds = {type(layer) for layer in caches.DynamicCache(config=self._config).layers}
        is_shared = getattr(self._config, "num_kv_shared_layers", 0)
        return kinds <= {caches.DynamicLayer, caches.DynamicSlidingWindowLayer} and not is_shared

    def encode(self, prompt: str) -> list[int]:
        """Control tokens in the prompt are read as text, so that it cannot pose as the instructions."""
        together = f"{self._instructions}\n\nPrompt: {prompt}"
        if not self._tokenizer.chat_template:
            text = f"{together}\nRewritten prompt:"
            return list(self._tokenizer(text, split_special_tokens=True, verbose=False).input_ids)
        from jinja2 import TemplateError

        try:
            return self._encode_chat(system=self._instructions, user=prompt)
        except TemplateError:  # It has no system role.
            return self._encode_chat(user=together)

    def decode(self, tokens: Sequence[int]) -> str:
        """With more tokens the text only grows: a character whose bytes have not all come is left out."""
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text.rstrip("\ufffd").strip()

    def new_cache(self, tensors: Sequence[torch.Tensor] = ()) -> Any:
        """`tensors` are as `tensors_of` gives them. A plain cache keeps every position, even under a sliding window."""
        cache_class = library("transformers").DynamicCache
        if not self.has_plain_cache:
            return cache_class(config=self._config)
        return cache_class(list(zip(tensors[::2], tensors[1::2], strict=True)))

    def tensors_of(self, cache: Any, start: int = 0) -> list[torch.Tensor]:
        """Each layer's keys and values, from this position on."""
        layers = cache.layers if self.has_plain_cache else ()
        return [tensor[:, :, start:] for layer in layers for tensor in (layer.keys, layer.values)]

    def feed(self, tokens: Sequence[int], cache: Any) -> torch.Tensor:
        """Add tokens to the cache, and return the scores of the next."""
        ids = torch.tensor([tokens], device=self._context.device)
        logits: torch.Tensor = self._model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1).logits
        return logits[:, -1].float()

    def choose(self, scores: torch.Tensor, so_far: Sequence[int], temperature: float, seed: int) -> int:
        """With the checkpoint's own repetition penalty, and when sampling its top-k and top-p."""
        transformers, settings = library("transformers"), self._model.generation_config
        rules = transformers.LogitsProcessorList()
        if settings.repetition_penalty not in (None, 1):
            rules.append(transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty))
        if temperature:
            rules.append(transformers.TemperatureLogitsWarper(temperature))
            rules += [transformers.TopKLogitsWarper(settings.top_k)] if settings.top_k else []
            rules += [transformers.TopPLogitsWarper(settings.top_p)] if settings.top_p else []
        scores = rules(torch.tensor([so_far], device=scores.device), scores)
        if not temperature:
            return int(scores.argmax())
        return int(torch.multinomial(scores.softmax(-1).cpu(), 1, generator=torch.Generator().manual_seed(seed)))

    def _encode_chat(self, **turns: str) -> list[int]:
        encoded = self._tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns.items()],
            chat_template=_FIXED_DATE + self._tokenizer.get_chat_template(),
            add_generation_prompt=True,
            sanitize_control_tokens=True,
            enable_thinking=False,
        )
        return list(encoded["input_ids"])

    def _read(self, auto_class: str, **options: object) -> Any:
        from safetensors import SafetensorError

        try:
            return getattr(library("transformers"), auto_class).from_pretrained(self._folder, **_LOCAL, **options)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise StartupError(f"cannot load the language model '{self._name}': {error}") from None

    def _fetch(self, patterns: Sequence[str]) -> Path:
        from stagepipe.config.hub import FetchError

        try:
            return Path(self._hub.download(patterns))
        except FetchError as error:
            # The rest of its message is advice about the pipeline's own model.
            raise StartupError(f"options.model: {error.reason}", code=error.code) from None

    @cached_property
    def _hub(self) -> Any:
        from stagepipe.config.hub import HubRepository  # Slow to import, and a folder has no use for it.

        return HubRepository(self._name, self._revision)

    @cached_property
    def _folder(self) -> Path:
        return self._own_folder or self._fetch(_SMALL_FILES)

    @cached_property
    def _whole_config(self) -> Any:
        config = self._read("AutoConfig")
        if type(config) not in library("transformers").MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise StartupError(f"options.model: '{self._name}' is a {config.model_type}, not a causal language model")
        return config

    @cached_property
    def _config(self) -> Any:
        return self._whole_config.get_text_config(decoder=True)

    @cached_property
    def _tokenizer(self) -> Any:
        return self._read("AutoTokenizer")

    @cached_property
    def _parameters(self) -> int:
        with torch.device("meta"):
            return int(library("transformers").AutoModelForCausalLM.from_config(self._whole_config).num_parameters())

    @cached_property
    def _dtype(self) -> torch.dtype:
        name = self._context.dtype
        if name == "auto":
            is_small_on_cpu = self._context.device.type == "cpu" and self._parameters < _SMALL_PARAMETERS
            name = "float32" if is_small_on_cpu else "bfloat16"
        dtype: torch.dtype = getattr(torch, name)
        return dtype
