"""The transfer matrix, against tables 3 and A14 of arXiv 2606.08164."""

import pytest

from brainsweep.analysis.transfer import compute_transfer_cells

LEVEL_PAIRS = [("P2", "P2"), ("P2", "P7"), ("P7", "P2"), ("P7", "P7")]


@pytest.mark.parametrize(
    ("aurocs", "expected_difference", "expected_closure_percent"),
    [
        ((0.6756, 0.7289, 0.6378, 0.7533), 0.0533, 68.6),
        ((0.6789, 0.7330, 0.6574, 0.7456), 0.0541, 81.1),
        ((0.6638, 0.7210, 0.6050, 0.6967), 0.0572, 173.9),
        ((0.6262, 0.7607, 0.6593, 0.7526), 0.1345, 106.4),
    ],
)
def test_gap_closure_matches_the_published_tables(aurocs, expected_difference, expected_closure_percent):
    scores = dict(zip(LEVEL_PAIRS, aurocs, strict=True))
    _, p2_on_p7, p7_on_p2, _ = compute_transfer_cells(scores, direction=1)
    assert round(p2_on_p7["difference"], 4) == expected_difference
    assert round(100 * p2_on_p7["gap_closure"], 1) == expected_closure_percent
    assert "gap_closure" not in p7_on_p2
    assert p7_on_p2["reason"] == "no gap: on their own data, P2 is no better than P7"

    errors = {levels: 9 - score for levels, score in scores.items()}
    _, error_cell, _, _ = compute_transfer_cells(errors, direction=-1)
    assert error_cell["gap_closure"] == pytest.approx(p2_on_p7["gap_closure"])
