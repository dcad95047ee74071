"""Runs every pipeline class that suits one of the tests' tiny checkpoints, and prints the table in docs/pipelines.md.

Each class makes one job in stock Diffusers. The replay stages then make the same job, split in three, and once more
from a checkpoint. A class that stock cannot run on these checkpoints is left out.
"""

import inspect
import json
import sys
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
import diffusers
import numpy as np

from stagepipe import logs
from stagepipe.stages.replay.signature import CallSignature
from tests.support import zoo
from tests.support.stock import Ours

JOB = {"prompt": "a red fox", "seed": 1}
_INPUT_NOUNS = {"image": "image", "images": "images", "mask": "mask", "last_frame": "last frame", "video": "video"}


def classes_for(path: Path) -> Iterator[CallSignature]:
    """Those of the checkpoint's own package, and its forms with perturbed attention, that need no other parts."""
    index = json.loads((path / "model_index.json").read_text())
    own = getattr(diffusers, index["_class_name"])
    package = own.__module__.rpartition(".")[0]
    for module in (package, "diffusers.pipelines.pag"):
        __import__(module)
        for name in sorted(getattr(sys.modules[module], "__all__", dir(sys.modules[module]))):
            is_kin = module == package or name.split("PAG")[0] == own.__name__.removesuffix("Pipeline")
            cls = getattr(diffusers, name, None) if name.endswith("Pipeline") and is_kin else None
            if cls and issubclass(cls, diffusers.DiffusionPipeline):
                parts = list(inspect.signature(cls.__init__).parameters.values())[1:]
                if all(part.name in index or part.default is not part.empty for part in parts):
                    yield CallSignature(cls)


def case_for(base: zoo.Entry, signature: CallSignature) -> zoo.Entry:
    needs = signature.mode(None, None).needs
    fields = {key: value for key, value in base.fields.items() if key in signature.fields or key == "size"}
    fields |= {"strength": 0.8, "num_inference_steps": 5} if "strength" in signature.fields else {}
    fields |= {"num_frames": base.fields["num_frames"]} if "video" in needs else {}
    extra = {key: value for key, value in base.extra.items() if key in signature.parameters}
    inputs = {kind: signature.inputs[kind] for kind in needs}
    return replace(base, pipeline=signature.name, fields=fields, extra=extra, inputs=inputs, serve_as=signature.name)


def row_for(path: Path, name: str, folder: Path) -> str | None:
    entry = zoo.ZOO[name]
    try:
        expected = zoo.stock(path, name, **JOB)
    except Exception:  # noqa: BLE001 - the tiny checkpoint does not suit the class
        return None
    inputs = ", ".join(_INPUT_NOUNS[kind] for kind in entry.inputs) or "none"
    try:
        ours = Ours(path, "diffusers", **zoo.overrides_for(name))
        run = zoo.run(ours, JOB | entry.fields | zoo.files_for(name, folder), slice(-1, None))
        is_equal = run.resumed and all(np.array_equal(made, expected) for made in (run.made, *run.resumed))
        outcome = f"{'short' if run.has_short_tape else 'whole'} | {'equal' if is_equal else 'DIFFERENT'}"
    except Exception as error:  # noqa: BLE001 - it goes in the table
        traceback.print_exc()
        outcome = f" | {type(error).__name__}: {error}"
    return f"| `{entry.pipeline}` | {inputs} | {outcome} |"


@click.command(help=__doc__)
@click.argument("checkpoints", nargs=-1)
def main(checkpoints: tuple[str, ...]) -> None:
    rows: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as temporary, logs.muted():
        folder, names = Path(temporary), checkpoints or tuple(zoo.ZOO)
        paths = {name: zoo.tiny(folder, name) for name in names}
        cases = [(name, zoo.ZOO[name]) for name in names]
        cases += [(name, case_for(zoo.ZOO[name], one)) for name in names for one in classes_for(paths[name])]
        for name, case in cases:
            zoo.ZOO["case"] = case
            if case.pipeline not in rows and (row := row_for(paths[name], "case", folder)):
                rows[case.pipeline] = row
                click.echo(row, err=True)
    click.echo("| Class | Inputs tried | Tape | Against stock |\n|---|---|---|---|")
    click.echo("\n".join(row for _, row in sorted(rows.items())))


if __name__ == "__main__":
    main()
