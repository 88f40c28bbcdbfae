import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from cdplugin import load_run
from cdplugin.api import predicting
from cdplugin.files import text
from tests import support
from tests.support import TABLE, read_csv, saved_probabilities, shell, train, write_csv


@pytest.fixture
def run(shared_run, monkeypatch):
    monkeypatch.setattr(predicting, "_OTHERS_AT_ONCE", 7)
    write_csv(support.review_rows())
    shared_run(f"{TABLE} --algorithm ERM")
    return load_run("logs")


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.jsonl", "out.parquet"])
def test_the_training_file_gets_the_runs_own_test_predictions(name, run):
    assert shell(f"cdplugin predict logs reviews.csv --out {name}") == 0
    if name.endswith("jsonl"):
        found = pd.read_json(name, lines=True)
    else:
        found = pd.read_parquet(name) if "parquet" in name else pd.read_csv(name, sep="\t" if "tsv" in name else ",")
    assert list(found) == ["body", "rating", "topic", "pred", "p_bad", "p_good"]
    assert found.iloc[:, :3].to_dict("records") == support.review_rows()
    rows, saved = saved_probabilities("logs")
    np.testing.assert_allclose(found.iloc[rows, 4:], saved, atol=1e-6)
    assert found.pred[rows].tolist() == pd.read_csv("logs/predictions/test.csv").pred_name.tolist()


def test_every_row_and_cell_is_kept_and_none_becomes_a_formula(run, capsys):
    Path("new.csv").write_text(
        'Title\n\n;Body;pred;note;note\n007;great;x;-1,5;"a\nb "\n8;;y;NA;\n;;;;\n9;poor;z;=1+1;-x\n'
    )
    assert shell("cdplugin predict logs new.csv --out out.csv") == 0
    found = pd.read_csv("out.csv", header=None, dtype=str, keep_default_na=False).to_numpy().tolist()
    assert [row[:6] for row in found] == [
        ["", "Body", "pred", "note", "note", "pred_2"],
        ["007", "great", "x", "-1,5", "a\nb ", "good"],
        ["8", "", "y", "NA", "", ""],
        [""] * 6,
        ["9", "poor", "z", "'=1+1", "'-x", "bad"],
    ]
    assert "2 of 4 rows are kept without a prediction. new.csv, line 6: the input is empty" in capsys.readouterr().err


def test_json_keeps_nested_values_and_a_key_that_comes_late(run):
    records = [{"Body": "great", "meta": {"n": [i]}} for i in range(1500)] + [{"body": "poor", "ID": 1, "id": "=2"}]
    Path("new.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert shell("cdplugin predict logs new.jsonl --out out.jsonl") == 0
    *found, last = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [row["meta"] for row in found] == [row["meta"] for row in records[:-1]]
    assert list(last.items())[:5] == [("Body", "poor"), ("meta", None), ("ID", 1), ("id", "=2"), ("pred", "bad")]


def test_parquet_keeps_its_types_and_shards_become_one_file(run):
    columns = {"review": ["great", None, "poor"], "n": pd.array([1, None, 2**60], "Int64"), "raw": [b"\0", b"", None]}
    frame = pd.DataFrame({**columns, "at": pd.to_datetime([1, 2, None]), "v": [[1.5], [], None]})
    Path("new").mkdir()
    frame.to_parquet("new/a.parquet")
    frame.iloc[:, ::-1].to_parquet("new/b.parquet")
    assert shell("cdplugin predict logs new --text review --out out.parquet") == 0
    found, given = pq.read_table("out.parquet"), pq.read_table("new/a.parquet")
    assert found.select(range(5))[3:].equals(given) and found["pred"].to_pylist() == ["good", None, "bad"] * 2


def test_a_refusal_never_costs_a_file(run, refused):
    write_csv([{"review": "great"}], "new.csv")
    Path("torn.csv").write_text("body,n\n" + "great,1\n" * 30 + '"torn\n')
    Path("old.csv").write_text("kept")
    refused("cdplugin predict logs new.csv --out out.csv", "Unknown column 'body'", "--text")
    refused("cdplugin predict logs new.csv --image review --out out.csv", "reads text")
    refused("cdplugin predict logs reviews.csv --out out.xls", "must end in one of")
    refused("cdplugin predict logs reviews.csv --out old.csv", "--overwrite")
    refused("cdplugin predict logs reviews.csv --out reviews.csv --overwrite", "is the input")
    refused("cdplugin predict logs torn.csv --out old.csv --overwrite", "line 32: broken quoting")
    assert Path("old.csv").read_text() == "kept" and not list(Path().glob("*out*"))


def test_a_folder_of_images_of_which_one_is_damaged(capsys):
    images = support.write_images(48, (8, 8))
    train(
        "-d table --model small_cnn --n_epochs 1 --algorithm ERM --dataset_kwargs path=images.csv image=file label=shape attribute=place"
    )
    expected = dict(zip(images.file, load_run("logs").predict_proba(images)[:, 1], strict=True))
    shutil.copy("images.csv", "images/bad.png")
    assert shell("cdplugin predict logs images --out out.csv") == 0
    found = {f"images/{row['image']}": row["p_dog"] for row in read_csv("out.csv")}
    assert found.pop("images/bad.png") == "" and "bad.png cannot be read" in capsys.readouterr().err
    assert {file: float(p) for file, p in found.items()} == pytest.approx(expected, abs=1e-6)


def test_features_are_read_alike_in_every_part_of_a_file(monkeypatch):
    monkeypatch.setattr(predicting, "_OTHERS_AT_ONCE", 1)
    support.feature_frame(100).to_csv("people.csv", na_rep="NaN")
    train(
        "-d table --algorithm ERM --weight_decay 0.1 --dataset_kwargs path=people.csv features=* label=kind attribute=site"
    )
    assert shell("cdplugin predict logs people.csv --out out.csv") == 0
    rows, saved = saved_probabilities("logs")
    np.testing.assert_allclose(pd.read_csv("out.csv").iloc[rows, -2:], saved, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [False, True])
def test_nothing_is_kept_of_rows_that_are_done(is_frozen, tiny_bert, monkeypatch):
    monkeypatch.setattr(predicting, "_OTHERS_AT_ONCE", 100)
    monkeypatch.setattr(text, "_SAMPLE_BYTES", 1000)
    write_csv(support.review_rows(100))
    train(f"{TABLE} --algorithm ERM --n_epochs 1 --model {tiny_bert} --freeze_featurizer {is_frozen}")
    peaks = []
    for n in (500, 500, 5000):  # the first loads what the others share
        write_csv([{"body": f"great {i} {'x' * 100}"} for i in range(n)], "new.csv")
        tracemalloc.start()
        assert shell("cdplugin predict logs new.csv --out out.csv --overwrite") == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_cells_that_get_an_apostrophe_are_counted(run, capsys):
    write_csv([{"body": "fine", "note": note} for note in ("@bob", "+47 123", "-5", "plain")], "notes.csv")
    assert shell("cdplugin predict logs notes.csv --out out.csv") == 0
    assert "2 cell(s) got a leading apostrophe" in capsys.readouterr().err
