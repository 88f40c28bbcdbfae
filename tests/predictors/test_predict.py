import csv
import json
import shutil
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from cdplugin import fit, load_run
from cdplugin.data import formats
from cdplugin.data import text_files as text
from tests import support
from tests.predictors.calibrated import calibrated_probabilities
from tests.support import TABLE, read_csv, shell, train, write_csv


@pytest.fixture
def run(shared_run, monkeypatch):
    monkeypatch.setattr(formats, "BATCH_ROWS", 7)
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
    rows, saved = calibrated_probabilities("logs")
    np.testing.assert_allclose(found.iloc[rows, 4:], saved, atol=1e-5)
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
        ["9", "poor", "z", "'=1+1", "-x", "bad"],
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
    refused("cdplugin predict logs reviews.csv --out reviews.csv --overwrite", "is an input")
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
    monkeypatch.setattr(formats, "BATCH_ROWS", 1)
    support.feature_frame(60).to_csv("people.csv", na_rep="NaN")
    train(
        "-d table --algorithm ERM --weight_decay 0.1 --dataset_kwargs path=people.csv features=* label=kind attribute=site"
    )
    assert shell("cdplugin predict logs people.csv --out out.csv") == 0
    rows, saved = calibrated_probabilities("logs")
    np.testing.assert_allclose(pd.read_csv("out.csv").iloc[rows, -2:], saved, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [False, True])
def test_nothing_is_kept_of_rows_that_are_done(is_frozen, tiny_bert, monkeypatch):
    monkeypatch.setattr(formats, "BATCH_ROWS", 100)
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


TEXTS = [
    *["+44 20 7946 0958", "+44 (0)20 7946", "+1-555-0100", "-5%", "-1e+5", "-", "=", "- a point", "--flag", "-x"],
    *["@bob", "@bob42 thanks (really)!", "  two spaces", "\ta tab", "one\r\ntwo", "one\rtwo", "'=quoted", "f(x)"],
]
FORMULAS = [
    *["=1+1", "=A1", " =1+1", "\t=1+1", "\r=1+1", "\uff1d1+1", "+cmd|' /C calc'!A0", "-2+3+cmd|x", "@SUM(1)", "-2+3"],
    *['@x WEBSERVICE ("a")', "@SUM (A1:A2)", "+A1", "-sheet!A1", "+'file:///a'#$b.A1", "-1*_xlfn.X(a)", '+""&T(1)'],
]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.jsonl", "out.parquet"])
def test_cells_come_back_as_they_were_and_only_formulas_are_guarded(name, run, capsys):
    write_csv([{"body": "  fine", " note": note} for note in TEXTS + FORMULAS], "notes.csv")
    assert shell(f"cdplugin predict logs notes.csv --out {name}") == 0
    is_guarded = name.endswith("sv")
    with open(name, newline="", encoding="utf-8") as file:
        if is_guarded:
            rows = list(csv.DictReader(file, delimiter="\t" if "tsv" in name else ","))
        else:
            rows = list(map(json.loads, file)) if "json" in name else pq.read_table(name).to_pylist()
    assert [row[" note"] for row in rows] == TEXTS + ["'" * is_guarded + text for text in FORMULAS]
    assert {row["body"] for row in rows} == {"  fine"}
    assert (f"{len(FORMULAS)} cell(s) got a leading apostrophe" in capsys.readouterr().err) == is_guarded


def test_a_quoted_cell_after_a_space_stays_one_cell(run):
    Path("new.csv").write_text('n, body, note\n 1, "great, really", x\n')
    assert shell("cdplugin predict logs new.csv --out out.csv") == 0
    assert list(read_csv("out.csv")[0].values())[:4] == [" 1", "great, really", "x", "good"]


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 3005, 2), pd.Index(np.arange(1500)[::-1], name="id")])
def test_parquet_gives_the_same_frame_with_more_columns(index, run):
    columns = {
        "body": ["great", None, "poor"] * 500,
        "n": pd.array([1, None, 2**60 + 1] * 500, "Int64"),
        "size": pd.Categorical(["s", "s", "m"] * 499 + ["l"] * 3, ["s", "m", "l", "xl"], ordered=True),
        "at": pd.date_range("2024-03-30", periods=1500, freq="h", tz="Europe/Oslo"),
        "month": pd.period_range("2024-01", periods=1500, freq="M"),
    }
    frame = pd.DataFrame(columns).set_axis(index)
    frame.to_parquet("new.parquet")
    assert shell("cdplugin predict logs new.parquet --out out.parquet") == 0
    found = pd.read_parquet("out.parquet")
    pd.testing.assert_frame_equal(found.drop(columns=["pred", "p_bad", "p_good"]), frame)
    assert found.pred.fillna("").tolist() == ["good", "", "bad"] * 500


@pytest.mark.parametrize("labels", [[7, 10], [False, True]])
def test_rows_without_features_get_no_prediction_and_the_others_a_typed_one(labels, capsys):
    frame = pd.DataFrame({"mass": [1.0, 9.0] * 40 + np.linspace(0, 1, 80), "y": labels * 40, "z": list("aabb") * 20})
    fit(frame, features="mass", label="y", attribute="z", log_dir="logs")
    Path("new.csv").write_text("id,mass,z\n,kg,\n1,1.5,a\n,,\nid,mass,z\n2,9.5,\nTotal,11,\n")
    for name in ("out.jsonl", "out.parquet"):
        assert shell(f"cdplugin predict logs new.csv --out {name}") == 0
        assert "4 of 6 rows are kept without a prediction. new.csv, line 2: 'mass' is 'kg'" in capsys.readouterr().err
    expected = [None, labels[0], None, None, labels[1], None]
    assert repr([json.loads(line)["pred"] for line in Path("out.jsonl").read_text().splitlines()]) == repr(expected)
    assert repr(pq.read_table("out.parquet")["pred"].to_pylist()) == repr(expected)


@pytest.mark.parametrize("name", ["new.csv", "new.xlsx"])
def test_a_blank_row_in_one_column_keeps_its_place(name, run):
    Path("new.csv").write_text("body\ngreat\n\npoor\n\n")
    pd.DataFrame({"body": ["great", None, "poor"]}).to_excel("new.xlsx", index=False)
    assert shell(f"cdplugin predict logs {name} --out out.csv") == 0
    assert [(row["body"], row["pred"]) for row in read_csv("out.csv")] == [("great", "good"), ("", ""), ("poor", "bad")]


def test_every_file_of_a_folder_is_predicted(run):
    Path("new").mkdir()
    for name in ("test", "test_ood", "unlabelled"):
        write_csv([{"body": name}], f"new/{name}.csv")
    assert shell("cdplugin predict logs new --out out.csv") == 0
    assert [row["body"] for row in read_csv("out.csv")] == ["test", "test_ood", "unlabelled"]


@pytest.mark.parametrize("command", ["predict logs reviews.csv --out out.csv", "export logs --to onnx --out out"])
def test_sigterm_leaves_no_temporary_file(command, run, monkeypatch):
    def terminated(*_):
        assert sorted(Path().iterdir()) != before and callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    before = sorted(Path().iterdir())
    monkeypatch.setattr(type(run.model), "logits_of", terminated)
    assert shell(f"cdplugin {command}") == 143
    assert sorted(Path().iterdir()) == before and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_limit_on_the_size_of_files_is_reported_with_the_file(run, capsys):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for command in ("predict logs reviews.csv --out big.csv", "predict logs reviews.csv --out big.parquet"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            status = shell(f"cdplugin {command}")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert status == 2 and f"{command.split()[-1]} cannot be used: File too large" in capsys.readouterr().err
    assert not list(Path().glob("*big*"))
