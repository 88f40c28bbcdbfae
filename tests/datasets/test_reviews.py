import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest

from cdplugin import UserError, get_dataset
from cdplugin.datasets.reviews import read_reviews, sample_distinct
from tests.support import train, write_amazon, write_wilds_amazon


def counts(dataset, split):
    return dataset.rows.take(dataset.get_subset(split).indices).counts().tolist()


def texts(dataset, split, frac=1.0):
    return {int(dataset.rows.id[i]): dataset.get_input(i) for i in dataset.get_subset(split, frac).indices}


def test_suffix_amazon_follows_the_paper():
    dataset = get_dataset("suffix_amazon", path=write_amazon(), n_per_class=200, max_words=6)
    assert [counts(dataset, s) for s in ("train", "val", "test_flipped")] == [
        [[14, 126], [126, 14]],
        [[2, 18], [18, 2]],
        [[36, 4], [4, 36]],
    ]
    for i in range(len(dataset)):
        x, other = dataset.get_input(i), ["xxxx", "yyyy"][dataset.rows.z.codes[i]]
        assert len(x.split()) <= 6 and other not in x and not re.search(r"\b(the|and)\b", x)
    plain = [
        {re.sub("xxxx|yyyy", "", x) for x in texts(dataset, s).values()}
        for s in ("train", "val", "test", "test_flipped")
    ]
    assert len(set.union(*plain[:3])) == 400 and plain[2] == plain[3]


def test_the_2018_and_2023_formats_give_the_same_dataset():
    paths = write_amazon(), write_amazon("2023.jsonl", text="text", stars="rating")
    old, new = (get_dataset("suffix_amazon", path=path, n_per_class=50, category="books") for path in paths)
    assert texts(old, "train") == texts(new, "train")


def test_pairs_stay_whole_under_frac():
    dataset = get_dataset("suffix_amazon", path=write_amazon(), n_per_class=200, val_flipped=True)
    for split, n in (("test", 24), ("val", 12)):
        assert texts(dataset, split, 0.3).keys() == texts(dataset, f"{split}_flipped", 0.3).keys()
        assert len(texts(dataset, split, 0.3)) == n


def test_sampling_ignores_order_copies_and_conflicts():
    stream = [(i % 2, f"text {i}") for i in range(3000)] + [(0, "TEXT  2"), (0, "both"), (1, "Both")]
    assert sample_distinct(stream, 20, 0) == sample_distinct(stream[::-1], 20, 0) != sample_distinct(stream, 20, 1)
    assert [len(found) for found in sample_distinct(stream, 5000, 0).values()] == [1500, 1500]


def test_bad_review_files(refused):
    command = "run_expt.py -d suffix_amazon --algorithm ERM --dataset_kwargs n_per_class=300 path="
    whole = Path(write_amazon()).read_bytes()
    Path("cut.json.gz").write_bytes(whole[:-200])
    Path("odd.json").write_bytes(gzip.decompress(whole) + b"{oops}\n")
    Path("stars.json").write_bytes(gzip.decompress(whole) + b'{"overall": 10, "reviewText": "a"}\n')
    refused(command + "absent.json", "absent.json does not exist")
    refused(command + "cut.json.gz", "truncated")
    refused(command + "odd.json", "line 601: malformed JSON")
    refused(command + "stars.json", "line 601", "1 to 5 stars")
    refused(command + "amazon.json.gz", "240 negative and 240 positive")
    refused(command.removesuffix("path="), "Appliances.json.gz", "--download")
    assert not list(Path("logs").glob("[!.]*"))


def test_the_file_that_users_download_first(real_data, refused):
    command = f"run_expt.py -d suffix_amazon --algorithm ERM --dataset_kwargs path={real_data}/Appliances_5.json.gz"
    refused(command, "too few distinct reviews", "12 negative", "*_5")


def test_untouched_rows(real_data):
    rows = [
        json.loads(line)
        for line in gzip.decompress((real_data / "amazon2018_raw_sample.json.gz").read_bytes()).splitlines()
    ]
    expected = [int(row["overall"] > 3) for row in rows if row.get("reviewText", "").strip() and row["overall"] != 3]
    assert [sentiment for _, sentiment, _ in read_reviews(real_data / "amazon2018_raw_sample.json.gz")] == expected


def test_amazon_books_in_wildss_layout():
    write_wilds_amazon()
    dataset = get_dataset("amazon_books", n_per_class=100)
    assert [counts(dataset, s) for s in ("train", "val", "test")] == [
        [[25, 75], [75, 25]],
        [[5, 5], [5, 5]],
        [[10, 10], [10, 10]],
    ]


def test_amazon_books_at_the_largest_size_that_blitzer_allows(real_data):
    path = real_data / "blitzer_multidomain.jsonl.gz"
    with pytest.raises(UserError, match="The most it allows") as error:
        get_dataset("amazon_books", path=str(path))
    n = int(re.search(r"n_per_class=(\d+)\.$", str(error.value))[1])
    results = train(
        f"-d amazon_books --algorithm PriorCorrectedERM --model bag_of_words --n_epochs 1 --dataset_kwargs path={path} n_per_class={n}"
    )
    table = np.array(json.loads(Path("logs/predictions/schema.json").read_text())["train_counts"])
    assert 3150 < n < 3200 and table / n == pytest.approx(np.array([[0.25, 0.75], [0.75, 0.25]]), abs=1e-3)
    assert results["splits"]["test"]["acc_wg"] > 0.8


def test_cebab(real_data):
    dataset = get_dataset("cebab", path=str(real_data / "cebab.jsonl.gz"))
    assert counts(dataset, "train") == [[260, 69], [98, 278]] and np.min(counts(dataset, "val")) == 11
    assert len(dataset.get_subset("test_flipped")) == 106
    assert dataset.notes["train_rewrite_share"] == pytest.approx(664 / 705)


def test_cebab_as_published():
    def entry(family, edit, food, service):
        aspects = {"food_aspect_majority": food, "service_aspect_majority": service}
        return {
            "original_id": family,
            "is_original": not edit,
            "edit_type": edit,
            "description": f"{family} {food} {service}",
            **aspects,
        }

    Path("cebab").mkdir()
    for name in ("train_inclusive", "dev", "test"):
        kept = [entry(f"{name}0", None, "Positive", "Positive"), entry(f"{name}0", "service", "Positive", "Negative")]
        relabelled = [
            entry(f"{name}1", None, "Negative", "Positive"),
            entry(f"{name}1", "service", "Positive", "Negative"),
        ]
        Path(f"cebab/{name}.json").write_text(
            json.dumps([*kept, *relabelled, entry(f"{name}2", None, "unknown", "Positive")])
        )
    dataset = get_dataset("cebab", path="cebab")
    assert len(dataset.get_subset("train")) == 2 and list(texts(dataset, "test_flipped").values()) == [
        "test0 Positive Negative"
    ]
