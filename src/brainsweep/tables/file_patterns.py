"""Path templates, in which `{column}` is filled from a table's row and `*` matches any text in a file name."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from brainsweep.tables.cells import normalise_column_name
from brainsweep.tables.table import Row, Table
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_truncated_list

PLACEHOLDER_PATTERN = re.compile(r"\{([^{}:]+)(?::([^{}]*))?\}")  # the groups are the column and its format
# A wildcard may not start or end between two digits: for subject 2, `{subject}*` must not match subject 20's file.
_WILDCARD_REGEX = r"(?!(?<=\d)\d)[^/]*(?!(?<=\d)\d)"

Segments = list[str]  # the text before, between and after the wildcards of a path


def find_files(table: Table, template: str, used_by: str) -> dict[Row, str]:
    """Find the file that a path template names for each row of a table.

    Parameters
    ----------
    table
        The table whose cells fill the template.
    template
        A path with placeholders and wildcards, such as "raw/{SITE}/{ID:0>7}*.nii.gz".
    used_by
        The setting that holds the template, for error messages.

    Returns
    -------
    dict
        The path of each row that has a matching file, in the order of the table.

    Raises
    ------
    UserError
        If the template names a column that the table lacks, or if several files match for one row.
    """
    for column, _ in PLACEHOLDER_PATTERN.findall(template):
        table.resolve_column(column, used_by)
    expanded_template = os.path.expanduser(template.replace("\\", "/"))  # noqa: PTH111 (a template is not a path yet)
    if "*" not in expanded_template:
        paths = {row: fill_template(expanded_template, row) for row in table.rows}
        return {row: path for row, path in paths.items() if os.path.lexists(path)}

    template_segments = expanded_template.split("*")
    segments_by_glob: dict[str, dict[Row, Segments]] = {}
    for row in table.rows:
        row_segments = [fill_template(segment, row) for segment in template_segments]
        segments_by_glob.setdefault(_build_shared_glob(template_segments, row), {})[row] = row_segments

    paths = {}
    for glob_pattern, segments_by_row in segments_by_glob.items():
        candidate_paths = glob.glob(glob_pattern)  # noqa: PTH207 (Path.glob takes no absolute pattern)
        for row, matching_paths in _match_paths_to_rows(candidate_paths, segments_by_row):
            if len(matching_paths) > 1:
                examples = format_truncated_list(sorted(matching_paths), 3)
                raise UserError(f"{row} has several files under {used_by}: {examples}. Narrow the path.")
            if matching_paths:
                paths[row] = matching_paths[0]
    return {row: paths[row] for row in table.rows if row in paths}


def fill_template(template: str, row: Row, transform: Callable[[str], str] = str) -> str:
    """Replace the placeholders of a template with the cells of a row.

    Parameters
    ----------
    template
        Text with placeholders such as `{ID}` or `{ID:0>7}`. Column names are not case-sensitive.
    row
        The row that supplies the cells. An absent column gives an empty string, and backslashes become slashes.
    transform
        A function to apply to each formatted cell.

    Returns
    -------
    str
        The filled template.

    Raises
    ------
    UserError
        If a placeholder's format is not valid for text.
    """

    def format_placeholder(match: re.Match[str]) -> str:
        column, format_spec = match.groups()
        cell = row.cells.get(normalise_column_name(column), "").replace("\\", "/")
        return transform(format(cell, format_spec or ""))

    try:
        return PLACEHOLDER_PATTERN.sub(format_placeholder, template)
    except ValueError as error:
        raise UserError(f"The path {template} cannot be filled ({error}). Cells are text: pad as {{ID:0>7}}.") from None


def _build_shared_glob(template_segments: Segments, row: Row) -> str:
    """Build a glob that matches the file of `row` and those of similar rows, so that a directory is listed only once.

    The directory before the first wildcard is kept, and every later value from the row is replaced by a wildcard.
    """
    directory, slash, name_prefix = fill_template(template_segments[0], row).rpartition("/")
    first_segment = glob.escape(directory + slash) + _replace_with_wildcards(name_prefix)
    later_segments = [
        fill_template(glob.escape(segment), row, _replace_with_wildcards) for segment in template_segments[1:]
    ]
    return "*".join([first_segment, *later_segments])


def _replace_with_wildcards(path_fragment: str) -> str:
    """Replace each path component with `*`, except an empty or a hidden one, which `*` would not match."""
    components = path_fragment.split("/")
    return "/".join(glob.escape(name) if name[:1] in ("", ".") else "*" for name in components)


def _match_paths_to_rows(paths: list[str], segments_by_row: Mapping[Row, Segments]) -> Iterator[tuple[Row, list[str]]]:
    """Yield each row with the `paths` that match its filled template, given as the segments between the wildcards.

    To keep the time linear, a row is compared only with the paths that contain its key segment, which is the segment
    that has the most distinct values among the rows.
    """
    segments_by_position = zip(*segments_by_row.values(), strict=True)
    key_segments = max(segments_by_position, key=lambda segments: len(set(segments)))
    paths_by_key_segment = _index_paths_by_substring(paths, key_segments)
    for (row, segments), key_segment in zip(segments_by_row.items(), key_segments, strict=True):
        row_pattern = re.compile(_WILDCARD_REGEX.join(map(re.escape, segments)))
        yield row, [path for path in paths_by_key_segment[key_segment] if row_pattern.fullmatch(path)]


def _index_paths_by_substring(paths: list[str], substrings: Iterable[str]) -> dict[str, set[str]]:
    """Return the `paths` that contain each of the `substrings`, with one pass over the paths per distinct length."""
    index: dict[str, set[str]] = {substring: set() for substring in substrings}
    for length in set(map(len, index)):
        for path in paths:
            windows = {path[start : start + length] for start in range(len(path) - length + 1)}
            for substring in index.keys() & windows:
                index[substring].add(path)
    return index
