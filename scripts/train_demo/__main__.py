"""Trains the demo model from random weights into the WanPipeline folder OUT, and prints its pass rate.

If it is interrupted, the same command goes on where it stopped. A finished model is only judged again.
"""

from pathlib import Path

import click
import torch

from scripts.train_demo.judging import mistakes
from scripts.train_demo.scenes import SUBJECTS
from scripts.train_demo.training import STATE_FILE, OtherRunError, Training


@click.command(help=__doc__)
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--scale",
    type=click.FloatRange(0, 10, min_open=True),
    default=1.0,
    help="Multiplies every phase's steps and the number of clips. 1 is the full recipe.",
)
@click.option("--seed", type=click.IntRange(0, 2**63), default=0)
@click.option("--threads", type=click.IntRange(1), help="By default, one for each core.")
def main(out: Path, scale: float, seed: int, threads: int | None) -> None:
    if threads:
        torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # Tiny gradients otherwise slow a CPU down many times.
    if (out / "stagepipe.json").exists() and not (out / STATE_FILE).exists():
        click.echo(f"{out} holds a finished model, so nothing is trained")
    else:
        try:
            training = Training(out, scale, seed)
        except OtherRunError as error:
            raise click.ClickException(str(error)) from None
        training.run()
        training.log(f"wrote {out}")
    wrong = list(mistakes(out))
    for line in wrong:
        click.echo(line)
    click.echo(f"colour, shape and direction are right for {len(SUBJECTS) - len(wrong)} of {len(SUBJECTS)} prompts")


if __name__ == "__main__":
    main()
