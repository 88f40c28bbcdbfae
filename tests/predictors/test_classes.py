"""A model's classes meet the table's labels in the same way in every command."""

import numpy as np
import pandas as pd
import pytest

from cdplugin import audit, scan
from tests.support import review_rows, shell, write_csv


class Sentiment:
    classes_ = np.array(["bad", "good"])

    def predict(self, texts):
        return ["good" if "great" in text else "bad" for text in texts]

    def score(self, texts):
        return [0.9 if "great" in text else 0.1 for text in texts]


def test_a_label_map_that_swaps_classes_leaves_a_model_with_a_further_class_alone():
    def model(texts):
        return np.eye(3)[[2 - int(text) for text in texts]]

    assert audit(["0", "1", "2"], label=[0, 1, 2], label_map="0:2,2:0", model=model)["acc_avg"] == 1


def test_a_scan_counts_a_label_that_the_model_lacks_as_its_mistake():
    rows = pd.DataFrame({"body": [f"{word} n{i}" for i in range(40) for word in ("great", "poor", "fair")]})
    rows["rating"] = ["good", "bad", "mixed"] * 40
    assert scan(rows, text="body", label="rating", model=Sentiment())["accuracy"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("labels", "positive", "accuracy"),
    [(["bad", "good"], None, 1), (["bad", "good"], "bad", 0), (["bad"] * 2, None, 0.5)],
)
def test_a_methods_lone_score_is_that_of_its_last_class_unless_told(labels, positive, accuracy):
    assert audit(["poor", "great"], label=labels, model=Sentiment().score, positive=positive)["acc_avg"] == accuracy


def test_a_threshold_is_no_mistake_where_an_editor_finds_nothing_to_edit():
    found = audit(["poor", "great"], model=Sentiment().score, editor="identity", threshold=0.4)
    assert found["editors"]["identity"]["n_editable"] == 0


def test_a_mistyped_folder_is_not_looked_for_on_the_hub(capsys):
    write_csv(review_rows(4))
    assert shell("cdplugin predict ./fxed reviews.csv --out scored.csv") == 2
    assert "no such folder" in capsys.readouterr().err
