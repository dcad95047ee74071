"""Compiles a config into what the engine runs."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from stagepipe import schema
from stagepipe.admission.resolver import Admission
from stagepipe.config import cluster, devices, models
from stagepipe.config.document import Document
from stagepipe.config.hints import misplaced_key
from stagepipe.config.keys import Config, StageConfig, Text
from stagepipe.config.loras import LoraCatalogue
from stagepipe.config.presets import config_named, find_config, presets
from stagepipe.config.stage_catalog import denoiser_pools, is_replay
from stagepipe.errors import ConfigError, StartupError
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.connectors import CONNECTORS, ConnectorName
from stagepipe.protocol.memory import CardBudget
from stagepipe.protocol.policies import Autoscale, Routing
from stagepipe.protocol.rules import PoolFacts
from stagepipe.protocol.to_worker import PoolSettings
from stagepipe.schema import KeyPath


@dataclass(frozen=True)
class PoolPlan:
    """Says what one pool runs, where, and with how many credits."""

    settings: PoolSettings
    devices: tuple[str, ...]
    """One for each replica: that of its first rank."""
    credits: int
    routing: Routing
    autoscale: Autoscale | None
    may_use_gpu: bool
    """For a worker on another host, which knows its own devices."""
    resources: Mapping[str, float]

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def max_waiting_outputs(self) -> int:
        return max_waiting_outputs(self.credits)

    def on(self, device: str) -> PoolSettings:
        return replace(self.settings, device=device, rank=0)

    def span(self, device: str) -> list[str]:
        return devices.span(device, self.settings.ranks)


@dataclass(frozen=True)
class Plan:
    """Holds a config that has been checked, with its devices placed and its paths found."""

    config: Config
    document: Document
    served_name: str
    pools: tuple[PoolPlan, ...]
    cards: tuple[devices.Gpu, ...]
    notices: tuple[str, ...]
    loras: LoraCatalogue
    listen: Address | None
    """The control port for workers on other hosts."""
    denoisers: frozenset[str]
    """The pools that get cards of their own."""
    budgets: tuple[CardBudget, ...] = ()
    """Of the cards in use, once the stages' memory has been counted."""

    @property
    def name(self) -> str:
        """For file names: the config's, or one that no other model has if the plan was made from a model alone."""
        if self.document.is_file:
            return self.document.path.stem
        model = str(self.pools[0].settings.model)
        if Path(model).is_absolute():
            return f"{Path(model).name}-{hashlib.sha256(os.fsencode(model)).hexdigest()[:8]}"
        return model.replace("/", "--")

    def admission(self, facts: Mapping[str, PoolFacts]) -> Admission:
        self._check_weights_are_used(facts)
        in_order = {pool.name: facts[pool.name] for pool in self.pools}
        config, loras = self.config, self.loras
        return Admission(in_order, config.defaults, config.limits, loras.find, loras.defaults_of, self.budgets)

    def stage_error(self, pool: str, key: KeyPath, problem: str) -> ConfigError:
        index = [known.name for known in self.pools].index(pool)
        return self.document.error(("stages", index, *key), problem)

    def _check_weights_are_used(self, facts: Mapping[str, PoolFacts]) -> None:
        """The identity of a file that stands in for a component begins with the component's name."""
        used = {identity.partition("=")[0] for pool in facts.values() for identity in pool.weights}
        for component in sorted(self.config.weights.keys() - used):
            raise StartupError(
                f"weights.{component}: no stage of this pipeline loads such a component; "
                "the names are those in the model's model_index.json, such as transformer, text_encoder and vae"
            )


class _WhichModel(Struct):
    """Holds the keys that are read before the preset is known."""

    model: Text
    revision: Text | None = None
    pipeline: Text | None = None


def load_plan(
    name: str,
    model: str | None = None,
    overrides: Iterable[str] | Mapping[str, object] = (),
    cards: Sequence[devices.Gpu] | None = None,
) -> Plan:
    """`name` is a file, a preset or a model. `overrides` are `--set` assignments, or values by dotted key."""
    overrides = overrides if isinstance(overrides, Mapping) else list(overrides)
    if models.is_weights_file(name):
        raise ConfigError(f"{name} is {models.ONE_FILE}")
    is_model = config_named(name) is None and models.may_be_model(name)
    document = _document_for_model(name, model, overrides) if is_model else Document(find_config(name))
    _override(document, model, overrides)
    try:
        return _compile(schema.parse(Config, document.data), document, cards)
    except schema.UnknownKeyError as error:
        raise document.error(error.path, misplaced_key(error.path) or error.problem) from None
    except schema.FieldError as error:
        raise document.error(error.path, error.problem) from None


def _override(document: Document, model: str | None, overrides: Iterable[str] | Mapping[str, object]) -> None:
    if model is not None and model != document.data.get("model"):
        document.set("model", model, "--model")
        document.set("revision", None, "--model")  # It named a commit of the other model.
    for key in overrides:
        if isinstance(overrides, Mapping):
            document.set(key, overrides[key], f"override {key}")
        else:
            document.set_text(key)


def _document_for_model(name: str, model: str | None, overrides: Iterable[str] | Mapping[str, object]) -> Document:
    """The stages and limits of the family's preset. Its other keys are about the preset's own checkpoint."""
    keys = [key for key in overrides if key.partition("=")[0].strip() in ("model", "revision", "pipeline")]
    wanted = Document(Path(name), {"model": name})
    _override(wanted, model, {key: overrides[key] for key in keys} if isinstance(overrides, Mapping) else keys)
    try:
        which = schema.parse(_WhichModel, wanted.data)
        located = str(models.locate_model(which.model, wanted, which.revision))
        preset = models.ANY_PIPELINE if which.pipeline else models.preset_for(located, which.revision)
    except schema.FieldError as error:
        raise wanted.error(error.path, error.problem) from None
    except StartupError as error:
        from stagepipe.config.hub import ModelUnavailableError

        raise error if isinstance(error, ModelUnavailableError) else ConfigError(str(error)) from None
    shared = {key: value for key, value in Document(presets()[preset]).data.items() if key in ("stages", "limits")}
    return Document(Path(name), {"model": name, **shared})


def _compile(config: Config, document: Document, cards: Sequence[devices.Gpu] | None) -> Plan:
    stages = config.stages
    for index, stage in enumerate(stages):
        if stage.name in [earlier.name for earlier in stages[:index]]:
            raise schema.FieldError(("stages", index, "name"), f"there is already a stage named '{stage.name}'")
        if stage.autoscale and stage.autoscale.min > stage.autoscale.max:
            problem = f"{stage.autoscale.min} is above max, {stage.autoscale.max}"
            raise schema.FieldError(("stages", index, "autoscale", "min"), problem)
    if config.pipeline and not any(is_replay(name) or ":" in name for stage in stages for name in stage.stage_names):
        raise schema.FieldError(("pipeline",), "only the stages of the `diffusers` preset take another class")
    listen = cluster.check(config)
    if cards is None:
        cards = [] if config.launcher == "ray" else devices.visible_cards()
    beside = document.path.resolve().parent if document.is_file else Path.cwd()
    import_paths = tuple(dict.fromkeys(map(str, (beside, Path.cwd(), *(Path(entry).resolve() for entry in sys.path)))))
    # Asking other people's stages for their roles takes seconds, and only a choice among cards depends on the answer.
    has_choice = config.launcher == "ray" or (len(cards) > 1 and any(stage.devices == "auto" for stage in stages))
    denoisers = denoiser_pools(stages, import_paths if has_choice else None)
    placement, notices = place(stages, [stage.name in denoisers for stage in stages], cards)
    is_local = config.launcher == "local" and any(placement)
    model = models.locate_model(config.model, document, config.revision)
    weights = models.locate_weights(config.weights, document)
    loras = LoraCatalogue(config.lora, document)

    pools = []
    for index, stage in enumerate(stages):
        consumer = stages[index + 1] if index + 1 < len(stages) else None
        handed_off = consumer.credits * len(placement[index + 1]) if consumer else 0
        settings = PoolSettings(
            name=stage.name,
            uses=stage.stage_names,
            options=stage.options,
            device=next(iter(placement[index]), "cpu"),
            dtype=stage.dtype,
            threads=stage.threads or devices.default_threads(),
            max_batch=stage.max_batch,
            model=model,
            revision=config.revision,
            weights=weights,
            pipeline=config.pipeline,
            numerics=config.numerics,
            limits=config.limits,
            import_paths=import_paths,
            previous=stages[index - 1].name if index else None,
            next=consumer.name if consumer else None,
            output_connectors=_connectors(config, index + 1, placement) if consumer else (),
            max_output_bytes=consumer.input.max_bytes if consumer else None,
            output_slots=max_waiting_outputs(stage.credits) + handed_off,
            parallel=stage.parallel,
            adapters=loras.listed,
            merged_adapters=loras.merged,
        )
        scheduling = stage.credits, stage.routing, stage.autoscale
        pools.append(PoolPlan(settings, tuple(placement[index]), *scheduling, not stage.is_cpu_only, stage.resources))
    is_own_folder = model is not None and Path(model).is_absolute() and os.path.expandvars(config.model or "") != "demo"
    # Clients are not told the server's paths.
    public_name = Path(str(model)).name if is_own_folder else config.model and os.path.expandvars(config.model)
    served_name = config.served_name or public_name or document.path.stem
    return Plan(
        config, document, served_name, tuple(pools), tuple(cards), tuple(notices * is_local), loras, listen, denoisers
    )


def max_waiting_outputs(credits: int) -> int:
    """One output for each job that a worker holds, and as many again that wait for a consumer."""
    return 2 * credits


def place(
    stages: Sequence[StageConfig], is_denoiser: Sequence[bool], cards: Sequence[devices.Gpu]
) -> tuple[list[list[str]], list[str]]:
    placement = [_named_devices(stage, index, cards) for index, stage in enumerate(stages)]
    automatic = [index for index, named in enumerate(placement) if not named and stages[index].replicas != 0]
    replicas = [stages[index].replicas or 1 for index in automatic]
    notices = []
    if automatic and (reason := devices.why_no_gpu(cards)):
        notices.append(f"{reason}, so stages with 'devices: auto' run on the CPU")
        chosen = [["cpu"] * count for count in replicas]
    else:
        main = [place for place, index in enumerate(automatic) if is_denoiser[index]]
        gpus = [f"cuda:{index}" for index in range(len(cards))]
        for index in automatic:
            _check_spans(stages[index], index, gpus[:1], cards)
        taken = [
            (index, card)
            for index, named in enumerate(placement)
            for first in named
            for card in devices.span(first, stages[index].parallel.ranks)
        ]
        reserved = {card for index, card in taken if is_denoiser[index]}
        free = [gpu for gpu in gpus if gpu not in reserved]
        ranks = [stages[index].parallel.ranks for index in automatic]
        if not devices.least_used(free, max(ranks, default=1), Counter()):
            free = gpus
        chosen = devices.spread(replicas, ranks, main, free, [card for _, card in taken])
    for index, picked in zip(automatic, chosen, strict=True):
        placement[index] = picked
    return placement, notices


def _named_devices(stage: StageConfig, index: int, cards: Sequence[devices.Gpu]) -> list[str]:
    key = ("stages", index, "devices")
    if stage.devices == "auto" or stage.replicas == 0:
        return []
    try:
        entries = devices.listed_devices(stage.devices, stage.parallel.ranks)
        if len(entries) == 1 and not isinstance(stage.devices, list):
            entries *= stage.replicas or 1
        if stage.replicas not in (None, len(entries)):
            raise ValueError(f"lists {len(entries)} devices for {stage.replicas} replicas; give one for each")
        named = [devices.resolve_device(entry, cards) for entry in entries]
    except ValueError as error:
        raise schema.FieldError(key, str(error)) from None
    _check_spans(stage, index, [device for device in named if device != "cpu"], cards)
    return named


def _check_spans(stage: StageConfig, index: int, firsts: Sequence[str], cards: Sequence[devices.Gpu]) -> None:
    key, ranks = ("stages", index, "devices"), stage.parallel.ranks
    rule = f"with `parallel`, each replica takes {ranks} cards in a row, and `devices` names only its first"
    used = Counter(card for first in firsts for card in devices.span(first, ranks))
    if missing := sorted(used.keys() - devices.span("cuda:0", len(cards))):
        raise schema.FieldError(key, f"{rule}; there is no {missing[0]}")
    if ranks > 1 and (shared := [card for card, count in used.items() if count > 1]):
        raise schema.FieldError(key, f"{rule}; two replicas would share {shared[0]}")


def _connectors(config: Config, index: int, placement: Sequence[Sequence[str]]) -> tuple[ConnectorName, ...]:
    """For the edge into the stage at `index`."""
    producer, consumer = config.stages[index - 1 : index + 1]
    on_gpus = "cpu" not in (*placement[index - 1], *placement[index])
    if config.spans_hosts:
        on_gpus = not (producer.is_cpu_only or consumer.is_cpu_only)
    if consumer.input.connector == "auto":
        # A slot on a GPU takes its full size, and a tape has only a generous bound.
        on_gpus &= not is_replay(producer.stage_names[-1])
        usable = {name: spec for name, spec in CONNECTORS.items() if on_gpus or not spec.on_gpu}
        return tuple(name for name, spec in usable.items() if config.spans_hosts or not spec.crosses_hosts)
    if CONNECTORS[consumer.input.connector].on_gpu and not on_gpus:
        problem = f"{consumer.input.connector} needs this stage and the one before it on GPUs; use auto or shm"
        raise schema.FieldError(("stages", index, "input", "connector"), problem)
    return (consumer.input.connector,)
