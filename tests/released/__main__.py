"""Save models in the current format, with their predictions, as fixtures that every later release must reproduce."""

import json
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import brainsweep
from brainsweep.utils import paths
from brainsweep.utils.versions import MODEL_FORMAT
from tests.released import RELEASED_DIRECTORY
from tests.studies import SHORT_PRETRAINING, SHORT_TRAINING, TINY_NETWORK
from tests.support import make_ellipsoid, save_nifti, save_tiny_encoder
from tests.training.lesion_studies import create_lesion_study, make_lesion_mask

# The task, method, level and probe of each fixture.
MODELS = {
    "ensemble": ("group", "ensemble", "P2", "linear"),
    "adapted": ("age", "adapted", "P2", "head"),
    "decoder": ("spot", "scratch", "native", "decoder"),
}


def run_study(directory):
    """Run a study that fits each of `MODELS`, in `directory`, which must be the working directory."""
    study = create_lesion_study(directory, subject_count=12)
    encoder_directory = save_tiny_encoder(Path("encoder"), hidden_size=8, intermediate_size=8, num_hidden_layers=2)
    study.settings["encoder"] = {"model": f"./{encoder_directory}", "image_size": 32, "precision": "float32"}
    study.settings["tasks"]["group"] = {"cohort": "main", "target": "group", "kind": "classification"}
    study.settings["tasks"]["age"] = {"cohort": "main", "target": "age", "kind": "regression"}
    for seed, row in enumerate(study.tables["main"]):
        voxels = make_ellipsoid(seed, spot_intensity=4 * (seed % 2)) + 9 * make_lesion_mask(seed)
        save_nifti(Path(row["image"]), voxels)
    study.add_corpus()
    adapter_settings = {"kind": "mae", "corpus": ["corpus"], "lora": {"rank": 2}, "training": SHORT_TRAINING}
    study.settings["methods"] = {
        "mvr": {"components": 2, "scales": [6], "tasks": ["group"]},
        "tissue": {"spacing": 48, "tasks": ["group"]},
        "ensemble": {"methods": ["mvr", "tissue"]},
        "adapted": SHORT_PRETRAINING | adapter_settings | {"tasks": ["age"]},
        "scratch": TINY_NETWORK | {"tasks": ["spot"]},
    }
    study.run_in_process(directory)


def save_fixtures(output_directory):
    """Copy the working directory's models to `output_directory`, and write their predictions to expected.json."""
    scan_path = save_nifti(Path("scan.nii"), make_ellipsoid(77, spot_intensity=5))
    expected_values = {}
    for name, model_key in MODELS.items():
        shutil.copytree(paths.get_model_description_path(*model_key).parent, output_directory / name)
        (row,) = brainsweep.predict(output_directory / name, scan_path, out=Path.cwd())
        expected_values[name] = {column: value for column, value in row.items() if isinstance(value, float)}
    (output_directory / "expected.json").write_text(json.dumps(expected_values, indent=1) + "\n")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        run_study(Path(temporary_directory))
        save_fixtures(RELEASED_DIRECTORY / f"format-{MODEL_FORMAT}")
