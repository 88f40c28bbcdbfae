import shutil
from pathlib import Path

import pandas as pd
import pytest

from cdplugin import get_dataset, load_run
from cdplugin.models.encoding import Encoder
from tests.support import assert_same_run, start, train, write_amazon


@pytest.fixture
def flags(tiny_bert):
    return f"-d suffix_amazon --model {tiny_bert} --freeze_featurizer --n_epochs 2 --dataset_kwargs path={write_amazon()} n_per_class=100"


def test_a_warm_cache_serves_other_seeds_algorithms_and_counterfactuals(flags, monkeypatch):
    train(f"{flags} --algorithm FullCDA", "cold")
    test, dataset = (
        pd.read_csv("cold/predictions/test.csv"),
        get_dataset("suffix_amazon", path="amazon.json.gz", n_per_class=100),
    )
    assert load_run("cold").predict([dataset.get_input(i) for i in test.id]) == test.pred.astype(str).tolist()
    monkeypatch.setattr(Encoder, "__call__", lambda *_: pytest.fail("the encoder ran"))
    train(f"{flags} --algorithm FullCDA", "warm")
    assert_same_run("cold", "warm")
    train(f"{flags} --algorithm GuessCDA --seed 1", "other")


def test_the_key_covers_weights_and_preprocessing_but_not_the_path(flags, tiny_bert):
    def n_caches(more):
        train(f"{flags} --algorithm ERM --overwrite {more}")
        return len({folder.name[-16:] for folder in Path("data/feature_cache").iterdir()})

    shutil.copytree(tiny_bert, "copy")
    assert [n_caches(""), n_caches("--model copy"), n_caches("--max_token_length 4")] == [1, 1, 2]
    with open("copy/model.safetensors", "r+b") as file:
        file.seek(-4, 2)
        file.write(b"\0\0\0\1")
    assert n_caches("--model copy") == 3


@pytest.mark.slow
def test_concurrent_runs_share_one_cache_and_a_damaged_shard_is_recomputed(flags):
    processes = [start(f"run_expt.py {flags} --algorithm ERM --log_dir {name}") for name in "ab"]
    assert [process.join() or process.exitcode for process in processes] == [0, 0]
    assert_same_run("a", "b")
    (shard,) = Path("data/feature_cache").rglob("*.npz")
    shard.write_bytes(shard.read_bytes()[:500])
    assert "damaged" in str(train(f"{flags} --algorithm ERM", "c")["warnings"])
    assert_same_run("a", "c")
