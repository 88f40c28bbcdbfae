import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from scipy.stats import norm
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC

from cdplugin import UserError, audit, fit, load_run, scan
from cdplugin.predictors.files import predict_file
from tests import support
from tests.predictors.deployed import COLUMNS, FLAGS, FLAT, REVERSED, by_group, rows
from tests.support import shell, train

X, OLD, NEW = ["a", "b", "c"], rows(seed=5), rows(FLAT, 8000, seed=1)
SEEN = "seems to have been trained on these rows"


def scored(frame, name="p_good"):
    """With the exact probability under the usual mix, whose worst group is Φ(1 - log(9) / 2) = 46%."""
    return frame.assign(**{name: expit((frame.a - 170) / 5 + np.log(9) * np.sign(frame.b))})


def assert_repaired(pred):
    assert by_group(NEW, pred).min() == pytest.approx(norm.cdf(1), abs=0.06)


def test_a_scikit_learn_model_is_given_its_columns_unscaled_and_is_not_retrained(caplog):
    model = LogisticRegression().fit(OLD[["b", "a"]], OLD.y)
    before, run = model.coef_.copy(), fit(rows(), base=model, **COLUMNS)
    assert by_group(NEW, model.predict(NEW[["b", "a"]])).min() < 0.55 and (model.coef_ == before).all()
    assert_repaired(run.predict(NEW))
    assert run.predict(NEW[X].to_numpy()) == run.predict(NEW[X].to_dict("records")) == run.predict(NEW)
    assert SEEN not in caplog.text and run.results["data"]["rows"] == {"train": 1600, "val": 1600, "test": 800}
    reversed_ = rows(REVERSED, 2000, seed=2)
    assert (reversed_.y == run.predict(reversed_, adapt=True)).mean() > 0.91

    assert load_run(run.log_dir, base=model).predict(NEW) == run.predict(NEW)
    with pytest.raises(UserError, match="Give it again"):
        load_run(run.log_dir).predict(NEW)
    assert audit(NEW, label="y", attribute="place", model=run)["acc_wg"] == by_group(NEW, run.predict(NEW)).min()


def test_arrays_and_a_pipeline_that_reads_a_column_of_words():
    frame, model = rows(), LogisticRegression().fit(OLD[X].to_numpy(), OLD.y)
    assert_repaired(
        fit(frame[X].to_numpy(), label=frame.y, attribute=frame.place, base=model).predict(NEW[X].to_numpy())
    )
    steps = make_column_transformer((OneHotEncoder(), ["place"]), ("passthrough", ["a"]))
    pipeline = make_pipeline(steps, LogisticRegression(max_iter=1000)).fit(OLD[["place", "a"]], OLD.y)
    run = fit(frame, base=pipeline, **COLUMNS)
    assert_repaired(run.predict(NEW))
    with pytest.raises(UserError, match="place"):
        run.predict(NEW[X])


def test_scores_in_every_form_give_one_repair():
    frame, new = scored(rows()), scored(NEW)
    expected = fit(frame, base_score="p_good", **COLUMNS | {"features": "*"}).predict_proba(new)
    assert_repaired(np.array(["bad", "good"])[expected.argmax(axis=1)])
    forms = [
        lambda p: p.to_numpy(),
        lambda p: (1 - p).rename("p_bad"),
        lambda p: np.column_stack([1 - p, p]),
        lambda p: pd.DataFrame({"good": p, "bad": 1 - p}),
    ]
    for form in forms:
        run = fit(frame, base_score=form(frame.p_good), **COLUMNS)
        np.testing.assert_allclose(run.predict_proba(NEW, base_score=form(new.p_good)), expected, atol=1e-3)
    with pytest.raises(UserError, match="base_score"):
        run.predict(NEW[X].to_numpy())
    with pytest.raises(UserError, match="has 3 for 8,000"):
        run.predict(NEW, base_score=form(new.p_good[:3]))


def test_a_column_of_scores_through_every_command(capsys, refused):
    scored(rows()).to_csv("rows.csv", index=False)
    new = scored(NEW)[:1000]
    new.assign(p_good=new.p_good.mask(new.index == 3)).to_csv("new.csv", index=False)
    flags = f"{FLAGS} base_score=p_good"
    found = train(f"{flags} --max_cost 0.02")
    assert "for the base alone" in capsys.readouterr().out and found["dial"]["t"] < 1
    assert train(f"{flags} --resume") == found and train(f"{flags} --eval_only --max_cost 1")["dial"]["t"] > 0.7
    run = load_run("logs")
    assert shell("cdplugin predict logs new.csv --out scored.csv") == 0
    assert pd.read_csv("scored.csv").pred_2.dropna().tolist() == run.predict(new.drop(3))
    capsys.readouterr()
    assert shell("cdplugin monitor logs new.csv --json") == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["n"] == 999 and "1 of 1000 rows do not count" in printed.err
    assert "line 5: 'p_good' holds no score" in printed.err
    assert 0.75 < scan(new, features="a,b,c", label="y", model=run)["accuracy"] < 0.9
    assert shell("cdplugin report logs") == 0
    assert pd.read_csv("logs/leaderboard.csv").method.tolist() == ["Repair (of p_good, max_cost=1)"]
    NEW[:5].to_csv("bare.csv", index=False)
    refused("cdplugin predict logs bare.csv --out bare_scored.csv", "p_good")

    assert shell("cdplugin export logs --to onnx --out model") == 0
    (code,) = re.findall(r"```python\n(.*?)```", Path("model/README.md").read_text(), re.DOTALL)
    names = {"inputs": new[X].to_dict("records"), "scores": np.column_stack([1 - new.p_good, new.p_good])}
    exec(re.sub(r"(?m)^(inputs|scores) = .*", "", code).replace("THIS_FOLDER", "model"), names)
    np.testing.assert_allclose(softmax(names["logits"], axis=1), run.predict_proba(new), atol=1e-4)


def test_a_function_of_texts_is_named_again_and_never_imported_from_the_run(refused):
    support.write_csv(support.review_rows(1500))
    Path("old_scorer.py").write_text(
        "from pathlib import Path\nPath('imported').touch()\n"
        f"def score(texts):\n    return [0.02 + 0.2 * sum(w in {support.WORDS[1]} for w in t.split())"
        " + 0.35 * ('tools' in t) for t in texts]\n"
    )
    flags = support.TABLE.replace("--model bag_of_words", "--base old_scorer.py:score")
    found = train(f"{flags} editor=gender")
    assert found["splits"]["test"]["acc_wg"] > found["history"][0]["splits"]["test"]["acc_wg"] + 0.15
    Path("imported").unlink()
    refused("cdplugin predict logs reviews.csv --out scored.csv", "--base")
    Path("logs/results.json").write_text(json.dumps(found | {"repair": found["repair"] | {"kind": "folder"}}))
    refused("cdplugin predict logs reviews.csv --out scored.csv", "--base")
    assert not Path("imported").exists()
    assert shell("cdplugin predict logs reviews.csv --base old_scorer.py:score --out scored.csv") == 0
    ids, saved = support.saved_probabilities("logs")
    np.testing.assert_allclose(pd.read_csv("scored.csv").p_good[ids], saved[:, 1], atol=1e-5)


def test_a_run_as_the_base_is_found_again_unless_it_has_changed(caplog, refused):
    rows(n=8000).to_csv("rows.csv", index=False)
    train(f"{FLAGS} --algorithm ERM --weight_decay 0.001", "erm")
    assert not [line for line in train(f"{FLAGS} --base erm")["warnings"] if SEEN in line]
    assert_repaired(load_run("logs").predict(NEW))
    assert SEEN in " ".join(train(f"{FLAGS} data_seed=1 --base erm", "other")["warnings"])
    train(f"{FLAGS} --algorithm ERM --weight_decay 1 --overwrite", "erm")
    refused("cdplugin predict logs rows.csv --out scored.csv", "another model")


@pytest.mark.slow
def test_images_with_scores_skip_one_that_cannot_be_read(tiny_resnet):
    images = support.write_images(120)
    images["p_dog"] = np.random.default_rng(0).uniform(0, 0.6, 120) + 0.4 * (images["shape"] == "dog")
    images.to_csv("images.csv", index=False)
    flags = {"model": tiny_resnet, "target_resolution": [32, 32], "log_dir": "logs"}
    run = fit("images.csv", image="file", label="shape", attribute="place", base_score="p_dog", **flags)
    Path(images.file[1]).write_text("no image")
    assert shell("cdplugin predict logs images.csv --adapt --out scored.csv") == 0
    expected = run.predict_proba(images.drop(1), adapt=True)[:, 1]
    np.testing.assert_allclose(pd.read_csv("scored.csv").p_dog_2.dropna(), expected, atol=1e-4)


@pytest.mark.parametrize(("seen", "warns"), [("train val test", True), ("train val", True), ("train", False)])
def test_a_base_that_has_seen_the_validation_rows_is_found_out(seen, warns):
    frame = rows(n=3000).assign(split=np.resize(["train", "val", "test"], 3000))
    own = frame[frame.split.isin(seen.split())]
    forest = RandomForestClassifier(20, min_samples_leaf=1 + (seen == "train val"), random_state=0).fit(own[X], own.y)
    assert (SEEN in " ".join(fit(frame, base=forest, split="split", **COLUMNS).results["warnings"])) == warns


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"base": SVC().fit(OLD[X][:99], OLD.y[:99])}, "no probability"),
        ({"base": LogisticRegression().fit(OLD[X], OLD.place)}, "but the labels are"),
        ({"base_score": "c2"}, "not a probability"),
        ({"base_score": "turned"}, "ambiguous"),
        ({"base_score": "p_good,turned"}, "ambiguous"),
        ({"base_score": "gap"}, "not a number"),
        ({"base_score": "p_good", "base": len}, "Drop one"),
        ({"base_score": "p_good", "n_epochs": 3}, "--n_epochs does nothing"),
        ({"base_score": "p_good", "algorithm": "JTT"}, "--algorithm does nothing"),
        ({"base_score": "p_good", "model": "mlp"}, "untrained"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, cause):
    frame = scored(rows(n=500))
    frame = frame.assign(turned=1 - frame.p_good, gap=frame.p_good.mask(frame.index % 7 == 0), c2=frame.a)
    with pytest.raises(UserError, match=cause):
        fit(frame, log_dir="logs", **COLUMNS, **options)
    assert not Path("logs/run.json").exists()


CELLS = {
    "codes": lambda is_in: pd.Categorical(5 + is_in),
    "spaces": lambda is_in: np.where(is_in, " in", " out"),
    "empty": lambda is_in: np.where(is_in, "", "out"),
    "digits": lambda is_in: np.where(is_in, "0", "1"),
    "gaps": lambda is_in: pd.Series(np.where(is_in, None, "out"), dtype=object),
}


@pytest.mark.parametrize(
    ("kind", "file"), [*((kind, None) for kind in CELLS), ("codes", "parquet"), ("spaces", "csv"), ("empty", "csv")]
)
def test_a_base_is_given_the_cells_that_it_was_trained_on(kind, file):
    old, frame = (one.assign(k=CELLS[kind](one.place == "in")) for one in (OLD, rows(n=1000)))
    if file:
        for name, one in (("old", old), ("rows", frame)):
            getattr(one, f"to_{file}")(f"{name}.{file}", index=False)
        old, frame = (getattr(pd, f"read_{file}")(f"{name}.{file}") for name in ("old", "rows"))
    steps = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["k"]), ("passthrough", ["a"]))
    model = make_pipeline(steps, LogisticRegression(max_iter=1000)).fit(old[["k", "a"]], old.y)
    run = fit(f"rows.{file}" if file else frame, base=model, **COLUMNS | {"features": "a,k"})
    ids, saved = support.saved_probabilities(run.log_dir)
    test = frame.iloc[ids]
    assert run.results["history"][0]["splits"]["test"]["acc_avg"] == model.score(test[["k", "a"]], test.y)
    np.testing.assert_allclose([run.predict_proba(test[i : i + 1])[0] for i in range(6)], saved[:6], atol=1e-5)
    if file:
        assert predict_file(run, Path(f"rows.{file}"), Path("scored.csv"), overwrite=False) == 1000
        np.testing.assert_allclose(pd.read_csv("scored.csv").p_good[ids], saved[:, 1], atol=1e-5)


def test_a_pipeline_of_texts_that_names_its_columns():
    frame = pd.DataFrame(support.review_rows(900))
    steps = make_column_transformer((TfidfVectorizer(), "body"))
    model = make_pipeline(steps, LogisticRegression()).fit(frame[["body"]][:300], frame.rating[:300])
    run = fit(frame[300:], text="body", label="rating", attribute="topic", base=model)
    ids, saved = support.saved_probabilities(run.log_dir)
    np.testing.assert_allclose(run.predict_proba(frame[300:].iloc[ids]), saved, atol=1e-5)


@pytest.mark.parametrize("form", [float, lambda p: {"label": ["bad", "good"][int(p > 0.5)], "score": max(p, 1 - p)}])
def test_a_function_is_read_alike_for_one_row_and_for_many(form):
    run = fit(rows(n=600), base=lambda x: list(map(form, expit(x[:, 0] / 5 - 34 + x[:, 1]).round(1))), **COLUMNS)
    np.testing.assert_allclose(
        [run.predict_proba(NEW[i : i + 1])[0] for i in range(9)], run.predict_proba(NEW[:9]), atol=1e-5
    )


def test_a_bare_matrix_is_in_the_order_of_the_classes_whatever_their_names():
    frame, new = (scored(one, "p_2").assign(y=1 + (one.y == "good")) for one in (rows(n=600), NEW[:50]))
    run = fit(frame.assign(p_1=1 - frame.p_2), base_score="p_1", **COLUMNS)
    assert run.predict(new, base_score=np.column_stack([1 - new.p_2, new.p_2])) == run.predict(
        new.assign(p_1=1 - new.p_2)
    )
    with pytest.raises(UserError, match="ambiguous"):
        run.predict(new, base_score=new.p_2.to_numpy())


def test_given_training_rows_never_fit_the_repair_and_need_no_score():
    frame = scored(rows(n=1000)).assign(split=np.resize(["train", "test"], 1000))
    frame.loc[::2, "p_good"] = np.nan
    run = fit(frame, base_score="p_good", split="split", **COLUMNS)
    assert run.results["data"]["rows"] == {"train": 500, "val": 250, "test": 250}


@pytest.mark.long
def test_a_run_on_other_rows_in_memory_is_not_suspected_and_a_sweep_can_repair_it():
    base = fit(OLD, algorithm="ERM", log_dir="erm", **COLUMNS)
    assert SEEN not in " ".join(fit(rows(), base=base, **COLUMNS).results["warnings"])
    rows(n=600).to_csv("rows.csv", index=False)
    Path("s.toml").write_text(
        'seeds = [0]\nsearch = 2\nalgorithms = ["ERM", { name = "PriorCorrectedERM", base = "erm" }]\n[[datasets]]\n'
        'name = "table"\ndataset_kwargs = { path = "rows.csv", features = "a,b,c", label = "y", attribute = "place" }'
    )
    assert shell("cdplugin sweep s.toml") == 0
    assert set(pd.read_csv("runs/s/leaderboard.csv").method) == {"ERM", "Repair (of erm)"}
