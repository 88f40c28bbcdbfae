"""What a run does when no option is given, by whichever way it is started."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

from cdplugin import PriorCorrectedClassifier, PriorCorrectedLoss, fit, get_dataset, load_run
from cdplugin.causal.temperature import calibrating_temperature
from tests.support import TABLE, any_host, feature_frame, review_rows, train, train_in, weights, write_csv

NUMBERS = "-d table --dataset_kwargs path=numbers.parquet features=height,shade label=kind attribute=site"


@any_host
def test_the_prior_is_balanced_in_every_host(host):
    write_csv(review_rows(120))
    found = train_in(host, f"{TABLE} --algorithm PriorCorrectedERM --n_epochs 1")
    assert found["config"]["algorithm_kwargs"] == {"prior": "balanced", "tau": "auto", "estimator": "auto"}
    assert "PriorCorrectedERM (prior=balanced)" in Path("logs/log.txt").read_text()


def test_the_loss_and_the_estimator_have_the_same_prior():
    y, z = np.repeat([0, 0, 1, 1], [6, 2, 1, 1]), np.repeat([0, 1, 0, 1], [6, 2, 1, 1])
    loss = PriorCorrectedLoss(y, z)(torch.zeros(1, 2), torch.tensor([1]), torch.tensor([0]))
    assert float(loss) == pytest.approx(np.log(7))  # P(y=1 | z=0) is 1/7
    model = PriorCorrectedClassifier(l2=0).fit(z[:, None], y, attribute=z)
    assert model.predict_proba([[0], [1]]) == pytest.approx(np.full((2, 2), 0.5), abs=1e-3)


def test_the_command_and_fit_make_the_same_model():
    feature_frame().iloc[np.r_[0:400:2, 1:150:2]].to_parquet("numbers.parquet")  # with unequal classes
    found = train(f"{NUMBERS} --algorithm PriorCorrectedERM")
    fit(pd.read_parquet("numbers.parquet"), features="height,shade", label="kind", attribute="site", log_dir="fitted")
    assert found["config"]["solver"] == "exact"
    torch.testing.assert_close(weights("logs"), weights("fitted"), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("flags", "solver"),
    [("--algorithm ERM", "exact"), ("--algorithm ERM --n_epochs 1", "sgd"), ("--algorithm groupDRO", "sgd")],
)
def test_a_frozen_head_is_exact_unless_steps_are_needed(flags, solver, tiny_bert):
    write_csv(review_rows(60))
    assert train(f"{TABLE} --model {tiny_bert} --freeze_featurizer {flags}")["config"]["solver"] == solver


def easy_label(n=3000):
    """The label is easier to read than the cue, which is where inferring an attribute does harm."""
    rng = np.random.default_rng(0)
    y = (rng.random(n) < 0.4).astype(int)
    z = np.where(rng.random(n) < 0.85, y, 1 - y)
    frame = pd.DataFrame({"signal": 2.5 * y + rng.normal(size=n), "cue": 0.7 * z + rng.normal(size=n), "y": y, "z": z})
    return frame.assign(part=np.resize(["train", "train", "val", "test"], n))


def test_without_an_attribute_only_the_classes_are_balanced(capsys):
    frame = easy_label()
    test, columns = frame[frame.part == "test"], {"features": ["signal", "cue"], "label": "y", "split": "part"}

    def worst_group(run):
        return (test.y == run.predict(test)).groupby([test.y, test.z]).mean().min()

    run = fit(frame, **columns)
    printed = capsys.readouterr().out
    assert "balancing them is all" in printed and "infer" not in printed.replace("--infer_attribute", "")
    assert run.results["inference"]["method"] == "classes" and run.results["labels_used"] == {"train": 0, "val": 0}
    assert worst_group(run) >= worst_group(fit(frame, **columns, algorithm="ERM")) - 0.03
    offsets = pd.read_csv(run.log_dir / "predictions/test.csv")[["offset_0", "offset_1"]].iloc[0]
    assert np.exp(offsets).tolist() == pytest.approx(np.bincount(frame.y[frame.part == "train"]) / 1500, abs=1e-5)


def test_an_attribute_is_inferred_when_asked_and_its_rows_are_shown(capsys, refused):
    rows = pd.read_csv(write_csv(review_rows(400)))
    found = train(f"{TABLE.replace(' attribute=topic', '')} --algorithm ERM --n_epochs 1 --infer_attribute")
    printed, shown = capsys.readouterr().out, found["inference"]["twins"]["set_apart"]
    assert {one["label"] for one in shown} == {"bad", "good"}
    for one in shown:
        assert rows.rating[one["id"]] == one["label"] != one["like"] and rows.body[one["id"]] in printed
    refused(f"run_expt.py {TABLE} --algorithm ERM --infer_attribute --log_dir other", "--attribute_labels none")


def test_a_perfect_model_is_sure_and_says_so():
    rng, y = np.random.default_rng(0), np.arange(600) % 2
    x = np.c_[y + 0.05 * rng.normal(size=600), rng.normal(size=600)]
    z = rng.integers(2, size=600)
    run = fit(x, label=y, attribute=z)
    assert run.results["l2"]["chosen"] == 10 and run.predict_proba(x, calibrated=False).max() < 0.6
    for model in (run, PriorCorrectedClassifier().fit(x, y, attribute=z)):
        assert 0.97 < model.predict_proba(x)[np.arange(600), y].mean() < 1


@pytest.mark.parametrize("size", [1e-4, 1, 300])
def test_calibration_finds_the_true_temperature_of_logits_of_any_size(size):
    rng = np.random.default_rng(0)
    margins = 2 * rng.normal(size=20_000)
    y = (rng.random(20_000) < expit(margins)).astype(int)
    assert calibrating_temperature(size * np.c_[0 * margins, margins], y) == pytest.approx(size, rel=0.04)


@pytest.mark.parametrize(
    "classes", [[0, 1], [False, True], [-1, 1], [0.5, 2.0], ["0", "1"], ["007", "010"], ["no", "yes"]], ids=str
)
def test_labels_come_back_in_their_type(classes):
    codes = np.arange(80) % 2
    x, y = np.c_[codes + np.linspace(0, 0.2, 80)], np.array(classes)[codes]
    run = fit(x, label=y, attribute=np.arange(80) // 2 % 2, weight_decay=0.1)
    for answers in (run.predict(x), load_run(run.log_dir).predict(x)):
        assert answers == y.tolist() and {type(answer) for answer in answers} == {type(classes[0])}
    assert run.classes == classes


def test_a_files_labels_come_back_as_pandas_reads_them():
    frame = pd.DataFrame({"x": np.arange(80) % 2 + np.linspace(0, 0.2, 80), "y": np.arange(80) % 2 == 1})
    frame.to_csv("rows.csv", index=False)
    assert fit("rows.csv", features="x", label="y", weight_decay=0.1).predict(frame) == frame.y.tolist()


def test_fit_keeps_its_run_under_the_working_directory():
    folders = [fit(easy_label(200), features="signal", label="y", weight_decay=1).log_dir for _ in range(2)]
    assert sorted(folders) == sorted(Path("cdplugin_runs").absolute().iterdir())


@pytest.mark.parametrize(("agreement", "is_flat"), [(0.5, True), (0.7, False)])
@pytest.mark.parametrize("estimator", ["counts", "learned"])
def test_a_flat_prior_is_called_erm(agreement, is_flat, estimator, caplog):
    rng, y = np.random.default_rng(0), np.arange(2000) % 2
    PriorCorrectedLoss(y, np.where(rng.random(2000) < agreement, y, 1 - y), estimator=estimator)
    assert ("trains as ERM" in caplog.text) == is_flat


def test_a_stored_run_is_untouched_by_later_defaults_and_readers(monkeypatch):
    from cdplugin.algorithms.prior_corrected import PriorCorrectedERM
    from cdplugin.datasets import preparation

    feature_frame().to_parquet("numbers.parquet")
    flags = f"{NUMBERS} --algorithm PriorCorrectedERM --scheduler none"
    whole = train(f"{flags} --n_epochs 2", "whole")
    train(f"{flags} --n_epochs 1")
    splits = json.loads(Path("logs/run.json").read_text())["preparation"]["splits"]
    assert [i for i, letter in enumerate(splits) if letter == "e"] == pd.read_csv(
        "logs/predictions/test.csv"
    ).id.tolist()
    monkeypatch.setitem(PriorCorrectedERM.__init__.__kwdefaults__, "tau", 3.0)
    monkeypatch.setattr(preparation.Examples, "copies", None)
    monkeypatch.setattr(preparation.FeatureEncoding, "fit", None)
    assert train(f"{flags} --n_epochs 2 --resume")["splits"] == whole["splits"]


def test_a_stored_run_notices_that_its_split_column_was_edited(refused):
    frame = easy_label(200)
    frame.to_csv("rows.csv", index=False)
    flags = (
        "-d table --algorithm ERM --weight_decay 1 --dataset_kwargs path=rows.csv features=signal label=y split=part"
    )
    train(flags)
    frame.assign(part=frame.part[::-1].to_numpy()).to_csv("rows.csv", index=False)
    refused(f"run_expt.py {flags} --resume", "data has changed")


@any_host
def test_a_bag_of_words_learns_a_small_file(host):
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    texts = [
        f"{' '.join(rng.choice(list('abcdefghijkl'), 4))} {['😡', '😍'][label]} {i // 2}" for i, label in enumerate(y)
    ]
    pd.DataFrame({"body": texts, "rating": y, "topic": rng.integers(2, size=400)}).to_csv("reviews.csv", index=False)
    found = train_in(host, f"{TABLE} --algorithm ERM")
    assert found["config"]["batch_size"] == 16 and found["splits"]["test"]["acc_avg"] > 0.95


READERS = """
import torch
from torch.nn import functional as F
from cdplugin import Algorithm

def penalty(batch):
    return batch.z.float().mean()

class InAHelper(Algorithm):
    def loss(self, logits, batch):
        return F.cross_entropy(logits, batch.y) * (1 + penalty(batch))

class AtTheStart(Algorithm):
    def __init__(self, train):
        super().__init__(train)
        self.sizes = torch.bincount(torch.from_numpy(train.group))

    def loss(self, logits, batch):
        return F.cross_entropy(logits, batch.y) / len(self.sizes)

class InAnEdit(Algorithm):
    def augment(self, example, rng):
        return example._replace(x=example.x + " extra" * example.z)

class InARefit(Algorithm):
    def refit(self, held_out):
        return held_out.weight * (1 + held_out.z.mean()), held_out.bias

class InAStage(Algorithm):
    def prepare(self, run_stage):
        run_stage("Reweighted")

class Innocent(Algorithm):
    def augment(self, example, rng):
        return example._replace(x=example.x.lower())

    def loss(self, logits, batch):
        _, y, z, group = batch
        return F.cross_entropy(logits, y)
"""


@pytest.mark.parametrize(
    ("name", "used"),
    [
        *((name, (84, 0)) for name in ("InAHelper", "AtTheStart", "InAnEdit", "InAStage")),
        ("InARefit", (0, 12)),
        ("Innocent", (0, 0)),
    ],
)
def test_a_method_that_reads_the_attribute_unannounced_is_counted(name, used):
    write_csv(review_rows(120))
    Path(f"reads_{name}.py").write_text(READERS)
    flags = f"{TABLE} --algorithm reads_{name}.py:{name} --n_epochs 1 --val_metric acc_avg"
    for again in ("", "--resume", "--eval_only"):
        assert train(f"{flags} {again}")["labels_used"] == dict(zip(["train", "val"], used, strict=True))


def test_a_comma_in_a_columns_name():
    frame = feature_frame(100).rename(columns={"site": "site, as noted", "height": "height, cm"})
    frame.drop(columns="shade").to_csv("rows.csv", index=False)
    options = {"features": "height, cm,colour", "label": "kind", "attribute": "site, as noted"}
    dataset = get_dataset("table", path="rows.csv", **options)
    assert dataset.rows.z.values == ("north", "south") and len(dataset.get_input(0)) == 5
