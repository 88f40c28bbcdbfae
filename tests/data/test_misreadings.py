"""Cells that look like something they are not get the right value, a warning or a refusal."""

import io
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cdplugin import UserError, audit
from cdplugin.data import text_files as text
from cdplugin.data.tables import Table
from tests.support import shell


def warnings_for(values, caplog):
    Table.read({"y": np.resize(np.array(values, object), 60)}, ["y"]).labels("y")
    return " ".join(caplog.messages)


def test_pair_ids_keep_their_letter_case():
    found = audit(
        label=[0, 0, 0, 0, 1, 1],
        attribute=[0, 1] * 3,
        pred=[0, 0, 1, 1, 1, 1],
        pair=["xY", "xY", "Xy", "Xy", "7", "7.0"],
    )
    assert (found["flip_rate"], found["n_pairs"]) == (0, 3)


def test_a_plus_sign_makes_no_other_value():
    found = audit(label=["+1", "1", "-1", "+1"], attribute=["+2", "2", "3", "3"], pred=[1, 1, -1, "+1"])
    assert found["acc_avg"] == 1 and list(found["corr_within_y"]) == ["-1", "+1"] and len(found["acc_by_group"]) == 4


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ([0, 1, -1], "often means 'no label'. If so, empty those cells and add missing=drop"),
        (["spam", "ham", -1], "often means 'no label'"),
        ([0, 1, 2, -100], "often means 'no label'"),
        (["Acme", "Acme.", *(f"firm {i}" for i in range(40))], "differ only in punctuation"),
        ([0, 0.2, 0.6, 1], "cut them at a threshold"),
    ],
)
def test_doubtful_labels_get_a_warning(values, phrase, caplog):
    assert phrase in warnings_for(values, caplog)


@pytest.mark.parametrize(
    "values",
    [["<=50K", ">50K", "<=50K.", ">50K."], ["non-toxic", "non toxic", "toxic"], ["yes", '"yes"', "no"], ["ok", "ｏｋ"]],
)
def test_one_class_in_two_spellings_is_refused(values, caplog):
    with pytest.raises(UserError, match=r"ambiguous: it differs from .* only in punctuation"):
        warnings_for(values, caplog)


@pytest.mark.parametrize(
    "values",
    [
        [-1, 1],
        ["-1", "+1"],
        [-2, -1, 0, 1, 2],
        [1.5, 15],
        ["<5", ">5", "5"],
        ["A", "A-", "A+"],
        ["C", "C#"],
        ["1-2", "12"],
        [0, 1],
        [".5", "5"],
    ],
)
def test_ordinary_labels_get_none(values, caplog):
    assert not warnings_for(values, caplog)


def numbers(cells, separator):
    Path("a.csv").write_text("".join(f"x{separator}{cell}\n" for cell in ["n", *cells]))
    return Table.read("a.csv", ["x", "n"]).numbers("n").tolist()


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["950", "1,200", "25,000"], "\t"),
        (["950", "1,200", "25,000"], ";"),
        (["1,234", "25,001"], "|"),
        (["950", "1.200", "25.000"], ";"),
        (["9,5", "1.234"], ";"),
        (["9.5", "1,234"], ";"),
    ],
)
def test_a_mark_that_may_set_off_thousands_is_refused(cells, separator):
    with pytest.raises(UserError, match=r"line [23]: 'n' is '1[.,]2\d\d', which is ambiguous"):
        numbers(cells, separator)


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["950", "1,2", "25,125"], "\t", [950, 1.2, 25.125]),
        (["0,523", "1,000"], "\t", [0.523, 1]),
        (["1,200", "25,000"], ";", [1.2, 25]),
        (["2", "1.234"], "\t", [2, 1.234]),
        (["950.000", "1.200"], ",", [950, 1.2]),
    ],
)
def test_a_decimal_mark_is_read(cells, separator, expected):
    assert numbers(cells, separator) == expected


def test_only_the_wanted_columns_of_parquet_are_unpacked(monkeypatch):
    monkeypatch.setattr(text, "FREE_UNPACKED_BYTES", 2**20)
    body = pa.DictionaryArray.from_arrays([0] * 1000, ["long " * 20_000])
    pq.write_table(pa.table({"body": body, "y": [0, 1] * 500, "z": ["a"] * 1000}), "a.parquet", store_schema=False)
    tracemalloc.start()
    assert audit("a.parquet", label="y", attribute="z", pred="y")["n"] == 1000
    with pytest.raises(UserError, match="past the limit"):
        audit("a.parquet", label="y", attribute="body", pred="y")
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 20e6  # the column spelt out is 100 MB


def test_a_parquet_row_is_blank_only_if_its_unread_cells_are_too():
    columns = {"y": [0, None, 1, None], "z": ["a", " ", "b", None], "note": [{"k": 1}, None, None, {"k": 2}]}
    pd.DataFrame(columns).to_parquet("a.parquet")
    assert Table.read("a.parquet", ["y", "z"]).row_numbers.tolist() == [1, 3, 4]


def test_memory_follows_the_rows_and_not_the_possible_groups():
    rng = np.random.default_rng(0)
    y, z = rng.integers(100, size=1500), rng.integers(1000, size=1500)
    tracemalloc.start()
    found = audit(label=y, attribute=z, pred=y)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert found["groups_left_out"]["count"] == len(set(zip(y, z, strict=True))) and peak < 40e6


@pytest.mark.parametrize("spelling", ["{:,.2f}", "{:.1f} kg", "${:.2f}"])
def test_numbers_that_cannot_be_read_as_a_continuous_attribute_get_a_warning(spelling, caplog):
    table = Table.read(
        {"price": [spelling.format(31.7 * i) for i in range(60)], "id": [f"u{i}" for i in range(60)]}, ["*"]
    )
    assert len(table.attribute("id").values) == 60 and not caplog.text
    assert len(table.attribute("price").values) == 60 and "looks continuous" in caplog.text


@pytest.mark.parametrize("flag", ["", "--json"])
def test_names_that_the_terminal_cannot_encode_are_escaped(flag, monkeypatch):
    Path("a.csv").write_text("y,z\nZoë,a\nb,a\n", encoding="utf-8")
    monkeypatch.setattr("sys.stdout", printed := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert shell(f"cdplugin audit a.csv --label y --attribute z --pred y {flag}") == 0
    assert (b"Zo\\u00eb" if flag else b"Zo\\xeb") in printed.buffer.getvalue()
