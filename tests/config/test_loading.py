"""Tests of reading and validating study files."""

import re
from pathlib import Path

import pytest

from brainsweep.config.loading import load_study
from brainsweep.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("working_directory")

STUDY_PATH = Path("study.yaml")
COHORT = "cohorts: {a: {table: a.tsv}}\n"


def load_study_text(text, **overrides):
    STUDY_PATH.write_text(text)
    return load_study([STUDY_PATH], overrides)


def build_nested_aliases(first_value, template):
    """Return YAML in which each of six keys refers to the previous one nine times, inside `template`."""
    lines = [f"k0: &k0 {first_value}"]
    for index in range(1, 7):
        aliases = ", ".join([f"*k{index - 1}"] * 9)
        lines.append(f"k{index}: &k{index} {template % aliases}")
    return "\n".join(lines) + "\n"


def test_defaults_match_papers():
    study = load_study_text(COHORT)
    assert study.folds == 5
    assert study.preprocessing.size == 192
    assert study.preprocessing.spacing == 1
    assert study.encoder.image_size == 256
    assert study.encoder.model == "facebook/dinov3-vitb16-pretrain-lvd1689m"
    assert study.methods["mvr"].fit_parameters == {
        "version": 1,
        "kind": "mvr",
        "components": 16,
        "scales": [1, 2, 4, 8, 16],
        "samples": 256,
        "corpus": [],
    }


def test_scalars_are_converted_by_field_type_and_not_by_yaml():
    study = load_study_text(
        "cohorts: {a: {table: a.tsv, exclude: [007, 1_000, 1e3], missing: -9999}}\n"
        "tasks: {t: {cohort: a, target: 2024, kind: classification, positive: no}}\n"
        "levels: P2\nmethods:\n  mvr:\n  all: {kind: mvr, samples: null}\nencoder:\n",
        preprocessing={"size": 96},
    )
    assert study.cohorts["a"].exclude == ["007", "1_000", "1e3"]
    assert study.cohorts["a"].missing == ["-9999"]
    assert study.tasks["t"].target == "2024"
    assert study.tasks["t"].positive == "no"
    assert study.levels == ["P2"]
    assert [method.samples for method in study.methods.values()] == [256, None]
    assert study.preprocessing.size == 96


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (COHORT + "methods: {mvr: {component: 4}}", "methods.mvr: unknown key 'component'. Did you mean 'components'?"),
        (COHORT + "engine: itk", "It belongs in the preprocessing settings"),
        (COHORT + "encoder: dinov2", "encoder: Input should be a valid dictionary, not 'dinov2'."),
        (COHORT + "methods: {mvr4: {}}", "methods.mvr4: no method is of the kind 'mvr4'"),
        (COHORT + "methods: {mae: {patch: 10}}", "a larger multiple"),
        (COHORT + "methods: {jepa: {corpus: b}}", "names no known cohort, 'b'"),
        (COHORT + "methods: {jepa: {width: 100}}", "methods.jepa: `width` must be a multiple of `heads`"),
        (COHORT + "levels: [P8]", "'P8' is unknown"),
        (COHORT + "folds: 1", "folds: Input should be greater than or equal to 2"),
        (COHORT + "folds: 3\nfolds: 4", "the key 'folds' is given twice"),
        (COHORT + "tasks: {t: {cohort: a, target: x}}", "tasks.t.kind: this key is required"),
        (COHORT + "tasks: {t: {cohort: aa, target: x, kind: regression}}", "Did you mean 'a'?"),
        (COHORT + "tasks: {t: {cohort: a, target: x, kind: regression, external: a}}", "its own cohort as external"),
        ("cohorts: {../a: {table: a.tsv}}", "a name may hold only"),
        ("cohorts: {a: {}}", "one of `table`, `bids`, `pool` and `synthetic`"),
        (COHORT + "methods: {scratch: {training: {epochs: 3}}}", "`epochs` must exceed `warm_up`"),
        (COHORT + "methods: {mvr: {}, scratch: {}, ensemble: {methods: [mvr, scratch]}}", "and not 'scratch'"),
        (COHORT + "methods: {covariates: {}}", "needs `columns`"),
        (COHORT + "tasks: {t: {cohort: a, target: x, kind: segmentation}}", "no method serves task 't'"),
        (
            COHORT + "tasks: {t: {cohort: a, target: x, kind: regression, labels: 1}}",
            "belongs in the segmentation settings",
        ),
        (COHORT + "same_person: [[a/1, 2]]", "as cohort/subject"),
        ("cohorts: {a: {table: a, split_by: site}, all: {pool: a}}", "Move its `split_by`"),
        ("cohorts: {a: {table: a}, all: {pool: a}}\nsame_person: [[a/1, a/2]]", "as 'all/a-1'"),
        ("cohorts: [", "line 1"),
        ("", "must hold keys"),
    ],
)
def test_invalid_study_raises_error_that_names_cause(text, expected_message):
    with pytest.raises(UserError, match=re.escape(expected_message)):
        load_study_text(text)


def test_adapter_arguments_keep_yaml_types():
    method = "{weights: w, build: a.b:c, arguments: {depth: 12, name: '7', flags: [0.5, true]}}"
    settings = load_study_text(f"{COHORT}methods: {{3dino: {method}}}").methods["3dino"]
    assert settings.arguments == {"depth": 12, "name": "7", "flags": [0.5, True]}


def test_overriding_one_input_key_keeps_other_defaults_of_kind():
    method = "{weights: w, build: a.b:c, input: {channels: 2}}"
    settings = load_study_text(f"{COHORT}methods: {{3dino: {method}}}").methods["3dino"]
    assert settings.input.channels == 2
    assert settings.input.shape == (112, 112, 112)
    assert settings.entry == "teacher"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_study_saved_on_windows_is_read(encoding):
    text = "cohorts:\r\n  a:\xa0{table: données\\a.csv, missing: [0000-00-00, null, 12:30]}\r\n"
    STUDY_PATH.write_bytes(text.encode(encoding))
    cohort = load_study([STUDY_PATH]).cohorts["a"]
    assert cohort.table == Path("données/a.csv")
    assert cohort.missing == ["0000-00-00", "12:30"]


def test_yaml_aliases_and_merge_keys_are_expanded():
    study = load_study_text("cohorts: {a: &a {table: a.tsv, missing: {iq: -7}}, b: {<<: *a, table: b.tsv}}")
    assert study.cohorts["b"].table == Path("b.tsv")
    assert study.cohorts["b"].missing == {"iq": ["-7"]}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        pytest.param(build_nested_aliases("[x, y]", "[%s]"), "its aliases", id="nested aliases"),
        pytest.param(build_nested_aliases("{x: y}", "{<<: [%s]}"), "its aliases", id="nested merges"),
        pytest.param("cohorts: &a {b: *a}", "levels deep", id="recursive alias"),
        pytest.param("cohorts: " + "[" * 5000 + "]" * 5000, "levels deep", id="deep nesting"),
        pytest.param("#" * 2**20, "over the limit", id="large file"),
        pytest.param(COHORT + "methods: {a: {arguments: {day: 0000-00-00}}}", "cannot be read", id="invalid date"),
    ],
)
def test_yaml_that_cannot_be_constructed_is_rejected(text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_study_text(text)
