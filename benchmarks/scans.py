"""What a scan finds on real data that has no attribute, and how often it confirms a cue once labels are shuffled."""

import argparse
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import cdplugin


def cases() -> Iterator[tuple[str, pd.DataFrame, dict[str, str], pd.Series]]:
    """Each has a name, a table with the column label, the scan's options, and the attribute that it is not shown."""
    reviews = cdplugin.get_dataset("suffix_amazon", path="data/amazon2018_video_games.json.gz", n_per_class=3000)
    rows = np.concatenate([reviews.get_subset(split).indices for split in ("train", "val")])
    table = pd.DataFrame({"text": map(reviews.get_input, rows), "label": reviews.y_array[rows]})
    yield "Suffixed reviews", table, {"text": "text"}, pd.Series(reviews.rows.z.codes[rows])

    pairs = pd.read_csv("data/multinli_part.csv.gz", keep_default_na=False)
    yield "MultiNLI", pairs[["premise", "hypothesis", "label"]], {"text": "premise,hypothesis"}, pairs.negation

    birds = pd.read_parquet("data/waterbirds_dinov2_small.parquet").rename(columns={"bird": "label"})
    options = {"features": "embedding", "split": "split"}
    yield "Waterbirds", birds[["embedding", "label", "split"]], options, birds.background == "water"


def described(cue: dict[str, Any], attribute: pd.Series) -> str:
    if cue["kind"] != "cluster":
        return ":".join(filter(None, [cue["field"], cue["name"]]))
    is_member = pd.read_csv(cue["options"]["attribute_path"])[cue["options"]["attribute"]] == "yes"
    return f"{cue['name']} (correlation with the attribute {abs(is_member.corr(attribute)):.2f})"


def main(n_shuffles: int, out: str) -> None:
    for name, table, options, attribute in cases():
        found = cdplugin.scan(table, label="label", out=out, **options)["candidates"]
        print(f"{name}: {'; '.join(described(cue, attribute) for cue in found[:5])}")
        shuffles = (
            table.assign(label=np.random.default_rng(seed).permutation(table.label)) for seed in range(n_shuffles)
        )
        alarms = [cdplugin.scan(shuffled, label="label", out=out, **options)["candidates"] for shuffled in shuffles]
        print(f"  With shuffled labels, {sum(map(bool, alarms))} of {n_shuffles} scans confirm a cue.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shuffles", type=int, default=10)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().shuffles, scratch)
