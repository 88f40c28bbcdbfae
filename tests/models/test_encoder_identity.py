"""A run finds its encoder again, and refuses any other."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from cdplugin import UserError, load_run
from cdplugin.data import images
from cdplugin.models import checkpoints
from cdplugin.models.building import encoder_identity
from tests.models.encoders import replace_weights, save_adapter, save_sentence_model
from tests.support import TABLE, review_rows, save_tiny_encoder, train, write_csv

TUNED = f"{TABLE} --model enc --algorithm ERM --n_epochs 1 --scheduler none"
FROZEN = f"{TUNED} --freeze_featurizer"
TEXTS = ["great kettle", "slow and broken"]


@pytest.fixture(autouse=True)
def encoder(in_a_scratch_folder):
    write_csv(review_rows())
    save_tiny_encoder("enc")


def test_every_use_of_a_frozen_run_refuses_other_weights(refused):
    assert train(FROZEN)["model"]["identity"] == encoder_identity("enc", {})
    loaded, expected = load_run("logs"), load_run("logs").predict_proba(TEXTS)
    Path("enc/notes.txt").write_text("from the lab")
    shutil.copytree("enc", "kept")
    replace_weights("enc/model.safetensors")
    for command in (
        "cdplugin predict logs reviews.csv --out scored.csv",
        "cdplugin export logs --to onnx --out shipped",
        f"run_expt.py {FROZEN} --log_dir logs --resume --n_epochs 2",
        f"run_expt.py {FROZEN} --log_dir logs --eval_only",
    ):
        refused(command, "enc is not the encoder that this run began with", "weights")
    with pytest.raises(UserError, match="not the encoder"):
        loaded.predict(TEXTS)
    shutil.copy("kept/model.safetensors", "enc")
    assert np.array_equal(load_run("logs").predict_proba(TEXTS), expected)


def test_a_fine_tuned_run_needs_the_tokenizer_but_not_the_weights():
    first, expected = train(TUNED), load_run("logs").predict_proba(TEXTS)
    replace_weights("enc/model.safetensors")
    assert train(f"{TUNED} --eval_only")["splits"] == first["splits"]
    Path("enc/model.safetensors").unlink()
    assert np.array_equal(load_run("logs").predict_proba(TEXTS), expected)
    assert len(train(f"{TUNED} --resume --n_epochs 2")["history"]) == 2
    tokenizer = Path("enc/tokenizer.json")
    tokenizer.write_text(tokenizer.read_text().replace('"great"', '"grand"'))
    with pytest.raises(UserError, match="configuration or tokenizer have changed"):
        load_run("logs")


def test_a_relative_folder_is_found_from_a_directory_that_has_another_of_its_name(monkeypatch):
    train(FROZEN)
    expected = load_run("logs").predict_proba(TEXTS)
    replace_weights(shutil.copytree("enc", "elsewhere/enc") + "/model.safetensors")
    monkeypatch.chdir("elsewhere")
    assert np.array_equal(load_run("../logs").predict_proba(TEXTS), expected)
    shutil.rmtree("enc"), shutil.rmtree("../enc")
    with pytest.raises(UserError, match="needs its encoder enc, which is no longer in"):
        load_run("../logs")


def test_a_run_that_was_moved_with_its_lora_folder_and_base_finds_them():
    save_adapter("models/lora", os.path.abspath("enc"), {"classifier.bias": torch.zeros(2)})
    train(f"{FROZEN} --model models/lora")
    expected = load_run("logs").predict_proba(TEXTS)
    Path("shipped").mkdir()
    for folder in ("logs", "models", "enc"):
        shutil.move(folder, "shipped")
    assert np.array_equal(load_run("shipped/logs").predict_proba(TEXTS), expected)


@pytest.mark.parametrize(
    "file", ["lora/adapter_model.safetensors", "enc/model.safetensors", "sentences/2_Dense/model.safetensors"]
)
def test_the_identity_covers_every_file_of_weights_but_not_the_path(file):
    save_adapter("lora", "enc", {"classifier.bias": torch.zeros(2)}), save_sentence_model("sentences", {})
    name = "sentences" if file.startswith("sentences") else "lora"
    before = encoder_identity(name, {})
    assert encoder_identity(shutil.copytree(name, "copy"), {}) == before
    replace_weights(file)
    assert encoder_identity(name, {}) != before


def test_a_bare_name_is_known_by_the_weights_that_it_stands_for():
    names = ["bag_of_words", "resnet50", "test_resnet"]
    assert [encoder_identity(name, {}) for name in names] == [None, "resnet50-0676ba61.pth", "test_resnet.r160_in1k"]


def test_a_large_file_is_read_once_until_it_changes(monkeypatch):
    read, digest, weights = [], images.file_digest, Path("enc/model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", "assets")
    monkeypatch.setattr(checkpoints, "_WORTH_REMEMBERING", weights.stat().st_size)
    monkeypatch.setattr(images, "file_digest", lambda file: read.append(file) or digest(file))
    os.utime(weights, (long_ago := (time.time() - 60,) * 2))
    before = encoder_identity("enc", {})
    assert encoder_identity("enc", {}) == before and read.count(weights) == 1
    replace_weights(weights)
    os.utime(weights, long_ago)
    assert encoder_identity("enc", {}) != before
