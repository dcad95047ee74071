"""Prints the ledger's two tables, as docs/performance.md has them. It needs neither weights nor a GPU."""

import click

from scripts.fit_table import PRESETS
from scripts.ledger.tables import COUNTS_HEAD, TIMES_HEAD, rows_of

_DISTINCT = [preset for preset in PRESETS if preset != "wan22_t2v_experts"]


@click.command(help=__doc__)
@click.argument("presets", nargs=-1, type=click.Choice(_DISTINCT))
def main(presets: tuple[str, ...]) -> None:
    click.echo(f"Counted. Each cell is stock's, then ours.\n\n{COUNTS_HEAD}")
    times = []
    for preset in presets or _DISTINCT:
        counts, time = rows_of(preset)
        click.echo("\n".join(counts))
        times.append(time)
    click.echo(
        "\n".join([f"\nPredicted, not measured. Each cell is stock's seconds, then ours.\n\n{TIMES_HEAD}", *times])
    )


if __name__ == "__main__":
    main()
