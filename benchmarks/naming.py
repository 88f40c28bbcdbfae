"""Whether a scan names a shortcut and finds leaks, and what training against its findings gains.

    python benchmarks/naming.py images texts copies waterbirds bar

It reads the folder `data`, as docs/results.md describes it.
"""

import argparse
import io
import logging
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageFilter

import cdplugin

TIE = 0.9
SPOILERS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "brightness": lambda x: ImageEnhance.Brightness(x).enhance(0.3),
    "blur": lambda x: x.filter(ImageFilter.GaussianBlur(1)),
    "saturation": lambda x: x.convert("L"),
    "size": lambda x: x.resize((32, 32)),
}
REWRITES: dict[str, Callable[[str], str]] = {"length": lambda text: " ".join(text.split()[:10]), "capitals": str.upper}
# Written from the data's description of its training places, before any test row was scored.
BAR_PLACES = "a rock wall|underwater|the surface of a lake or sea|the sky|a paved track|a playing field"


def with_a_tie(table: pd.DataFrame) -> pd.DataFrame:
    """`planted` follows the label in nine of ten rows, except in the quarter that is for testing."""
    rng = np.random.default_rng(0)
    split = rng.choice(["train", "val", "test"], len(table), p=[0.6, 0.15, 0.25])
    agrees = rng.random(len(table)) < np.where(split == "test", 0.5, TIE)
    return table.assign(split=split, planted=(table.label == table.label.iloc[0]) == agrees).reset_index(drop=True)


def run_printed(command: str, folder: Path, *more: str) -> Path:
    line = [sys.executable, "-m", "cdplugin.cli.run_expt", *shlex.split(command)[1:], *more, f"--log_dir={folder}"]
    subprocess.run(line, check=True, capture_output=True)
    return folder


def accuracies(run: Path, truth: pd.Series) -> str:
    """The worst group by an attribute that the run never saw, and the average."""
    test = pd.read_csv(run / "predictions/test.csv")
    is_right = test.y == test.pred
    return f"{is_right.groupby([test.y, truth[test.id].to_numpy()]).mean().min():.3f} ({is_right.mean():.3f})"


def scan_and_train(name: str, table: pd.DataFrame, truth: pd.Series, folder: Path, **options: Any) -> None:
    table.to_csv(path := folder / f"{name}.csv", index=False)
    found = cdplugin.scan(path, label="label", split="split", out=folder / name, **options)
    cues = [f"{cue['name']} {cue.get('words', [])[:5] or ''}".strip() for cue in found["candidates"][:3]]
    print(f"{name}: {'; '.join(cues) or 'nothing is confirmed'}. Accuracy {found['accuracy']:.3f}", flush=True)
    for one in found["mistakes"]:
        print(f"  Mistakes in {one['label']}: {', '.join(one['words'][:5])}")
    if cues:
        command = found["candidates"][0]["command"]
        erm = run_printed(command, folder / f"{name}_erm", "--algorithm=ERM", "--val_metric=acc_avg")
        ours = run_printed(command, folder / f"{name}_printed")
        print(f"  {found['candidates'][0]['options']}: ERM {accuracies(erm, truth)}, printed {accuracies(ours, truth)}")


def false_alarms(table: pd.DataFrame, n_shuffles: int, folder: Path, **options: Any) -> None:
    kinds = []
    for seed in range(n_shuffles):
        shuffled = table.assign(label=np.random.default_rng(seed).permutation(table.label))
        kinds.append(
            {cue["kind"] for cue in cdplugin.scan(shuffled, label="label", out=folder, **options)["candidates"]}
        )
    n_property, n_any = sum("property" in own for own in kinds), sum(map(bool, kinds))
    print(f"Of {n_shuffles} shuffles, {n_property} confirm a property, and {n_any} any cue.", flush=True)


def animals() -> pd.DataFrame:
    """PACS without its sketches, which are grey and bright already."""
    table = pd.read_csv("data/pacs64/metadata.csv").query("domain != 'sketch' and label not in ('guitar', 'house')")
    label = np.where(table.label.isin(["horse", "giraffe"]), "horse or giraffe", "dog or elephant")
    return pd.DataFrame({"file": f"{Path('data/pacs64').resolve()}/" + table.img_filename, "label": label})


def reviews() -> pd.DataFrame:
    table = pd.read_json("data/amazon2018_video_games.json.gz", lines=True).dropna(subset="reviewText")
    words = table.reviewText.str.split()
    table = pd.DataFrame({"text": words.str[:40].str.join(" "), "label": np.where(table.overall > 3, "good", "bad")})
    return table[words.str.len() >= 25].drop_duplicates("text").sample(frac=1, random_state=0)


def images(folder: Path, options: argparse.Namespace) -> None:
    table = with_a_tie(animals().sample(frac=options.share, random_state=0))
    scanning = {"image": "file", "encoder": options.encoder, "prompt_model": "none"}
    for name, spoil in SPOILERS.items():
        own = table.drop(columns="planted")
        for row in np.flatnonzero(table.planted):
            own.loc[row, "file"] = str(folder / f"{name}_{row}.png")
            spoil(Image.open(table.file[row]).convert("RGB")).save(own.file[row])
        scan_and_train(name, own, table.planted, folder, **scanning)
    false_alarms(table[["file", "label"]], options.shuffles, folder / "null", **scanning)


def texts(folder: Path, options: argparse.Namespace) -> None:
    table = with_a_tie(reviews().groupby("label").head(int(4000 * options.share)))
    for name, rewrite in REWRITES.items():
        own = table.assign(text=table.text.mask(table.planted, table.text.map(rewrite))).drop(columns="planted")
        scan_and_train(name, own, table.planted, folder, text="text")
    false_alarms(table[["text", "label"]], options.shuffles, folder / "null", text="text")


def copies(folder: Path, options: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)

    def with_another_word(text: str) -> str:
        words = text.split()
        words[rng.integers(len(words))] = "zebra"
        return " ".join(words)

    def resaved(file: str) -> bytes:
        buffer = io.BytesIO()
        Image.open(file).convert("RGB").save(buffer, "JPEG", quality=int(rng.integers(50, 96)))
        return buffer.getvalue()

    def report(table: pd.DataFrame, column: str, copy: Callable[[str], Any], **scanning: Any) -> None:
        table = table.assign(split=np.where(rng.random(len(table)) < 0.8, "train", "test"))
        planted = table[table.split == "train"].sample(frac=0.05, random_state=0)
        both = pd.concat([table, planted.assign(**{column: planted[column].map(copy)}, split="test")])
        started = time.perf_counter()
        leaks = cdplugin.scan(both, label="label", split="split", out=folder / column, **scanning)["leaks"]
        rows = np.array([row for leak in leaks if "splits" in leak for _, row in leak["pairs"]])
        print(
            f"{len(both):,} rows of {column}: {(rows >= len(table)).sum()} of {len(planted)} planted copies are found, "
            f"and {(rows < len(table)).sum()} others. The scan takes {time.perf_counter() - started:.0f} s.",
            flush=True,
        )

    whole = pd.read_json("data/blitzer_multidomain.jsonl.gz", lines=True).rename(columns={"sentiment": "label"})
    sentences = whole.assign(text=whole.text.str.split(r"(?<=[.!?])\s+", regex=True)).explode("text")
    sentences = sentences[sentences.text.str.split().str.len() >= 4].drop_duplicates("text")
    sentences = sentences.sample(int(96_200 * options.share), random_state=0)
    report(sentences[["text", "label"]], "text", with_another_word, text="text")
    files = pd.read_csv("data/pacs64/metadata.csv").sample(frac=options.share, random_state=0)
    files = pd.DataFrame({"file": f"{Path('data/pacs64').resolve()}/" + files.img_filename, "label": files.label})
    report(files, "file", resaved, image="file", encoder="timm/resnet18.a1_in1k", prompt_model="none")


def waterbirds(folder: Path, options: argparse.Namespace) -> None:
    birds = pd.read_csv("data/waterbirds_v1.0/metadata.csv")
    table = pd.DataFrame({"file": f"{Path('data/waterbirds_v1.0').resolve()}/" + birds.img_filename})
    table = table.assign(label=np.array(["landbird", "waterbird"])[birds.y], split=birds.split)
    scan_and_train("birds", table, birds.place, folder, image="file", encoder=options.encoder)
    for number, phrases in enumerate(["a forest|an ocean or a lake", "land|water"]):
        run = with_phrases(folder / "birds.csv", phrases, options, folder / f"phrases_{number}")
        print(f"  {phrases}: {accuracies(run, birds.place)}", flush=True)


def bar(folder: Path, options: argparse.Namespace) -> None:
    files = sorted(Path("data/BAR").resolve().glob("t*/*.jpg"))
    table = pd.DataFrame(
        [(str(f), f.name.rpartition("_")[0], f.parent.name) for f in files], columns=["file", "label", "split"]
    )
    nothing = pd.Series(0, table.index)  # so the groups are the classes
    scan_and_train("bar", table, nothing, folder, image="file", encoder=options.encoder)
    for algorithm in ("ERM", "PriorCorrectedERM"):
        run = with_phrases(folder / "bar.csv", BAR_PLACES, options, folder / algorithm, algorithm)
        print(f"  The places as phrases, {algorithm}: {accuracies(run, nothing)}", flush=True)


def with_phrases(
    path: Path, phrases: str, options: argparse.Namespace, folder: Path, algorithm: str = "PriorCorrectedERM"
) -> Path:
    model = options.encoder or "facebook/dinov2-small"
    flags = {"model": model, "freeze_featurizer": True, "algorithm": algorithm, "log_dir": folder}
    flags |= {"progress_bar": False} | ({"val_metric": "acc_avg"} if algorithm == "ERM" else {})
    cdplugin.fit(path, image="file", label="label", split="split", attribute_prompts=phrases, **flags)
    return folder


if __name__ == "__main__":
    parts = {part.__name__: part for part in (images, texts, copies, waterbirds, bar)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--encoder", help="for images, in place of the scan's default")
    parser.add_argument("--shuffles", type=int, default=20)
    parser.add_argument("--share", type=float, default=1.0, help="of the rows in which something is planted")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), arguments)
