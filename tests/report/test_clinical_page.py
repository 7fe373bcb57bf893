"""The page of a study with flagged scans, an atlas, survival, gaps and permutations, in a browser."""

from base64 import b64decode
from io import BytesIO
from unittest.mock import patch

import numpy as np
import PIL.Image
import pytest
from nibabel.affines import from_matvec

from brainsweep.analysis.quality import MAX_PICTURE_COUNT
from brainsweep.preprocess import builtin_steps
from brainsweep.preprocess.steps.alignment import Alignment
from brainsweep.utils import paths
from tests.report.test_page import A4_TEXT_WIDTH_PIXELS, LIST_OVERFLOWING_ELEMENTS, read_report_table
from tests.studies import SmallStudy, read_result_table
from tests.support import make_ellipsoid, save_nifti

SUBJECT_COUNT = 28
PATIENT_COUNT = 7


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """Run a study of ellipsoids at an aligned level, where each is flagged for its poor match with the template."""
    directory = tmp_path_factory.mktemp("clinical")
    study = SmallStudy(directory, encoder=None, subject_count=0)
    rng = np.random.default_rng(0)
    for index in range(SUBJECT_COUNT):
        biological_age = rng.uniform(30, 80)
        is_patient = index < PATIENT_COUNT
        study.add_subject(
            f"s{index:02}",
            index,
            group="AD" if is_patient else "CN",
            age=biological_age - 10 * is_patient,
            months=rng.exponential(30 * np.exp((55 - biological_age) / 5)),
            died="no" if index % 5 == 0 else "yes",
        )
        save_nifti(directory / f"scans/{index}.nii.gz", make_ellipsoid(index, spot_intensity=biological_age / 8))

    labels = np.ones((40, 40, 40), np.int16)
    labels[20:] = 2
    save_nifti(directory / "atlas.nii.gz", labels, from_matvec(6 * np.eye(3), [-117] * 3))
    (directory / "atlas.tsv").write_text("index\tname\n1\tleft half\n2\tright half\n")

    del study.settings["encoder"]
    study.settings |= {
        "tasks": {
            "life": {"cohort": "main", "target": "months", "kind": "survival", "event": "died"},
            "age": {"cohort": "main", "target": "age", "kind": "regression", "train_on": {"group": ["CN"]}},
        },
        "methods": {"voxels": {"spacing": 18}},
        "levels": ["P5"],
        "permutations": 4,
        "report": {"atlas": {"image": "atlas.nii.gz", "names": "atlas.tsv"}},
    }
    # Registration would try every start on each ellipsoid, for ten seconds, and end at about this correlation.
    with patch.object(builtin_steps, "align_to_target", return_value=Alignment(np.eye(4), correlation=0.49)):
        return study.run_in_process(directory, render_figures=True)


def test_each_flagged_scan_is_pictured_or_announced(page, study_directory):
    flagged = read_result_table(study_directory, paths.QC_PATH).query("status == 'flagged'").set_index("scan")
    assert len(flagged) > MAX_PICTURE_COUNT
    assert f"Only the worst 24 of {len(flagged)} flagged scans are pictured" in page.inner_text("#quality .notice")

    figures = page.locator("#quality .gallery").first.locator("figure")
    pictured_scans = figures.locator("b").all_inner_texts()
    assert flagged.reason[pictured_scans[0]] in figures.first.inner_text()
    jpeg = b64decode(figures.first.locator("img").get_attribute("src").split(",")[1])
    red, green, _ = np.asarray(PIL.Image.open(BytesIO(jpeg)), int).T
    assert (red - green > 100).sum() > 500  # the template's outline

    listed_paths = page.locator("#quality .table", has_text="without a picture").locator("td.prose").all_inner_texts()
    expected_paths = [paths.get_volume_path("main", "P5", scan) for scan in flagged.index.difference(pictured_scans)]
    assert sorted(listed_paths) == list(map(str, expected_paths))
    assert all((study_directory / path).exists() for path in listed_paths)


def test_survival_has_its_curves_and_its_permutation_test(page, study_directory):
    assert page.locator("#task-life img[alt^='Kaplan–Meier curves for life']").is_visible()
    test = read_report_table(study_directory, "permutations").set_index("task").loc["life"]
    answer = page.inner_text("#answer-life")
    assert f"{test.shuffled_score:.3f}, against {test.score:.3f}" in answer
    assert f"p = {test.p:.2f}" in answer


def test_patients_have_their_gap_and_their_row_of_table_1(page, study_directory):
    gap = read_report_table(study_directory, "gaps").query("group == 'AD'").iloc[0]
    difference = f"{gap.difference:+.2f}".replace("-", "−")
    assert difference in page.locator("#task-age .table", has_text="Adjusted difference").inner_text()
    assert page.locator("#task-age img[alt*='difference from the controls: AD']").is_visible()
    row_texts = page.locator("#task-age .table", has_text="Table 1").locator("tbody tr").all_inner_texts()
    expected = [["CN", "in", "main", str(SUBJECT_COUNT - PATIENT_COUNT)], ["AD", "in", "main", str(PATIENT_COUNT)]]
    assert [text.split()[:4] for text in row_texts] == expected


def test_map_names_the_regions_of_the_atlas(page, study_directory):
    peak = read_report_table(study_directory, "peaks").query("task == 'age'").iloc[0]
    assert peak.region in ("left half", "right half")
    assert page.locator("#task-age td", has_text=peak.region).first.is_visible()


def test_dark_theme_leaves_the_colours_of_scans_and_maps(page):
    page.emulate_media(color_scheme="dark")
    assert page.locator(".drawn:has(a[href*='-map']) img").count() == 2
    selector = "#quality img, .drawn:has(a[href*='-map']) img"
    filters = page.eval_on_selector_all(selector, "images => images.map(image => getComputedStyle(image).filter)")
    assert set(filters) == {"none"}


def test_a4_print_loses_no_column(page):
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_TEXT_WIDTH_PIXELS, "height": 1000})
    assert page.eval_on_selector_all("th, td, img", LIST_OVERFLOWING_ELEMENTS) == []
