"""Put one visit's prediction into words for a clinician, for each kind of task."""

import math
from typing import NamedTuple

from brainsweep.config.tasks import SegmentationSettings, SurvivalSettings
from brainsweep.inference.description import ModelDescription
from brainsweep.inference.outcomes import VisitPrediction
from brainsweep.inference.visits import Visit
from brainsweep.report.formatting import format_count, format_number, format_signed
from brainsweep.report.position_chart import PositionChart, build_position_chart, describe_position
from brainsweep.tasks.base import Task
from brainsweep.tasks.regression import INTERVAL_COVERAGE
from brainsweep.tasks.segmentation import PREDICTED_VOLUME_INDEX, TRUE_VOLUME_INDEX
from brainsweep.utils.text import join_with_and

NO_POSITION_TEXT = "This model was saved without its training cohort's percentiles, so they cannot be shown."


class PredictionText(NamedTuple):
    """What a page says of one prediction.

    Attributes
    ----------
    label, value
        What was predicted, and the prediction with its unit.
    details
        Sentences on its interval, threshold or probabilities.
    position
        A sentence on where it lies in the training cohort.
    chart
        The same as a chart, unless the model lacks the percentiles.
    """

    label: str
    value: str
    details: list[str]
    position: str = NO_POSITION_TEXT
    chart: PositionChart | None = None


def describe_prediction(
    description: ModelDescription, task: Task, unit: str, visit: Visit, prediction: VisitPrediction
) -> PredictionText:
    """Put a prediction into words.

    Parameters
    ----------
    description, task
        The model's.
    unit
        The target's unit, or "".
    visit, prediction
        The model's input and its output.

    Returns
    -------
    PredictionText
    """
    if isinstance(task.settings, SegmentationSettings):
        return _describe_mask(description, prediction)
    if isinstance(task.settings, SurvivalSettings):
        return _describe_risk(description, task.settings, prediction)
    if task.class_names:
        return _describe_class(description, task, prediction)
    return _describe_value(description, task.settings.target, unit, visit, prediction)


def _describe_value(
    description: ModelDescription, target: str, unit: str, visit: Visit, prediction: VisitPrediction
) -> PredictionText:
    """Describe a regression's prediction, with its interval and any gap."""
    values = prediction.values
    value = values["prediction"]
    interval = [values["low"], values["high"]] if "low" in values else []
    decimals = _choose_decimals(interval[1] - interval[0] if interval else abs(value))

    def format_value(number: float, sign: str = "") -> str:
        """Format `number` to the precision that the interval justifies."""
        return f"{number:{sign}z.{decimals}f}".replace("-", "−")

    suffix = f" {unit}" if unit else ""
    details = ["This model was saved without an interval."]
    if interval:
        low, high = map(format_value, interval)
        details = [f"{100 * INTERVAL_COVERAGE:.0f} % interval: {low} to {high}{suffix}."]
    if description.target and "gap" in values:
        true_value = float(visit.values[description.target.column] or 0)
        details.append(
            f"The true {target} is {format_value(true_value)}{suffix}, so the gap (predicted minus true) is "
            f"{format_value(values['gap'], '+')}{suffix}."
        )
    if values.get("corrected_gap") is not None:
        corrected_gap = format_value(values["corrected_gap"], "+")
        details.append(f"Corrected for regression to the mean, the gap is {corrected_gap}{suffix}.")

    text = PredictionText(f"Predicted {target}", format_value(value) + suffix, details)
    if not description.output_distributions:
        return text
    (distribution,) = description.output_distributions
    (predicted_percentiles,) = distribution.percentiles
    boxes = {
        "Training cohort, predicted": predicted_percentiles,
        "Training cohort, true": description.target_percentiles,
    }
    return text._replace(
        position=(
            f"The prediction is {describe_position(value, predicted_percentiles)} of those for the training "
            f"cohort's {format_count(distribution.subject_count, 'subject')}."
        ),
        chart=build_position_chart(f"{target} ({unit})" if unit else target, boxes, value, interval=interval),
    )


def _describe_class(description: ModelDescription, task: Task, prediction: VisitPrediction) -> PredictionText:
    """Describe a classifier's prediction, with its threshold or with each class's probability."""
    assert prediction.outputs is not None
    values = prediction.values
    class_names = task.class_names
    threshold = prediction.threshold
    scored_class = class_names[1] if len(class_names) == 2 else values["class"]
    class_index = class_names.index(scored_class)
    score = float(prediction.outputs[class_index])

    if threshold is None:
        scores = [
            f"“{name}” {format_number(output, 1)}" for name, output in zip(class_names, prediction.outputs, strict=True)
        ]
        details = [f"This class has the highest score: {', '.join(scores)}."]
    else:
        relation = "reaches" if values["class"] == scored_class else "is below"
        details = [
            f"The score for “{scored_class}” is {format_number(score, 1)}, which {relation} the threshold of "
            f"{format_number(threshold, 1)}."
        ]
    if len(class_names) == 2:
        probabilities = {class_names[0]: 1 - values["probability"], class_names[1]: values["probability"]}
    else:
        probabilities = {name: values[f"probability_{name}"] for name in class_names}
    listed_probabilities = ", ".join(f"“{name}” {_format_probability(value)}" for name, value in probabilities.items())
    details.append(f"Probabilities, if the classes are as common as in the training cohort: {listed_probabilities}.")
    if max(probabilities.values()) > probabilities[values["class"]]:
        details.append(
            "The predicted class is not the most probable one. The scores treat the classes as equally common, while "
            "the probabilities allow for how common each class was, and for how often the scores were right."
        )

    text = PredictionText(f"Predicted {task.settings.target}", values["class"], details)
    distributions = description.output_distributions
    if not distributions:
        return text
    positions = [
        f"{describe_position(score, distribution.percentiles[class_index])} of the “{distribution.group}” subjects"
        for distribution in distributions
    ]
    boxes = {
        f"Truly {distribution.group} (n = {distribution.subject_count})": distribution.percentiles[class_index]
        for distribution in distributions
    }
    thresholds = [] if threshold is None else [threshold]
    return text._replace(
        position=f"In the training cohort, this score for “{scored_class}” is {join_with_and(positions, ';')}.",
        chart=build_position_chart(f"Score for “{scored_class}”", boxes, score, thresholds=thresholds),
    )


def _describe_risk(
    description: ModelDescription, settings: SurvivalSettings, prediction: VisitPrediction
) -> PredictionText:
    """Describe a survival model's risk score and risk group."""
    assert description.calibration is not None
    risk = prediction.values["prediction"]
    cutoffs = description.calibration["cuts"]
    reference = max(map(abs, cutoffs))
    low, high = (format_signed(cutoff, reference) for cutoff in cutoffs)
    details = [
        f"The risk score is {format_signed(risk, reference)}. It has no unit, and is not a probability.",
        f"The groups are the thirds of the training cohort: low up to {low}, middle up to {high}, and high above that.",
    ]
    text = PredictionText(f"Risk group for “{settings.event}”", prediction.values["risk_group"], details)
    if not description.output_distributions:
        return text
    (distribution,) = description.output_distributions
    (percentiles,) = distribution.percentiles
    return text._replace(
        position=(
            f"The score is {describe_position(risk, percentiles)} of the training cohort's "
            f"{format_count(distribution.subject_count, 'subject')}."
        ),
        chart=build_position_chart("Risk score", {"Training cohort": percentiles}, risk, thresholds=cutoffs),
    )


def _describe_mask(description: ModelDescription, prediction: VisitPrediction) -> PredictionText:
    """Describe a predicted mask by its volume."""
    assert description.decoder is not None
    volume_ml = prediction.values["ml"]
    details = [
        f"The mask holds the voxels whose predicted probability is at least {description.decoder.threshold:g}.",
        f"It was saved as {prediction.values['prediction']}.",
    ]
    text = PredictionText("Volume of the predicted mask", f"{volume_ml:.{_choose_decimals(volume_ml)}f} ml", details)
    if not description.output_distributions:
        return text
    (distribution,) = description.output_distributions
    predicted_percentiles = distribution.percentiles[PREDICTED_VOLUME_INDEX]
    boxes = {
        "Test subjects, predicted": predicted_percentiles,
        "Test subjects, true": distribution.percentiles[TRUE_VOLUME_INDEX],
    }
    return text._replace(
        position=(
            f"The volume is {describe_position(volume_ml, predicted_percentiles)} of those predicted for the training "
            f"cohort's {format_count(distribution.subject_count, 'test subject')}."
        ),
        chart=build_position_chart("Volume (ml)", boxes, volume_ml),
    )


def _choose_decimals(magnitude: float) -> int:
    """Return the number of decimal places that gives `magnitude` three significant digits."""
    return max(0, 2 - math.floor(math.log10(magnitude))) if magnitude > 0 else 0


def _format_probability(probability: float) -> str:
    """Format a probability in whole per cent, and never as a certainty."""
    if probability < 0.01:
        return "under 1 %"
    if probability > 0.99:
        return "over 99 %"
    return f"{100 * probability:.0f} %"
