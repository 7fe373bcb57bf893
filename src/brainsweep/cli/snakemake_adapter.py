"""The calls into Snakemake that its documented interface does not cover. It is imported only when a command runs."""

from types import ModuleType


def call_snakemake(arguments: list[str]) -> None:
    """Run Snakemake's command line in this process. Return if it succeeds, and raise SystemExit if it fails."""
    from snakemake.cli import main

    try:
        main(arguments)
    except SystemExit as exit_request:
        if exit_request.code:
            raise


def register_logger_plugin(name: str, module: ModuleType) -> None:
    """Make the `LogHandler` of `module` available as `--logger NAME`, in this process only.

    An installed plugin would also appear in the Snakemake of the user's other workflows.
    """
    from snakemake_interface_logger_plugins.registry import LoggerPluginRegistry

    LoggerPluginRegistry().register_plugin(f"snakemake_logger_plugin_{name}", module)
