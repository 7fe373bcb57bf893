"""Tests of the TSV files that brainsweep writes."""

from brainsweep.utils.files import read_tsv, write_tsv


def test_write_tsv_escapes_formulas_and_read_tsv_restores_them(tmp_path):
    path = tmp_path / "out.tsv"
    texts = ["=1+1", "+a", "-a", "@a", "'quoted", "a\tb", "-1", "007"]
    write_tsv(path, [{"text": text} for text in texts], leading_columns=[])
    assert path.read_text().splitlines()[1:5] == ["'=1+1", "'+a", "'-a", "'@a"]
    assert [row["text"] for row in read_tsv(path)] == texts
