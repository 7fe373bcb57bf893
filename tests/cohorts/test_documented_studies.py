"""Tests of the example studies in docs/cohorts.md, on made-up tables with the layouts of the published datasets."""

import re

import pandas as pd
import xlwt

from tests.cohorts.support import resolve_study_file, run_check, save_blank_scans, write_bids_directory
from tests.studies import REPOSITORY

# The first YAML block under each third-level heading, by heading.
EXAMPLE_STUDIES = dict(re.findall(r"(?s)### (.+?)\n.*?```yaml\n(.*?)```", (REPOSITORY / "docs/cohorts.md").read_text()))


def test_adni_example_joins_diagnoses_by_date():
    scan_dates = {"sc": "1/2/2006", "m06": "7/2/2006", "m12": "1/2/2007"}
    rows = [
        {
            "Image Data ID": f"I{100 * index + scan_index}",
            "Subject": f"002_S_{index:04}",
            "Group": ("AD", "CN", "MCI")[index % 3],
            "Sex": "FM"[index % 2],
            "Age": 61 + index if visit == "m12" else 60 + index,
            "Visit": visit,
            "Acq Date": scan_dates[visit],
            "Description": "Localizer" if scan_index == 1 else "MPRAGE",
        }
        for index in range(21)
        for scan_index, visit in enumerate(["m12", "sc", "sc", "m06", "sc"])
    ]
    pd.DataFrame(rows).to_csv("adni.csv", index=False)
    diagnoses = [
        {"PTID": f"002_S_{index:04}", "VISCODE": visit, "EXAMDATE": date, "DIAGNOSIS": (3, 1, 2)[index % 3]}
        for index in range(21)
        for visit, date in (("bl", "2006-01-12"), ("m06", -4), ("m12", "2007-01-05"))
    ]
    diagnoses[8]["DIAGNOSIS"] = 3  # one subject with MCI converts
    pd.DataFrame(diagnoses).to_csv("DXSUM.csv", index=False)
    save_blank_scans(*(f"ADNI/{row['Subject']}/MPRAGE/2006-01-01/{row['Image Data ID']}/scan.nii" for row in rows))

    output = run_check(EXAMPLE_STUDIES["ADNI"])
    assert "matched 63 of 63 visits to DXSUM.csv by nearest date (month-first dates and dates)" in output
    assert "a median of 10 days apart and at most 171" in output
    assert "adni: 15 subjects, 15 visits (CN: 7, dementia: 8)" in output
    assert "adni: 21 subjects, 63 visits" in output
    assert "21 left out with `where: Description`" in output
    assert "21 left out with an earlier run" in output
    assert "confounds: age as a number, sex as 2 categories" in output
    assert resolve_study_file().tasks["ad"].cohorts["adni"].cases[0].scans == ["002_S_0000_sc_run-I2_T1w"]


def test_oasis_1_example_reads_workbook_and_groups_classes():
    ratings = (0, 0.5, 0, 1, None)
    rows = [
        {"ID": f"OAS1_{index:04}_MR1", "M/F": "FM"[index % 2], "Age": 40 + index, "CDR": ratings[index % 5]}
        for index in range(20)
    ]
    rows.append(rows[0] | {"ID": "OAS1_0000_MR2"})
    pd.DataFrame(rows).to_excel("oasis_cross-sectional.xlsx")
    save_blank_scans(*(f"oasis/disc1/{row['ID']}/RAW/{row['ID']}_mpr-1_anon.hdr" for row in rows))

    output = run_check(EXAMPLE_STUDIES["OASIS-1"])
    assert "oasis: 16 subjects, 16 visits (normal: 8, impaired: 8)" in output
    assert "4 left out with no CDR" in output
    assert "`other` takes: 0.5, 1" in output
    assert "1 left out with an earlier visit: OAS1_0000 (MR2)" in output


def test_oasis_3_example_joins_by_days_from_entry():
    subjects = [f"OAS3{number:04}" for number in range(1, 17)]
    pd.DataFrame({"OASISID": subjects, "GENDER": [1, 1, 2, 2] * 4}).to_csv("OASIS3_demographics.csv", index=False)
    visits = [
        {
            "OASISID": subject,
            "days_to_visit": day,
            "age at visit": 60.1 + index + day / 365,
            "CDRTOT": 0.5 if index % 2 and day > 0 else 0.0,
        }
        for index, subject in enumerate(subjects)
        for day in (0, 339)
    ]
    pd.DataFrame(visits).to_csv("OASIS3_UDSb4_cdr.csv", index=False)
    for subject in subjects:
        for session in ("d0300", "d2430"):
            save_blank_scans(f"oasis3/sub-{subject}/ses-{session}/anat/sub-{subject}_ses-{session}_T1w.nii.gz")

    output = run_check(EXAMPLE_STUDIES["OASIS-3"])
    assert "16 of 32 visits to OASIS3_UDSb4_cdr.csv by nearest date (days from entry), a median of 39 days" in output
    assert "16 have no date, or no row within 180 days: sub-OAS30001 (ses-d2430)" in output
    assert "oasis3: 16 subjects, 16 visits (normal: 8, impaired: 8)" in output
    assert "participants.tsv" not in output


def test_abide_example_holds_out_sites_and_needs_missing_code():
    sites = ["UM_1", "UM_2", "NYU", "MAX_MUN", "PITT", "YALE", "KKI"]
    rows = [
        {
            "SITE_ID": sites[index % 7],
            "SUB_ID": 50000 + index,
            "DX_GROUP": 1 + index % 2,
            "AGE_AT_SCAN": 8 + index / 3,
            "SEX": 1 + index // 30,
            "FIQ": 90 + index if index % 9 else -9999,
        }
        for index in range(42)
    ]
    pd.DataFrame(rows).to_csv("Phenotypic_V1_0b.csv")
    for row in rows[1:]:
        save_blank_scans(f"abide/{row['SITE_ID'].title()}/00{row['SUB_ID']}/session_1/anat_1/mprage.nii.gz")

    assert "1 left out with no T1w file: 50000" in run_check(EXAMPLE_STUDIES["ABIDE"])
    cohort = resolve_study_file().cohorts["abide"]
    assert len({(cohort.groups[subject], fold) for subject, fold in cohort.folds.items()}) == 6
    study_without_code = EXAMPLE_STUDIES["ABIDE"].replace("missing: [-9999]", "")
    assert "holds -9999 on line 11, 20, 29, 38" in run_check(study_without_code, expect_success=False)


def test_ucsf_pdgm_example_finds_two_modalities_per_visit():
    states = ["wildtype", "IDH1 p.R132H", "wildtype", "mutated (NOS)"]
    rows = [
        {
            "ID": f"UCSF-PDGM-{number:03}",
            "Age at MRI": 30 + number,
            "WHO CNS Grade": 2 + number % 3,
            "IDH": states[number % 4],
        }
        for number in range(4, 20)
    ]
    rows.append(rows[0] | {"ID": "UCSF-PDGM-0004_FU007d"})
    pd.DataFrame(rows).to_csv("UCSF-PDGM-metadata_v5.csv", index=False)
    visit_names = [f"UCSF-PDGM-{number:04}" for number in range(4, 20)] + ["UCSF-PDGM-0004_FU007d"]
    for name in visit_names:
        save_blank_scans(*(f"pdgm/{name}_nifti/{name}_{suffix}.nii.gz" for suffix in ("FLAIR", "T1c", "T1c_bias")))

    output = run_check(EXAMPLE_STUDIES["UCSF-PDGM"])
    assert "34 scans (FLAIR: 17, T1c: 17)" in output
    assert "16 visits (wildtype: 8, mutant: 8)" in output
    misspelled_study = EXAMPLE_STUDIES["UCSF-PDGM"].replace("[wildtype]", "[wild-type]")
    assert "Did you mean 'wildtype'" in run_check(misspelled_study, expect_success=False)


def test_pooled_example_combines_workbook_and_bids_cohorts():
    rows = [("IXI_ID", "AGE"), *((number, 25 + 3.5 * number) for number in range(1, 9)), (1, 28.5)]
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("Table")
    for row_index, cells in enumerate(rows):
        for column_index, cell in enumerate(cells):
            sheet.write(row_index, column_index, cell)
    workbook.save("IXI.xls")
    save_blank_scans(*(f"ixi/IXI{number:03}-Guys-08{number}-T1.nii.gz" for number in range(1, 9)))
    write_bids_directory("long579", [5, 6, 7, 8], sessions=("ses-5", "ses-7"))
    write_bids_directory("petfrog", [15, 20, 25, 45])

    output = run_check(EXAMPLE_STUDIES["A pooled age cohort"])
    assert "lifespan: 11 subjects, 15 visits, from 5 to 39" in output
    assert "3 names are in several sources" in output
    assert list(resolve_study_file().unsimulated_cohorts) == ["lifespan"]
