"""Store a 3D encoder that was pretrained elsewhere, or is left untrained."""

from brainsweep.execution.jobs.fitting import ImportEncoder
from brainsweep.execution.stages.encoder_import import import_encoder


def main(job: ImportEncoder) -> None:
    """Run the job."""
    import_encoder(job)
