"""Runs the command line as `python -m stagepipe`."""

from stagepipe.cli import main

main()
