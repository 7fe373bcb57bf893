"""The figures of maps, and their sentences in the methods text."""

import re
from types import SimpleNamespace

import nibabel as nib
import numpy as np

from brainsweep.analysis.maps import build_maps_table, build_peaks_table
from brainsweep.report.environment import create_environment
from brainsweep.report.figures import FigureWriter
from brainsweep.report.map_figures import draw_maps
from brainsweep.report.map_text import describe_maps
from brainsweep.report.tables import convert_to_records
from brainsweep.utils.text import resolve_citations
from tests.analysis.test_maps import create_voxel_map
from tests.support import make_ellipsoid, save_nifti


def test_each_map_has_a_labelled_figure_and_its_own_files_even_if_it_is_zero(tmp_path):
    voxel_map = create_voxel_map(atlas=None)
    zeros = np.zeros_like(voxel_map.pattern.slopes)
    empty_map = voxel_map._replace(pattern=voxel_map.pattern._replace(slopes=zeros, is_significant=zeros > 0))
    assert build_peaks_table(empty_map).empty

    template_path = save_nifti(tmp_path / "template.nii.gz", 1.0 * (make_ellipsoid(0) > 5), np.diag([2.0, 2, 2, 1]))
    figures = FigureWriter(tmp_path / "figures", [])
    voxel_maps = [voxel_map, empty_map]
    table = draw_maps(figures, build_maps_table(voxel_maps), voxel_maps, template_path)
    assert table.figure.tolist() == ["age-map-1", "age-map-2"]
    for name, voxel_count in zip(table.figure, [33, 0], strict=True):
        assert "per SD of the prediction" in (figures.directory / f"{name}.svg").read_text()
        assert (figures.directory / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert np.count_nonzero(nib.load(figures.directory / f"{name}.nii.gz").get_fdata()) == voxel_count
    assert "2 significant clusters" in figures.saved["age-map-1"].alt_text

    columns = {"method": "tissue", "level": "P7", "probe": "linear", "modality": "T1w", "class": ""}
    description = {"adjusted_for": "", "atlas": "", "reason": "No weights."}
    tables = {
        "maps": convert_to_records(table[:1].assign(**columns, **description)),
        "peaks": convert_to_records(build_peaks_table(voxel_map).assign(**columns)),
        "regions": [],
    }
    template = create_environment().from_string('{% import "macros.html" as macros %}{% include "maps.html" %}')
    html = template.render(section=SimpleNamespace(name="age", tables=tables), figures=figures.saved)
    assert "The regions are not named or tested. No weights." in html
    assert "The 2 significant clusters" in html
    assert "adjusted" not in html
    links = set(re.findall(r'href="([^"]*)"', html)) - {"peaks.tsv"}
    assert len(links) == 4
    assert all(link.startswith("figures/") and (tmp_path / link).is_file() for link in links)


def compose_text(*rows):
    defaults = {"task": "age", "adjusted_for": "", "permuted": "subjects", "atlas": ""}
    text, _ = resolve_citations(" ".join(describe_maps([defaults | row for row in rows])))
    return text


def test_methods_text_names_only_what_each_map_recorded():
    assert compose_text() == ""
    plain_text = compose_text({})
    assert "999 permutations of subjects." in plain_text
    assert not any(word in plain_text for word in ["adjusted", "region", "site", "families"])

    adjusted_row = {"task": "stage", "adjusted_for": "sex", "permuted": "families within sites", "atlas": "network"}
    text = compose_text({"atlas": "network"}, adjusted_row)
    assert "The maps of stage were adjusted for sex." in text
    assert "The tests of age used 999 permutations of subjects." in text
    assert "The tests of stage used 999 permutations of families within sites (Winkler" in text
    assert "each region's mean" in text
    assert "Plis" in text
    assert "Plis" not in compose_text({"atlas": "study"})
