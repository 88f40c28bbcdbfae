import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import config_context
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from cdplugin import PriorCorrectedClassifier, UserError, worst_group_scorer
from tests.support import from_counts, review_rows


def shortcut(n, correlation, n_classes=2):
    rng = np.random.default_rng(n)
    y = rng.integers(n_classes, size=n)
    z = np.where(rng.random(n) < correlation, y % 2, 1 - y % 2)
    return np.column_stack([y + 0.6 * rng.normal(size=n), 9 + 3 * z + rng.normal(size=n)]), y, z


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks(monkeypatch):
    monkeypatch.setattr("cdplugin.fits.estimator.L2_PATH", (0.1,))  # the checks fit many times
    outcomes = check_estimator(PriorCorrectedClassifier())
    assert len(outcomes) > 40 and {one["status"] for one in outcomes} <= {"passed", "skipped"}


@pytest.mark.parametrize(
    ("options", "expected"), [({"tau": 0}, [1 / 7, 1 / 3]), ({"prior": "paper"}, [0.2, 0.2]), ({}, [0.5, 0.5])]
)
def test_a_model_that_sees_only_the_attribute(options, expected):
    y, z = from_counts([[6, 2], [1, 1]])
    model = PriorCorrectedClassifier(l2=0, **options).fit(z[:, None], y, attribute=z)
    assert model.predict_proba([[0], [1]])[:, 1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("shape", [np.asarray, sparse.csr_array])
def test_without_correction_it_is_logistic_regression(n_classes, shape):
    X, y, z = shortcut(300, 0.9, n_classes)
    ours = PriorCorrectedClassifier(tau=0, l2=0.05).fit(shape(X), y, attribute=z)
    inverse = (2 if n_classes == 2 else 1) / (300 * 0.05)
    theirs = make_pipeline(StandardScaler(), LogisticRegression(C=inverse, tol=1e-9)).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(shape(X)), theirs.predict_proba(X), atol=1e-4)


def test_the_attribute_reaches_the_fit_and_the_scorer_through_a_search():
    (X, y, z), (test_X, test_y, test_z) = shortcut(1000, 0.95), shortcut(2000, 0.5)
    pipeline = make_pipeline(StandardScaler(), PriorCorrectedClassifier(l2=0.001))
    with config_context(enable_metadata_routing=True):
        search = GridSearchCV(
            pipeline, {"priorcorrectedclassifier__tau": [0, 1]}, scoring=worst_group_scorer, cv=KFold(2)
        )
        search = pickle.loads(pickle.dumps(search)).fit(X, y, attribute=pd.Series(z).map({0: "in", 1: "out"}))
        score = worst_group_scorer(search, test_X, test_y, attribute=test_z)

    def worst(model, X, y, z):
        return pd.Series(model.predict(X) == y).groupby([y, z]).mean().min()

    by_hand = PriorCorrectedClassifier(l2=0.001).fit(X[500:], y[500:], attribute=z[500:])
    assert search.cv_results_["split0_test_score"][1] == worst(by_hand, X[:500], y[:500], z[:500])
    assert search.best_params_ == {"priorcorrectedclassifier__tau": 1}
    assert score == worst(search, test_X, test_y, test_z) > 0.65 > 0.3 > search.cv_results_["mean_test_score"][0]


def test_folds_choose_the_strength_and_its_temperature():
    X, y, z = shortcut(200, 0.9)
    model = PriorCorrectedClassifier().fit(X, y, attribute=z)
    assert (model.l2_, model.temperature_) == pytest.approx((0.3, 0.34784), rel=1e-4)


def test_texts_through_tf_idf_with_two_attributes():
    frame = pd.DataFrame(review_rows()).assign(shop=np.arange(300) // 2 % 2)
    model = make_pipeline(TfidfVectorizer(min_df=2), PriorCorrectedClassifier(l2=0.1))
    model.fit(frame.body, frame.rating, priorcorrectedclassifier__attribute=frame[["topic", "shop"]])
    assert model.predict(["books great fine", "tools poor slow"]).tolist() == ["good", "bad"]


def test_an_attribute_that_does_not_arrive_is_named():
    X, y, z = shortcut(100, 0.9)
    with pytest.warns(UserWarning, match="no shortcut is removed"):
        model = PriorCorrectedClassifier(l2=1).fit(X, y)
    with pytest.raises(UserError, match="enable_metadata_routing"):
        worst_group_scorer(model, X, y)
    for attribute, phrase in ((z[:50], "100 labels but 50"), ([None, *z[1:]], "0: 'attribute' is empty")):
        with pytest.raises(UserError, match=phrase):
            model.fit(X, y, attribute=attribute)
    with pytest.raises(UserError, match="one of paper, balanced"):
        PriorCorrectedClassifier(prior="flat").fit(X, y, attribute=z)


@pytest.mark.parametrize("scoring", [worst_group_scorer, {"worst": worst_group_scorer, "all": "accuracy"}])
def test_a_search_without_routing_stops_and_names_the_remedy(scoring):
    X, y, z = shortcut(60, 0.8)
    search = GridSearchCV(PriorCorrectedClassifier(), {"l2": [1]}, scoring=scoring, cv=2, refit=False)
    with pytest.raises(UserError, match="enable_metadata_routing=True"):
        search.fit(X, y, attribute=z)


def test_an_attribute_in_another_order_is_refused():
    X, y, z = shortcut(60, 0.8)
    with pytest.raises(UserError, match="different orders"):
        PriorCorrectedClassifier().fit(pd.DataFrame(X), y, attribute=pd.Series(z)[::-1])


def test_sample_weights_are_not_taken_for_the_attribute():
    X, y, _ = shortcut(60, 0.8)
    with pytest.raises(UserError, match=r"fit\(X, y, attribute=z\)"):
        PriorCorrectedClassifier().fit(X, y, np.ones(60))
