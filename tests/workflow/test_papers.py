"""Both papers' studies, whole but shrunk, give every output that docs/figures.md maps their tables and figures to."""

import re
from itertools import product

import numpy as np
import pytest
import torch
import yaml
from scipy.stats import false_discovery_control
from torch import nn

from brainsweep.config.methods.external import KIND_DEFAULTS
from brainsweep.methods.external.architectures import ARCHITECTURES
from brainsweep.report.figures import METADATA_BY_FORMAT
from brainsweep.utils import paths
from brainsweep.utils.files import write_tsv
from tests.methods.test_external import create_brainiac_network, create_medicalnet_state, create_mri_core_state
from tests.studies import REPOSITORY, SHORT_PRETRAINING, TINY_NETWORK, SmallStudy, read_result_table
from tests.support import make_ellipsoid, save_nifti, save_tiny_encoder
from tests.training.lesion_studies import make_lesion_mask

SUBJECTS_PER_COHORT = 8
MAIN_MVR_METHOD_COUNT = 12  # in config/mvr.yaml; the rest are ablations
SMALL_INPUT_SHAPES = {"medicalnet": [8, 8, 8], "brainiac": [16, 16, 16], "mri-core": [16, 16, 2]}
SMALL_DECODER = {"crop": 24, "channels": 8, "epochs": 2, "learning_rate": 0.03, "threshold": 0.02}


class TokenEncoder(nn.Module):
    """A substitute for the encoders that users build, which returns a cube of tokens."""

    def __init__(self, channels):
        super().__init__()
        self.patches = nn.Conv3d(channels, 6, 4, 4)

    def forward(self, volumes):
        return self.patches(volumes).tanh().flatten(2).mT


def create_published_state(kind):
    """Create random weights with the tensor names of a built-in architecture."""
    if kind == "medicalnet":
        return create_medicalnet_state(blocks_per_stage=1)
    if kind == "brainiac":
        return create_brainiac_network(input_size=16).state_dict()
    return create_mri_core_state()


def save_small_checkpoint(directory, kind):
    """Save small weights for an external encoder, and return the settings that suit them."""
    if kind in ARCHITECTURES:
        state = create_published_state(kind)
        entry = ARCHITECTURES[kind].checkpoint_entry
        prefix = ARCHITECTURES[kind].tensor_prefix
        settings = {"input": {"shape": SMALL_INPUT_SHAPES[kind]}}
    else:
        defaults = KIND_DEFAULTS[kind]
        arguments = {"channels": defaults["input"].get("channels", 1)}
        state = TokenEncoder(**arguments).state_dict()
        entry = defaults.get("entry")
        prefix = defaults.get("prefix", "")
        settings = {"build": f"{__name__}:TokenEncoder", "arguments": arguments, "input": {"shape": [12, 12, 12]}}

    tensors = {prefix + name: tensor for name, tensor in state.items()}
    (directory / "weights").mkdir(exist_ok=True)
    torch.save({entry: tensors} if entry else tensors, directory / f"weights/{kind}.pt")
    return settings


def write_cohort(directory, name, modalities, first_seed):
    """Write a table that has every column which the papers' studies read, with its scans and masks."""
    rows = []
    for seed, (index, modality) in enumerate(product(range(SUBJECTS_PER_COHORT), modalities), start=first_seed):
        label = index % 2
        mask = make_lesion_mask(seed)
        voxels = make_ellipsoid(seed, spot_intensity=2 * label) + 6 * mask
        row = {
            "subject": f"{name}{index}",
            "image": save_nifti(directory / f"data/{seed}.nii", voxels).name,
            "modality": modality,
            "source": ("a", "b")[label],
            "idh": ("wildtype", "mutant")[label],
            "impaired": ("no", "yes")[label],
            "age": 20 + 3 * index,
            "grade": 2,
            "diagnosis": ("control", "patient")[label],
            "mask": save_nifti(directory / f"data/{seed}-mask.nii", mask.astype(np.uint8)).name,
        }
        rows.append(row)
    if name == "fomo300k":  # the overlap of table A6
        rows[0]["subject"] = "oasis-10"
        rows[1]["subject"] = "age0"
    write_tsv(directory / f"data/{name}.tsv", rows, [])


def shrink_method(directory, kind, settings):
    """Give a method's `settings` a tiny network and one epoch, in place."""
    if "weights" in settings:
        settings |= save_small_checkpoint(directory, kind)
    if kind in ("mae", "jepa"):
        settings |= SHORT_PRETRAINING | {"epochs": 1}
    if kind == "scratch":
        settings |= TINY_NETWORK
    if "lora" in settings or kind in ("scratch", "projection", "anymc3d"):
        settings["training"] = {"epochs": 1, "warm_up": 0}
    if kind in ("raptor", "anymc3d"):
        settings["slices"] = 2


def create_shrunk_study(directory, config_name, modalities_by_table):
    """Create a small version of a study in config/. Ellipsoids have no brain to extract, so P3 replaces P7."""
    config_text = (REPOSITORY / f"config/{config_name}.yaml").read_text()
    settings = yaml.safe_load(config_text.replace("P7", "P3").replace(": yes", ": 'yes'"))
    settings["levels"] = [level for level in ("P1", "P2", "P3") if level in settings["levels"]]
    for index, (name, modalities) in enumerate(modalities_by_table.items()):
        write_cohort(directory, name, modalities, first_seed=100 * index)
    for name, method in settings["methods"].items():
        shrink_method(directory, method.get("kind", name), method)
    for task in settings["tasks"].values():
        if task["kind"] == "segmentation":
            task["decoder"] = dict(SMALL_DECODER)

    study = SmallStudy(directory, "unused/model", subject_count=0)
    settings["preprocessing"] = settings.get("preprocessing", {}) | study.settings["preprocessing"]
    study.tables = {}
    study.settings |= settings | {"folds": 2}
    return study


def read_report_table(directory, name):
    return read_result_table(directory, paths.get_report_table_path(name))


def assert_documented_outputs_are_filled(directory, heading):
    """Assert that each file which docs/figures.md lists under `heading` has more than a header."""
    section = (REPOSITORY / "docs/figures.md").read_text().partition(f"| {heading} |")[2].partition("\n\n")[0]
    file_names = set(re.findall(r"`([\w./-]+\.(?:tsv|svg))`", section))
    assert len(file_names) > 2
    for file_name in file_names:
        assert len((directory / paths.REPORT_DIRECTORY / file_name).read_text().splitlines()) > 1, file_name


@pytest.fixture(scope="module", autouse=True)
def shorten_probes_and_skip_pdfs():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("brainsweep.estimators.adamw.MAX_EPOCHS", 3)
        monkeypatch.delitem(METADATA_BY_FORMAT, "pdf")
        yield


@pytest.fixture(scope="module")
def prebrain_directory(tmp_path_factory):
    """Run the study of arXiv 2606.08164, and return its directory."""
    directory = tmp_path_factory.mktemp("prebrain")
    modalities_by_table = {
        "fomo300k": ["T1w"],
        "ucsf-pdgm": ["FLAIR", "T1c"],
        "oasis-1": ["T1w"],
        "age": ["T1w"],
        "brats-gli": ["FLAIR"],
        "brats-ped": ["FLAIR"],
    }
    study = create_shrunk_study(directory, "prebrain", modalities_by_table)
    study.settings["methods"]["scratch"]["levels"] = ["P2"]
    return study.run_in_process(directory, render_figures=True)


def test_prebrain_study_fills_every_documented_output(prebrain_directory):
    assert_documented_outputs_are_filled(prebrain_directory, "In 2606.08164")


def test_prebrain_baselines_have_every_external_encoder_and_the_best_of_each_type(prebrain_directory):
    baselines = read_report_table(prebrain_directory, "baselines")
    methods = baselines.fillna({"shots": 0}).groupby(["task", "probe", "shots"]).method.agg(set)
    for protocol in (("gli", "decoder", 0), ("(macro)", "decoder", 0), ("idh", "knn", 0), ("mci", "fewshot", 1)):
        assert methods[protocol] > {"medicalnet", "brainiac", "mri-core", "genbrain", "radfm"}

    summary = read_report_table(prebrain_directory, "summary")
    errors = summary.query("task == 'age' and probe == 'knn' and metric == 'mae'").groupby("method")["mean"].min()
    best_baselines = read_report_table(prebrain_directory, "best_baselines")
    best = best_baselines.query("task == 'age' and probe == 'knn'").iloc[0]
    assert best.ours == errors[["mae", "jepa"]].min()
    assert best.external == errors[errors.index.isin(KIND_DEFAULTS)].min()
    assert best_baselines[["ours", "external", "scratch"]].notna().all(axis=None)


def test_prebrain_corpus_and_its_overlap_are_counted(prebrain_directory):
    corpus = read_report_table(prebrain_directory, "corpus")
    assert corpus.groupby(["method", "level"]).share.sum().tolist() == pytest.approx([1] * 10)
    overlap = read_report_table(prebrain_directory, "overlap")
    seen_counts = overlap.query("level == 'P2'").set_index(["method", "cohort"]).seen
    assert [seen_counts[key] for key in product(("mae", "mae-apart"), ("oasis", "lifespan"))] == [1, 1, 0, 1]


def test_prebrain_transferred_encoders_have_a_baseline_and_a_matrix(prebrain_directory):
    comparisons = read_report_table(prebrain_directory, "comparisons")
    assert set(comparisons.query("method.str.contains('-from-')").baseline) == {"P2"}
    cells = read_report_table(prebrain_directory, "transfer").query("probe == 'adamw' and metric == 'auroc'")
    assert set(cells.groupby(["method", "overlap"]).size()) == {4, 5}


def test_prebrain_table_a12_is_one_family_in_both_tables(prebrain_directory):
    level_gains = read_report_table(prebrain_directory, "level_gains").query("method != '(either)'")
    assert len(level_gains) == 22  # the paper's 24, less few-shot age, for which this cohort is too small
    assert level_gains.q.tolist() == pytest.approx(false_discovery_control(level_gains.p))
    assert set(level_gains.unit) == {"fold", "sample", "case", "task-stratified case"}
    comparisons = read_report_table(prebrain_directory, "comparisons").query("family == 'table A12'")
    assert sorted(comparisons.q) == pytest.approx(sorted(level_gains.q))


def test_mvr_study_fills_every_documented_output_and_scores_every_method(tmp_path):
    study = create_shrunk_study(tmp_path, "mvr", {name: ["T1w"] for name in ("adni", "aibl", "oasis-3", "abide")})
    encoder = save_tiny_encoder(tmp_path / "encoder", hidden_size=8, intermediate_size=8, num_hidden_layers=12)
    study.settings["encoder"] |= {"model": str(encoder), "image_size": 16}
    method_names = list(study.settings["methods"])
    for name in method_names[MAIN_MVR_METHOD_COUNT:]:  # one cohort is enough for the ablations
        study.settings["methods"][name]["tasks"] = ["adni"]
    study.run_in_process(tmp_path, render_figures=True)

    assert_documented_outputs_are_filled(tmp_path, "In 2609.35405")
    scores = read_report_table(tmp_path, "summary").query("metric in ('auroc', 'balanced_accuracy')")
    scored_methods = scores.dropna(subset=["mean", "sd"]).groupby("cohort").method.agg(set)
    assert scored_methods["adni"] == scored_methods["aibl"] == set(method_names)
    assert scored_methods["oasis"] == scored_methods["abide"] == set(method_names[:MAIN_MVR_METHOD_COUNT])
