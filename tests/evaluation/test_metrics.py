import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

from cdplugin import Predictions, UserError
from cdplugin.causal.temperature import fit_temperature
from cdplugin.evaluation import metrics
from cdplugin.evaluation.intervals import intervals, wilson
from cdplugin.evaluation.readable import readable
from cdplugin.evaluation.summary import summarise
from tests.support import predicted, rows_of, scored


def test_correlation_within_one_class():
    assert metrics.corr_within_y(scored([1] * 4, [0, 1, 1, 1], [0, 0, 1, 1]))["1"] == pytest.approx(0.5774, abs=1e-4)


def test_a_nominal_attribute_gets_the_correlation_ratio():
    assert metrics.corr_within_y(scored([1] * 3, [0, 1, 2], [0, 1, 0]))["1"] == pytest.approx(1)


@given(st.integers(0, 9999), st.booleans())
def test_correlations_agree_with_scipy(seed, is_continuous):
    rng = np.random.default_rng(seed)
    y, z, p = np.arange(60) % 2, rng.normal(size=60) if is_continuous else rng.permutation(60) % 2, rng.random(60)
    outputs = {
        metrics.corr_within_y: p,
        metrics.corr_within_y_logit: np.log(p / (1 - p)),
        metrics.corr_within_y_label: p > 0.5,
    }
    for metric, output in outputs.items():
        expected = {str(k): abs(stats.pearsonr(output[y == k].astype(float), z[y == k])[0]) for k in (0, 1)}
        assert metric(scored(y, z, p)) == pytest.approx(expected, abs=1e-6)


def test_flips_are_joined_by_id_and_not_by_order():
    original = predicted([0] * 4, [0, 0, 0, 1], [0, 1, 1, 0], id=[0, 1, 2, 3])
    flipped = predicted([0] * 4, [0, 1, 1, 1], [1, 1, 0, 0], id=[3, 2, 1, 0])
    assert metrics.flip_rate(original.joined(flipped)) == 0.5
    shuffled = predicted([0] * 4, [1, 1, 1, 0], [1, 0, 1, 0], id=[1, 0, 2, 3])
    assert metrics.flip_rate(original.joined(shuffled)) == 0


def test_any_change_among_three_contexts_is_a_flip_and_a_lone_row_is_no_pair():
    assert metrics.flip_rate(predicted([0] * 4, [0, 1, 2, 0], [0, 0, 1, 0], id=[7, 7, 7, 8])) == 1


def test_a_pair_whose_label_changes_is_refused():
    with pytest.raises(UserError, match="label changes"):
        metrics.flip_rate(predicted([0, 1], [0, 1], [0, 0], id=[5, 5]))


def test_a_constant_model():
    constant = scored([0, 0, 1, 1], [0, 1, 0, 1], [0.7] * 4, id=[0, 0, 1, 1])
    summary = summarise(constant, constant)
    assert (summary["flip_rate"], summary["acc_wg"]) == (0, 0)
    assert np.isnan(list(summary["corr_within_y"].values())).all()
    assert "predicts one class only" in readable({"test": summary})


def test_an_empty_group_is_nan_and_not_the_worst():
    summary = summarise(predicted([0, 0, 1], [0, 1, 1], [0, 0, 1]))
    assert summary["acc_wg"] == 1 and np.isnan(summary["acc_by_group"]["y:1_z:0"])


def test_many_attributes_give_overlapping_groups_of_a_minimum_size():
    y, index = np.arange(400) % 2, np.arange(400)
    flags = {"a": index < 200, "b": (index >= 100) & (index < 300), "rare": index >= 380, "all": index >= 0}
    pred = np.where(((index >= 100) & (index < 150) & (y == 1)) | (index >= 380), 1 - y, y)
    summary = summarise(Predictions(rows_of(y, flags), None, pred))
    assert summary["acc_by_group"] == {
        "y:0_a:1": 1,
        "y:1_a:1": 0.75,
        "y:0_b:1": 1,
        "y:1_b:1": 0.75,
        "y:0_all:1": 0.95,
        "y:1_all:1": 0.825,
    }
    assert summary["acc_wg"] == 0.75


def test_no_flips_in_20_and_no_errors_in_20_are_not_certainty():
    pairs = predicted([0] * 40, [0, 1] * 20, [0] * 40, id=np.arange(40) // 2)
    found = intervals(pairs, pairs)
    assert found["flip_rate"] == pytest.approx([0, 0.161], abs=1e-3)
    assert found["acc_avg"] == found["acc_wg"] == pytest.approx([0.025 ** (1 / 20), 1])


@given(st.integers(1, 500), st.floats(0, 1))
def test_wilson_agrees_with_scipy(n, share):
    k = round(share * n)
    assert wilson(k, n) == pytest.approx(list(stats.binomtest(k, n).proportion_ci(method="wilson")), abs=1e-9)


@pytest.mark.parametrize("n", [400, 10_000])
def test_a_pair_counts_once(n):
    pred = np.repeat(np.arange(n) % 2, 2)
    low, high = intervals(predicted([0] * 2 * n, [0, 1] * n, pred, id=np.arange(2 * n) // 2))["acc_avg"]
    assert high - low == pytest.approx(2 * 1.96 * 0.5 / n**0.5, rel=0.12)


def test_calibration_by_hand():
    predictions = scored([1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1], [0.9, 0.9, 0.9, 0.9, 0.3, 0.3])
    assert metrics.ece(predictions) == pytest.approx((4 * 0.15 + 2 * 0.3) / 6)
    assert metrics.log_loss(predictions) == pytest.approx(-np.log([0.9, 0.9, 0.9, 0.1, 0.7, 0.7]).mean())
    assert metrics.calibration_error_by_group(predictions)[:3] == pytest.approx([0.9, 0.3, 0.1])


def test_the_corrected_output_is_judged_under_the_training_mix():
    rows = rows_of([0, 0, 1, 1], [0, 1, 0, 1])
    offsets = np.log([[0.9, 0.1], [0.1, 0.9]])[rows.z.codes]
    predictions = Predictions.of(rows, np.zeros((4, 2)), offsets=offsets, train_weight=np.array([9, 1, 1, 9]))
    assert metrics.ece_corrected(predictions) == pytest.approx(0)
    assert metrics.log_loss_corrected(predictions) == pytest.approx(stats.entropy([0.9, 0.1]))


def test_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    margin = rng.normal(size=20_000) * 2
    y = (rng.random(len(margin)) < expit(margin)).astype(int)
    assert fit_temperature(np.column_stack([0 * margin, 3 * margin]), y) == pytest.approx(3, rel=0.05)
