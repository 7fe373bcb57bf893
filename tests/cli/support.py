"""A helper for the tests of the commands."""

from typer.testing import CliRunner

from brainsweep.cli.app import app


def invoke_command(*arguments):
    """Run `brainsweep` in this process, and return the result with its exit code and output."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments])
