from collections import Counter
from math import exp, log
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cdplugin import Example, review_model
from cdplugin.algorithms.logit_pairing import LogitPairing, logit_distance
from cdplugin.editors.rewrites import RewriteTable
from cdplugin.editors.simple import SuffixEditor
from tests.support import summary_of, train, whole_batch


def test_the_loss_is_cross_entropy_on_the_row_plus_the_gap_in_log_odds():
    summary = summary_of([0, 1], [0, 1], ["a", "b"], editor=SuffixEditor())
    rows, counterfactuals = torch.tensor([[2.0, 0], [1, 2]]), torch.tensor([[7.0, 5], [3, 0]])
    out = SimpleNamespace(views=[SimpleNamespace(logits=logits) for logits in (rows, counterfactuals)])
    expected = (log(1 + exp(-2)) + log(1 + exp(-1))) / 2 + 0.5 * (0 + 4) / 2
    assert LogitPairing(summary, penalty=0.5).objective(out, whole_batch(summary)).item() == pytest.approx(expected)
    assert logit_distance(torch.tensor([[3.0, 0, 0]]), torch.zeros(1, 3)).item() == pytest.approx(2 + 1 + 1)


@pytest.mark.parametrize(
    ("contexts", "expected"), [("guess", {"negative": 1}), ("full", {"negative": 0.9, "neutral": 0.1})]
)
def test_the_counterfactual_assumes_guesss_context_or_fulls(contexts, expected):
    model, rng = review_model(), np.random.default_rng(0)
    summary = summary_of([1, 0], [0, 1], ["positive"] * 2, editor=model.editor(), context_model=model.context_model())
    algorithm = LogitPairing(summary, contexts=contexts)
    pairs = [algorithm.views(Example(0, "positive", 1, 0), rng) for _ in range(5000)]
    assert {row.x for row, _ in pairs} == {"positive"}
    shares = {text: n / 5000 for text, n in Counter(other.x for _, other in pairs).items()}
    assert shares == pytest.approx(expected, abs=0.015)


def test_a_row_without_a_rewrite_is_paired_with_itself():
    summary = summary_of([0, 1], [0, 1], ["a", "b"], editor=RewriteTable([("a", None, 1, "new")]))
    algorithm, rng = LogitPairing(summary, context_model="recorded"), np.random.default_rng(0)
    views = [algorithm.views(Example(i, x, i, i), rng) for i, x in enumerate("ab")]
    assert [[view.x for view in pair] for pair in views] == [["a", "new"], ["b", "b"]]


@pytest.mark.slow
def test_the_penalty_removes_flips():
    flags = "-d review_tone --dataset_kwargs n_train=1000 --algorithm LogitPairing --n_epochs 2 --algorithm_kwargs"
    off, on = (train(f"{flags} penalty={n}", f"penalty{n}")["splits"]["test_flipped"] for n in (0, 1))
    assert off["flip_rate"] > 0.05 and on["flip_rate"] < off["flip_rate"] / 3 and on["acc_wg"] > off["acc_wg"] + 0.1
