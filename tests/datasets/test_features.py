import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cdplugin import UserError, get_dataset, load_run
from cdplugin.data import tables
from cdplugin.data.spec import TableSpec
from cdplugin.data.spellings import cell_text
from tests.support import any_host, feature_frame, results, saved_probabilities, shell, train, train_in

DATA = "--dataset_kwargs path=people.parquet features=* label=kind attribute=site"


def table(path, **options):
    return get_dataset("table", path=path, **{"features": "*", "label": "kind", "attribute": "site", **options})


def matrix(dataset):
    return np.stack([dataset.get_input(row) for row in range(len(dataset))])


def test_scales_and_categories_come_from_training_alone(caplog):
    frame = pd.DataFrame(
        {
            "age": ["1", "3", "NA", "", "100", "2"],
            "town": ["Ay", "bee", "ay", None, "new", "BEE "],
            "member": [True, False, "TRUE", 0, None, 1],
            "same": 5,
            "split": ["train"] * 4 + ["val", "test"],
        }
    )
    dataset = table(frame.assign(kind=[0, 1] * 3, site="x"), split="split")
    # age and its mark for empty; town as empty, ay and bee; member; same
    assert matrix(dataset).tolist() == [
        [-1, 0, 0, 1, 0, 1, 0],
        [1, 0, 0, 0, 1, -1, 0],
        [0, 1, 0, 1, 0, 1, 0],
        [0, 1, 1, 0, 0, -1, 0],
        [98, 0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 1, 1, 0],
    ]
    assert "No training row has the town new" in caplog.text


@pytest.mark.parametrize(
    "form", ["parquet", "jsonl", "csv of arrays", "csv of lists", "csv of scalars", "decimal commas"]
)
def test_every_form_gives_the_frames_matrix(form):
    frame = feature_frame(100)
    frame.at[3, "shade"] = None
    as_lists = frame.assign(shade=[x if x is None else x.tolist() for x in frame.shade])
    {
        "parquet": frame.to_parquet,
        "jsonl": partial(frame.to_json, orient="records", lines=True),
        "csv of arrays": frame.to_csv,
        "csv of lists": as_lists.to_csv,
        "csv of scalars": frame.assign(shade=[x if x is None else list(x) for x in frame.shade]).to_csv,
        "decimal commas": partial(as_lists.reset_index(names="Unnamed: 0").to_csv, sep=";", decimal=","),
    }[form]("file")
    found = table("file")
    assert [column["name"] for column in found.notes["features"]] == ["height", "colour", "shade"]
    np.testing.assert_allclose(matrix(found), matrix(table(frame)), atol=1e-6)


def typed_frame(n=60):
    rng = np.random.default_rng(0)
    times = pd.Series(pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(rng.integers(10**8, size=n), "s"))
    columns = {
        "single": rng.normal(size=n).astype(np.float32),
        "count": pd.array(rng.integers(9, size=n), "Int64"),
        "flag": pd.array(rng.random(n) < 0.5, "boolean"),
        "time": times,
        "wait": times - times[1],
        "town": pd.Categorical(rng.choice(["Ay", "Bee"], n)),
        "shade": list(rng.normal(size=(n, 2)).astype(np.float32)),
    }
    frame = pd.DataFrame(columns)
    for gap, name in enumerate(columns):
        frame.loc[2 + gap, name] = None
    return frame.assign(kind=np.arange(n) % 2, site=np.arange(n) // 2 % 2)


@pytest.mark.parametrize("form", ["frame", "to_parquet", "to_feather"])
def test_typed_columns_give_what_their_text_gives_without_becoming_text(form, monkeypatch):
    frame = typed_frame()
    spelt = frame.astype({"single": float}).assign(shade=[x if x is None else x.tolist() for x in frame.shade])
    spelt.to_csv("rows.csv", index=False)
    expected, spelt_out = matrix(table("rows.csv")), set()
    if form != "frame":
        getattr(frame, form)("rows")
    monkeypatch.setattr(tables, "cell_text", lambda cell: spelt_out.add(text := cell_text(cell)) or text)
    np.testing.assert_array_equal(matrix(table(frame if form == "frame" else "rows")), expected)
    assert spelt_out <= {"", "Ay", "Bee", "True", "False", "0", "1"}  # the names of categories and classes


def test_single_precision_with_gaps_keeps_the_numbers_that_stored_runs_have():
    x = np.array([[0.1, np.nan], [0.7, 2]], np.float32)
    of_array, of_frame = (TableSpec.of(data, label=np.arange(2)).path for data in (x, pd.DataFrame(x)))
    assert tables.Table.read(of_array, ["features0"]).numbers("features0").tolist() == [0.1, 0.7]
    assert tables.Table.read(of_frame, ["0"]).numbers("0").tolist() == x[:, 0].tolist()


def test_files_whose_types_differ_make_one_column():
    frame = feature_frame(100).drop(columns="shade")
    frame[:80].to_parquet("a.parquet")
    frame[80:].to_csv("b.csv", index=False)
    np.testing.assert_array_equal(
        matrix(table("a.parquet", test_path="b.csv")), matrix(table(frame[:80], test_path=frame[80:]))
    )


@pytest.mark.parametrize(
    ("column", "cell", "phrase"),
    [
        ("height", "180 cm", "position 7: the feature 'height' looks numeric, but '180 cm'"),
        ("height", "1,200", "'1,200' is no plain number"),
        ("height", np.inf, "position 7: 'height' is 'inf', which is no number"),
        ("shade", [1.0, 2.0], "position 7: 'shade' has 2 numbers, where 3"),
        ("shade", ["a", "b", "c"], "position 7: 'shade' is no vector of numbers"),
        ("shade", "[0.1 0.2 ... 0.3]", "cut short"),
    ],
)
def test_a_bad_cell_is_named(column, cell, phrase):
    frame = feature_frame(100).astype(object)
    frame.at[7, column] = cell
    with pytest.raises(UserError, match=phrase):
        table(frame)


@pytest.mark.parametrize("style", ["{} cm", "${}", "3\u202f{},5", "{}%"])
def test_numbers_in_dress_never_pass_for_categories_in_silence(style, caplog):
    frame = feature_frame(100)
    table(frame.assign(height=[style.format(100 + i % 20) for i in range(100)]))
    assert "'height' looks numeric" in caplog.text
    with pytest.raises(UserError, match="'height' looks numeric"):
        table(frame.assign(height=[style.format(100 + i) for i in range(100)]))


def test_vectors_that_pandas_has_cut_short_are_not_taken_for_categories():
    feature_frame(40).assign(shade=list(np.random.default_rng(0).normal(size=(40, 1001)))).to_csv("a.csv")
    with pytest.raises(UserError, match="line 2: 'shade' was cut short"):
        table("a.csv")


def test_rows_that_agree_in_their_categories_are_no_copies_but_equal_vectors_are():
    frame = feature_frame(200)
    assert np.bincount(table(frame, features="colour").split_array).tolist() == [140, 20, 40]
    twice = table(pd.concat([frame, frame]), features="shade").split_array
    assert (twice[:200] == twice[200:]).all()


@any_host
@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_a_run_trains_and_predicts_from_raw_columns(host, model):
    frame = feature_frame()
    frame.to_parquet("people.parquet")
    epochs = "" if (host, model) == (None, "linear") else "--n_epochs 12 --batch_size 8"
    found = train_in(host, f"-d table {DATA} --algorithm PriorCorrectedERM --model {model} {epochs}")
    assert found["config"]["solver"] == ("sgd" if epochs else "exact") and found["splits"]["test"]["acc_avg"] > 0.8
    (rows, saved), run = saved_probabilities("logs"), load_run("logs")
    test = frame.iloc[rows]
    in_order = [[height, colour, *shade] for height, colour, shade in test.iloc[:, :3].to_numpy()]
    for inputs in (test.iloc[:, ::-1], test.to_dict("records"), in_order):
        np.testing.assert_allclose(run.predict_proba(inputs), saved, atol=1e-5)
    strange = [{"height": height, "colour": "mauve", "shade": None} for height in (130, 200)]
    assert run.predict(strange) == ["low", "tall"]
    with pytest.raises(UserError, match="Unknown column 'shade'"):
        run.predict(test.drop(columns="shade"))


def test_flags_that_do_not_fit_features(refused):
    feature_frame().to_parquet("people.parquet")
    command = f"run_expt.py -d table --algorithm ERM {DATA}"
    refused(f"{command} --model distilbert-base-uncased", "does not read features", "linear or mlp")
    refused(f"{command} --model bag_of_words", "reads text")
    refused(f"{command} --model mlp --solver exact", "--model linear")
    refused(f"{command} --freeze_featurizer", "needs pretrained weights")
    refused(f"{command} features=kind,height", "cannot be a feature")
    refused(f"{command} text=colour", "one of text=COLUMN")
    refused("run_expt.py --algorithm ERM --model linear", "reads features")


def test_counterfactual_rows_of_features_give_a_flip_rate():
    frame = feature_frame(200).assign(person=range(200))
    moved = frame.assign(site=frame.site.map({"north": "south", "south": "north"}), shade=[1 - x for x in frame.shade])
    pd.concat([frame, moved]).to_parquet("people.parquet")
    found = train(f"-d table {DATA} pair=person --algorithm FullCDA --n_epochs 3")
    assert found["config"]["solver"] == "sgd" and found["splits"]["test_flipped"]["n_pairs"] == 40


@pytest.mark.slow
def test_a_sweep_is_exact_where_it_can_be_and_notices_a_changed_test_file(capsys):
    frame = feature_frame()
    frame[:300].to_parquet("people.parquet")
    frame[300:].to_parquet("held.parquet")
    command = f"cdplugin sweep compare --seeds 0 --algorithms ERM groupDRO --parallel 1 {DATA} test_path=held.parquet"
    assert shell(command) == 0
    runs = json.loads(Path("runs/compare/sweep.json").read_text())["runs"]
    assert [results(f"runs/compare/{name}")["config"]["solver"] for name in runs] == ["exact", "sgd"]
    assert "except for groupDRO, trained by SGD" in capsys.readouterr().out
    frame[310:].to_parquet("held.parquet")
    assert shell(f"{command} --dry_run") == 0 and not any(name in capsys.readouterr().out for name in runs)


def test_vectors_with_an_empty_cell_are_not_taken_for_texts():
    frame = pd.DataFrame({"e": [None, *([0.1 * i, 2.0] for i in range(99))], "y": [0, 1] * 50})
    with pytest.raises(UserError, match="features=e"):
        get_dataset("table", path=frame, text="e", label="y", missing="drop")


def test_values_that_are_no_texts_keep_the_names_that_stored_runs_know():
    frame = pd.DataFrame({"x": range(120), "y": [0, 1] * 60, "wait": pd.to_timedelta([2, 2, 72, 72] * 30, "h")})
    frame.to_parquet("rows.parquet")
    rows = get_dataset("table", path="rows.parquet", features="x", label="y", attribute="wait").rows
    assert rows.z.values == ("2:00:00", "3 days, 0:00:00")
    frame["spot"] = [np.array([i // 2 % 2, 0.5]) for i in range(120)]
    assert get_dataset("table", path=frame, features="x", label="y", attribute="spot").rows.z.values[1] == "[1. 0.5]"
    days = np.array(["2024-01-30", "2024-01-31"] * 60, "datetime64[D]")
    spec = TableSpec.of(frame, features="x", label=days)
    assert get_dataset("table", **spec.options()).rows.classes == ("2024-01-30", "2024-01-31")
