"""Time and memory on large generated inputs."""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice, product
from pathlib import Path

import numpy as np

RUN = [sys.executable, "-m", "cdplugin.cli.run_expt"]
CDPLUGIN = [sys.executable, "-m", "cdplugin"]
_TIMED = """
import resource, time
{setup}
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
before, started = peak(), time.perf_counter()
{work}
print(f"{{time.perf_counter() - started:.1f}} s, {{peak() - before:.2f}} GB more ({{peak():.2f}} GB in all)")
"""
_REVIEWERS = """
import numpy as np
from cdplugin import PriorCorrectedLoss
rng = np.random.default_rng(0)
z = rng.integers({n_reviewers}, size={n_rows})
y = (rng.dirichlet(np.ones(5), {n_reviewers}).cumsum(axis=1)[z] < rng.random((len(z), 1))).sum(axis=1).clip(max=4)
"""
_LOSSES = """
import timeit, torch
from wilds.common.grouper import CombinatorialGrouper
from cdplugin.runs.settings import resolve
from cdplugin.training.requirements import build_algorithm
from cdplugin.training.training_set import training_summary
dataset = cdplugin.get_dataset("colored_digits")
config = resolve({{"algorithm": "ERM"}})
train = training_summary(dataset, dataset.get_subset("train").indices, CombinatorialGrouper(dataset, ["y"]), config)
batch = cdplugin.Batch(*(torch.from_numpy(array[:16]) for array in (train.id, train.y, train.z, train.group)))
logits = torch.zeros(16, 2, requires_grad=True)
for name in ("ERM", "PriorCorrectedERM"):
    algorithm = build_algorithm(train, resolve({{"algorithm": name}}))
    seconds = min(timeit.repeat(lambda: algorithm.loss(logits, batch).backward(), number={n}, repeat=5)) / {n}
    print(f"{{name}} {{seconds * 1e6:.0f}} µs", end="; ")
"""


def command(*arguments: str) -> str:
    started, process = time.perf_counter(), subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 2**20:.2f} GB"


def python(code: str) -> str:
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip("; \n")


def usage(size: float) -> str:
    return f"run_expt.py --help: {command(*RUN, '--help')}"


def loss(size: float) -> str:
    code = "import cdplugin.datasets\n" + _LOSSES.format(n=round(5000 * size))  # ours first: it patches wilds
    return f"The loss and its gradient for a batch of 16: {python(code)}"


def reviews(size: float) -> str:
    rng, n = np.random.default_rng(0), round(600_000 * size)
    words = ["the", "and"] * 200 + [f"word{i}" for i in range(5000)]
    phrases = [" ".join(rng.choice(words, 10)) for _ in range(5000)]
    others = {"verified": True, "reviewTime": "01 1, 2018", "asin": "B0", "style": {"Size:": "L"}}
    with gzip.open("reviews.json.gz", "wt", compresslevel=1) as file:
        for i, picks in enumerate(rng.integers(5000, size=(n, 6)).tolist()):
            text = " ".join(phrases[p] for p in picks)
            print(json.dumps({"overall": i % 5 + 1.0, "reviewerID": f"A{i}", **others, "reviewText": text}), file=file)
    work = f"get_dataset('suffix_amazon', path='reviews.json.gz', n_per_class={round(18_000 * size)})"
    figures = python(_TIMED.format(setup="from cdplugin import get_dataset", work=work))
    return f"Loading {n:,} gzipped reviews of 60 words: {figures}"


def audit(size: float) -> str:
    scores = np.random.default_rng(0).random(round(10**6 * size))
    with open("scores.csv", "w") as file:
        print("pair,label,topic,score", file=file)
        file.writelines(f"p{i // 2},{'ab'[i // 2 % 2]},{'xy'[i % 2]},{s:.6f}\n" for i, s in enumerate(scores))
    columns = ["--label=label", "--attribute=topic", "--score=score", "--pair=pair"]
    return f"cdplugin audit on {len(scores):,} rows with pairs: {command(*CDPLUGIN, 'audit', 'scores.csv', *columns)}"


def predict(size: float) -> str:
    """With bag_of_words, which is so quick that reading and writing are most of the work."""
    import pandas as pd

    rng, words = np.random.default_rng(0), np.array([f"word{i}" for i in range(5000)])
    phrases = [" ".join(row) for row in rng.choice(words, (5000, 10))]

    def write(n: int, name: str) -> None:
        picks = rng.integers(5000, size=(n, 3)).tolist()
        frame = pd.DataFrame({"id": range(n), "body": [" ".join(phrases[p] for p in row) for row in picks]})
        frame = frame.assign(label=frame.id % 2, topic=frame.id // 2 % 2)
        if name.endswith(".csv"):
            frame.to_csv(name, index=False)
        else:
            frame.to_parquet(name)

    write(1000, "train.csv")
    data = ["--dataset_kwargs", "path=train.csv", "text=body", "label=label", "attribute=topic"]
    command(*RUN, "-d", "table", "--algorithm=ERM", "--model=bag_of_words", "--log_dir=run", *data)
    lines = []
    for suffix, n in product(("csv", "parquet"), (round(100_000 * size), round(10**6 * size))):
        if not (child := os.fork()):  # a command's peak memory counts that of the process which starts it
            write(n, f"in.{suffix}")
            os._exit(0)
        os.waitpid(child, 0)
        figures = command(*CDPLUGIN, "predict", "run", f"in.{suffix}", f"--out=out.{suffix}", "--overwrite")
        lines.append(f"cdplugin predict on {n:,} rows of {suffix}: {figures}")
    return "\n".join(lines)


def scan(size: float) -> str:
    """Texts of 20 words from a Zipf distribution. Three tell the label, and one is planted."""
    rng, n = np.random.default_rng(0), round(100_000 * size)
    y, chances = np.arange(n) % 2, 1 / np.arange(1, 30_001)
    words = rng.choice(len(chances), (n, 16), p=chances / chances.sum())
    fair = 2 * rng.integers(200, size=(n, 3)) + (y[:, None] ^ (rng.random((n, 3)) < 0.2))
    with open("texts.csv", "w") as file:
        print("body,label", file=file)
        for label, common, telling in zip(y.tolist(), words.tolist(), fair.tolist(), strict=True):
            last = "planted" if rng.random() < (0.9 if label else 0.1) else "w0"
            print(*(f"w{i}" for i in common), *(f"t{i}" for i in telling), f"{last},{label}", file=file)
    figures = command(*CDPLUGIN, "scan", "texts.csv", "--text=body", "--label=label")
    return f"cdplugin scan on {n:,} texts of 20 words: {figures}"


def prior(size: float) -> str:
    n_rows, n_reviewers = round(250_000 * size), round(4000 * size)
    setup = _REVIEWERS.format(n_rows=n_rows, n_reviewers=n_reviewers)
    figures = python(_TIMED.format(setup=setup, work="PriorCorrectedLoss(y, z, estimator='learned')"))
    return f"Learning the prior on {n_rows:,} rows, {n_reviewers:,} reviewers and 5 classes: {figures}"


def rows(size: float) -> str:
    lines = []
    for n in (round(20_000 * size), round(200_000 * size)):
        flags = f"-d review_tone --algorithm FullCDA --n_epochs 1 --log_dir {n} --dataset_kwargs n_train={n}"
        whole = command(*RUN, *flags.split())
        training = json.loads(Path(f"{n}/results.json").read_text())["train_seconds"]
        lines.append(f"One epoch of FullCDA on {n:,} rows: {whole} (training {training:.1f} s)")
    return "\n".join(lines)


def report(size: float) -> str:
    """Copies of one run of 30 epochs, as 10 datasets × 4 methods × 5 rates × 5 seeds."""
    command(*RUN, "--algorithm=ERM", "--log_dir=one")
    results, n = json.loads(Path("one/results.json").read_text()), round(1000 * size)
    grid = product(range(10), ["ERM", "PriorCorrectedERM", "GuessCDA", "FullCDA"], range(1, 6), range(5))
    for i, (dataset, algorithm, rate, seed) in enumerate(islice(grid, n)):
        results |= {"algorithm": algorithm, "seed": seed}
        results["config"] |= {"algorithm": algorithm, "seed": seed, "lr": rate / 1000}
        results["data"]["fingerprint"] = str(dataset)
        Path(f"many/{i}/predictions").mkdir(parents=True)
        Path(f"many/{i}/results.json").write_text(json.dumps(results, indent=1))
        shutil.copy("one/predictions/flipped_pairs.json", f"many/{i}/predictions")
    return f"cdplugin report on {n:,} runs: {command(*CDPLUGIN, 'report', 'many')}"


CASES: dict[str, Callable[[float], str]] = {
    case.__name__: case for case in (usage, loss, reviews, audit, predict, scan, prior, rows, report)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--size", type=float, default=1.0, help="a share of the full size, from 0.01")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in options.cases:
            print(CASES[name](options.size), flush=True)
