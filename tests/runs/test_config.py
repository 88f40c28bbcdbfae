"""A run is a function of a frozen config and a dataset."""

import csv
import json
import logging
import os
import random
import signal
import sys
from contextlib import suppress
from dataclasses import FrozenInstanceError
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from cdplugin import UserError, get_dataset
from cdplugin.hosts.builtin.runner import run
from cdplugin.runs.config import RunConfig
from cdplugin.runs.record import RunRecord, RunStart
from cdplugin.runs.settings import resolve
from tests import support
from tests.support import METHODS, TABLE, assert_same_run, results, train

COLUMNS = {"path": "reviews.csv", "text": "body", "label": "rating", "attribute": "topic"}
SETTINGS = {"dataset": "table", "dataset_kwargs": COLUMNS, "model": "bag_of_words", "n_epochs": 2}


@pytest.fixture(autouse=True)
def reviews(in_a_scratch_folder):
    support.write_csv(support.review_rows())


def configured(**values):
    return resolve(values)


def state_of_the_process():
    loggers = [logging.getLogger(name) for name in (None, "cdplugin")]
    return {
        "streams": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "path": list(sys.path),
        "environment": dict(os.environ),
        "logging": [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "torch": (torch.backends.cudnn.deterministic, torch.is_grad_enabled(), torch.get_num_threads()),
        "csv": csv.field_size_limit(),
    }


def test_a_call_equals_the_command_whatever_state_it_finds():
    train(f"{TABLE} --algorithm PriorCorrectedERM --n_epochs 2 --seed 3", "typed")
    torch.manual_seed(99)
    with torch.no_grad():
        run(configured(algorithm="PriorCorrectedERM", seed=3, **SETTINGS), get_dataset("table", **COLUMNS))
    assert_same_run("typed", "logs")
    assert results()["config"] == results("typed")["config"] | {"log_dir": "logs"}


@pytest.mark.parametrize("flags", [{}, {"val_metric": "nonsense"}], ids=["finished", "refused"])
def test_a_run_leaves_the_process_as_it_found_it(flags, monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda *_, **__: pytest.fail("the allocator was tuned"))
    monkeypatch.setattr(sys, "path", [place for place in sys.path if place != str(METHODS.parent)])
    run(configured(algorithm="ERM", log_dir="first", **SETTINGS))  # libraries set variables as they are imported
    before = state_of_the_process()
    with suppress(UserError):
        run(configured(algorithm=f"{METHODS}:Everything", **SETTINGS, **flags))
    assert state_of_the_process() == before and Path("logs/results.json").exists() == (not flags)


def test_a_config_cannot_be_changed_and_survives_json():
    config = configured(algorithm="PriorCorrectedERM", algorithm_kwargs={"tau": 2}, groupby_fields=["y"], **SETTINGS)
    with pytest.raises(FrozenInstanceError):
        config.lr = 1
    with pytest.raises(TypeError):
        config.algorithm_kwargs["tau"] = 3
    assert RunConfig.from_stored(json.loads(json.dumps(config.as_stored()))) == config
    assert config.as_stored()["algorithm_kwargs"] == {"prior": "balanced", "tau": 2.0, "estimator": "auto"}


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"lr": -1}, "--lr must be above 0"),
        ({"lr": True}, "--lr must be a number"),
        ({"lr": [0.1, 0.2]}, "--lr takes one value"),
        ({"n_epoch": 1}, "n_epochs"),
        ({"n_epochs": 1.5}, "whole number"),
        ({"attribute_labels": 0}, "at least 1"),
        ({"device": [-1]}, "at least 0"),
        ({"scheduler": "FixMatchLR"}, "--wilds_dir"),
        ({"model_kwargs": "width=3"}, "--model_kwargs"),
    ],
)
def test_a_call_is_checked_as_a_command_is(flags, phrase):
    with pytest.raises(UserError, match=phrase):
        configured(algorithm="ERM", **flags)


def test_pythons_values_mean_what_their_words_do():
    words = {"seed": "3", "lr": "0.5", "device": ["cpu"], "log_dir": "-a", "model_kwargs": {"width": "8"}}
    values = {"seed": np.int64(3), "lr": np.float32(0.5), "device": "cpu", "log_dir": Path("-a"), "preset": None}
    config = configured(algorithm="ERM", model_kwargs={"width": np.int64(8)}, **values)
    assert json.dumps(config.as_stored()) == json.dumps(configured(algorithm="ERM", **words).as_stored())


def test_the_records_hold_all_that_is_stored_and_name_what_is_wrong():
    stored = train(f"{TABLE} editor=gender --algorithm ERM --n_epochs 2 --attribute_labels val")
    record, folder = RunRecord.read(Path("logs")), Path("logs")
    assert json.loads(json.dumps(record.as_stored())) == stored and "test_editable_share" in stored["data"]
    assert record.best["splits"]["val"]["acc_wg"] == record.splits["val"]["acc_wg"]
    assert RunStart.read(folder).as_stored() == json.loads((folder / "run.json").read_text())
    lacking = {key: value for key, value in stored.items() if key != "splits"}
    for faulty, named in (
        (lacking, "splits"),
        (stored | {"history": [3]}, "history"),
        (stored | {"config": 1}, "not a whole"),
    ):
        (folder / "results.json").write_text(json.dumps(faulty))
        with pytest.raises(UserError, match=named):
            RunRecord.read(folder)


def test_a_run_that_is_older_than_a_flag_resumes_and_shares_a_row_with_new_ones():
    flags = f"{TABLE} --algorithm ERM --n_epochs 1 --resume"
    train(flags, "runs/old"), train(f"{flags} --seed 1", "runs/new")
    for file in map(Path, ("runs/old/run.json", "runs/old/results.json")):
        stored = json.loads(file.read_text())
        del stored["config"]["infer_attribute"], stored["config"]["gradient_accumulation_steps"]
        file.write_text(json.dumps(stored, indent=1))
    assert support.shell("cdplugin report runs") == 0
    assert pd.read_csv("runs/leaderboard.csv").seeds.tolist() == [2]
    assert train(flags, "runs/old")["config"]["gradient_accumulation_steps"] == 1
