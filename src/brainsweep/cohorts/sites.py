"""Find the columns that a task treats as sites, and decide which labels mean the same site in two cohorts.

Datasets number their sites alike. Equal labels in two cohorts therefore mean different sites, unless
`shares_sites_with` links the cohorts.
"""

from collections.abc import Iterable
from itertools import product

from brainsweep.cohorts.cleaning import collect_labels
from brainsweep.cohorts.column_types import is_site_column, list_cohort_tasks
from brainsweep.cohorts.listing import CohortListing
from brainsweep.cohorts.subjects import ORIGIN_CELL
from brainsweep.config.study import Study
from brainsweep.config.tasks import TaskSettings
from brainsweep.tables.cells import normalise_column_name, normalise_label
from brainsweep.tables.table import Row, Table

MIN_SUBJECTS_PER_SITE = 3  # on average; a column with more categories, such as `hospital_number`, identifies subjects


def find_site_columns(study: Study, task: TaskSettings, listing: CohortListing) -> list[str]:
    """Find the columns of one cohort that a task treats as sites.

    Parameters
    ----------
    study
        The study.
    task
        The task's settings.
    listing
        The listing of the task's training cohort, or of one of its external cohorts.

    Returns
    -------
    list of str
        The task's `harmonise` column, and then the other categorical columns that are named as sites. A column with
        almost one category per subject is omitted, unless the task or `split_by` names it.
    """
    used_names = [task.harmonise, *task.confounds, *task.adjust]
    used_names += [listing.settings.split_by, study.cohorts[task.cohort].split_by]
    used_columns = {normalise_column_name(name) for name in used_names if name}
    columns = [normalise_column_name(task.harmonise)] if task.harmonise else []
    columns += sorted(filter(is_site_column, listing.column_types))
    return [
        column
        for column in dict.fromkeys(columns)
        if listing.column_types.get(column) == "categorical"
        and not task.is_label_column(column)
        and (column in used_columns or not _is_subject_identifier(listing.table, column))
    ]


def find_cohort_site_columns(study: Study, cohort_name: str, listing: CohortListing) -> set[str]:
    """Return the columns of a cohort that any of its tasks treats as sites."""
    tasks = list_cohort_tasks(study, cohort_name)
    return {column for task in tasks for column in find_site_columns(study, task, listing)}


def has_shared_sites(study: Study, first_cohort: str, second_cohort: str) -> bool:
    """Return whether `shares_sites_with` links two cohorts, or members of their pools, in either direction."""
    first_names = [first_cohort, *study.cohorts[first_cohort].pool]
    second_names = [second_cohort, *study.cohorts[second_cohort].pool]
    return any(_are_linked(study, first, second) for first, second in product(first_names, second_names))


def read_site_labels(study: Study, cohort_name: str, table: Table, column: str) -> dict[Row, str]:
    """Read each row's site. In a pool, a label that unrelated members both use becomes `{member}/{label}`.

    Parameters
    ----------
    study
        The study.
    cohort_name
        The cohort that `table` belongs to.
    table
        The cohort's table.
    column
        The normalised name of a site column.

    Returns
    -------
    dict
        The site of each row that has one.
    """
    cells = table.get_values(column)
    if not study.cohorts[cohort_name].pool or column == "source":
        return cells
    namespaces = _assign_site_namespaces(study, cohort_name, cells)
    namespaces_by_label: dict[str, set[str]] = {}
    for row, cell in cells.items():
        namespaces_by_label.setdefault(normalise_label(cell), set()).add(namespaces[row.cells["source"]])
    sites = {}
    for row, cell in cells.items():
        label = normalise_label(cell)
        is_ambiguous = len(namespaces_by_label[label]) > 1
        sites[row] = f"{namespaces[row.cells['source']]}/{label}" if is_ambiguous else cell
    return sites


def read_external_site_labels(
    study: Study, training_name: str, training_table: Table, external_name: str, external_table: Table, column: str
) -> dict[Row, str]:
    """Read each external row's site, under the training cohort's label where `shares_sites_with` links the two.

    Parameters
    ----------
    study
        The study.
    training_name, training_table
        The name and table of the training cohort.
    external_name, external_table
        The name and table of the external cohort.
    column
        The normalised name of a site column.

    Returns
    -------
    dict
        The site of each external row that has one. A site that is not shared, but whose label a training site has
        too, becomes `{external_name}/{label}`.
    """
    training_cells = training_table.get_values(column)
    training_sites = read_site_labels(study, training_name, training_table, column)
    training_labels = set(map(normalise_label, training_sites.values()))
    sites_by_spelling: dict[str, set[tuple[str, str]]] = {}  # holds pairs of a cohort or member and a training site
    for row, site in training_sites.items():
        for spelling, name in product([training_cells[row], site], _get_cohort_names(study, training_name, row)):
            sites_by_spelling.setdefault(normalise_label(spelling), set()).add((name, normalise_label(site)))

    external_sites = {}
    for row, cell in external_table.get_values(column).items():
        label = normalise_label(cell)
        external_names = _get_cohort_names(study, external_name, row)
        shared_sites = {
            site
            for name, site in sites_by_spelling.get(label, [])
            if any(_are_linked(study, name, other_name) for other_name in external_names)
        }
        if len(shared_sites) == 1:
            external_sites[row] = shared_sites.pop()
        elif label in training_labels:
            external_sites[row] = f"{external_name}/{label}"
        else:
            external_sites[row] = cell
    return external_sites


def _assign_site_namespaces(study: Study, pool_name: str, rows: Iterable[Row]) -> dict[str, str]:
    """Map each member of a pool to the alphabetically first member that has the same sites.

    Members have the same sites if they are read from one file or linked by `shares_sites_with`, directly or through
    other members.
    """
    origins = {row.cells["source"]: row.cells[ORIGIN_CELL] for row in rows}
    members = [member for member in study.cohorts[pool_name].pool if member in origins]
    namespaces = {member: member for member in members}
    for first, second in product(members, repeat=2):
        if origins[first] == origins[second] or has_shared_sites(study, first, second):
            merged_namespaces = {namespaces[first], namespaces[second]}
            merged_members = [member for member in members if namespaces[member] in merged_namespaces]
            namespaces |= dict.fromkeys(merged_members, min(merged_namespaces))
    return namespaces


def _get_cohort_names(study: Study, cohort_name: str, row: Row) -> list[str]:
    """Return the cohort's name and, in a pool, that of the row's member."""
    member = row.cells.get("source", "")
    return [cohort_name, member] if member in study.cohorts[cohort_name].pool else [cohort_name]


def _are_linked(study: Study, first_cohort: str, second_cohort: str) -> bool:
    """Return whether either cohort lists the other under `shares_sites_with`."""
    return (
        second_cohort in study.cohorts[first_cohort].shares_sites_with
        or first_cohort in study.cohorts[second_cohort].shares_sites_with
    )


def _is_subject_identifier(table: Table, column: str) -> bool:
    """Return whether a column has too few subjects per category to be a site."""
    subject_count = len({row.cells["subject"] for row in table.get_values(column)})
    return len(collect_labels(table, column)) * MIN_SUBJECTS_PER_SITE > subject_count
