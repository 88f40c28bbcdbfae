import numpy as np
import pandas as pd
import pytest
import torch

from cdplugin import HeldOut, get_dataset, load_run
from cdplugin.algorithms.dfr import DFR
from cdplugin.algorithms.group_dro import GroupDRO
from cdplugin.algorithms.reweighted import Reweighted
from cdplugin.core.patches import average_over_groups
from tests.algorithms.test_prior_corrected import COUNTS, optimum_seeing_only_z
from tests.support import from_counts, summary_of, train, whole_batch


@pytest.mark.parametrize(("by", "expected"), [("group", [0.5, 0.5]), ("class", [0.4, 2 / 3])])
def test_reweighting(by, expected):
    summary = summary_of(*from_counts(COUNTS))
    algorithm = Reweighted(summary, by=by)
    assert optimum_seeing_only_z(algorithm, summary) == pytest.approx(expected, abs=1e-4)
    assert algorithm.loss(torch.zeros(10, 2), whole_batch(summary)).item() == pytest.approx(np.log(2))


def test_group_dro_moves_weight_to_the_worst_group_and_none_to_an_absent_one():
    summary = summary_of([0, 0, 1], [0, 1, 1])
    algorithm = GroupDRO(summary, step_size=1.0)
    loss = algorithm.loss(torch.tensor([[0.5, 0.5], [0.25, 0.75], [0.5, 0.5]]).log(), whole_batch(summary))
    assert algorithm.log_weights.exp().tolist() == pytest.approx([0.25, 0.5, 0, 0.25])
    assert loss.item() == pytest.approx(1.5 * np.log(2))


def test_group_means():
    means, sizes = average_over_groups(torch.tensor([1.0, 3, 5]), torch.tensor([0, 0, 2]), 3)
    assert (means.tolist(), sizes.tolist()) == ([2, 0, 5], [2, 0, 1])


def test_dfr_ignores_a_feature_that_only_the_imbalance_favours():
    y, z = from_counts([[900, 100], [100, 900]])
    summary, signal = summary_of(y, z), np.random.default_rng(0).normal(2 * y - 1, 1)
    held_out = HeldOut(np.column_stack([signal, z]), summary.id, y, z, summary.group, np.zeros((2, 2)), np.zeros(2))
    weight, _ = DFR(summary, inverse_penalty=10).refit(held_out)
    assert weight[1] - weight[0] == pytest.approx([2, 0], abs=0.45)


def test_dfr_is_never_selected_on_the_rows_that_it_fitted(monkeypatch):
    fitted, refit = set(), DFR.refit
    monkeypatch.setattr(DFR, "refit", lambda self, rows: fitted.update(rows.id.tolist()) or refit(self, rows))
    results = train("--algorithm DFR --n_epochs 2")
    scored = set(pd.read_csv("logs/predictions/val.csv").id)
    assert results["fits_on_validation"] and len(fitted) == len(scored) == 90 and not fitted & scored
    test, digits = pd.read_csv("logs/predictions/test.csv"), get_dataset("colored_digits")
    assert load_run("logs").predict([digits.get_input(i) for i in test.id]) == test.pred.astype(str).tolist()
