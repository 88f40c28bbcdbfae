"""The test behind a scan's "confirmed"."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import fisher_exact

from cdplugin.scans.candidates import Counts, holm


def counts_of(has_cue, y, is_wrong, n_classes=2):
    return Counts.of(np.array(has_cue, float).reshape(len(y), -1), np.array(y), np.array(is_wrong, bool), n_classes)


def test_figures_worked_out_by_hand():
    """Each class has 10 rows and 2 errors, and those are the 2 rows where cue and label disagree."""
    y, has_cue = [0] * 10 + [1] * 10, [1] * 2 + [0] * 10 + [1] * 8
    counts = counts_of(has_cue, y, np.array(has_cue) != y)
    assert counts.leanings(np.array([1])) == pytest.approx(2 * 1.6 / (2 * 2 * 0.2 * 0.8 * 8 / 9) ** 0.5)
    assert counts.p_value(0, 1) == pytest.approx(fisher_exact([[8, 2], [2, 8]], "greater").pvalue)  # above 1 / 45²
    y, has_cue = y * 3, has_cue * 3
    is_wrong = np.isin(np.arange(60), [0, 10])  # one error in each class, among its 6 disagreeing rows of 30
    assert counts_of(has_cue, y, is_wrong).p_value(0, 1) == pytest.approx((6 / 30) ** 2)


def test_holm():
    assert holm(np.array([0.04, 0.01, 0.03, 0.6])) == pytest.approx([0.09, 0.04, 0.09, 0.6])


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 1), st.booleans()), min_size=1, max_size=40))
def test_having_a_cue_of_one_class_is_lacking_a_cue_of_the_other(rows):
    has_cue, y, is_wrong = map(np.array, zip(*rows, strict=True))
    counts = counts_of(np.column_stack([has_cue, ~has_cue]), y, is_wrong)
    assert counts.p_value(0, 1) == pytest.approx(counts.p_value(1, 0))
    assert np.ptp(counts.leanings(np.array([1, 0]))) == pytest.approx(0)


@pytest.mark.parametrize("null", ["the cue is tied to the label, and ignored", "the model leans on an untied cue"])
def test_false_alarms_are_as_rare_as_claimed(null):
    """Five cues are tested at once, and the first class is much the hardest."""
    rng, alarms = np.random.default_rng(0), []
    for _ in range(300):
        y = rng.integers(3, size=300)
        is_tied = null.endswith("ignored")
        has_cue = rng.random((300, 5)) < (np.where(y == 1, 0.8, 0.2)[:, None] if is_tied else 0.3)
        error_rate = np.where(y == 0, 0.4, 0.1) + (0 if is_tied else 0.5 * (has_cue[:, 0] != (y == 1)))
        counts = counts_of(has_cue, y, rng.random(300) < error_rate, 3)
        alarms.append(holm(np.array([counts.p_value(cue, 1) for cue in range(5)])).min() < 0.05)
    assert np.mean(alarms) <= 0.075  # two standard errors above 5%
