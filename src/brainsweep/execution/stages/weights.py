"""Recording which weights of the 2D encoder a run uses."""

from brainsweep.execution.encoder_weights import fetch_encoder_weights
from brainsweep.execution.job import logger
from brainsweep.execution.jobs.fitting import FetchEncoderWeights
from brainsweep.methods.planar.normalisation import PROCESSOR_CONFIG
from brainsweep.utils.files import write_json


def record_encoder_weights(job: FetchEncoderWeights) -> None:
    """Fetch the 2D encoder's weights if necessary, and write their name, revision and directory to the manifest.

    Log a warning if the encoder has no image processor configuration, since ImageNet's normalisation is then assumed.
    """
    weights = fetch_encoder_weights(job.study)
    if not (weights.directory / PROCESSOR_CONFIG).exists():
        logger.warning(
            "The encoder %s has no %s, so ImageNet's pixel mean and standard deviation are used, as for Meta's "
            "models. If it was trained with others, save its image processor in the same directory.",
            weights.model,
            PROCESSOR_CONFIG,
        )
    manifest = {"model": weights.model, "revision": weights.revision, "folder": str(weights.directory)}
    write_json(job.get_output_path(), manifest)
