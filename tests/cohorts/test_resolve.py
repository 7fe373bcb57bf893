"""Tests of the errors that prevent a study from being resolved into a plan."""

import re

import pytest

from brainsweep.utils import paths
from brainsweep.utils.errors import UserError
from tests.cohorts.support import AGE_TASK, CLEAN_TABLE, SEX_TASK, TABLE_ROWS, add_column, resolve_table, run_check
from tests.studies import SmallStudy

CDR_TASK = {"cohort": "a", "target": "cdr", "kind": "classification", "classes": {"well": "0", "ill": "other"}}
SEMICOLON_TABLE = CLEAN_TABLE.replace(",", ";")


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (CLEAN_TABLE.replace("subject", "id"), {}, "has no column 'subject'"),
        (CLEAN_TABLE.replace("sex", "age"), {}, "has the column 'age' twice"),
        (bytes(range(256)), {}, "has no column"),
        (CLEAN_TABLE.splitlines()[0], {}, "lists no scans"),
        (CLEAN_TABLE.replace("23.5", "23,5"), {}, "Line 3 of a.csv has more cells"),
        (CLEAN_TABLE.replace("23.5", '"23.5'), {}, "Check its quotes"),
        (CLEAN_TABLE.replace("23.5,", ""), {}, "Line 3 of a.csv has fewer cells"),
        (CLEAN_TABLE.replace("23.5", "90+"), {}, "not '90+' on line 3"),
        (CLEAN_TABLE.replace("23.5", "inf"), {}, "not 'inf' on line 3"),
        (CLEAN_TABLE.replace("23.5", "1e999"), {}, "not '1e999' on line 3"),
        (CLEAN_TABLE.replace("23.5", "-9999"), {}, "add `missing: [-9999]`"),
        (SEMICOLON_TABLE.replace(".5", ",500"), {}, "decimals or thousands"),
        (CLEAN_TABLE.replace("001", "000"), {}, "Lines 2 and 3 of a.csv would both be the scan 000_T1w"),
        (CLEAN_TABLE.replace("000", "ab").replace("001", "AB"), {}, "Spell it one way"),
        (
            SEMICOLON_TABLE.replace(".5", ",5").replace(";F", ";1.041").replace(";M", ";994"),
            {"tasks": {"t": AGE_TASK | {"target": "sex"}}},
            "point may mark thousands",
        ),
        (
            add_column("cdr", [0, 1, -9999] * 4),
            {"tasks": {"t": AGE_TASK | {"confounds": "cdr"}}},
            "add `missing: [-9999]`",
        ),
        (add_column("cdr", [0, 1, "NK"] * 4), {"tasks": {"t": CDR_TASK}}, "would put 'NK' in the class `other`"),
        (CLEAN_TABLE + TABLE_ROWS[0] + "X\n" + TABLE_ROWS[1] + "X", {}, "Lines 3 and 15 of a.csv would both be"),
        (CLEAN_TABLE.replace("001", "7"), {}, "has the subject '007', which is '7' above"),
        (CLEAN_TABLE.replace("23.5", "-1"), {}, "add `missing: [-1]`"),
        (CLEAN_TABLE.replace("001,", ","), {}, "Line 3 of a.csv has no subject"),
        (CLEAN_TABLE.replace(",M", ",F"), {}, "only the class 'F'"),
        (CLEAN_TABLE.replace(",F", ",W"), {}, "no class 'F'"),
        (CLEAN_TABLE.replace("23.5,M", "23.5,?"), {}, "would take '?' for a class"),
        (CLEAN_TABLE, {"cohort": {"exclude": ["7"]}}, "`exclude` lists '7'"),
        (CLEAN_TABLE, {"cohort": {"stratify": ["site"]}}, "the column 'site'"),
        (CLEAN_TABLE, {"tasks": {"t": AGE_TASK | {"kind": "classification"}}}, "set `kind: regression`"),
        (CLEAN_TABLE, {"tasks": {"t": AGE_TASK | {"modalities": ["FLAIR"]}}}, "needs the modality 'FLAIR'"),
        (
            CLEAN_TABLE,
            {"tasks": {"t": SEX_TASK | {"external": "b"}}, "external": CLEAN_TABLE.replace(",M", ",2")},
            "the class '2'",
        ),
        (CLEAN_TABLE, {"preprocessing": {"template": "none.nii"}}, "template none.nii does not exist"),
        (add_column("fold", [0, 1] * 6), {}, "has no subjects to test"),
        (add_column("fold", [""] + [1] * 11), {}, "Line 2 of a.csv has the fold ''"),
    ],
)
def test_ambiguous_or_wrong_table_is_refused_with_cause(text, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        resolve_table(text, **settings)


def test_check_lists_every_error_at_once_and_writes_nothing(tmp_path):
    study = SmallStudy(tmp_path, "unused/model")
    (tmp_path / "scans/1.nii.gz").write_bytes(b"no image")
    study.tables["main"][2]["age"] = "ninety"
    study.settings["tasks"]["group"]["target"] = "grop"
    study.settings["tasks"]["age"] = AGE_TASK | {"cohort": "main"}
    study.settings["cohorts"]["other"] = {"table": "nowhere.tsv"}
    del study.settings["methods"]

    output = run_check(study.write_files().read_text(), expect_success=False)
    assert "There are 4 problems" in output
    assert "nowhere.tsv cannot be read" in output
    assert "Did you mean 'group'" in output
    assert "'ninety' on line 4" in output
    assert "1.nii.gz" in output
    assert not paths.RESULTS_DIRECTORY.exists()
