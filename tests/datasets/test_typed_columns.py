"""What is done to whole columns at once, against the same worked out cell by cell."""

import csv
import hashlib
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from cdplugin import UserError, fit
from cdplugin.core.rows import Column, Rows
from cdplugin.data import features
from cdplugin.data.features import FeatureEncoding
from cdplugin.data.kinds import FEATURES
from cdplugin.data.splits import first_repeated
from cdplugin.data.tables import Table
from cdplugin.evaluation.predictions import Predictions, write_predictions

NAN = np.nan


@pytest.mark.parametrize("cells_a_block", [1, 10, 1000])
def test_columns_are_scaled_and_marked_alike_in_blocks_of_any_size(cells_a_block, monkeypatch):
    monkeypatch.setattr(features, "_CELLS_A_BLOCK", cells_a_block)
    frame = pd.DataFrame(
        {
            "gap": [1, 3, NAN, NAN, 5],
            "whole": [0, 0, 4, 4, 8],
            "late_gap": np.float32([2, 4, 2, 4, NAN]),
            "nullable": pd.array([None, None, 10, 30, 0], "Int64"),
            "code": pd.Categorical([7, 9, 7, 7, 9]),
            "last": [-1.0, 1, -1, 1, 0],
        }
    )
    table = Table.read(frame, list(frame))
    matrix = FeatureEncoding.fit(table, list(frame), np.arange(5) < 4).encode(table)
    assert matrix.dtype == np.float32 and matrix.T.tolist() == [
        *([-1, 1, 0, 0, 3], [0, 0, 1, 1, 0]),
        [-1, -1, 1, 1, 3],
        [-1, 1, -1, 1, 0],
        *([0, 0, -1, 1, -2], [1, 1, 0, 0, 0]),
        *([1, 0, 1, 1, 0], [0, 1, 0, 0, 1]),
        [-1, 1, -1, 1, 0],
    ]


def test_an_infinite_number_in_a_block_is_named():
    table = Table.read(pd.DataFrame({"a": [1.0, 2], "b": [3, np.inf], "c": [np.inf, 4]}), ["a", "b", "c"])
    with pytest.raises(UserError, match="position 1: 'b' is 'inf'"):
        FeatureEncoding.fit(table, table.names, np.ones(2, bool))


@pytest.mark.parametrize("last", ["7", "", "nan", "NA", "inf", "seven"])
def test_a_written_column_is_judged_by_its_last_cell_too(last):
    table = Table.read(pd.DataFrame({"a": [*["1.5"] * 150, last]}), ["a"])
    assert table.is_missing("a").tolist() == [*[False] * 150, last in ("", "nan", "NA")]
    expected = [*[1.5] * 150, {"7": 7, "inf": np.inf}.get(last, NAN)]
    assert table.numbers_or_nan("a") == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("dtype", [object, "string[python]", "string[pyarrow]", pd.ArrowDtype(pa.string())])
@pytest.mark.parametrize(
    ("cell", "tidied"), [("\x1f b\t", "b"), (None, ""), ("b\r\nc", "b\nc"), ("\xa0e\u0301", "é"), ("b\0", "b\0")]
)
def test_texts_are_tidied_alike_however_they_are_held(dtype, cell, tidied):
    halves = [pd.Series([one], dtype=dtype) for one in (" a ", cell)]  # which Arrow keeps as two chunks
    assert Table.read(pd.concat(halves).to_frame("t"), ["t"]).texts("t") == ["a", tidied]


def test_rows_repeat_only_if_every_column_does():
    numbers = np.random.default_rng(0).normal(size=(60, 4))
    numbers[[20, 30, 40]], numbers[50] = numbers[3], numbers[7]
    numbers[30, -1], numbers[[7, 50], 1] = 0, NAN
    frame = pd.DataFrame(numbers).add_prefix("x")
    expected = [{20: 3, 40: 3, 50: 7}.get(row, row) for row in range(60)]
    assert first_repeated(Table.read(frame, list(frame)), list(frame)).tolist() == expected


def test_a_matrix_has_the_keys_of_its_rows():
    matrix = np.asfortranarray(np.arange(12, dtype=np.float32).reshape(4, 3))
    assert list(FEATURES.keys(matrix)) == [hashlib.blake2b(row.tobytes(), digest_size=16).digest() for row in matrix]


def test_predictions_are_spelt_as_pythons_csv_spells_them(tmp_path):
    rng, names = np.random.default_rng(0), ("a, b", 'say "c"', "=d")
    numbers = np.r_[0, -0.0, 1, 1e-4, 1e-5, 1e9, 1e16, NAN, -np.inf, rng.normal(size=291) * np.logspace(-12, 20, 291)]
    logits, y = numbers.reshape(100, 3), np.arange(100) % 3
    rows = Rows.build(Column("y", names, y), [Column.of("z", y % 2)])
    write_predictions(tmp_path / "test.csv", Predictions(rows, logits, y))
    expected, shown = io.StringIO(), ["a, b", 'say "c"', "'=d"]
    csv.writer(expected, lineterminator="\n").writerows(
        [i, k, k % 2, 2 * k + k % 2, k, *logits[i].tolist(), shown[k], shown[k], k % 2, k % 2] for i, k in enumerate(y)
    )
    assert (tmp_path / "test.csv").read_text().partition("\n")[2] == expected.getvalue()


def test_a_prediction_is_the_product_of_the_scaled_rows_and_the_head(monkeypatch):
    monkeypatch.setattr("cdplugin.models.classifier._VECTORS_AT_ONCE", 64)
    rng = np.random.default_rng(0)
    y, z = rng.integers(3, size=300), rng.integers(2, size=300)
    x = rng.normal(size=(300, 4)) * [1, 10, 100, 1000] + y[:, None]
    untouched, run = x.copy(), fit(x, label=y, attribute=z, log_dir="logs", weight_decay=0.01)
    (column,), head = run.results["data"]["features"], run.model.state_dict()
    logits = (x - column["mean"]) / column["scale"] @ head["head.weight"].numpy().T + head["head.bias"].numpy()
    expected = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    for given in (x, np.asfortranarray(x), x.tolist()):
        assert run.predict_proba(given, calibrated=False) == pytest.approx(expected, abs=1e-5)
    assert run.predict(x) == expected.argmax(axis=1).tolist() and (x == untouched).all()
