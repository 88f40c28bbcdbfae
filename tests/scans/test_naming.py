"""Named properties as cues, words for clusters and mistakes, and leaks."""

import io
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cdplugin
from cdplugin.evaluation.copies import near_texts, near_thumbnails
from cdplugin.scans import scan as scanning
from cdplugin.scans.naming import Describer
from tests import support
from tests.scans.test_scan import planted, run_printed, scanned


def test_capitals_are_named_with_both_ends_and_the_printed_model_can_see_them(capsys):
    frame, shouts = planted("lid", 2000)
    frame["body"] = frame.body.mask(shouts, frame.body.str.upper())
    frame.to_csv("notes.csv", index=False)
    first = scanned("cdplugin scan notes.csv --text body --label rating", capsys)["candidates"][0]
    assert first["kind"] == "property" and first["name"].startswith("capitals")
    assert [row["text"].isupper() for row in first["typical"]] == [False] * 3 + [True] * 3
    ours, erm = run_printed(first["command"]), first["command"].replace("PriorCorrectedERM", "ERM")
    erm = run_printed(f"{erm}_erm")
    assert ours.results["splits"]["test"]["acc_wg"] > erm.results["splits"]["test"]["acc_wg"] + 0.1
    assert erm.predict(["LID KETTLE", "lid kettle"]) == ["good", "bad"]


def test_the_overlap_of_a_pair():
    rng, y = np.random.default_rng(0), np.arange(600) % 2
    first = [[f"w{i}" for i in rng.integers(3000, size=8)] for _ in y]
    repeats = np.where(rng.random(600) < 0.85, y, 1 - y)
    second = [words[:4] if so else first[i - 1][:4] for i, (words, so) in enumerate(zip(first, repeats, strict=True))]
    frame = pd.DataFrame({"a": map(" ".join, first), "b": map(" ".join, second), "y": y})
    cue = cdplugin.scan(frame, text="a,b", label="y")["candidates"][0]
    assert cue["options"] == {"attribute_property": "overlap"} and cue["field"] is None


@pytest.mark.slow
def test_images_get_words_and_do_without_the_model(tiny_siglip, capsys, monkeypatch, refused):
    table = support.write_backdrops(700).drop(columns="place")
    table.to_csv("backdrops.csv", index=False)
    monkeypatch.setattr("cdplugin.scans.rows.ScannedRows.properties", {})  # or the hue would name it
    command = f"cdplugin scan backdrops.csv --image file --label pet --split split --encoder {tiny_siglip}"
    Path("by_backdrop.py").write_text(
        "model = lambda xs: ['dog' if x.getpixel((0, 0))[2] > 125 else 'cat' for x in xs]"
    )
    command += " --model by_backdrop:model"
    found = scanned(f"{command} --prompt_model {tiny_siglip} --vocabulary 'a blue,a dog'", capsys)
    words = {one["label"]: one["words"] for one in found["mistakes"]}
    assert set(words["cat"][:2]) == {"blue", "a blue"} and words["dog"][0] == "green"
    first = found["candidates"][0]
    assert {first["words"][0][-4:], first["words_outside"][0][-4:]} == {"blue", "reen"}
    assert not {"cat", "dogs", "a dog"} & {*first["words"], *first["words_outside"], *words["cat"], *words["dog"]}
    assert "attribute_prompts" in first["options"]
    run = run_printed(first["command"])
    test = pd.read_csv(run.log_dir / "predictions/test.csv")
    is_blue = [Image.open(file).getpixel((0, 0))[2] > 125 for file in table.file[test.id]]
    assert abs(np.corrcoef(test.z, is_blue)[0, 1]) == pytest.approx(1)

    monkeypatch.setattr(scanning, "IMAGE_TEXT_MODEL", str(Path("images").resolve()))  # which is no model
    without = scanned(command, capsys)
    assert without["candidates"][0]["name"] == first["name"] and "words" not in without["candidates"][0]
    assert "left out" in without["notes"][-1] and not without["mistakes"]
    assert Path("scan/scan.html").read_text().count('src="data:image/png') >= 6
    assert run_printed(without["candidates"][0]["command"]).results["config"]["freeze_featurizer"]
    refused(f"{command} --prompt_model images", "config.json")


@pytest.mark.slow
def test_a_dark_image_is_called_dark(tiny_siglip, capsys):
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    is_dark = np.where(rng.random(400) < 0.85, y, 1 - y)
    pixels = [(rng.uniform(120, 250, (8, 8, 3)) * (0.3 if dark else 1)).astype(np.uint8) for dark in is_dark]
    found = cdplugin.scan(pixels, label=y, encoder=tiny_siglip, prompt_model="none", out="scan")
    assert found["candidates"][0]["options"] == {"attribute_property": "brightness"}
    assert "The low end: dark" in Path("scan/scan.html").read_text()


def test_a_cluster_of_embeddings_gets_the_words_of_its_texts():
    rng, frame = np.random.default_rng(0), pd.DataFrame(support.review_rows(1500))
    parts = [(frame.rating == "good") + rng.normal(0, 0.7, 1500), *[frame.topic == "tools"] * 4]
    frame["v"] = list(np.column_stack(parts) + rng.normal(0, 0.1, (1500, 5)))
    found = cdplugin.scan(frame.drop(columns="topic"), features="v", label="rating")["candidates"]
    assert {"books", "tools"} in [{*cue["words"][:1], *cue["words_outside"][:1]} for cue in found]


def test_words_are_seldom_found_for_rows_that_only_their_class_sets_apart():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(200):
        y = rng.integers(2, size=80)
        fits = rng.normal(size=(80, 3)) @ rng.normal(size=(3, 30)) + rng.normal(size=(80, 30)) + 3 * y[:, None]
        found = Describer(np.arange(80), list(map(str, range(30))), fits, y).telling(rng.random(80) < 0.15 + 0.7 * y)
        alarms += any(found)
    assert 2 <= alarms <= 17


@given(st.integers(0, 1000), st.integers(4, 300))
def test_a_text_with_one_word_changed_added_or_dropped_is_near(seed, length):
    rng = np.random.default_rng(seed)
    earlier = [[f"w{i}" for i in rng.integers(5000, size=length)] for _ in range(5)]
    at, own = rng.integers(length), earlier[3]
    later = [[*own[:at], "new", *own[at + 1 :]], [*own, "new"], own[1:], own[: length // 2] + earlier[0][length // 2 :]]
    assert near_texts(earlier, later).tolist() == [3, 3, 3, -1]


def test_a_resaved_or_rescaled_image_is_near_and_another_is_not():
    def thumbnails(images):
        return np.array([np.asarray(x.resize((16, 16), Image.Resampling.BILINEAR)).ravel() for x in images])

    def resaved(image):
        image.save(buffer := io.BytesIO(), "JPEG", quality=70)
        return Image.open(buffer)

    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize((96, 96)) for _ in range(300)]
    later = [*map(resaved, images[:50]), *(x.resize((60, 60)) for x in images[50:100]), *images[200:]]
    assert near_thumbnails(thumbnails(images[:200]), thumbnails(later)).tolist() == [*range(100), *[-1] * 100]


def test_each_kind_of_leak_is_reported_with_its_rows(capsys):
    frame, has_cue = planted(n=600)
    frame["part"] = np.repeat(["train", "val", "test"], [400, 100, 100])
    frame.loc[500, ["body", "rating"]] = frame.body[0].upper(), frame.rating[0]
    frame.loc[501, "body"] = frame.body[7].replace(frame.body[7].split()[0], "(well-made),", 1)
    frame.loc[403, "body"] = frame.body[2]
    rng, is_good = np.random.default_rng(0), frame.rating == "good"
    frame["stars"] = np.where(is_good, 4, 1) + rng.integers(2, size=600)
    frame["sold_at"] = 1_700_000_000_000 + np.where(is_good, 1000, 0) + rng.integers(900, size=600)
    frame.assign(hint=has_cue, noise=rng.random(600), key=[f"k{i}" for i in range(600)]).to_csv(
        "notes.csv", index=False
    )
    command = "cdplugin scan notes.csv --text body --label rating --split part"
    leaks = scanned(command, capsys)["leaks"]
    assert [(one["kind"], one.get("splits"), one.get("pairs") or one["column"]) for one in leaks] == [
        ("equal", ["train", "val"], [[2, 403]]),
        ("equal", ["train", "test"], [[0, 500]]),
        ("near", ["train", "test"], [[7, 501]]),
        ("conflict", None, [[2, 403]]),
        ("column", None, "stars"),
        ("column", None, "sold_at"),
    ]
    assert support.shell(command) == 0
    printed = capsys.readouterr().out
    assert "1 of the 100 test rows nearly repeats a training row" in printed and shlex.split(printed.splitlines()[-1])
    assert frame.body[501] in Path("scan/scan.html").read_text()


@pytest.mark.slow
def test_in_folders_a_leak_names_its_files_and_the_classs_folder_is_none(tiny_siglip):
    for number, row in enumerate(support.write_images().itertuples()):
        Path("pets", "test" if number < 12 else "train", row.shape).mkdir(parents=True, exist_ok=True)
        Image.open(row.file).save(f"pets/{'test' if number < 12 else 'train'}/{row.shape}/{number}.png")
    Image.open("pets/train/cat/20.png").save("pets/test/cat/again.bmp")
    (leak,) = cdplugin.scan("pets", image="image", label="label", encoder=tiny_siglip, prompt_model="none")["leaks"]
    assert [row["where"].partition("pets/")[2] for row in leak["examples"][0]] == [
        "train/cat/20.png",
        "test/cat/again.bmp",
    ]


def test_a_users_own_word_is_listed_though_others_fit_better():
    rng, is_in = np.random.default_rng(0), np.arange(200) % 2 == 0
    fits, words = (
        rng.normal(size=(200, 21)) + is_in[:, None] * np.r_[np.arange(60, 0, -3), 0],
        list("abcdefghijklmnopqrstu"),
    )
    assert Describer(np.arange(200), words, fits, np.zeros(200, int), ["t", "u"]).telling(is_in).words == list(
        "abctdefg"
    )
