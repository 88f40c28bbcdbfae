import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdplugin import StructuralModel, UserError, appendix_model, review_model


def test_review_model():
    model = review_model()
    assert model.posterior("positive") == pytest.approx({"like": 0.9, "dislike": 0.1})
    assert model.augmentation("positive", guess=True) == pytest.approx({"positive": 0.5, "negative": 0.5})
    assert model.augmentation("positive") == pytest.approx({"positive": 0.5, "negative": 0.45, "neutral": 0.05})


def test_the_posterior_given_the_label_ties_at_correlation_09():
    model = review_model(correlation=0.9)
    assert model.posterior("positive", y=0) == pytest.approx({"like": 0.5, "dislike": 0.5})
    assert model.most_likely_context("positive", y=0) == model.contexts[0]


def test_appendix_model():
    model = appendix_model()
    assert model.counterfactual(1, target=1) == pytest.approx({1: 1 / 3, 3: 2 / 3})
    assert model.counterfactual(1, target=1, assumed=-1) == {3: 1}
    assert model.augmentation(1, guess=True) == pytest.approx({1: 1 / 2, 3: 1 / 2})
    assert model.augmentation(1) == pytest.approx({-1: 1 / 6, 1: 1 / 2, 3: 1 / 3})
    assert sorted(map(sorted, model.invariance_classes(guess=True))) == [[-3, -1], [1, 3]]
    assert model.invariance_classes() == [{-3, -1, 1, 3}]


def test_several_context_variables_and_a_mediator():
    model = StructuralModel(
        ("a", "b"),
        a={0: 0.5, 1: 0.5},
        b={0: 0.8, 1: 0.2},
        u={0: 0.5, 1: 0.5},
        m=lambda a, b: a + b,
        x=lambda m, u: m + u,
    )
    assert model.posterior(1) == pytest.approx({(0, 0): 4 / 9, (0, 1): 1 / 9, (1, 0): 4 / 9, (1, 1): 0})
    assert model.counterfactual(1, target=(1, 1)) == pytest.approx({3: 4 / 9, 2: 5 / 9})


@given(st.integers(2, 4), st.integers(1, 5), st.integers(0, 9999))
def test_theorem_1_guess_never_forces_more_than_full(n_contexts, n_noises, seed):
    rng = np.random.default_rng(seed)
    table, p_z, p_u = (
        rng.integers(6, size=(n_contexts, n_noises)),
        rng.dirichlet(np.ones(n_contexts)),
        rng.dirichlet(np.ones(n_noises)),
    )
    model = StructuralModel(z=dict(enumerate(p_z)), u=dict(enumerate(p_u)), x=lambda z, u: int(table[z, u]))
    for x in np.unique(table).tolist():
        assert set(model.augmentation(x, guess=True)) <= set(model.augmentation(x))
        noise = (np.outer(p_z, p_u) * (table == x)).sum(axis=0)
        expected = np.bincount(table[0], noise / noise.sum())
        assert model.counterfactual(x, 0) == pytest.approx({v: p for v, p in enumerate(expected) if p})
    assert all(
        any(weak <= strong for strong in model.invariance_classes()) for weak in model.invariance_classes(guess=True)
    )


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"z": {0: 0.5, 1: 0.4}, "x": lambda z: z}, "sum to 1"),
        ({"x": lambda z: z, "z": {0: 1}}, "listed before"),
        ({"z": {0: 1}, "x": lambda z: {0: 0.5, 1: 0.5}}, "noise"),
        ({"z": {0: 1}}, "named 'x'"),
    ],
)
def test_a_wrong_model_is_refused(variables, phrase):
    with pytest.raises(UserError, match=phrase):
        StructuralModel(**variables)
