"""The one rule for choosing, and the one loop over folds."""

import numpy as np
import pytest

from cdplugin.causal.crossfit import dealt, out_of_sample
from cdplugin.core.selection import Selection, mean_scores


@pytest.mark.parametrize(
    ("scores", "highest", "lowest"),
    [
        ([0.2, 0.7, 0.1], 1, 2),
        ([np.nan, 0.2, None, 0.3], 3, 1),
        ([np.nan, None], 0, 0),
        ([0.5, 0.5], 0, 0),
        ([(0.5, 0.6), (0.5, 0.8), (0.5, 0.8)], 1, 1),
        ([(0.5, 0.9), (0.6, 0.1), (None, 1.0)], 1, 0),
    ],
)
def test_nan_loses_and_a_tie_goes_to_the_higher_accuracy_and_then_the_earlier(scores, highest, lowest):
    assert Selection().best(range(len(scores)), scores.__getitem__) == highest
    assert Selection(lower_is_better=True).best(range(len(scores)), scores.__getitem__) == lowest


def test_equal_sums_tie_and_one_undefined_seed_leaves_no_mean():
    assert mean_scores([(0.1, 1), (0.2, 0)]) == mean_scores([(0.3, 1), (0.0, 0)]) == (0.15, 0.5)
    assert np.isnan(mean_scores([(0.9, 1), (None, 1)])[0])


def test_rows_are_dealt_out_in_the_given_order():
    assert dealt(np.array([4, 0, 3, 1, 2]), 3).tolist() == [1, 0, 1, 2, 0]


def test_each_row_is_answered_by_the_other_folds_alone():
    values = np.array([1, 10, 100, 1000, 10_000])
    found = out_of_sample(lambda rest, asked: [[row, values[rest].sum()] for row in asked], np.array([2, 0, 2, 5, 0]))
    assert found.tolist() == [[0, 11_010], [1, 1101], [2, 11_010], [3, 10_111], [4, 1101]]
