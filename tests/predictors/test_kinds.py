"""Every kind of model works in scan, audit and predict alike."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cdplugin import audit, scan
from cdplugin.predictors import kinds
from cdplugin.predictors.base import Predictor
from tests.support import shell


class Keyword(Predictor):
    """keyword=WORD predicts 7 for a text that has the word, and 3 for any other."""

    classes = (7, 3)

    @staticmethod
    def takes(given):
        return str(given).startswith("keyword=")

    def predict_proba(self, inputs):
        return np.array([[0.9, 0.1] if self.name.partition("=")[2] in text else [0.2, 0.8] for text in inputs])


@pytest.fixture
def rows():
    """The word tells the label in nine rows of ten."""
    index = np.arange(400)
    has_word = (index % 2 == 0) != (index // 2 % 10 == 0)
    texts = [f"{'zorp' if has else 'lid'} n{i}" for i, has in enumerate(has_word)]
    frame = pd.DataFrame({"body": texts, "y": np.where(index % 2, 3, 7)})
    frame.to_csv("rows.csv", index=False)
    return frame


def test_a_new_kind_of_model_is_one_entry(rows, monkeypatch):
    monkeypatch.setattr(kinds, "PREDICTORS", [Keyword, *kinds.PREDICTORS])
    options = {"text": "body", "label": "y", "model": "keyword=zorp"}
    assert scan(rows, **options)["candidates"][0]["name"] in ("zorp", "lid")
    found = audit(rows, **options, editor="toggle-words:zorp")
    assert found["acc_avg"] == 0.9 and found["editors"]["toggle-words:zorp"]["flip_rate"] == 1
    assert shell("cdplugin predict keyword=zorp rows.csv --text body --out out.parquet") == 0
    written = pd.read_parquet("out.parquet")
    assert (written.pred == rows.y).mean() == 0.9
    assert audit(written, label="y", score="p_7")["log_loss"] == pytest.approx(found["log_loss"])


def test_predict_takes_a_function_or_a_scikit_learn_model(rows, refused):
    Path("mine.py").write_text(
        "import pandas as pd\n"
        "from sklearn import feature_extraction, linear_model, pipeline\n"
        "rows = pd.read_csv('rows.csv')\n"
        "steps = feature_extraction.text.CountVectorizer(min_df=5), linear_model.LogisticRegression()\n"
        "model = pipeline.make_pipeline(*steps).fit(rows.body, rows.y)\n"
        "def function(texts):\n    return [7 if 'zorp' in text else 3 for text in texts]\n"
    )
    for name, columns in (("model", ["pred", "p_3", "p_7"]), ("function", ["pred"])):
        assert shell(f"cdplugin predict mine.py:{name} rows.csv --text body --out {name}.csv") == 0
        written = pd.read_csv(f"{name}.csv")
        assert list(written)[2:] == columns and (written.pred == rows.y).mean() == 0.9
    refused("cdplugin predict mine.py:model rows.csv --out out.csv", "--text")
