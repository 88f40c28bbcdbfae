"""The maths of the group model, against values worked out by hand and against simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from cdplugin.causal.group_model import Calibration, class_logits, dialled_mix, estimated_mix, log_posterior
from cdplugin.evaluation import unlabelled
from cdplugin.evaluation.intervals import weighted_interval

SKEWED, REVERSED = np.array([[0.45, 0.05], [0.05, 0.45]]), np.array([[0.05, 0.45], [0.45, 0.05]])


def drawn(mix, n, rng):
    """The exact logits of y and z for x ~ N((±1, ±1.5), 1), and each row's group."""
    group = rng.choice(4, n, p=mix.ravel())
    x = rng.normal(size=(n, 2)) + np.column_stack([2 * (group // 2) - 1, 3 * (group % 2) - 1.5])
    return np.column_stack([-x[:, 0], x[:, 0], -1.5 * x[:, 1], 1.5 * x[:, 1]]), group


def exact(heads):
    return heads[:, :2, None] + heads[:, None, 2:]


def test_bayes_rule_by_hand():
    flat, mix = np.log([[[4, 1], [2, 1]]]), np.array([[0.1, 0.2], [0.3, 0.4]])  # the products are .4, .2, .6 and .4
    np.testing.assert_allclose(np.exp(log_posterior(flat, mix)), [[[0.25, 0.125], [0.375, 0.25]]])
    np.testing.assert_allclose(np.exp(class_logits(flat, mix)), [[0.375, 0.625]])
    np.testing.assert_allclose(np.exp(class_logits(flat, np.array([[0.5, 0], [0.5, 0]]))), [[2 / 3, 1 / 3]])


def test_the_dial_goes_from_the_training_mix_to_a_flat_one():
    for t, expected in ((0, SKEWED), (0.5, np.array([[3, 1], [1, 3]]) / 8), (1, np.full((2, 2), 0.25))):
        np.testing.assert_allclose(dialled_mix(SKEWED, t), expected)


@given(st.lists(st.integers(0, 50), min_size=6, max_size=6).filter(any))
def test_rows_that_give_their_group_away_are_counted_beside_two_imagined_ones(counts):
    flat = np.where(np.repeat(np.eye(6), counts, axis=0), 0.0, -100).reshape(-1, 3, 2)
    np.testing.assert_allclose(estimated_mix(flat).ravel(), (np.array(counts) + 2 / 6) / (sum(counts) + 2))


@pytest.mark.parametrize("mix", [SKEWED, REVERSED, np.array([[0.05, 0.05], [0.3, 0.6]])])
def test_em_finds_the_mix(mix):
    assert np.abs(estimated_mix(exact(drawn(mix, 20_000, np.random.default_rng(0))[0])) - mix).max() < 0.02


def test_calibration_undoes_a_heads_temperature_bias_and_shortcut_whatever_validations_mix():
    rng = np.random.default_rng(0)
    (heads, group), (new, _) = drawn(SKEWED, 20_000, rng), drawn(REVERSED, 500, rng)

    def distorted(heads):
        return np.column_stack([7 * heads[:, :2] + 3 * heads[:, 2:] + [0, 5], 0.1 * heads[:, 2:]])

    found = Calibration.fit(distorted(heads), group, (2, 2)).flat_logits(distorted(new))
    assert np.abs(softmax(found, axis=(1, 2)) - softmax(exact(new), axis=(1, 2))).mean() < 0.01


def test_a_group_that_validation_lacks_is_still_recognised():
    heads, group = drawn(np.array([[0.4, 0.2], [0, 0.4]]), 2000, np.random.default_rng(0))
    assert Calibration.fit(heads, group, (2, 2)).flat_logits(np.array([[-2.0, 2, 3, -3]])).argmax() == 2


@pytest.mark.long
def test_the_intervals_of_an_estimate_cover_what_labels_would_show(monkeypatch):
    monkeypatch.setattr(unlabelled, "_N_CALIBRATIONS", 25)
    rng, covered, widths = np.random.default_rng(0), [], []
    for _ in range(20):
        known, known_group = drawn(SKEWED, 500, rng)
        calibration = Calibration.fit(known, known_group, (2, 2))
        draws = unlabelled.calibration_draws(known, known_group, (2, 2))
        for mix in (SKEWED, REVERSED, *rng.dirichlet([3] * 4, 2)):
            heads, group = drawn(mix, 400, rng)
            pred = (heads[:, 1] + 0.3 * heads[:, 3] > 0).astype(int)  # it leans on z
            figures = unlabelled.expected_figures(calibration.flat_logits(heads), pred)
            bounds = unlabelled.intervals_around(figures, heads, pred, np.arange(400), draws)
            is_right, sizes = pred == group // 2, np.bincount(group, minlength=4)
            truths = [is_right.mean(), (np.bincount(group, is_right) / sizes).min(), sizes[1] / 400]
            ends = bounds["acc_avg"], bounds["acc_wg"], bounds["mix"][1]
            covered.append([low <= truth <= high for truth, (low, high) in zip(truths, ends, strict=True)])
            widths.append(np.ptp(bounds["acc_avg"]))
    assert np.mean(covered, axis=0).min() >= 0.9 and np.mean(widths) < 0.15


def test_another_mix_is_not_unlike_but_a_moved_group_is():
    rng, alarms = np.random.default_rng(0), []
    for _ in range(100):
        (known, group), (heads, _) = drawn(SKEWED, 600, rng), drawn(rng.dirichlet([1] * 4), 500, rng)
        heads = heads[rng.integers(rng.choice([60, 500]), size=500)]  # with copies
        for shift in (0, [0, 0, -3, 3] * (1 + np.abs(heads[:, 3:]))):
            rows = heads + shift
            copies, mix = unlabelled.copies_among(rows, known), estimated_mix(exact(rows))
            alarms.append(unlabelled.unlikeness(rows, copies, known, group, mix) > 1)
    assert not any(alarms[::2]) and np.mean(alarms[1::2]) > 0.95


def test_the_interval_of_an_average_under_another_mix_covers():
    rng, accuracy, sizes = np.random.default_rng(0), np.array([0.98, 0.6, 0.5, 0.9]), np.array([400, 400, 100, 100])
    share = np.array([0.73, 0.04, 0.01, 0.22])
    averages = rng.binomial(sizes, accuracy, (500, 4)) / sizes @ share
    low, high = np.transpose([weighted_interval(one, np.repeat(share / sizes, sizes)) for one in averages])
    assert ((low <= accuracy @ share) & (accuracy @ share <= high)).mean() >= 0.94
