"""The entry point of `python -m brainsweep`."""

from brainsweep.cli.app import app

app(prog_name="brainsweep")
