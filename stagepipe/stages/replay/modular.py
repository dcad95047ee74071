"""Presents a Modular Diffusers pipeline as a classic one: a class that takes its components, and has a `__call__`.

Each workflow that a request can ask for becomes one signature of that class. Diffusers never sees the checkpoint's
index, since it would import whatever module that names.
"""

import copy
import functools
import inspect
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from stagepipe import logs, schema
from stagepipe.errors import StartupError
from stagepipe.protocol.request import InputKind, Modality
from stagepipe.stages.loading.components import library
from stagepipe.stages.replay.signature import CallSignature
from stagepipe.stages.replay.turn import route

_OUTPUTS: dict[str, Modality] = {
    "videos": "video",
    "images": "image",
    "audios": "audio",
    "audio": "audio",
    "sound": "audio",
}
_INDISPENSABLE = re.compile(r"(audio_)?(vae|scheduler)")
"""Blocks do not say which of their components they can do without."""

# Each level of blocks logs an exception again before it passes it on, even one that only refuses a request.
logging.getLogger("diffusers.modular_pipelines.modular_pipeline").addFilter(
    lambda record: record.levelno == logging.WARNING
)
# Each job has a guider of its own, and each would say that guiders are experimental.
logging.getLogger("diffusers.guiders.guider_utils").addFilter(lambda record: "experimental" not in record.getMessage())


class Workflow(CallSignature):
    """Maps requests onto the blocks that a Modular pipeline runs for one set of inputs."""

    def __init__(self, cls: Any, blocks: Any, triggers: Collection[str]) -> None:
        parameters = {
            one.name: inspect.Parameter(
                one.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if one.required or one.name in triggers else one.default,
                annotation=one.type_hint or object,
            )
            for one in blocks.inputs
            if one.name
        }
        super().__init__(cls, parameters)
        self.specs = {spec.name: spec for spec in blocks.expected_components}
        self.loads = {name for name, spec in self.specs.items() if spec.default_creation_method == "from_pretrained"}
        self.needs = {kind for kind in self.inputs if self._needs(kind)}
        self.can_be_asked_for = set(triggers) <= {"prompt", *self.inputs.values()}

    @functools.cached_property
    def modality(self) -> Modality:
        return _OUTPUTS[self.cls.outputs[0]]

    def _needs(self, kind: InputKind) -> bool:
        return self.parameters[self.inputs[kind]].default is inspect.Parameter.empty


class ModularCheckpoint:
    """Holds the workflows of a Modular checkpoint that are served, and the components that they use."""

    def __init__(self, cls: Any, index: Mapping[str, Any], listed: Collection[str]) -> None:
        with logs.muted():  # Some blocks miss packages that they would like.
            blocks = _blocks_of(cls, index)
        outputs = [name for name in _OUTPUTS if name in {one.name for one in blocks.outputs}]
        if not outputs:
            raise StartupError(f"{type(blocks).__name__} cannot be served: it makes no pictures, video or sound")
        configs = {spec.name: index[spec.name] for spec in blocks.expected_configs if spec.name in index}
        members = {"all_blocks": blocks, "configs": configs, "outputs": outputs, "__module__": cls.__module__}
        self.workflows = _served(type(cls.__name__, (_AsClassic, cls), members), blocks, listed)
        self.makes_sound = outputs[0] == "videos" and "audio" in outputs
        specs = {name: spec for workflow in self.workflows for name, spec in workflow.specs.items()}
        self.loads = [name for name in listed if name in specs]
        self.made = {
            name: spec.create()
            for name, spec in specs.items()
            if spec.default_creation_method == "from_config" and name not in listed
        }
        """The guiders and the like, which the blocks describe and no file holds."""


class _AsClassic:
    """Goes before a ModularPipeline among the bases of a class."""

    all_blocks: Any
    configs: dict[str, Any]
    outputs: list[str]

    def __init__(self: Any, encoders: Collection[str], **components: Any) -> None:
        """A block that uses no models but `encoders` is taped whole."""
        super().__init__(blocks=self.all_blocks)  # type: ignore[call-arg]
        self.register_to_config(**self.configs)
        vars(self).update(components)
        models = {name for name, component in components.items() if isinstance(component, torch.nn.Module)}
        self._blocks, self._inputs = copy.deepcopy(self.all_blocks), self.all_blocks.inputs
        for block in _all_in(self._blocks):
            if hasattr(block, "set_progress_bar_config"):
                block.set_progress_bar_config(disable=True)
            uses = models & {spec.name for spec in block.expected_components}
            if uses and uses <= set(encoders) and not block.sub_blocks:
                block.__class__ = _taped_block(block.__class__)

    def __call__(self: Any, **arguments: Any) -> SimpleNamespace:
        """Diffusers' own ends by resetting the models' caches, which other jobs still use."""
        state = library("diffusers").modular_pipelines.PipelineState()
        for one in self._inputs:
            if one.name and (value := arguments.get(one.name, one.default)) is not None:
                state.set(one.name, value, one.kwargs_type)
        self._given = dict(state.values)
        with torch.no_grad():
            _, state = copy.deepcopy(self._blocks)(self, state)
        return SimpleNamespace(**state.get(self.outputs))


def _blocks_of(cls: Any, index: Mapping[str, Any]) -> Any:
    """As in Diffusers, a bare container of blocks stands for the pipeline's default."""
    diffusers = library("diffusers")
    named = index.get("_blocks_class_name") if index.get("_class_name") == cls.__name__ else None
    for name in filter(None, (named, cls.default_blocks_name)):
        found = getattr(diffusers, str(name), None)
        if not (isinstance(found, type) and issubclass(found, diffusers.ModularPipelineBlocks)):
            raise StartupError(
                f"Diffusers {diffusers.__version__} has no blocks class {schema.show(name)}, and code that comes "
                "with a checkpoint is never run"
            )
        if getattr(found, "block_classes", None):
            return found()
    raise StartupError(
        f"{cls.__name__} has no blocks of its own, and code that comes with a checkpoint is never run. "
        "Set `pipeline` to a class that takes the same weights"
    )


def _served(cls: Any, blocks: Any, listed: Collection[str]) -> list[Workflow]:
    """Of those that need the same inputs, the first. A later one is left out if the checkpoint lacks a part of it."""
    triggers = [
        one for each in (blocks._workflow_map or {}).values() for one in (each if isinstance(each, tuple) else (each,))
    ]
    known = [Workflow(cls, blocks.get_execution_blocks(**one), one) for one in triggers] or [Workflow(cls, blocks, ())]
    main, *others = [workflow for workflow in known if workflow.can_be_asked_for] or known
    main.require_servable()
    if missing := sorted(filter(_INDISPENSABLE.fullmatch, main.loads - {*listed})):
        raise StartupError(f"{main.name} needs {', '.join(missing)}, for which the checkpoint's index gives no source")
    served = [main]
    for other in others:
        is_whole = other.loads <= {*listed, *main.loads} and not other.impossible_arguments
        if is_whole and all(other.needs != earlier.needs for earlier in served):
            served.append(other)
    return served


def _all_in(block: Any) -> Iterator[Any]:
    yield block
    for inner in block.sub_blocks.values():
        yield from _all_in(inner)


@functools.cache
def _taped_block(cls: Any) -> Any:
    """What a block adds to the state is far smaller than what its models return, which can be every layer's output."""

    def call(block: Any, pipeline: Any, state: Any) -> tuple[Any, Any]:
        def encode() -> tuple[dict[str, Any], dict[str, list[str]]]:
            _, after = cls.__call__(
                block, pipeline, type(state)(dict(state.values), copy.deepcopy(state.kwargs_mapping))
            )
            added = {name: value for name, value in after.values.items() if value is not state.get(name, ...)}
            return added, after.kwargs_mapping

        # The prompt cache goes by the signature. What an earlier block has made may depend on any argument.
        reads, given = [one.name for one in block.inputs if one.name], pipeline._given
        names = reads if all(state.get(name) is given.get(name) for name in reads) else given
        parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in dict.fromkeys(names)]
        vars(encode)["__signature__"] = inspect.Signature(parameters)

        added, groups = route("encoder", "", cls.__name__, encode)()
        state.values.update(added)
        state.kwargs_mapping = groups
        return pipeline, state

    return type(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__})
