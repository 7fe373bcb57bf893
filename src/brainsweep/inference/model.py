"""Predictions for raw scans, through a saved model's own preprocessing and the mean of its folds.

A *visit* is the input of one prediction: one scan of each of the model's modalities, and the table values it needs.
"""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

from brainsweep.inference.bids_visits import is_bids_directory, list_derivative_warnings, load_visits_from_bids
from brainsweep.inference.contrasts import find_contrast_mismatch, identify_visit_contrasts
from brainsweep.inference.description import load_saved_model
from brainsweep.inference.label_prediction import LabelPredictor
from brainsweep.inference.mask_prediction import MaskPredictor, choose_mask_paths
from brainsweep.inference.outcomes import PredictionRow, PredictionStream, VisitOutcome, VisitPrediction
from brainsweep.inference.visit_preprocessing import PreprocessedVisit, preprocess_visit
from brainsweep.inference.visits import Visit, assign_series, create_visits_from_scans, load_visits_from_table
from brainsweep.tasks.capabilities import ScanLevelTask
from brainsweep.utils.errors import ScanError, UserError
from brainsweep.utils.model_layout import OUTDATED_MARKER_NAME

AnyPath = str | PathLike[str]

OUTDATED_WARNING = "the model is outdated: its study has changed since"


class Model:
    """A fitted model, loaded from its directory under results/models or from a copy of it.

    Parameters
    ----------
    folder
        The model's directory.
    trust_code
        Whether a model with a custom encoder may import and call the function that it names.

    Attributes
    ----------
    inputs : list of str
        The modalities that a visit must have, in the order in which `predict` takes them.
    columns : list of str
        The keys of each row that `predict` returns, after the "subject" and "session" that the input may have.
    variables : list of Variable
        The schema of the table columns that the model needs.
    description : ModelDescription
        The contents of model.json.
    task : Task
        The task that the model was fitted for.
    predictor : LabelPredictor or MaskPredictor
        The fitted folds, which take preprocessed visits.

    Raises
    ------
    UserError
        If `folder` holds no usable model.

    Examples
    --------
    >>> model = brainsweep.Model("results/models/group/voxels/P2/linear")
    >>> [row["class"] for row in model.predict(scans[:2])]
    ['well', 'ill']
    """

    def __init__(self, folder: AnyPath, *, trust_code: bool = False) -> None:
        self.description, fold_arrays = load_saved_model(Path(folder).absolute(), trust_code=trust_code)
        self.task = self.description.create_task()
        self.inputs = self.description.inputs
        self.variables = self.description.get_input_variables()
        self.columns = ["image", "prediction", "qc", *self.task.prediction_columns, "reason"]
        self._warnings = [OUTDATED_WARNING] if Path(folder, OUTDATED_MARKER_NAME).exists() else []
        self.predictor: LabelPredictor | MaskPredictor
        if isinstance(self.task, ScanLevelTask):
            self.predictor = LabelPredictor(self.description, self.task, fold_arrays)
        else:
            self.predictor = MaskPredictor(self.description, fold_arrays[0])

    def predict(
        self,
        scans: AnyPath | Iterable[AnyPath] = (),
        *,
        table: AnyPath | None = None,
        out: AnyPath | None = None,
        series: str | Sequence[str] = (),
    ) -> list[PredictionRow]:
        """Predict for new visits.

        A segmentation model writes each mask to `out`, as ``{stem}_predicted.nii.gz`` after the visit's first scan. An
        existing file of that name is deleted first, even if the visit then fails.

        Parameters
        ----------
        scans
            Raw scans: the first visit's in the order of `inputs`, then the second visit's, and so on. Or one BIDS
            directory.
        table
            Instead of `scans`, a table with a row per visit, holding its scans and any columns that the model needs.
        out
            The directory for a segmentation model's masks.
        series
            For each of `inputs`, the series to read from a DICOM directory.

        Returns
        -------
        list of dict
            A row per visit, with the keys in `columns`. Its "qc" is "ok", "flagged" or "failed", and its "reason" says
            why. A visit that fails, or has a scan of another contrast than the model takes, has no prediction, and does
            not stop the others.

        Raises
        ------
        UserError
            If the arguments do not fit the model.
        """
        return list(self.stream(scans, table=table, out=out, series=series))

    def stream(
        self,
        scans: AnyPath | Iterable[AnyPath] = (),
        *,
        table: AnyPath | None = None,
        out: AnyPath | None = None,
        series: str | Sequence[str] = (),
    ) -> PredictionStream:
        """Validate the arguments at once, and predict for each visit only when its row is requested.

        Parameters
        ----------
        scans, table, out, series
            As for `predict`.

        Returns
        -------
        PredictionStream
            An iterator over the rows that `predict` would return.
        """
        scan_paths = [Path(scans)] if isinstance(scans, str | PathLike) else [Path(scan) for scan in scans]
        visits = assign_series(self._load_visits(scan_paths, table), self.inputs, series)
        mask_paths: list[Path | None] = [None] * len(visits)
        if isinstance(self.predictor, MaskPredictor):
            mask_paths = choose_mask_paths(visits, None if out is None else Path(out))
        identifier_columns = list(visits[0].identifiers) if visits else []
        outcomes = map(self._process_visit, visits, mask_paths)
        return PredictionStream(outcomes, len(visits), [*identifier_columns, *self.columns])

    def _load_visits(self, scan_paths: Sequence[Path], table: AnyPath | None) -> list[Visit]:
        """Read the visits from a table, a BIDS directory or a list of scans."""
        if table and scan_paths:
            raise UserError("Give either scans or a table.")
        if table:
            return load_visits_from_table(Path(table), self.inputs, self.variables, self.description.target)
        bids_directory = next(filter(is_bids_directory, scan_paths), None)
        if bids_directory is None:
            return create_visits_from_scans(scan_paths, self.inputs, self.variables)
        if len(scan_paths) > 1:
            raise UserError(f"{bids_directory} is a BIDS directory. Give it alone, with no other scans.")
        return load_visits_from_bids(bids_directory, self.inputs, self.variables, self.description.target)

    def _process_visit(self, visit: Visit, mask_path: Path | None) -> VisitOutcome:
        """Check the contrast of a visit's scans, preprocess them and predict. An error is reported in the outcome.

        Any existing file at `mask_path` is deleted first.
        """
        if mask_path:
            mask_path.unlink(missing_ok=True)  # or, if this visit fails, an earlier run's mask would seem to be its own
        if visit.error:
            return VisitOutcome(visit, [visit.error])
        mismatch = find_contrast_mismatch(self.description, identify_visit_contrasts(self.description, visit))
        if mismatch and mismatch.is_certain:
            return VisitOutcome(visit, [mismatch.reason])
        contrast_reasons = [mismatch.reason] if mismatch else []

        try:
            with preprocess_visit(self.description, visit) as preprocessed_visit:
                prediction = self._predict_visit(preprocessed_visit, mask_path)
        except ScanError as error:
            return VisitOutcome(visit, [*contrast_reasons, str(error)])
        # Lesions are often drawn on FLAIR, and a segmentation model has no distances that could refute a presumed T1.
        if mismatch and not mask_path and not prediction.is_like_training_scans:
            return VisitOutcome(visit, contrast_reasons)

        derivative_warnings = list_derivative_warnings(visit, self.description.derivative_level)
        reasons = [*contrast_reasons, *derivative_warnings, *self._warnings, *visit.warnings, *prediction.warnings]
        return VisitOutcome(visit, reasons + preprocessed_visit.qc_flags, prediction, preprocessed_visit.volumes)

    def _predict_visit(self, visit: PreprocessedVisit, mask_path: Path | None) -> VisitPrediction:
        """Predict the label of `visit`, or write its mask to `mask_path`."""
        if isinstance(self.predictor, LabelPredictor):
            return self.predictor.predict(visit)
        assert mask_path is not None
        return self.predictor.predict(visit, mask_path)


def predict(
    model: AnyPath,
    scans: AnyPath | Iterable[AnyPath] = (),
    *,
    table: AnyPath | None = None,
    out: AnyPath | None = None,
    trust_code: bool = False,
    series: str | Sequence[str] = (),
) -> list[PredictionRow]:
    """Load a model and predict for new visits. This is `Model(model).predict(scans)`.

    Parameters
    ----------
    model
        The model's directory.
    scans
        Raw scans, with each visit's modalities in turn; or one BIDS directory.
    table
        Instead of `scans`, a table with `image` and any columns that the model needs.
    out
        The directory for a segmentation model's masks.
    trust_code
        Whether a model with a custom encoder may import and call the function that it names.
    series
        For each modality, the series to read from a DICOM directory.

    Returns
    -------
    list of dict
        A row per visit, as from `Model.predict`.

    Examples
    --------
    >>> brainsweep.predict("results/models/group/voxels/P2/linear", scans[1])[0]["class"]
    'ill'
    """
    return Model(model, trust_code=trust_code).predict(scans, table=table, out=out, series=series)
