"""Runs of 6363c04 on encoders that are now read in another way, or refused. Never regenerate the fixture."""

import tarfile
from pathlib import Path

import pandas as pd
import pytest

from cdplugin import UserError, get_dataset, load_run
from cdplugin.models.spec import preprocessing_of
from tests.models.encoders import replace_weights
from tests.support import ROOT, train

TABLE = "-d table --dataset_kwargs path=reviews.csv text=body label=rating attribute=topic --scheduler none"
COMMANDS = {
    "on_sentences": f"{TABLE} --model sentences --freeze_featurizer --algorithm PriorCorrectedERM --lr 0.05",
    "on_clip": "-d colored_digits --frac 0.1 --model clip --freeze_featurizer --algorithm ERM --solver exact",
    "on_partial": f"{TABLE} --model partial --algorithm ERM",  # it lacks a weight and its tokenizer
}


@pytest.fixture(autouse=True)
def stored(in_a_scratch_folder):
    with tarfile.open(ROOT / "tests/fixtures/6363c04/models.tar.gz") as tar:
        tar.extractall(filter="data")


def stored_logits(run):
    return pd.read_csv(f"{run}/predictions/test.csv")[["logit_0", "logit_1"]].to_numpy()


def fresh_logits(run):
    get_input = get_dataset("colored_digits").get_input if run == "on_clip" else pd.read_csv("reviews.csv").body.get
    return load_run(run).logits_of(map(get_input, pd.read_csv(f"{run}/predictions/test.csv").id))


@pytest.mark.parametrize("run", COMMANDS)
def test_it_keeps_the_features_that_it_was_trained_on(run):
    expected = pytest.approx(stored_logits(run), abs=1e-3)
    assert fresh_logits(run) == expected
    train(f"{COMMANDS[run]} --eval_only", run)
    assert stored_logits(run) == expected and fresh_logits(run) == expected


@pytest.mark.parametrize("run", ["on_sentences", "on_partial"])
def test_it_resumes(run):
    assert len(train(f"{COMMANDS[run]} --resume --n_epochs 3", run)["history"]) == 3
    assert fresh_logits(run) == pytest.approx(stored_logits(run), abs=1e-3)


def test_a_report_can_tell_it_from_a_new_run_only_where_the_features_differ():
    def differs(run, flags):
        return preprocessing_of(load_run(run).results["model"]) != preprocessing_of(
            train(f"{flags} --overwrite")["model"]
        )

    assert differs("on_clip", COMMANDS["on_clip"]) and differs("on_sentences", COMMANDS["on_sentences"])
    Path("sentences/modules.json").unlink()
    assert not differs("on_sentences", COMMANDS["on_sentences"])


def test_training_refuses_another_encoder_though_no_digest_was_stored(refused):
    replace_weights("sentences/model.safetensors")
    for how in ("--resume", "--resume", "--eval_only"):  # a refusal must not record the new encoder as the run's
        refused(f"run_expt.py {COMMANDS['on_sentences']} --log_dir on_sentences --n_epochs 3 {how}", "other features")


def test_predicting_finds_its_encoder_from_another_directory_and_refuses_another(monkeypatch):
    expected = load_run("on_sentences").predict_proba(["great kettle"])
    monkeypatch.chdir("clip")
    assert load_run("../on_sentences").predict_proba(["great kettle"]) == pytest.approx(expected)
    replace_weights("../sentences/model.safetensors")
    with pytest.raises(UserError, match="other predictions"):
        load_run("../on_sentences")
