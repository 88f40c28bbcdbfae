"""--solver exact, against scikit-learn and against optima worked out by hand."""

import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

from cdplugin import Algorithm, load_run
from cdplugin.algorithms.prior_corrected import PriorCorrectedERM
from cdplugin.algorithms.reweighted import Reweighted
from cdplugin.core.exact_head import L2_PATH, fit_path
from cdplugin.hosts.builtin.loop import Loop
from cdplugin.runs.settings import obstacle_to_exact
from tests import support
from tests.support import TABLE, shell, summary_of, train, whole_batch


def fitted(algorithm, summary, features, strengths):
    batch = whole_batch(summary)
    n_classes = len(summary.rows.classes)
    return list(fit_path(torch.tensor(features), lambda logits: algorithm.loss(logits, batch), n_classes, strengths))


def probabilities(fit, features):
    return softmax(features @ fit.weight.numpy().T + fit.bias.numpy(), axis=1)


def scikit_learns(features, y, strength, weights=None):
    """For two classes it has one row of weights, the difference of our two, which halves the penalty."""
    inverse = (2 if len(set(y)) == 2 else 1) / (len(y) * strength)
    model = LogisticRegression(C=inverse, solver="newton-cg", tol=1e-10, max_iter=1000)
    return model.fit(features, y, sample_weight=weights)


@given(st.integers(0, 999), st.integers(2, 5), st.integers(1, 30), st.sampled_from(L2_PATH[:-2]), st.booleans())
def test_erm_and_reweighting_agree_with_scikit_learn(seed, n_classes, n_features, strength, is_reweighted):
    rng = np.random.default_rng(seed)
    y, z = np.r_[np.arange(n_classes), rng.integers(n_classes, size=80)], rng.integers(2, size=80 + n_classes)
    features, summary = rng.normal(size=(len(y), n_features)) + 0.5 * y[:, None], summary_of(y, z)
    sizes = pd.Series(y).groupby([y, z]).transform("size").to_numpy()
    weights = (1 / sizes) / (1 / sizes).mean() if is_reweighted else None
    fit = fitted((Reweighted if is_reweighted else Algorithm)(summary), summary, features, [1.0, strength])[1]
    expected = scikit_learns(features, y, strength, weights).predict_proba(features)
    assert fit.is_converged and probabilities(fit, features) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "expected"), [({"tau": 0}, [1 / 7, 1 / 3]), ({"prior": "paper"}, [0.2, 0.2]), ({}, [0.5, 0.5])]
)
def test_prior_correction_reaches_its_optimum_for_a_model_that_sees_only_z(options, expected):
    y, z = support.from_counts([[6, 2], [1, 1]])
    summary = summary_of(y, z)
    (fit,) = fitted(PriorCorrectedERM(summary, **options), summary, z[:, None].astype(float), [0.0])
    assert probabilities(fit, np.array([[0.0], [1.0]]))[:, 1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("has_bias", [True, False])
def test_correlated_columns_reach_the_optimum_in_a_few_steps(has_bias):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2500, 2)) @ rng.normal(size=(2, 12)) + 0.1 * rng.normal(size=(2500, 12)) + 1
    x = np.column_stack([x, x[:, 0], np.zeros(2500), np.ones(2500)])
    y = (x[:, 0] - x[:, 1] / 2 + rng.logistic(size=2500) > 0.5).astype(int)
    fits = fit_path(torch.tensor(x), lambda logits: F.cross_entropy(logits, torch.tensor(y)), 2, L2_PATH, has_bias)
    for fit in fits:
        errors = (probabilities(fit, x) - np.eye(2)[y]) / len(y)
        assert np.abs(errors.T @ x + fit.strength * fit.weight.numpy()).max() < 2e-6 and fit.n_iterations <= 15
        assert np.abs(errors.sum(axis=0)).max() < 2e-6 if has_bias else not fit.bias.any()


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_constant_features_leave_the_shares_of_the_classes(value):
    x, y = np.full((8, 2), value), torch.tensor([0, 0, 1, 1, 1, 1, 1, 1])
    for fit in fit_path(torch.tensor(x), lambda logits: F.cross_entropy(logits, y), 2, [1.0, 0.0]):
        assert fit.is_converged and probabilities(fit, x)[0] == pytest.approx([0.25, 0.75], abs=1e-5)


@pytest.fixture
def frozen(tiny_bert):
    support.write_csv(support.review_rows())
    return f"{TABLE} --model {tiny_bert} --freeze_featurizer"


def test_a_run_is_scikit_learns_model_at_the_strength_that_validation_prefers(frozen, tiny_bert):
    import transformers

    rows = pd.read_csv("reviews.csv").assign(split=np.resize(["train"] * 3 + ["val", "test"], 300))
    rows.to_csv("reviews.csv", index=False)
    found = train(f"{frozen} --algorithm ERM --solver exact --dataset_kwargs split=split")
    tokens = transformers.AutoTokenizer.from_pretrained(tiny_bert)(list(rows.body), padding=True, return_tensors="pt")
    hidden, mask = transformers.AutoModel.from_pretrained(tiny_bert)(**tokens)[0], tokens["attention_mask"][..., None]
    features = ((hidden * mask).sum(1) / mask.sum(1)).detach().double().numpy()
    is_train, is_val, is_test = (rows.split == split for split in ("train", "val", "test"))
    features = (features - features[is_train].mean(axis=0)) / features[is_train].std(axis=0)
    models = {s: scikit_learns(features[is_train], rows.rating[is_train], s) for s in L2_PATH}

    def validation_scores(strength):
        is_right = models[strength].predict(features[is_val]) == rows.rating[is_val]
        return is_right.groupby([rows.rating, rows.topic]).mean().min(), is_right.mean()

    assert [one["val_score"] for one in found["l2"]["path"]] == pytest.approx([validation_scores(s)[0] for s in models])
    assert found["l2"]["chosen"] == max(models, key=validation_scores) and len(found["history"]) == 1
    expected = models[found["l2"]["chosen"]].predict_proba(features[is_test])
    assert load_run("logs").predict_proba(list(rows.body[is_test]), calibrated=False) == pytest.approx(
        expected, abs=2e-3
    )

    one = train(f"{frozen} --algorithm ERM --solver exact --dataset_kwargs split=split --weight_decay 0.05", "one")
    assert [entry["strength"] for entry in one["l2"]["path"]] == [0.05]


@pytest.mark.slow
def test_an_exact_run_stops_resumes_and_is_evaluated_again(frozen, monkeypatch, refused):
    flags = f"{frozen} --algorithm PriorCorrectedERM --solver exact"
    unbroken, validate = train(flags, "unbroken"), Loop._validate
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_validate", lambda *a: (validate(*a), os.kill(os.getpid(), signal.SIGTERM))[0])
        assert shell(f"run_expt.py {flags}") == 143
    assert not Path("logs/results.json").exists()
    refused(
        f"run_expt.py {frozen} --algorithm PriorCorrectedERM --resume --lr 1", "settings: --solver was exact, now sgd."
    )
    for again in ("--resume", "--resume", "--eval_only"):
        assert train(f"{flags} {again}")["l2"] == unbroken["l2"]
        assert support.results()["splits"] == unbroken["splits"]
    torch.testing.assert_close(support.weights("logs"), support.weights("unbroken"), rtol=0, atol=0)


@pytest.mark.slow
def test_dfr_is_the_same_under_both_solvers(frozen):
    assert len(train(f"{frozen} --algorithm DFR --solver sgd", "sgd")["history"]) == 10
    exact = train(f"{frozen} --algorithm DFR --solver exact", "exact")
    assert exact["fits_on_validation"] and exact["splits"]["test"] == support.results("sgd")["splits"]["test"]


def test_validation_may_choose_by_flip_rate(tiny_bert):
    flags = f"-d suffix_amazon --dataset_kwargs path={support.write_amazon()} n_per_class=100 --model {tiny_bert}"
    found = train(f"{flags} --freeze_featurizer --solver exact --algorithm ERM --val_metric flip_rate")
    rates = [entry["val_score"] for entry in found["l2"]["path"]]
    assert found["splits"]["val"]["flip_rate"] == min(rates) < max(rates)


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--algorithm groupDRO", ["cannot fit groupDRO", "from step to step"]),
        ("--algorithm FullCDA", ["cannot fit FullCDA", "new inputs"]),
        (f"--algorithm {support.ROOT}/examples/coral.py:CORAL", ["CORAL", "more than the logits"]),
        ("--algorithm ERM --freeze_featurizer false", ["--freeze_featurizer"]),
        ("--algorithm ERM --uniform_over_groups", ["by group"]),
        ("--algorithm ERM --lr 0.1", ["--lr does nothing"]),
        ("--algorithm ERM --n_epochs 3", ["--n_epochs does nothing"]),
    ],
    ids=lambda value: str(value)[-22:],
)
def test_what_cannot_be_fitted_exactly_is_refused_by_name(flags, phrases, frozen, refused):
    refused(f"run_expt.py {frozen} --solver exact {flags}", *phrases)
    assert not Path("logs").exists()


def test_several_processes_are_refused(frozen, refused, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    refused(f"run_expt.py {frozen} --solver exact --algorithm ERM", "one process")


def test_a_subclass_that_replaces_the_loss_must_declare_it_anew():
    class Changed(Reweighted):
        def loss(self, logits, batch):
            return super().loss(logits, batch).sqrt()

    class Declared(Changed):
        has_convex_loss = True

    class Renamed(Reweighted):
        needs = ("patience",)

    allowed = [obstacle_to_exact(one, {"freeze_featurizer": True}) is None for one in (Changed, Declared, Renamed)]
    assert allowed == [False, True, True]


@pytest.mark.slow
def test_a_stage_that_asks_for_epochs_takes_steps(frozen):
    Path("staged.py").write_text(
        "from cdplugin import Algorithm\nclass Staged(Algorithm):\n"
        "    def prepare(self, run_stage):\n        run_stage(n_epochs=2)\n        run_stage()\n"
    )
    train(f"{frozen} --solver exact --algorithm staged:Staged")
    solvers = [support.results(f"logs/{name}")["config"]["solver"] for name in ("stages/0", "stages/1", ".")]
    assert solvers == ["sgd", "exact", "exact"]


@pytest.mark.slow
def test_the_real_waterbirds_features_agree_with_scikit_learn(real_data):
    table = pd.read_parquet(real_data / "waterbirds_dinov2_small.parquet").query("split == 'train'")
    features, y = np.stack(table.embedding).astype(float), pd.factorize(table.bird)[0]
    features, summary = (features - features.mean(0)) / features.std(0), summary_of(y, y * 0)
    (fit,) = fitted(Algorithm(summary), summary, features, [0.1])
    expected = scikit_learns(features, y, 0.1).predict_proba(features)
    assert probabilities(fit, features) == pytest.approx(expected, abs=1e-4)


def test_a_loss_with_class_weights_is_fitted_or_told_what_to_change(frozen, refused):
    Path("weighted.py").write_text("""
import torch
from cdplugin import Algorithm
class InAModule(Algorithm):
    has_convex_loss = True
    def __init__(self, train):
        super().__init__(train)
        self.criterion = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))
    def loss(self, logits, batch):
        return self.criterion(logits, batch.y)
class Inline(Algorithm):
    has_convex_loss = True
    def loss(self, logits, batch):
        return torch.nn.functional.cross_entropy(logits, batch.y, torch.tensor([1.0, 3.0]))
""")
    flags = f"{frozen} --solver exact --weight_decay 1e6"  # which leaves only the bias, on equally large classes
    train(f"{flags} --algorithm weighted:InAModule")
    assert load_run("logs").predict_proba(["any"], calibrated=False)[0] == pytest.approx([0.25, 0.75], abs=0.01)
    refused(f"run_expt.py {flags} --algorithm weighted:Inline --overwrite", ".to(logits)")


@pytest.mark.cuda
def test_a_gpu_finds_the_head_that_a_cpu_does(frozen):
    for device in ("0", "cpu"):
        train(f"{frozen} --precision fp32 --algorithm PriorCorrectedERM --weight_decay 0.1 --device {device}", device)
    torch.testing.assert_close(support.weights("0"), support.weights("cpu"), atol=1e-4, rtol=0, check_device=False)
