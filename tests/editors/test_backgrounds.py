import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from cdplugin import UserError, audit, get_dataset
from cdplugin.editors.backgrounds import composite
from tests.support import any_host, shell, train, train_in, write_csv, write_waterbirds

COLUMNS = {"path": "images.csv", "image": "file", "label": "shape", "attribute": "place", "split": "split"}
MASKED = f"-d table --dataset_kwargs {' '.join(f'{key}={value}' for key, value in COLUMNS.items())} masks=masks"
N = 48


@pytest.fixture
def frame():
    """A subject is pure red, and brighter for a dog. A background's green tells its place, and its blue its row."""
    rows = []
    for folder in ("images", "masks"):
        Path(folder).mkdir()
    for i in range(N):
        y, z, left = i % 2, i // 2 % 2, 4 + i % 7 * 2
        pixels, mask = np.full((32, 32, 3), (0, 50 + 150 * z, i + 1), np.uint8), np.zeros((32, 32), np.uint8)
        pixels[10:20, left : left + 8], mask[10:20, left : left + 8] = (100 + 150 * y, 0, 0), 255
        Image.fromarray(pixels).save(f"images/{i}.bmp")
        Image.fromarray(mask).save(f"masks/{i}.png")
        names = {"shape": ["cat", "dog"][y], "place": ["in", "out"][z], "split": ["train", "val", "test"][i // 16]}
        rows.append({"file": f"images/{i}.bmp", "mask": f"masks/{i}.png", **names})
    return pd.read_csv(write_csv(rows, "images.csv"))


def edited(dataset, row, target):
    image = dataset.editor(dataset.get_input(row), assumed=0, target=target, rng=None)
    return None if image is None else np.asarray(image.convert("RGB"))


def test_the_subject_stands_on_another_rows_background_of_its_split_without_that_rows_subject(frame):
    dataset = get_dataset("table", **COLUMNS, masks="masks")
    for row in range(N):
        left = 4 + row % 7 * 2
        for target in (0, 1):  # its own context too
            pixels = edited(dataset, row, target).copy()
            assert (pixels[11:19, left + 1 : left + 7] == (100 + 150 * (row % 2), 0, 0)).all()
            lender = pixels[0, 0, 2] - 1
            assert lender != row and lender // 16 == row // 16 and frame.place[lender] == ["in", "out"][target]
            pixels[9:21, left - 1 : left + 9] = pixels[0, 0]
            assert (pixels == (0, 50 + 150 * target, lender + 1)).all()


@given(arrays(bool, (9, 7)), st.integers(2, 12), st.integers(2, 12))
def test_nothing_of_the_lenders_subject_is_left(hole, width, height):
    scene = Image.fromarray(np.where(hole[..., None], (255, 0, 0), (0, 90, 0)).astype(np.uint8))
    subject, no_subject = Image.new("RGB", (width, height)), Image.new("L", (width, height))
    pixels = np.asarray(composite(subject, no_subject, scene, Image.fromarray(hole).convert("L")))
    assert pixels.shape == (height, width, 3)
    assert (pixels == (0, 90, 0)).all() or (pixels == 127).all()  # grey, where the subject filled the scene


@pytest.mark.parametrize(
    "form", ["column", "0 and 1", "one bit", "jpeg", "alpha", "palette", "16 bits", "twice the size"]
)
def test_masks_as_people_save_them(frame, form):
    expected = edited(get_dataset("table", **COLUMNS, masks="masks"), 5, 1)
    for path in Path("masks").iterdir():
        mask = Image.open(path).copy()
        is_subject = np.asarray(mask) > 0
        if form == "jpeg":
            path.unlink()
            mask.save(path.with_suffix(".JPG"))
        elif form == "palette":
            indexed = Image.frombytes("P", mask.size, is_subject.astype(np.uint8).tobytes())
            indexed.putpalette([0, 0, 0, 128, 0, 0])
            indexed.save(path)
        elif form != "column":
            {
                "0 and 1": Image.fromarray(is_subject.astype(np.uint8)),
                "one bit": mask.convert("1"),
                "alpha": Image.merge("RGBA", [Image.new("L", mask.size, 200)] * 3 + [mask]),
                "16 bits": Image.fromarray(is_subject.astype(np.uint16) * 65535),
                "twice the size": mask.resize((64, 64), Image.Resampling.NEAREST),
            }[form].save(path)
    dataset = get_dataset("table", **COLUMNS, masks="mask" if form == "column" else "masks")
    assert (edited(dataset, 5, 1) == expected).all()


def test_bad_masks_are_named(frame, caplog, refused):
    def dataset():
        return get_dataset("table", **COLUMNS, masks="masks")

    refused(f"run_expt.py {MASKED} --algorithm FullCDA --attribute_labels 8", "attribute labels")
    refused(f"run_expt.py {MASKED.replace('masks=masks', 'editor=background')} --algorithm FullCDA", "masks=FOLDER")
    Image.new("L", (32, 32)).save("masks/3.png")
    assert edited(dataset(), 3, 0) is None and "1 mask(s) are of one colour" in caplog.text
    Image.new("L", (32, 20)).save("masks/3.png")
    with pytest.raises(UserError, match=r"3.png has 32 × 20 pixels"):
        dataset()
    Path("masks/3.png").unlink()
    with pytest.raises(UserError, match="no mask for 1 of 48 images"):
        dataset()
    shutil.rmtree("masks")
    with pytest.raises(UserError, match="neither a column nor a folder"):
        dataset()


def test_waterbirds_takes_masks_in_the_images_subfolders(frame):
    folder = write_waterbirds()
    shutil.move("images", folder)
    Path("segmentations").mkdir()
    shutil.move("masks", "segmentations/images")
    codes = {"y": frame.index % 2, "place": frame.index // 2 % 2, "split": frame.index // 16}
    pd.DataFrame({"img_filename": frame.file, **codes}).to_csv(folder / "metadata.csv")
    dataset = get_dataset("waterbirds", root_dir="data", masks="segmentations")
    assert edited(dataset, 0, 1)[0, 0, 1] == 200 and len(dataset.get_subset("test_flipped")) == 32
    assert (np.asarray(dataset.get_input(40).convert("RGB")) == np.asarray(Image.open(folder / "images/40.bmp"))).all()


@any_host
@pytest.mark.slow
def test_flips_are_counted_between_composites_and_accuracy_on_untouched_images(frame, host, capsys):
    flags = "--model small_cnn --algorithm LogitPairing --n_epochs 2 --batch_size 4"
    splits = train_in(host, f"{MASKED} {flags}")["splits"]
    found = splits["test_flipped"]
    test, flipped = (pd.read_csv(f"logs/predictions/{name}.csv") for name in ("test", "test_flipped"))
    assert len(test) == 16 == found["n_pairs"] and splits["test"]["acc_avg"] == pytest.approx(
        (test.pred == test.y).mean()
    )
    assert found["flip_rate"] == pytest.approx((flipped.groupby("id").pred.nunique() == 2).mean())
    test.assign(pred=1 - test.pred, logit_0=test.logit_1, logit_1=test.logit_0).to_csv(
        "logs/predictions/test.csv", index=False
    )  # untouched rows are no members of a pair, so this moves no flip rate
    capsys.readouterr()
    assert shell("cdplugin audit logs/predictions/test.csv logs/predictions/test_flipped.csv --json") == 0
    assert json.loads(capsys.readouterr().out)["flip_rate"] == found["flip_rate"]


@pytest.mark.slow
def test_frozen_features_of_the_edits_are_cached(frame, tiny_resnet):
    flags = f"{MASKED} --model {tiny_resnet} --freeze_featurizer --target_resolution 32 32 --n_epochs 3"
    train(f"{flags} --algorithm FullCDA")
    shards = set(Path("data/feature_cache").rglob("*.npz"))
    assert sum(len(np.load(path)["keys"]) for path in shards) <= 3 * N
    train(f"{flags} --algorithm LogitPairing --seed 1", "second")
    assert set(Path("data/feature_cache").rglob("*.npz")) == shards


def test_an_audit_tells_a_model_of_the_background_from_one_of_the_subject(frame):
    def by_background(images):
        return ["dog" if np.asarray(image)[0, 0, 1] > 100 else "cat" for image in images]

    def by_subject(images):
        return ["dog" if np.asarray(image)[..., 0].max() > 200 else "cat" for image in images]

    columns = {"image": "file", "label": "shape", "attribute": "place", "editor": "background", "masks": "masks"}
    leaning, sound = (audit("images.csv", model=model, **columns) for model in (by_background, by_subject))
    assert (leaning["acc_wg"], leaning["editors"]["background"]["flip_rate"]) == (0, 1)
    assert (sound["acc_wg"], sound["editors"]["background"]["flip_rate"]) == (1, 0)
    assert "png" in leaning["editors"]["background"]["worst"][0]["edited"] and "masks=masks" in leaning["command"]
