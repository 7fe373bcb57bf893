"""Write a model's card: what it predicts, from what, whom it was fitted on, its scores and its limits.

A card travels with its model, so it holds only aggregates. It also names nothing that `adapt` changes, such as the
width of an interval.
"""

from collections.abc import Iterator, Sequence

from brainsweep.analysis.inputs import FEW_SHOT_PROBE, SavedModelInputs
from brainsweep.analysis.participants import MISSING_LABEL
from brainsweep.cohorts.column_types import is_site_column
from brainsweep.cohorts.variables import is_age_column
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.config.levels import describe_steps
from brainsweep.config.study import Study
from brainsweep.config.tasks import OTHER_VALUES, RegressionSettings, SegmentationSettings, SurvivalSettings
from brainsweep.inference.card import CardSection, ModelCard
from brainsweep.inference.description import ModelDescription
from brainsweep.report.card_scores import ModelEvidence, build_scores_section, list_score_warnings, summarise_score
from brainsweep.report.commands import list_model_commands
from brainsweep.report.formatting import format_configuration, format_count, format_number
from brainsweep.report.tables import Record
from brainsweep.tables.cells import normalise_column_name, normalise_label
from brainsweep.tasks.base import Task
from brainsweep.tasks.regression import INTERVAL_COVERAGE
from brainsweep.utils.text import format_truncated_list, join_with_and

RESEARCH_NOTICE = (
    "This is research software. It is not a medical device, and has not been validated for diagnosis or for any "
    "decision about a person's care."
)
SEX_COLUMNS = ("sex", "gender")
MAX_LISTED_CATEGORIES = 6  # a column with more, such as a family's name, could identify people
MIN_SUMMARISED_COUNT = 5  # the mean, the SD and the range of fewer values give those values away


def build_model_card(
    study: Study, description: ModelDescription, inputs: SavedModelInputs, evidence: ModelEvidence
) -> ModelCard:
    """Write the card of one model.

    Parameters
    ----------
    study
        The study that fitted the model.
    description
        The contents of its model.json.
    inputs
        What `predict` needs for it.
    evidence
        Its results.

    Returns
    -------
    ModelCard
        If the model could not be fitted, the card only says why.
    """
    title = f"Model card: {evidence.results.name}, by {format_configuration(evidence.configuration)}"
    if description.infeasible:
        text = f"This directory holds no model, since its training was infeasible: {description.infeasible}."
        return ModelCard(title=title, purpose=CardSection(heading="No model", paragraphs=[text]))

    warnings = list(list_score_warnings(evidence))
    if study.cohorts[evidence.cohort_names[0]].synthetic:
        warnings.insert(0, "It was fitted on synthetic heads, and says nothing about real brains.")
    limits = [RESEARCH_NOTICE, *warnings, *_list_general_limits(description, evidence)]
    return ModelCard(
        title=title,
        unit=evidence.task.settings.unit,
        score_summary=summarise_score(evidence),
        warnings=warnings,
        purpose=CardSection(heading="What it predicts", paragraphs=list(_describe_purpose(description, evidence))),
        inputs=CardSection(heading="From what", items=list(_describe_inputs(study, description, inputs, evidence))),
        cohort=_build_cohort_section(description, evidence),
        scores=build_scores_section(evidence, len(description.folds)),
        limits=CardSection(heading="Limits", items=limits),
    )


def describe_target(task: Task, unit: str) -> str:
    """Say in one sentence what a model of `task` predicts. `unit` is the target's, or empty."""
    settings = task.settings
    target = f"“{settings.target}”"
    if isinstance(settings, SegmentationSettings):
        return f"The model predicts the mask {target}, and its volume in ml."
    if isinstance(settings, SurvivalSettings):
        return (
            f"The model ranks people by their risk of the event “{settings.event}”: a higher risk score means a "
            f"shorter expected {target}. It gives no time and no probability."
        )
    if task.class_names:
        class_names = [f"“{name}”" for name in task.class_names]
        return f"The model predicts {target}, as {', '.join(class_names[:-1])} or {class_names[-1]}."
    return f"The model predicts {target}, in {unit}." if unit else f"The model predicts {target}."


def _describe_purpose(description: ModelDescription, evidence: ModelEvidence) -> Iterator[str]:
    """Yield the paragraphs on the model's target and outputs, and on its standing in the study."""
    task = evidence.task
    sentences = [describe_target(task, task.settings.unit)]
    for name, values in description.task.get("classes", {}).items():
        if values == [OTHER_VALUES]:
            sentences.append(f"The class “{name}” is made of all the values that no other class has.")
        elif list(map(normalise_label, values)) != [normalise_label(name)]:
            sentences.append(f"The class “{name}” is made of the values: {format_truncated_list(values)}.")
    if len(task.class_names) == 2:
        sentences.append(
            f"It gives a score from 0 to 1, and chooses “{task.class_names[1]}” if that reaches a threshold. It also "
            "gives that class's probability."
        )
    elif task.class_names:
        sentences.append("It chooses the class with the highest score, and gives each class's probability.")
    elif isinstance(task.settings, SurvivalSettings):
        sentences.append("The risk groups low, middle and high are the thirds of the training cohort's scores.")
    elif isinstance(task.settings, RegressionSettings):
        sentences.append(f"Each prediction has a {100 * INTERVAL_COVERAGE:.0f} % interval.")
    if task.settings.controls:
        sentences.append("Given the true value, it also gives the gap: the prediction minus that value.")
    yield " ".join(sentences)

    recommendation = evidence.recommendation
    if recommendation and evidence.is_own_row(recommendation):
        yield "The study's report selects this model for the task."
    elif recommendation:
        yield f"The study's report selects another model for the task: {format_configuration(recommendation)}."


def _describe_inputs(
    study: Study, description: ModelDescription, inputs: SavedModelInputs, evidence: ModelEvidence
) -> Iterator[str]:
    """Yield an item for each of the model's inputs, for its processing, and for each command that applies it."""
    scan = "A raw scan"
    if description.derivative_level:
        scan = f"A scan that `brainsweep bids` wrote at {description.derivative_level},"
    for modality in description.inputs:
        contrasts = " or ".join(description.contrasts.get(modality, []))
        sample = f" A sample of the training scans had {contrasts} contrast." if contrasts else ""
        yield f"{scan} of the modality {modality}.{sample}"
    if not description.inputs:
        yield "No image."
    if inputs.columns:
        yield f"A table with the columns: {format_truncated_list(inputs.columns)}."
    if description.inputs and description.level != SEGMENTED_LEVEL:
        yield f"Preprocessing ({description.level}): {describe_steps(description.level)}."

    method_kinds = [study.methods[name].kind for name in study.list_members(evidence.configuration["method"])]
    folds = (
        f", fitted in {len(description.folds)} folds whose outputs are averaged" if len(description.folds) > 1 else ""
    )
    yield f"Method: {join_with_and(method_kinds)}{folds}."
    adjusted_columns, harmonised_columns = ([variable.column for variable in block] for block in description.nuisances)
    if adjusted_columns:
        yield f"The features are adjusted for {join_with_and(adjusted_columns)}."
    if description.adjusted_volumes:
        yield f"The features are adjusted for {join_with_and(description.adjusted_volumes)}, measured from the scan."
    if harmonised_columns:
        yield f"The features are harmonised over {join_with_and(harmonised_columns)}."
    if description.uses_regions:
        yield "It needs the weights of `brainsweep regions`, which are not in this directory."

    names = {"model": "MODEL_DIRECTORY", "task": evidence.results.name}
    for command in list_model_commands(evidence.task, names, inputs, evidence.select_rows("external")):
        yield f"{command.description}: `{command.text}`"


def _build_cohort_section(description: ModelDescription, evidence: ModelEvidence) -> CardSection:
    """Describe the training cohort, with the external cohorts beside it for comparison."""
    settings = evidence.task.settings
    training_cohort, *external_cohorts = evidence.cohort_names
    subject_count = evidence.get_subject_count(training_cohort) or 0
    visit_count = evidence.get_subject_count(training_cohort, "visits") or 0
    tested_count = evidence.get_subject_count(training_cohort, "tested")

    text = f"The cohort {training_cohort} gave {format_count(subject_count, 'subject')}"
    text += f", with {format_count(visit_count, 'visit')}." if visit_count > subject_count else "."
    if settings.controls:
        conditions = [f"{column} was {' or '.join(values)}" for column, values in settings.controls.items()]
        text += f" They were its controls, whose {join_with_and(conditions)}."
    if tested_count:
        text += f" Of these, {tested_count} were kept for testing, and the model was not fitted on them."
    if evidence.configuration["probe"] == FEW_SHOT_PROBE:
        text += " Each fit of this few-shot model saw only a few of them."

    rows = [["", *evidence.cohort_names]]
    rows.append(["Subjects", *(str(evidence.get_subject_count(cohort)) for cohort in evidence.cohort_names)])
    participants = evidence.tables["participants"]
    for column in _select_described_columns(description, evidence):
        cells = [
            _summarise_column([row for row in participants if (row["cohort"], row["column"]) == (cohort, column)])
            for cohort in evidence.cohort_names
        ]
        rows.append([column, *cells])
    if any(row["mean"] is not None for row in participants if row["column"] in (cells[0] for cells in rows)):
        text += " Numeric columns are shown as mean ± SD (range), at the first visit."
    if external_cohorts:
        text += f" The model was not fitted on {join_with_and(external_cohorts)}."
    return CardSection(heading="Whom it was fitted on", paragraphs=[text], tables=[rows])


def _select_described_columns(description: ModelDescription, evidence: ModelEvidence) -> list[str]:
    """Select the labels, age, sex, site, confounds and nuisances among the columns of participants.tsv."""
    settings = evidence.task.settings
    label_columns = [] if isinstance(settings, SegmentationSettings) else settings.label_columns
    nuisance_columns = [variable.column for block in description.nuisances for variable in block]
    named_columns = list(map(normalise_column_name, [*label_columns, *settings.confounds, *nuisance_columns]))
    columns = dict.fromkeys(row["column"] for row in evidence.tables["participants"])
    usual_columns = [name for name in columns if is_age_column(name) or name in SEX_COLUMNS or is_site_column(name)]
    return [name for name in dict.fromkeys([*named_columns, *usual_columns]) if name in columns]


def _summarise_column(rows: Sequence[Record]) -> str:
    """Summarise one column in one cohort, from its `rows` of participants.tsv, without any one subject's value."""
    known_rows = [row for row in rows if row["group"] != MISSING_LABEL]
    value_count = sum(row["count"] for row in known_rows)
    if 0 < value_count < MIN_SUMMARISED_COUNT:
        return "too few to show"
    for row in rows:
        if row["mean"] is not None:
            mean, sd, low, high = (format_number(row[name], row["mean"]) for name in ("mean", "sd", "min", "max"))
            return f"{mean} ± {sd} ({low} to {high})"
    category_count = len(known_rows)
    if category_count > MAX_LISTED_CATEGORIES or 0 < category_count == value_count:
        return f"{category_count} different values"
    return ", ".join(f"{row['group']}: {row['count']}" for row in rows) or format_number(None)


def _list_general_limits(description: ModelDescription, evidence: ModelEvidence) -> Iterator[str]:
    """Yield the limits that follow from the kind of model, whatever its scores."""
    task = evidence.task
    yield "Its scores apply to people and data like those above."
    if isinstance(task.settings, RegressionSettings):
        yield (
            "Predictions tend towards the training cohort's mean, so low values are often predicted too high, and high "
            "values too low. The interval's coverage is an average over the cohort."
        )
    if task.class_names:
        yield (
            "It gives one of its classes to everyone, even to a person who belongs to none. Its probabilities hold "
            "only where the classes are as common as in the training cohort."
        )
    recommendation = evidence.recommendation
    if recommendation and recommendation["choices"] > 1:
        yield (
            f"The study compared {recommendation['choices']} configurations for this task. The held-out score of one "
            "that is chosen for its score is optimistic."
        )
    if description.inputs and not any(description.usual_distances):
        yield "It cannot detect that a scan's features are unlike those of the training scans."
    if description.probe == "knn":
        yield "Its files hold the features and the labels of its training subjects, without their names."
