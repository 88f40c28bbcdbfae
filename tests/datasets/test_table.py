import pickle
import re
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cdplugin import Example, UserError, get_dataset, load_run
from cdplugin.data.splits import stratified_splits
from tests.support import TABLE, review_rows, train, write_csv


def table(rows, **options):
    return get_dataset(
        "table", path=write_csv(rows), **{"text": "body", "label": "rating", "attribute": "topic", **options}
    )


def part(dataset, split):
    return dataset.rows.take(dataset.get_subset(split).indices)


def paired_rows():
    return [
        {**row, "body": f"{topic} {row['body'][6:]}", "topic": topic, "pair": i}
        for i, row in enumerate(review_rows(100))
        for topic in ("books", "tools")
    ]


def test_names_are_kept_in_every_output(capsys):
    write_csv([{**row, "rating": {"bad": "=bad", "good": "très bon"}[row["rating"]]} for row in review_rows()])
    results = train(f"{TABLE} --algorithm PriorCorrectedERM")
    assert results["classes"] == list(results["splits"]["test"]["corr_within_y"]) == ["=bad", "très bon"]
    assert "acc_y:très bon_topic:tools" in pd.read_csv("logs/val_eval.csv")
    assert set(pd.read_csv("logs/predictions/test.csv").pred_name) == {"'=bad", "très bon"}
    assert load_run("logs").predict(["great sturdy fine", "awful poor slow"]) == ["très bon", "=bad"]
    printed = capsys.readouterr().out
    assert printed.index("y \\ topic") < printed.index("Thin groups in val") < printed.index("Epoch 0")


def test_splits_are_seeded_stratified_and_keep_copies_together():
    rows = review_rows(1000)
    dataset = table(rows)
    assert part(dataset, "test").counts() == pytest.approx(0.2 * dataset.rows.counts(), abs=1.5)
    assert (dataset.split_array == table(rows).split_array).all() and (
        dataset.split_array != table(rows, data_seed=1).split_array
    ).any()
    copied = table(rows + [{**row, "body": row["body"].upper()} for row in rows]).split_array
    assert (copied[:1000] == copied[1000:]).all()


@pytest.mark.slow
def test_pairs_give_flip_rate_and_augmentation():
    dataset = table(paired_rows(), pair="pair", correlation=0.9)
    assert not set(part(dataset, "train").id) & set(part(dataset, "test").id)
    assert part(dataset, "train").counts() == pytest.approx(np.array([[35, 4], [4, 35]]), abs=1)
    erm, cda = (
        train(f"{TABLE} pair=pair correlation=0.9 --algorithm {name} --n_epochs 30 --val_metric log_loss", name)[
            "splits"
        ]["test_flipped"]
        for name in ("ERM", "FullCDA")
    )
    assert cda["n_pairs"] == 20 and cda["flip_rate"] < erm["flip_rate"]


@pytest.mark.parametrize("editor", ["words:swaps.csv", "my_editor:swap", "gender"])
def test_editors_by_name(editor):
    write_csv(review_rows())
    Path("swaps.csv").write_text("tools,books\ntools,books\n")
    Path("my_editor.py").write_text(
        "def swap(x, *, assumed, target, rng):\n    return ['books', 'tools'][target] + x[5:]\n"
    )
    results = train(f"{TABLE} editor={editor} --algorithm FullCDA --n_epochs 1")
    tested = pd.read_csv("reviews.csv").body[pd.read_csv("logs/predictions/test.csv").id]
    without_laughter = tested.str.replace(r"\bhe he\b", "", regex=True)
    n_editable = without_laughter.str.contains(r"\bs?he\b").sum() if editor == "gender" else 60
    assert results["splits"]["test_flipped"]["n_pairs"] == n_editable
    assert results["data"]["test_editable_share"] == n_editable / 60


def test_votes_are_matched_by_name():
    rows = [{**row, "votes_tools": 4, "votes_books": 1} for row in review_rows()]
    assert table(rows, contexts="votes_*").context_model(Example(0, "", None, None)) == pytest.approx([0.2, 0.8])


def test_a_held_out_domain_is_never_trained_on():
    rows = [{**row, "topic": "games"} if i % 3 == 0 else row for i, row in enumerate(review_rows())]
    dataset = table(rows, holdout="Games")
    assert {s: set(part(dataset, s).z.names()) for s in dataset.split_dict} == {
        "test": {"games"},
        **{s: {"books", "tools"} for s in ("train", "val", "id_test")},
    }
    assert train(f"{TABLE} holdout=games --algorithm PriorCorrectedERM --n_epochs 2")["splits"]["test"]["n"] == 100


def test_several_and_continuous_attributes_get_columns_of_their_own():
    write_csv([{**row, "group": i % 3, "age": i / 7} for i, row in enumerate(review_rows())])
    train(f"{TABLE} attribute=topic,group,age --algorithm PriorCorrectedERM --n_epochs 1 --val_metric acc_avg")
    saved = pd.read_csv("logs/predictions/test.csv")
    assert (
        saved["value:age"].tolist() == pytest.approx((saved.id / 7).tolist())
        and (saved["attribute:group"] == saved.id % 3).all()
    )
    assert "age is continuous" in Path("logs/log.txt").read_text()


@pytest.mark.parametrize(
    ("change", "options", "phrase"),
    [
        ({"rating": "good"}, {"pair": "pair"}, "line 3: the label changes"),
        ({"split": "holdout"}, {"split": "split"}, "line 3: the split is 'holdout'"),
        ({"split": "test"}, {"split": "split", "pair": "pair"}, "different splits"),
        ({}, {"attribute": "rating"}, "different columns"),
        ({}, {"holdout": "toys"}, "Did you mean 'tools'"),
        ({}, {"editor": "color"}, "edits image"),
        ({}, {"editor": "nowhere:edit"}, "Cannot load"),
        ({}, {"editor": "math:sqrt"}, "The editor failed"),
        ({}, {"val_flipped": True}, "needs an editor"),
    ],
)
def test_refusals(change, options, phrase):
    rows = [{**row, "split": ["train", "val", "test"][row["pair"] % 3]} for row in paired_rows()]
    rows[1] |= change
    with pytest.raises(UserError, match=phrase):
        table(rows, **options)


@pytest.mark.slow
def test_paired_images_relative_to_the_file(refused):
    Path("set").mkdir()
    rows = [{"file": f"{i}.png", "label": i // 2 % 2, "colour": i % 2, "pair": i // 2} for i in range(60)]
    for i, row in enumerate(rows):
        Image.new("RGB", (9, 7), (200 * row["label"], 200 * row["colour"], i)).save(f"set/{row['file']}")
    write_csv(rows, "set/images.csv")
    command = "-d table --model small_cnn --n_epochs 8 --algorithm FullCDA --dataset_kwargs path=set/images.csv image=file label=label attribute=colour pair=pair"
    assert train(command)["splits"]["test_flipped"]["n_pairs"] == 6
    assert load_run("logs").predict(["set/0.png", Image.open("set/2.png")]) == [0, 1]
    Path("set/7.png").write_text("not an image")
    refused(f"run_expt.py {command} --log_dir other", "line 9", "7.png")


@pytest.mark.long
def test_a_pretrained_resnet_on_pacs(real_data):
    with tarfile.open(real_data / "pacs64.tar.gz") as tar:
        tar.extractall(filter="data")
    columns = "path=pacs64/metadata.csv image=img_filename label=label attribute=domain correlation=0.9"
    results = train(
        f"-d table --algorithm PriorCorrectedERM --dataset_kwargs {columns} --frac 0.5 --target_resolution 64 64 --n_epochs 4 --lr 1e-3"
    )
    assert results["config"]["model"] == "timm/resnet18.a1_in1k" and results["splits"]["test"]["acc_avg"] > 0.2


def test_eleven_categories_and_five_classes(real_data):
    columns = f"path={real_data}/amazon2018_multicategory.json.gz text=reviewText label=overall attribute=category missing=drop"
    results = train(
        f"-d table --model bag_of_words --algorithm PriorCorrectedERM --n_epochs 1 --dataset_kwargs {columns}"
    )
    assert results["classes"] == list("12345") and results["splits"]["test"]["acc_avg"] > 0.6


@pytest.mark.parametrize(
    ("n_copies", "expected"), [(250, [700, 100, 200]), (50, [700, 100, 200]), (790, [790, 70, 140])]
)
def test_splits_count_rows_and_not_distinct_texts(n_copies, expected):
    rows = [{**row, "body": "Great"} if i < n_copies else row for i, row in enumerate(review_rows(1000))]
    dataset = table(rows)
    assert np.bincount(dataset.split_array).tolist() == pytest.approx(expected, abs=4 * (n_copies > 700))
    assert len(set(dataset.split_array[:n_copies])) == 1
    assert part(dataset, "test").counts() / expected[2] == pytest.approx(dataset.rows.counts() / 1000, abs=0.05)


@given(st.integers(0, 9999))
def test_units_of_any_size_stay_whole_and_leave_each_split_its_share(seed):
    rng = np.random.default_rng(seed)
    units = np.r_[np.repeat(np.arange(30), rng.integers(1, 30, 30)), np.arange(30, 600)]
    splits = stratified_splits(rng.integers(4, size=len(units)), rng, units)
    assert pd.Series(splits).groupby(units).nunique().max() == 1
    assert [(splits == name).mean() for name in ("train", "val", "test")] == pytest.approx([0.7, 0.1, 0.2], abs=0.005)


@pytest.mark.parametrize(("one", "other"), [("train", "val"), ("train", "test"), ("val", "test")])
def test_a_leak_between_any_two_splits_is_closed(one, other, caplog):
    rows = [{**row, "split": ["train", "val", "test"][i % 3]} for i, row in enumerate(review_rows())]
    dataset = table(rows + [{**row, "split": other} for row in rows if row["split"] == one][:7], split="split")
    assert [len(dataset.get_subset(split)) for split in (one, other)] == [93, 107]
    (warning,) = caplog.messages
    assert re.match(rf"Left out 7 {one}\w* rows that repeat a {other}", warning)


def test_large_sets_of_counterfactuals_cost_no_more_than_their_rows():
    def loaded(n):
        rows = [{**row, "set": f"{row['rating']}{i // 2 % 5}"} for i, row in enumerate(review_rows(n))]
        dataset = table(rows, pair="set")
        return dataset, rows, len(pickle.dumps(dataset.editor))

    (dataset, rows, size), (_, _, doubled) = loaded(1000), loaded(2000)
    assert doubled < 2.2 * size
    by_text, rng = {row["body"]: row for row in rows}, np.random.default_rng(0)
    for row in rows[:20]:
        edits = [by_text[dataset.editor(row["body"], assumed=0, target=z, rng=rng)] for z in (0, 1)]
        assert [(edit["set"], edit["topic"]) for edit in edits] == [(row["set"], "books"), (row["set"], "tools")]
        assert row in edits


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_a_column_of_vectors_is_not_text(suffix):
    frame = pd.DataFrame(review_rows()).assign(body=list(np.random.default_rng(0).normal(size=(300, 8))))
    {"parquet": frame.to_parquet, "jsonl": partial(frame.to_json, orient="records", lines=True), "csv": frame.to_csv}[
        suffix
    ](f"a.{suffix}")
    with pytest.raises(UserError, match="column of vectors"):
        get_dataset("table", path=f"a.{suffix}", text="body", label="rating", attribute="topic")


def test_predicting_a_dataframe_gives_an_answer_a_row():
    frame = pd.read_csv(write_csv(review_rows()))
    train(f"{TABLE} --algorithm ERM")
    run = load_run("logs")
    expected = run.predict(frame.body.tolist())
    assert (
        run.predict(frame)
        == run.predict(frame[["body"]].add_prefix("my "))
        == run.predict(frame.to_dict("list"))
        == expected
    )
    with pytest.raises(UserError, match="my body, my rating"):
        run.predict(frame.add_prefix("my "))


def test_a_label_that_large_sets_keep_out_of_a_split_is_named():
    write_csv([{**row, "set": f"{row['rating']}{i // 2 % 5}"} for i, row in enumerate(review_rows())])
    assert "No row of val has the label" in str(train(f"{TABLE} pair=set --algorithm ERM --n_epochs 1")["warnings"])
