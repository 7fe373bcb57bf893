"""The commands and options of `brainsweep`. Results go to standard output, and progress to standard error.

The docstring of a command is its help text. Each command imports its implementation when it runs, so that `--help` is
fast, and so that the thread count is set before any numerical library loads.
"""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal, override

import typer
from typer.core import TyperCommand

from brainsweep.utils.errors import exit_on_user_error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

StudyArgument = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's YAML file.")]
ModelArgument = Annotated[
    Path, typer.Argument(help="A model's directory, such as results/models/age/ensemble/P7/linear.")
]
ThreadsOption = Annotated[int | None, typer.Option(min=1, help="By default, one a core.")]
SeriesOption = Annotated[
    list[str] | None, typer.Option(help="The number or description of a DICOM series: one for each modality.")
]
TrustCodeOption = Annotated[
    bool, typer.Option("--trust-code", help="Let a model with an external adapter call the function that it names.")
]

# The preprocessing settings.
EngineOption = Annotated[str | None, typer.Option(help="torch (the default) or itk.")]
SizeOption = Annotated[int | None, typer.Option(help="The cube's side in voxels; 192 by default.")]
SpacingOption = Annotated[float | None, typer.Option(help="A voxel's side in mm; 1 by default.")]
TemplateOption = Annotated[Path | None, typer.Option(help="A brain without skull; symmetric MNI152 2009a by default.")]
HeadOption = Annotated[str | None, typer.Option(help="The head's mask: whole-brain (the default) or otsu.")]
BrainOption = Annotated[str | None, typer.Option(help="The brain's mask: quick (the default) or deepbet.")]


class _BidsAppCommand(TyperCommand):
    """A command whose repeatable options take several values after one name, as in `--participant-label 01 02`.

    This applies only after the analysis level, so that an option before it does not take the positional arguments.
    """

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Repeat the name of a repeatable option before each of its further values, and parse the result."""
        repeatable_names = {name for parameter in self.params if parameter.multiple for name in parameter.opts}
        first_index = args.index("participant") if "participant" in args else len(args)
        expanded_arguments = args[:first_index]
        option_name = None
        for argument in args[first_index:]:
            if argument.startswith("-"):
                option_name = argument.partition("=")[0]
            elif option_name in repeatable_names and expanded_arguments[-1] != option_name:
                expanded_arguments.append(option_name)
            expanded_arguments.append(argument)
        return super().parse_args(ctx, expanded_arguments)


def _print_version_and_exit(is_requested: bool) -> None:
    """Handle the option `--version`."""
    if is_requested:
        from importlib.metadata import version

        print(f"brainsweep {version('brainsweep')}")
        raise typer.Exit


def _configure_process(thread_count: int | None) -> None:
    """Apply the option `--threads`. Call this before importing a command's implementation."""
    from brainsweep.utils import hardware

    hardware.configure_process(thread_count)


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version_and_exit, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    """Which preprocessing and which representation of brain MRI predict your labels best."""


@app.command()
def init(
    source: Annotated[Path, typer.Argument(help="A BIDS directory, or a table with a row per scan.")],
    out: Annotated[Path, typer.Option(help="The study to write.")] = Path("study.yaml"),
    sheet: Annotated[str | None, typer.Option(help="The sheet, in a workbook that has several.")] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Also copy the cluster profile here, to edit.")] = False,
) -> None:
    """Write a study, with proposed tasks and confounds."""
    with exit_on_user_error():
        from brainsweep.cli.init import create_study_file

        create_study_file(source, out, sheet=sheet, copy_slurm_profile=slurm)


@app.command()
def check(study: StudyArgument) -> None:
    """Say what a study will run, and list its problems. Exits 0 only if it can run."""
    with exit_on_user_error():
        from brainsweep.cli.check import check_study

        check_study(study)


@app.command(context_settings={"allow_extra_args": True, "allow_interspersed_args": False})
def run(context: typer.Context, study: StudyArgument) -> None:
    """Run a study into results/. --verbose shows Snakemake's own output.

    Further arguments go to Snakemake, such as --cores 8, -n or --profile slurm.
    """
    with exit_on_user_error():
        from brainsweep.cli.run import run_study

        run_study(study, context.args)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def doctor(context: typer.Context) -> None:
    """Say what this machine has, and test each device path against the CPU. --profile slurm does so on a GPU node."""
    with exit_on_user_error():
        from brainsweep.cli.doctor import diagnose_cluster_node, diagnose_this_machine

        if context.args:
            diagnose_cluster_node(context.args)
        else:
            diagnose_this_machine()


@app.command()
def predict(
    model: ModelArgument,
    scans: Annotated[
        list[Path] | None,
        typer.Argument(metavar="SCAN...", help="Raw scans, each visit's modalities in turn; or one BIDS directory."),
    ] = None,
    table: Annotated[
        Path | None, typer.Option(help="In place of scans: `image`, and any columns that it needs.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The directory for a segmentation's masks.")] = None,
    report: Annotated[
        Path | None, typer.Option(help="The directory for index.html, a page with a section for each scan.")
    ] = None,
    series: SeriesOption = None,
    trust_code: TrustCodeOption = False,
    threads: ThreadsOption = None,
) -> None:
    """Predict for new scans, as a TSV. A scan that fails does not stop the others."""
    print(f"Opening {model} …", file=sys.stderr, flush=True)
    _configure_process(threads)
    with exit_on_user_error():
        from brainsweep.cli.predict import print_predictions

        print_predictions(
            model,
            scans or [],
            table_path=table,
            output_directory=out,
            report_directory=report,
            series=series or [],
            trust_code=trust_code,
        )


@app.command()
def adapt(
    model: ModelArgument,
    table: Annotated[Path, typer.Option(help="About ten local people: `subject`, `image` and the model's target.")],
    out: Annotated[Path, typer.Option(help="The new model's directory.")],
    series: SeriesOption = None,
    trust_code: TrustCodeOption = False,
    threads: ThreadsOption = None,
) -> None:
    """Copy a model, with its offset, or its threshold and calibration, set for your scanner."""
    _configure_process(threads)
    with exit_on_user_error():
        from brainsweep.inference.adaptation import adapt_model

        summary = adapt_model(model, table, out, trust_code=trust_code, series=series or [])
        print(summary, file=sys.stderr)
        print(out)


@app.command()
def preprocess(
    scans: Annotated[list[Path], typer.Argument(metavar="SCAN...", help="Image files, or DICOM directories.")],
    out: Annotated[Path, typer.Option(help="The directory for <stem>_<level>.nii.gz and .json.")],
    level: Annotated[list[str] | None, typer.Option(help="P0 to P7 (the default), or all. May be repeated.")] = None,
    mask: Annotated[
        list[Path] | None, typer.Option(help="A mask or label map to carry along: one for each scan, in their order.")
    ] = None,
    same_visit: Annotated[
        bool, typer.Option("--same-visit", help="The scans are one visit's: align the others through the first.")
    ] = False,
    series: Annotated[str, typer.Option(help="The number or description of the series, in DICOM directories.")] = "",
    engine: EngineOption = None,
    size: SizeOption = None,
    spacing: SpacingOption = None,
    template: TemplateOption = None,
    head: HeadOption = None,
    brain: BrainOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Preprocess scans as a study would, and print the volumes' paths. A scan that fails does not stop the others."""
    _configure_process(threads)
    with exit_on_user_error():
        from brainsweep.preprocess.standalone import PreprocessingRequest

        options = {
            "engine": engine,
            "size": size,
            "spacing": spacing,
            "template": template,
            "head": head,
            "brain": brain,
        }
        request = PreprocessingRequest.from_arguments(scans, mask or [], level or ["P7"], out, options)
        request.run(same_visit=same_visit, series=series)


@app.command(cls=_BidsAppCommand)
def bids(
    bids_directory: Annotated[Path, typer.Argument(metavar="BIDS_DIRECTORY", help="The raw BIDS dataset.")],
    output_directory: Annotated[
        Path, typer.Argument(metavar="OUTPUT_DIRECTORY", help="Such as BIDS_DIRECTORY/derivatives/brainsweep.")
    ],
    analysis_level: Annotated[Literal["participant"], typer.Argument(help="The only analysis level.")],
    participant_label: Annotated[
        list[str] | None,
        typer.Option("--participant-label", "--participant_label", help="One or more, such as 01 02. By default, all."),
    ] = None,
    session_label: Annotated[
        list[str] | None, typer.Option("--session-label", "--session_label", help="One or more. By default, all.")
    ] = None,
    modality: Annotated[
        list[str] | None, typer.Option(help="One or more, such as T1w FLAIR, or all. By default, T1w.")
    ] = None,
    level: Annotated[list[str] | None, typer.Option(help="One or more of P0 to P7 (the default), or all.")] = None,
    engine: EngineOption = None,
    size: SizeOption = None,
    spacing: SpacingOption = None,
    template: TemplateOption = None,
    head: HeadOption = None,
    brain: BrainOption = None,
    threads: Annotated[
        int | None,
        typer.Option("--threads", "--n-cpus", "--n_cpus", "--nprocs", min=1, help="By default, one a core."),
    ] = None,
    skip_bids_validator: Annotated[
        bool,
        typer.Option(
            "--skip-bids-validator",
            "--skip_bids_validator",
            help="Accepted as by other BIDS Apps. The validator is never run on the input.",
        ),
    ] = False,
) -> None:
    """Preprocess a BIDS dataset into BIDS derivatives, as a BIDS App. A scan that fails does not stop the others."""
    _configure_process(threads)
    with exit_on_user_error():
        from brainsweep.cli.bids import write_derivatives

        options = {
            "engine": engine,
            "size": size,
            "spacing": spacing,
            "template": template,
            "head": head,
            "brain": brain,
        }
        write_derivatives(
            bids_directory,
            output_directory,
            participant_labels=participant_label or [],
            session_labels=session_label or [],
            modalities=modality or [],
            levels=level or ["P7"],
            options=options,
        )


@app.command()
def regions(
    scans: Annotated[list[Path], typer.Argument(metavar="SCAN...", help="T1 image files, or DICOM directories.")],
    out: Annotated[Path, typer.Option(help="The directory for regions.tsv and each <stem>_dseg.nii.gz.")],
    series: Annotated[str, typer.Option(help="The number or description of the series, in DICOM directories.")] = "",
    threads: ThreadsOption = None,
) -> None:
    """Segment T1 scans into FreeSurfer's regions, and measure their volumes in ml."""
    _configure_process(threads)
    with exit_on_user_error():
        from brainsweep.cli.regions import measure_regions

        measure_regions(scans, out, series=series)
