"""The prediction of a mask for one preprocessed visit, and the choice of the masks' paths."""

from collections.abc import Sequence
from pathlib import Path

from brainsweep.inference.description import ModelDescription
from brainsweep.inference.outcomes import VisitPrediction
from brainsweep.inference.visit_preprocessing import PreprocessedVisit
from brainsweep.inference.visits import Visit
from brainsweep.methods.artefacts import Artefacts
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.formats import get_scan_stem
from brainsweep.preprocess.masks import write_predicted_mask
from brainsweep.training.decoder import Segmenter
from brainsweep.training.segmentation import stack_modalities
from brainsweep.training.supervised import load_trained_tensors
from brainsweep.utils.errors import UserError
from brainsweep.utils.store import Arrays


class MaskPredictor:
    """The network of a segmentation model.

    Parameters
    ----------
    description
        The model's description.
    arrays
        The trained arrays of the model's single fold.
    """

    def __init__(self, description: ModelDescription, arrays: Arrays) -> None:
        artefacts = description.blocks[0]
        assert isinstance(artefacts, Artefacts)
        assert description.decoder is not None
        self._level = description.level
        self._segmenter = Segmenter(artefacts, len(description.modalities), description.decoder)
        load_trained_tensors(self._segmenter, arrays)

    def predict(self, visit: PreprocessedVisit, mask_path: Path) -> VisitPrediction:
        """Segment one visit, and write the mask to `mask_path` on the grid of its first raw scan."""
        images = [Image(volume.data, volume.affine) for volume in visit.volumes]
        probabilities = images[0].with_data(self._segmenter.predict_probabilities(stack_modalities(images)))
        threshold = self._segmenter.settings.threshold
        mask = write_predicted_mask(mask_path, visit.sources[0], self._level, probabilities, threshold)
        return VisitPrediction({"prediction": str(mask_path), "ml": mask.nonzero_volume_ml}, mask=mask)


def choose_mask_paths(visits: Sequence[Visit], output_directory: Path | None) -> list[Path | None]:
    """Return the output path of each visit's mask, or None for a visit that has no scans.

    Raise UserError if `output_directory` is None, or a path equals that of an input scan or of another visit's mask.
    """
    if output_directory is None:
        raise UserError("This model writes masks. Give a directory for them with --out.")
    used_paths = {scan.resolve() for visit in visits for scan in visit.scans}
    mask_paths: list[Path | None] = []
    for visit in visits:
        if not visit.scans:
            mask_paths.append(None)
            continue
        mask_path = output_directory / f"{get_scan_stem(visit.scans[0])}_predicted.nii.gz"
        if mask_path.resolve() in used_paths:
            raise UserError(f"{mask_path} would be written over an input or another mask. Use another --out for it.")
        used_paths.add(mask_path.resolve())
        mask_paths.append(mask_path)
    return mask_paths
