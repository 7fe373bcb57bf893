"""Detecting stored outputs that Snakemake would wrongly take to be current.

Snakemake compares each job's key with its own record in .snakemake/, and checks that the output files exist. That
misses three cases, and this module turns each into something that Snakemake does see:

- An output was truncated after its job ended. Each job records the sizes of its files. A mismatch yields a *repair
  token*, which changes that job's key.
- The records in .snakemake/ belong to other results, because one of the two directories was deleted or restored. The
  *cache generation* file is then rewritten. It is an input of every job, so each job checks its cache keys again.
- A model or report file was written for an earlier study, and this run may fail before it replaces the file. The
  *published keys* record which job key each such file was written for. `outdated_outputs` withdraws those that differ.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from uuid import uuid4

from brainsweep.utils import paths
from brainsweep.utils.errors import CorruptFileError
from brainsweep.utils.files import get_file_size, read_json, write_json, write_text
from brainsweep.utils.hashing import compute_digest

GENERATION_PATH = Path(".snakemake/brainsweep/epoch")
REPAIR_TOKENS_PATH = GENERATION_PATH.with_name("repairs.json")
RUN_ID_PATHS = (GENERATION_PATH.with_name("last-run"), paths.LAST_RUN_PATH)  # in .snakemake/, and in results/


def record_output_sizes(job_name: str, output_paths: Iterable[Path]) -> None:
    """Store the size of every file that a job has written.

    Parameters
    ----------
    job_name
        Any text that identifies the job. The record of an earlier run of that job is replaced.
    output_paths
        The job's declared outputs. For one that marks a directory as complete, the directory's files are included.
    """
    sizes = {}
    for output_path in output_paths:
        sizes[str(output_path)] = get_file_size(output_path)
        directory = paths.get_completed_directory(output_path)
        if directory:
            sizes |= {str(path): get_file_size(path) for path in directory.rglob("[!.]*") if path.is_file()}
    write_json(paths.RECEIPTS_DIRECTORY / f"{compute_digest(job_name)}.json", sizes)


def read_repair_tokens() -> dict[str, int]:
    """Read the repair token of each file of every job that ever left a truncated or missing file."""
    return _read_json_or_empty(REPAIR_TOKENS_PATH)


def update_repair_tokens() -> dict[str, int]:
    """Compare the stored files with their recorded sizes, and store a new repair token where they differ.

    Returns
    -------
    dict
        The repair token by file path, with those of earlier runs. A token is the modification time of the job's size
        record, so it stays the same until that job has run again and a file is damaged again.
    """
    previous_tokens = read_repair_tokens()
    tokens = dict(previous_tokens)
    for record_path in paths.RECEIPTS_DIRECTORY.glob("[!.]*.json"):
        recorded_sizes: dict[str, int | None] = _read_json_or_empty(record_path)
        if any(get_file_size(Path(path)) != size for path, size in recorded_sizes.items()):
            tokens |= dict.fromkeys(recorded_sizes, record_path.stat().st_mtime_ns)
    if tokens != previous_tokens:
        write_json(REPAIR_TOKENS_PATH, tokens)
    return tokens


def record_run_id() -> None:
    """Write one new random ID into both .snakemake/ and results/, to show that they belong together."""
    run_id = uuid4().hex
    for path in RUN_ID_PATHS:
        write_text(path, run_id)


def renew_generation_if_needed() -> None:
    """Rewrite the cache generation file, unless .snakemake/ and results/ come from the same run.

    It is also rewritten if it is missing, or if the published keys of an earlier run are. Snakemake then reruns every
    job, and each reuses the stored files that are current.
    """
    run_ids = {path.read_text() if path.exists() else None for path in RUN_ID_PATHS}
    has_run_before = run_ids != {None}
    are_published_keys_lost = has_run_before and not read_published_keys()
    if len(run_ids) > 1 or are_published_keys_lost or not GENERATION_PATH.exists():
        write_text(GENERATION_PATH, uuid4().hex)


def read_published_keys() -> dict[str, str]:
    """Read the job key that each model, map and report file was last planned with, by the file's path."""
    return _read_json_or_empty(paths.PUBLISHED_PATH)


def write_published_keys(keys_by_path: Mapping[str, str]) -> None:
    """Store the job key of each model, map and report file of the current plan."""
    write_json(paths.PUBLISHED_PATH, keys_by_path)


def _read_json_or_empty[T](path: Path) -> dict[str, T]:
    """Read a JSON object, or return an empty one if the file is missing or corrupt."""
    try:
        return read_json(path)
    except (FileNotFoundError, CorruptFileError):
        return {}
