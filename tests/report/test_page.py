"""The tables and the page of a study with three tasks and eight external cohorts, some of which go wrong."""

import re
from html import unescape
from io import BytesIO
from urllib.parse import unquote

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from sklearn.metrics import roc_auc_score

from brainsweep.cohorts.plan import Plan
from brainsweep.report.quality import describe_prior_processing
from brainsweep.utils import paths
from tests.studies import SmallStudy, read_result_table

EXTERNAL_COHORT_SIZES = {
    "first": 2,
    "swapped": 20,
    "older": 10,
    "flat": 2,
    "well-only": 2,
    "tiny": 2,
    "seventh-with-a-long-name": 2,
    "eighth": 2,
}
MARKUP_CLASS_NAMES = ["<b>x</b>", "=1+1", "$plain$"]
A4_TEXT_WIDTH_PIXELS = 680  # 180 mm
PHONE_WIDTH_PIXELS = 390
LIST_OVERFLOWING_ELEMENTS = (
    "items => items.filter(item => item.getBoundingClientRect().right > innerWidth + 1).map(item => item.outerHTML)"
)
DESCRIBE_CELLS = """cells => cells.map(cell => (
    {...cell.getBoundingClientRect().toJSON(), background: getComputedStyle(cell).backgroundColor}
))"""
LIST_TEXT_COLOURS = """() => {
    const findBackground = element => {
        const colour = getComputedStyle(element).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? findBackground(element.parentElement) : colour;
    };
    const elements = [...document.querySelectorAll("body *")].filter(element => element.innerText);
    return elements.map(element => [getComputedStyle(element).color, findBackground(element)]);
}"""
MIN_CONTRAST_RATIO = 4.5  # level AA of the Web Content Accessibility Guidelines


def add_external_cohorts(study):
    """Add the external cohorts. In `flat` and `well-only`, every scan is of a well subject."""
    for cohort_number, (cohort, size) in enumerate(EXTERNAL_COHORT_SIZES.items(), start=1):
        for number in range(100 * cohort_number, 100 * cohort_number + size):
            seed = 2 * number + 1000 if cohort in ("flat", "well-only") else number
            study.add_subject(f"x{number}", seed, cohort, site="Z")


def create_study(directory):
    """Create the study. `swapped` has reversed labels, `older` has shifted ages, and `flat` has one wrong label."""
    study = SmallStudy(directory, encoder=None, subject_count=30)
    for index, row in enumerate(study.tables["main"]):
        row["kind"] = MARKUP_CLASS_NAMES[index % 3]
        row["site"] = "rare" if index < 2 else ("A", "B")[index // 16]
    study.add_subject("unlabelled", 30, group="", age="", kind="", site="A")
    add_external_cohorts(study)

    for rows in study.tables.values():
        for row in rows:
            if row["group"] == "ill":
                row["age"] += 30
    for row in study.tables["swapped"]:
        row["group"] = "ill" if row["group"] == "well" else "well"
        row["age"] = 76 - row["age"]
    for row in study.tables["older"]:
        row["age"] += 12
    study.tables["flat"][0]["group"] = "ill"

    external = list(EXTERNAL_COHORT_SIZES)
    tasks = study.settings["tasks"]
    tasks["group"]["external"] = external
    tasks["age"] = {"cohort": "main", "target": "age", "kind": "regression", "unit": "years", "external": external}
    tasks["kind"] = {"cohort": "main", "target": "kind", "kind": "classification", "harmonise": "site", "adjust": "age"}
    del study.settings["encoder"]
    study.settings |= {
        "methods": {"voxels": {"spacing": 18, "invariant": True}},
        "levels": ["P1", "P2"],
        "robustness": {"scans": 4, "copies": 6},
        "repeats": 2,
        "permutations": 9,
    }
    return study


def compute_luminance(rgb):
    """Compute the relative luminance, from 0 to 1, of 8-bit sRGB colours along the last axis."""
    values = np.asarray(rgb) / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]


def read_report_table(directory, name):
    return read_result_table(directory, paths.get_report_table_path(name))


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    return create_study(directory).run_in_process(directory, render_figures=True)


def test_scores_pool_the_folds_and_agree_in_every_table(study_directory):
    predictions = read_result_table(study_directory, paths.PREDICTIONS_PATH)
    repeats = predictions.query("task == 'group' and level == 'P1' and cohort == 'main'").groupby("cv_repeat")
    aurocs = [roc_auc_score(rows.truth == "ill", rows.prediction.astype(float)) for _, rows in repeats]
    assert len(aurocs) == 2

    scores = read_report_table(study_directory, "scores")
    actual = scores.set_index(["task", "cohort", "level", "metric"]).value["group", "main", "P1", "auroc"]
    assert actual == pytest.approx(sum(aurocs) / 2)
    for name in ("ranking", "external"):
        table = read_report_table(study_directory, name).dropna(subset="score")
        assert table.merge(scores).value.tolist() == pytest.approx(table.score.tolist(), abs=1e-5)


def test_participants_are_the_subjects_who_were_analysed(study_directory):
    subjects = read_result_table(study_directory, "main.tsv").dropna(subset="group")
    participants = read_report_table(study_directory, "participants")
    actual = participants.query("task == 'age' and cohort == 'main'").set_index("column")
    expected = subjects.age.agg(["count", "mean", "std", "min", "max"]).tolist()
    assert actual.loc["age", ["count", "mean", "sd", "min", "max"]].tolist() == pytest.approx(expected)
    assert actual.loc["site"].set_index("group")["count"].to_dict() == subjects.site.value_counts().to_dict()


def test_methods_text_covers_what_ran_and_lists_each_reference_that_it_cites(study_directory):
    section = re.search(r'(?s)id="methods".*?</section>', (study_directory / paths.INDEX_PATH).read_text())[0]
    text, references = unescape(section).split("<h3>References</h3>")
    expected_phrases = [
        "Level P2 was head masking, resampling and intensity normalisation.",
        "ComBat (Johnson et al., 2007)",
        "unharmonised (2 in main)",
        "adjusted for age",
        "invariant",
        "robustness",
        "run 2 times",
        "shuffled 9 times",
        "flagged if",
        "thresholds ranged",
    ]
    assert [phrase for phrase in expected_phrases if phrase not in text] == []
    assert not re.search("P7|N4|template|DINO", text)
    citations = set(re.findall(r"\(([^()]+), (\d{4})\)", text))
    assert citations == set(re.findall(r'">([^<(]+) \((\d{4})\)\.', references))


def test_prior_processing_is_noted_only_if_a_level_of_the_study_has_that_step(study_directory):
    plan = Plan.load(study_directory / paths.PLAN_PATH)
    qc = read_result_table(study_directory, paths.QC_PATH).assign(arrived_stripped=True)
    assert describe_prior_processing(plan, qc) == []
    plan.study = plan.study.model_copy(update={"levels": ["P2", "P4"]})
    assert "brain extraction (P4)" in describe_prior_processing(plan, qc)[0]


def test_page_opens_with_each_cohort_and_its_failures(page, study_directory):
    age_answer = page.inner_text("#answer-age")
    assert "but it fails on swapped, and needs adapting for older" in page.inner_text("#answer-age .answer")
    assert "On swapped, the predictions are worse than guessing the training mean." in age_answer
    assert "On flat, everyone gets the same class, “well”" in page.inner_text("#answer-group")
    assert "without harmonising" in page.inner_text("#answer-kind")
    assert "2 of 30 in main" in page.inner_text("#answer-kind")

    row_texts = page.locator("#answer-age tbody tr").all_inner_texts()
    assert [text.split()[0] for text in row_texts] == ["main", *EXTERNAL_COHORT_SIZES]
    external = read_report_table(study_directory, "external").query("task == 'age' and recommended")
    for text, row in zip(row_texts[1:], external.itertuples(), strict=True):
        assert f"{row.score:.2f} ({row.ci_low:.2f} to {row.ci_high:.2f})" in text
        assert f"{row.bias:+.2f}".replace("-", "−") in text

    p_value = read_report_table(study_directory, "permutations").set_index("task").p["age"]
    assert f"p = {p_value:.2f}" in age_answer
    assert page.locator("#task-group table", has_text="±").count() == 2  # the ages, by cohort and by class


def test_markup_in_a_class_name_is_escaped(page, study_directory):
    assert "<b>x</b>: 10" in page.inner_text("#task-kind")
    assert page.locator("#task-kind b").count() == 0
    assert "&lt;b&gt;x&lt;/b&gt;" in (study_directory / paths.FIGURES_DIRECTORY / "kind-predictions.svg").read_text()


def test_each_figure_and_table_has_a_caption_and_its_files(page, study_directory):
    assert page.locator("table, img.chart").count() == page.locator("figure:is(.table, .drawn) > figcaption").count()
    assert page.locator("main > :not(#tripod) :is(.table, .drawn):not(:has(.files a))").count() == 0

    links = page.eval_on_selector_all(".files a", "links => links.map(link => link.getAttribute('href'))")
    linked_paths = {study_directory / paths.REPORT_DIRECTORY / unquote(link) for link in links}
    figure_directory = study_directory / paths.FIGURES_DIRECTORY
    assert all(path.exists() for path in linked_paths)
    assert set(figure_directory.iterdir()) < linked_paths

    assert (figure_directory / "group-calibration.pdf").read_bytes().startswith(b"%PDF")
    svg = (figure_directory / "age-predictions.svg").read_text()
    assert all(text in svg for text in ("Predicted age (years)", "n = 30", "Mean absolute error (years)"))
    assert min(page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")) > 100


def test_a4_print_loses_no_column_and_hides_no_row(page):
    assert page.locator("details:not([open])").count()
    page.pdf(format="A4", page_ranges="1")
    assert page.locator("details:not([open])").count() == 0
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_TEXT_WIDTH_PIXELS, "height": 1000})
    assert page.eval_on_selector_all("th, td, img", LIST_OVERFLOWING_ELEMENTS) == []
    assert page.locator("tr:visible").count() == page.locator("tr").count()


def test_phone_shows_the_main_numbers_and_legible_panels(page):
    page.set_viewport_size({"width": PHONE_WIDTH_PIXELS, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH_PIXELS
    assert page.eval_on_selector_all(":is(#cost, #answer) td:nth-child(-n + 3)", LIST_OVERFLOWING_ELEMENTS) == []
    assert page.locator("img[alt^='Predicted against true values for age']").bounding_box()["height"] > 3 * 150


def test_each_row_keeps_its_name_in_view_when_a_phone_scrolls_the_table(page):
    page.set_viewport_size({"width": PHONE_WIDTH_PIXELS, "height": 800})
    scroll_to_end = "regions => regions.filter(region => (region.scrollLeft = 1e4, region.scrollLeft > 50)).length"
    assert page.eval_on_selector_all(".scroll:has(table)", scroll_to_end) >= 3
    cells = page.eval_on_selector_all("tbody:not(.more) td:first-child", DESCRIBE_CELLS)
    assert min(cell["left"] for cell in cells) >= 0
    assert max(cell["right"] for cell in cells) < PHONE_WIDTH_PIXELS / 2
    assert "rgba(0, 0, 0, 0)" not in {cell["background"] for cell in cells}  # or the numbers would show through


@pytest.mark.parametrize(
    ("media", "scheme", "is_dark"), [("screen", "light", False), ("screen", "dark", True), ("print", "dark", False)]
)
def test_text_and_charts_are_legible_in_each_theme_and_print_stays_light(page, media, scheme, is_dark):
    page.emulate_media(media=media, color_scheme=scheme)
    for colours in set(map(tuple, page.evaluate(LIST_TEXT_COLOURS))):
        text, background = (compute_luminance(list(map(int, re.findall(r"\d+", colour)))) for colour in colours)
        assert (background < text) == is_dark, colours
        assert (max(text, background) + 0.05) / (min(text, background) + 0.05) >= MIN_CONTRAST_RATIO, colours

    screenshot = page.locator("img[alt^='Learning curve of age']").screenshot()
    luminances = compute_luminance(PIL.Image.open(BytesIO(screenshot)).convert("RGB"))
    assert (np.median(luminances) < 0.05) == is_dark
    assert np.ptp(luminances) > 0.7


def test_alt_text_says_what_each_figure_shows(page, study_directory):
    alt_texts = page.eval_on_selector_all("img", "images => images.map(image => image.alt)")
    figure_names = [path.stem for path in (study_directory / paths.FIGURES_DIRECTORY).glob("*-*.svg")]
    assert [text for text in alt_texts if len(text.split()) < 8 or any(name in text for name in figure_names)] == []
    score = read_report_table(study_directory, "recommendations").set_index("task").score["group"]
    assert any(text.startswith("ROC curves for group") and f"{score:.3f} in main" in text for text in alt_texts)


def test_confusion_matrix_of_two_classes_agrees_with_the_opening_table(page, study_directory):
    rows = page.locator("#task-group .table", has_text="in the external cohort flat").first.locator("tbody tr")
    assert [text.split() for text in rows.all_inner_texts()] == [["well", "1", "0", "1"], ["ill", "1", "0", "1"]]

    metrics = read_report_table(study_directory, "classes").set_index(["task", "cohort", "class", "metric"]).value
    recommendations = read_report_table(study_directory, "recommendations")
    external = read_report_table(study_directory, "external").query("recommended")
    for row in pd.concat([recommendations, external]).query("task == 'group'").itertuples():
        actual = [metrics["group", row.cohort, "ill", name] for name in ("sensitivity", "specificity")]
        assert actual == pytest.approx([row.sensitivity, row.specificity], nan_ok=True)


def test_page_shows_the_error_by_range_and_what_the_cohort_can_show(page, study_directory):
    ranges = read_report_table(study_directory, "target_ranges").query("cohort == 'older'")
    table = page.locator("#task-age .table", has_text="Cohort and range")
    table.get_by_label("Show all").check()
    for row in ranges.itertuples():
        text = table.locator("tr", has_text=f"older, {row.range} ").inner_text()
        assert f"{row.bias:+.2f}".replace("-", "−") in text
        assert ("large" in text) == row.biased
    assert page.locator("#task-age img[alt^='Dot plot of the bias of age']").is_visible()
    assert "the cohort is too small to show one the size of the margin" in page.inner_text("#answer-kind")
