"""`brainsweep predict`: apply a saved model to new scans, and print each prediction as soon as it is ready."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from brainsweep.inference.card import read_card
from brainsweep.inference.model import Model
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import format_tsv_line, write_text

if TYPE_CHECKING:
    from brainsweep.report.prediction_page import PredictionPage

PAGE_FILE_NAME = "index.html"


def print_predictions(
    model_directory: Path,
    scan_paths: Sequence[Path],
    *,
    table_path: Path | None,
    output_directory: Path | None,
    report_directory: Path | None,
    series: Sequence[str],
    trust_code: bool,
) -> None:
    """Print a TSV with one row per visit to standard output, and the progress to standard error.

    Parameters
    ----------
    model_directory
        The directory of a saved model.
    scan_paths
        The raw scans, with the modalities of each visit in turn; or one BIDS directory. Empty if `table_path` is given.
    table_path
        A table with the column `image` and any other columns that the model needs.
    output_directory
        The directory for the masks that a segmentation model predicts.
    report_directory
        The directory for a page with a section for each visit. If None, no page is written.
    series
        The number or description of the DICOM series to read, for each modality.
    trust_code
        Whether a model with an external adapter may call the function that it names.

    Raises
    ------
    UserError
        After all rows have been printed and the page has been written, if any visit failed.
    """
    model = Model(model_directory, trust_code=trust_code)
    rows = model.stream(scan_paths, table=table_path, out=output_directory, series=series)
    page = _start_page(report_directory / PAGE_FILE_NAME, model_directory, model) if report_directory else None
    print(format_tsv_line(rows.columns), end="", flush=True)
    failure_count = 0
    first_reason = ""
    outcomes = tqdm(rows.outcomes, total=len(rows), unit="visit", leave=False, disable=None)
    for completed_count, outcome in enumerate(outcomes, 1):
        name = outcome.visit.name or " ".join(outcome.visit.identifiers.values())
        with tqdm.external_write_mode():
            print(format_tsv_line(rows.format_row(outcome).values()), end="", flush=True)
            print(f"{completed_count}/{len(rows)} {name}: {outcome.status}", file=sys.stderr, flush=True)
        if page:
            page.add_visit(outcome)
        if outcome.prediction is None:
            failure_count += 1
            first_reason = first_reason or f"{name}: {'; '.join(outcome.reasons)}"

    if page and report_directory:
        write_text(report_directory / PAGE_FILE_NAME, page.render())
        print(f"Wrote {report_directory / PAGE_FILE_NAME}", file=sys.stderr)
    if failure_count:
        raise UserError(
            f"{failure_count} of the scans failed. The column `reason` says why. The first is\n  {first_reason}"
        )


def _start_page(page_path: Path, model_directory: Path, model: Model) -> "PredictionPage":
    """Create an empty page, and delete any earlier page of predictions at `page_path`.

    Raise UserError if `page_path` holds any other file, such as a study's report, or its directory is a file.
    """
    # A deferred import: the plotting libraries take seconds to load, and are needed for nothing else.
    from brainsweep.report.prediction_page import GENERATOR_NAME, PredictionPage

    if page_path.parent.is_file():
        raise UserError(f"--report must be a directory, and {page_path.parent} is a file.")
    if page_path.exists():
        if not page_path.is_file() or f'content="{GENERATOR_NAME}"'.encode() not in page_path.read_bytes():
            raise UserError(f"{page_path} exists, and is not a page of predictions. Name another --report directory.")
        page_path.unlink()  # or, if this run is interrupted, an earlier run's page would seem to be its own
    page_path.parent.mkdir(parents=True, exist_ok=True)
    return PredictionPage(str(model_directory), model.description, read_card(model_directory))
