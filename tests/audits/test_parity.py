"""Demographic parity and equalised odds, and --attribute_words."""

import json

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference
from hypothesis import given
from hypothesis import strategies as st

import cdplugin
from cdplugin.core.rows import Column, Rows
from cdplugin.evaluation.parity import parity_gaps
from cdplugin.evaluation.predictions import Predictions
from tests import support

THEIRS = {"demographic_parity": demographic_parity_difference, "equalized_odds": equalized_odds_difference}


@given(st.integers(0, 1000), st.integers(2, 4), st.integers(1, 2))
def test_they_equal_fairlearns(seed, n_values, n_attributes):
    rng = np.random.default_rng(seed)
    y, z = rng.integers(2, size=600), rng.integers(n_values, size=(600, n_attributes))
    pred = (y + rng.normal(0.3 * z.sum(axis=1), 1) > 0.8).astype(int)
    found = cdplugin.audit(label=y, pred=pred, attribute=z)
    for name, theirs in THEIRS.items():
        assert found[name] == pytest.approx(theirs(y, pred, sensitive_features=z), abs=1e-12)
        assert found["intervals"][name][0] <= found[name] <= found["intervals"][name][1]


def test_with_more_classes_each_is_set_against_the_rest():
    y, pred, z = np.random.default_rng(0).integers(3, size=(3, 300))
    found = cdplugin.audit(label=y, pred=pred, attribute=z)
    for name, theirs in THEIRS.items():
        assert found[name] == pytest.approx(max(theirs(y == k, pred == k, sensitive_features=z) for k in range(3)))


def test_a_rate_without_rows_is_no_gap():
    found = cdplugin.audit(label=[0, 1, 0, 0], pred=[0, 1, 0, 0], attribute=list("aabb"))
    assert (found["demographic_parity"], found["equalized_odds"]) == (0.5, 0)
    assert "demographic_parity" not in cdplugin.audit(label=[0, 1], pred=[0, 1])


@pytest.mark.parametrize(
    ("true_positive", "n", "copies"),
    [
        ([0.8, 0.8], 400, 1),
        ([0.8] * 6, 300, 1),
        ([0.95, 0.6], 60, 1),
        ([0.9, 0.9, 0.6, 0.6], 2000, 1),
        ([0.9, 0.7], 100, 5),
    ],
)
def test_the_intervals_hold_the_truth(true_positive, n, copies):
    rng, rates, hits = np.random.default_rng(0), np.array(true_positive), []
    truth = {"demographic_parity": np.ptp(rates) / 2, "equalized_odds": np.ptp(rates)}
    for _ in range(300):
        y, z = rng.integers(2, size=n), rng.integers(len(rates), size=n)
        pred, same = (rng.random(n) < np.where(y, rates[z], 0.2)).astype(int), np.arange(n).repeat(copies)
        rows = Rows.build(Column.of("y", y[same]), [Column.of("z", z[same])], id=same)
        gaps = parity_gaps(Predictions(rows, None, pred[same]))
        hits.append([gaps[name].interval[0] <= truth[name] <= gaps[name].interval[1] for name in truth])
    assert np.mean(hits, axis=0).min() >= 0.94


def test_words_make_the_groups_and_a_gap_can_fail_a_build(capsys, refused):
    frame = pd.DataFrame(support.review_rows())
    has_she = frame.body.str.contains(r"\bshe\b")
    frame.assign(guess=frame.rating.mask(has_she, "good"), she=has_she).to_csv("reviews.csv", index=False)
    audit = "cdplugin audit reviews.csv --label rating --pred guess"
    assert support.shell(f"{audit} --text body --attribute_words She --json --max equalized_odds=0.1") == 1
    by_words = json.loads(capsys.readouterr().out)
    by_column = cdplugin.audit("reviews.csv", label="rating", pred="guess", attribute="she")
    assert by_words["equalized_odds"] == 1 and by_words["demographic_parity"] == by_column["demographic_parity"]
    assert support.shell(f"{audit} --attribute she") == 0 and "equalised odds gap" in capsys.readouterr().out
    refused(f"{audit} --attribute_words she", "--text")
    refused(f"{audit} --attribute she --max demographic_parity=5", "0 to 1")
