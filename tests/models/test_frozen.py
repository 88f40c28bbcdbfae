import builtins
import io
import json
import os
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from cdplugin import get_dataset, load_run
from cdplugin.data.images import FileMemory, stamp_of
from cdplugin.data.kinds import IMAGE, TEXT
from cdplugin.models.building import build_model, pinned
from cdplugin.models.feature_cache import Encoder, FeatureCache, cache_name
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.models.spec import ModelSpec
from tests.support import assert_same_run, shell, start, train, write_amazon, write_distinct_waterbirds


@pytest.fixture
def flags(tiny_bert):
    return f"-d suffix_amazon --model {tiny_bert} --freeze_featurizer --n_epochs 2 --dataset_kwargs path={write_amazon()} n_per_class=100"


def test_a_warm_cache_serves_other_seeds_algorithms_and_counterfactuals(flags, monkeypatch):
    train(f"{flags} --algorithm FullCDA", "cold")
    test, dataset = (
        pd.read_csv("cold/predictions/test.csv"),
        get_dataset("suffix_amazon", path="amazon.json.gz", n_per_class=100),
    )
    assert load_run("cold").predict([dataset.get_input(i) for i in test.id]) == test.pred.tolist()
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


@pytest.fixture(params=["waterbirds", "table"])
def on_images(request, tiny_resnet):
    folder = write_distinct_waterbirds()
    flags = f"-d {request.param} --model {tiny_resnet} --freeze_featurizer --algorithm ERM --target_resolution 32 32"
    if request.param == "table":
        flags += f" --dataset_kwargs path={folder}/metadata.csv image=img_filename label=y attribute=place split=split"
    return f"{flags} --n_epochs 1"


def images_opened(monkeypatch):
    opened, plain = [], builtins.open

    def noting(file, *arguments, **options):
        if str(file).endswith(".bmp"):
            opened.append(Path(file).name)
        return plain(file, *arguments, **options)

    for module in (builtins, io):
        monkeypatch.setattr(module, "open", noting)
    return opened


def test_a_warm_run_opens_no_image_but_one_that_has_changed(on_images, monkeypatch, refused):
    opened, image = images_opened(monkeypatch), Path("data/waterbirds_v1.0/8.bmp")  # a test row
    train(on_images, "cold")
    assert len(set(opened)) == 48
    opened.clear()
    train(on_images, "warm")
    assert not opened
    assert_same_run("cold", "warm")

    before = image.stat()
    Image.new("RGB", (12, 12), "white").save(image)
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert image.stat().st_size == before.st_size
    refused(f"run_expt.py {on_images} --log_dir warm --resume", "The data has changed")
    train(on_images, "changed")
    assert set(opened) == {"8.bmp"}
    old, new = (pd.read_csv(f"{name}/predictions/test.csv").set_index("id").logit_0 for name in ("warm", "changed"))
    assert old.index[old != new].tolist() == [8]


def test_a_damaged_image_is_named_and_a_damaged_memory_costs_nothing(on_images, refused):
    train(on_images, "cold")
    for memory in Path("data/feature_cache").glob("*.json"):
        memory.write_bytes(memory.read_bytes()[:50])
    train(on_images, "again")
    assert_same_run("cold", "again")
    Path("data/waterbirds_v1.0/8.bmp").write_bytes(b"BM")
    refused(f"run_expt.py {on_images}", "8.bmp cannot be read")


@pytest.mark.parametrize(("age", "is_remembered"), [(0, False), (5, True)])
def test_a_file_is_not_remembered_while_a_write_could_leave_its_time_the_same(age, is_remembered):
    Path("file").touch()
    os.utime("file", (round(time.time()) - age,) * 2)  # as on a disk that counts whole seconds
    memory = FileMemory(Path("memory.json"))
    memory.note("file", stamp_of("file"), "digest")
    memory.save()
    assert FileMemory(Path("memory.json")).recall("file") == ("digest" if is_remembered else None)


def test_a_part_that_another_run_has_claimed_is_passed_over():
    one, other = FeatureCache(Path("cache")), FeatureCache(Path("cache"))
    with one.claim(0, wait=False) as first:
        with other.claim(0, wait=False) as same, other.claim(1, wait=False) as next_part:
            assert [first, same, next_part] == [True, False, True]
        one.add([b"k" * 16], np.float32([[1, 2]]))
    with other.claim(0, wait=True):
        assert other.matrix([b"k" * 16]).tolist() == [[1, 2]]


def test_texts_that_another_run_held_are_computed_afterwards(tiny_bert, monkeypatch):
    monkeypatch.setattr(TEXT, "rows_a_shard", 2)
    texts, spec = (
        ["great", "awful", "fine lid", "poor lid"],
        pinned(ModelSpec(tiny_bert, 2, "text", is_frozen=True), {}),
    )
    features, compute, order = FrozenFeatures(spec, {}, torch.device("cpu"), Path("cache")), FeatureCache.add, []
    with ExitStack() as other_run:
        other_run.enter_context(FeatureCache(Path("cache", cache_name(spec, {}, "fp32"))).claim(0, wait=True))
        monkeypatch.setattr(FeatureCache, "add", lambda *a: (compute(*a), order.extend(a[1]), other_run.close()))
        found = features.of_rows(np.arange(4), texts.__getitem__, None)
    alone = FrozenFeatures(spec, {}, torch.device("cpu"), None)
    assert order == [TEXT.key(text) for text in texts[2:] + texts[:2]]
    torch.testing.assert_close(found, torch.stack([alone(text) for text in texts]))


@pytest.mark.parametrize("can_export", [True, False])
def test_onnx_runtime_gives_the_features_of_the_plain_network(can_export, tiny_resnet, monkeypatch):
    import timm

    if not can_export:
        monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: 1 / 0)
    images = torch.randn(130, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    model = build_model(ModelSpec(tiny_resnet, 2, "image", target_resolution=(32, 32)), {})
    encoder = Encoder(model, IMAGE, torch.device("cpu"), "fp32")
    expected = timm.create_model(f"local-dir:{tiny_resnet}", pretrained=True, num_classes=0).eval()(images)
    np.testing.assert_allclose(encoder(images), expected.detach(), atol=1e-5)
    assert (encoder._exported is not None) == can_export and os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_a_report_opens_the_images_of_a_frozen_runs_mistakes_if_they_are_there(on_images):
    train(on_images)
    files = [Path(one["file"]) for one in json.loads(Path("logs/predictions/mistakes.json").read_text())["mistakes"]]
    files[0].unlink()
    assert shell("cdplugin report logs") == 0
    page = Path("logs/leaderboard.html").read_text()
    assert page.count("data:image/png") == len(files) - 1 > 0 and all(f">{file.name}<" in page for file in files)
