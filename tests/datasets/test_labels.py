"""Labels as they come: ratings, shares of raters, rows that belong together, and scikit-learn's shapes."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from cdplugin import UserError, audit, get_dataset
from cdplugin.data.spellings import value_key
from tests.support import review_rows


def table(frame, **options):
    return get_dataset("table", path=frame, **{"text": "body", "label": "rating", "attribute": "topic", **options})


@pytest.fixture
def stars():
    return pd.DataFrame(review_rows(200)).assign(rating=np.resize([1.0, 2.0, 3.0, 4.0, 5.0], 200))


@pytest.mark.parametrize(
    "label_map",
    [
        "1-2:bad,4-5:good",
        "1:bad, 2.0:bad, 4:good, 5:good",
        "1=bad,2=bad,4-9=good",
        '{"1-2": "bad", "4-5": "good"}',
        {1: "bad", 2: "bad", 4: "good", 5: "good"},
    ],
)
def test_stars_become_classes_and_the_rest_is_counted(label_map, stars, caplog):
    dataset = table(stars, label_map=label_map)
    assert dataset.rows.id.tolist() == [i for i in range(200) if i % 5 != 2]
    assert dataset.rows.label.names().tolist() == ["bad", "bad", "good", "good"] * 40
    assert dataset.notes["dropped_by_label_map"] == 40
    assert caplog.messages == ["Dropped 40 of 200 rows, whose rating label_map does not list: 3 (40)."]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"label_map": "1-3:bad,3-5:good"}, "gives 3 more than one class"),
        ({"label_map": "bad,good"}, "as in 1-2:bad"),
        ({"label_map": "low:bad,high:good"}, "none of the values of 'rating': 1, 2"),
        ({"label_map": "1-5:fine"}, "has one value"),
        ({"threshold": 0.5}, "neither the label nor an attribute"),
        ({"threshold": 50}, "at most 1"),
    ],
)
def test_refusals(options, phrase, stars):
    with pytest.raises(UserError, match=phrase):
        table(stars, **options)


@pytest.mark.parametrize(
    ("label_map", "pred"),
    [
        ("1-2:bad,4-5:good", [2, 3, 3, 5, 1]),
        ("1-2:bad,4-5:good", ["bad", "good", "bad", "good", "bad"]),
        ("1-2:0,4-5:1", [0, 1, 1, 1, 0]),
    ],
)
def test_an_audit_maps_predictions_only_if_they_are_on_the_old_scale(label_map, pred):
    found = audit(label=[1, 2, 3, 4, 5], attribute=list("aabba"), pred=pred, label_map=label_map)
    assert (found["n"], found["acc_avg"]) == (4, 0.5)


def test_a_threshold_cuts_shares_but_no_continuous_attribute():
    shares = np.resize(np.array([0, 0.2, 0.7, 0.69, 1], np.float32), 200)
    frame = pd.DataFrame(review_rows(200)).assign(rating=shares, topic=shares[::-1], age=np.linspace(0, 1, 200))
    rows = table(frame, attribute="topic,age", continuous="age", threshold=0.7).rows
    assert rows.y.tolist() == [0, 0, 1, 0, 1] * 40 and rows.attributes[0].codes.tolist() == [1, 0, 1, 0, 0] * 40
    assert rows.attributes[1].numbers == pytest.approx(frame.age.to_numpy())


@pytest.mark.parametrize(
    ("threshold", "positive", "expected"), [(None, None, 0.75), (0.3, None, 1), (0.9, None, 0.75), (0.8, 0, 0.25)]
)
def test_a_threshold_cuts_a_score(threshold, positive, expected):
    found = audit(
        label=[0, 0, 1, 1], attribute=[0, 1] * 2, score=[0.1, 0.2, 0.3, 0.9], threshold=threshold, positive=positive
    )
    assert found["acc_avg"] == expected


@pytest.mark.parametrize(
    ("label", "positive", "expected"),
    [(1, None, 0.75), (False, None, 0.25), ("rude", "rude", 0.75), ("rude", "kind", 0.25)],
)
def test_a_score_on_rows_of_one_label(label, positive, expected):
    assert (
        audit(label=[label] * 4, attribute=[0, 1] * 2, score=[0.1, 0.6, 0.7, 0.9], positive=positive)["acc_avg"]
        == expected
    )


@pytest.mark.parametrize("seed", range(3))
def test_one_users_rows_stay_in_one_split(seed):
    users = np.random.default_rng(seed).integers(80, size=400).astype(object)
    users[:40] = None  # these belong to nobody
    frame = pd.DataFrame(review_rows(400)).assign(user=users)
    frame["split"] = table(frame, keep_together="user", data_seed=seed).split_array
    assert frame.groupby("user").split.nunique().max() == 1 and frame.split[:40].nunique() == 3
    assert np.bincount(frame.split) == pytest.approx([280, 40, 80], abs=3)
    with pytest.raises(UserError, match="keep_together=topic cannot hold"):
        table(frame, split="split", keep_together="topic")


NUMBERS = st.tuples(st.integers(-30, 30), st.integers(-2, 3), st.sampled_from(["{}", "{:.4f}", "{:+e}", "{:09.3f}"]))


@given(NUMBERS, NUMBERS)
def test_two_numbers_are_one_value_just_if_they_are_equal(one, other):
    values = [digits * Fraction(10) ** power for digits, power, _ in (one, other)]
    first, second = (style.format(float(value)) for value, (*_, style) in zip(values, (one, other), strict=True))
    assert (value_key(first) == value_key(second)) == (values[0] == values[1])
    assert value_key(first) == value_key(other[2].format(float(values[0])))


def test_long_ids_are_not_rounded_into_one():
    assert value_key("1" * 40 + "2") != value_key("1" * 40 + "3")


Y, Z, PRED = np.array([0, 1, 2, 2, 1, 0]), np.array([0, 0, 0, 1, 1, 1]), np.array([0, 1, 2, 0, 1, 0])


@pytest.mark.parametrize(
    "shape",
    [
        lambda a: a[:, None],
        lambda a: pd.DataFrame({"c": a}),
        lambda a: pd.Series(a, index=np.arange(len(a)) + 7, dtype="category"),
        lambda a: [[value] for value in a],
        lambda a: np.eye(3)[a],
        lambda a: sparse.csr_matrix(np.eye(3)[a]),
        lambda a: torch.tensor(a).float(),
    ],
)
def test_labels_in_any_shape(shape):
    found = audit(label=shape(Y), attribute=Z[:, None], pred=shape(PRED))["acc_by_group"]
    assert found == {f"y:{y}_z:{z}": float((y, z) != (2, 1)) for y in range(3) for z in range(2)}


@pytest.mark.parametrize("names", [["b", "C"], ["9", "10", "a"], [10, 2, 1], [False, True]])
def test_all_that_predict_proba_returns(names):
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import accuracy_score, log_loss

    rng = np.random.default_rng(0)
    codes, z = rng.integers(len(names), size=200), rng.integers(2, size=(200, 2))
    X, y = codes[:, None] + rng.normal(size=(200, 2)), np.array(names)[codes]
    model = LogisticRegression().fit(X, y)
    scores = model.predict_proba(X)
    for score in (scores, pd.DataFrame(scores, columns=model.classes_).iloc[:, ::-1]):
        found = audit(label=y, attribute=z, score=score)
        assert found["acc_avg"] == accuracy_score(y, model.predict(X)) and len(found["acc_by_group"]) == 4 * len(names)
        assert found["log_loss"] == pytest.approx(log_loss(y, scores))


def test_scores_that_cannot_be_matched_to_labels_are_refused():
    with pytest.raises(UserError, match="3 columns of scores for 2 labels"):
        audit(label=["a", "c"], attribute=[0, 1], score=np.full((2, 3), 1 / 3))
    with pytest.raises(UserError, match="row of probabilities"):
        audit(label=[0, 1], attribute=[0, 1], score=[[2.0, -1.0], [0.3, 0.2]])
