"""Time and memory on large generated inputs: python benchmarks/scale.py [CASE ...]"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

RUN = [sys.executable, "-m", "cdplugin.cli.run_expt"]
CDPLUGIN = [sys.executable, "-m", "cdplugin"]
_TIMED_PYTHON = """
import resource, time
{setup}
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
before, started = peak(), time.perf_counter()
{work}
print(f"{{time.perf_counter() - started:.1f}} s, {{peak() - before:.2f}} GB more ({{peak():.2f}} GB in all)")
"""


def command(arguments: list[str]) -> str:
    started, process = time.perf_counter(), subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 2**20:.2f} GB"


def python(setup: str, work: str) -> str:
    code = _TIMED_PYTHON.format(setup=setup, work=work)
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def usage() -> str:
    """run_expt.py --help"""
    return command([*RUN, "--help"])


def reviews() -> str:
    """Loading 600,000 gzipped reviews of 60 words"""
    rng = np.random.default_rng(0)
    words = ["the", "and"] * 200 + [f"word{i}" for i in range(5000)]
    phrases = [" ".join(rng.choice(words, 10)) for _ in range(5000)]
    with gzip.open("reviews.json.gz", "wt", compresslevel=1) as file:
        for i, picks in enumerate(rng.integers(5000, size=(600_000, 6)).tolist()):
            others = {
                "verified": True,
                "reviewTime": "01 1, 2018",
                "reviewerID": f"A{i}",
                "asin": "B0",
                "style": {"Size:": "L"},
            }
            print(
                json.dumps({"overall": i % 5 + 1.0, **others, "reviewText": " ".join(phrases[p] for p in picks)}),
                file=file,
            )
    return python("from cdplugin import get_dataset", "get_dataset('suffix_amazon', path='reviews.json.gz')")


def audit() -> str:
    """cdplugin audit on a million rows with pairs"""
    rng = np.random.default_rng(0)
    with open("scores.csv", "w") as file:
        print("pair,label,topic,score", file=file)
        file.writelines(
            f"p{i // 2},{'ab'[i // 2 % 2]},{'xy'[i % 2]},{s:.6f}\n" for i, s in enumerate(rng.random(10**6))
        )
    return command(
        [*CDPLUGIN, "audit", "scores.csv", "--label=label", "--attribute=topic", "--score=score", "--pair=pair"]
    )


def prior() -> str:
    """Learning the prior: 250,000 rows, 4,000 reviewers, 5 classes"""
    setup = """
import numpy as np
from cdplugin import PriorCorrectedLoss
rng = np.random.default_rng(0)
z = rng.integers(4000, size=250_000)
y = (rng.dirichlet(np.ones(5), 4000).cumsum(axis=1)[z] < rng.random((len(z), 1))).sum(axis=1).clip(max=4)
"""
    return python(setup, "PriorCorrectedLoss(y, z, estimator='learned')")


def rows() -> str:
    """One epoch of FullCDA on review_tone, at 20,000 and 200,000 rows"""
    figures = []
    for n in (20_000, 200_000):
        whole = command(
            [
                *RUN,
                "-d=review_tone",
                "--algorithm=FullCDA",
                "--n_epochs=1",
                f"--log_dir={n}",
                "--dataset_kwargs",
                f"n_train={n}",
            ]
        )
        figures.append(f"{whole} (training {json.loads(Path(f'{n}/results.json').read_text())['train_seconds']:.1f} s)")
    return " against ".join(figures)


def report() -> str:
    """cdplugin report on 1,000 runs of 30 epochs: 10 datasets, 4 methods, 5 rates, 5 seeds"""
    command([*RUN, "--algorithm=ERM", "--log_dir=one"])
    results = json.loads(Path("one/results.json").read_text())
    for i in range(1000):
        results["seed"] = results["config"]["seed"] = i % 5
        results["config"]["lr"] = 0.001 * (1 + i // 5 % 5)
        results["algorithm"] = results["config"]["algorithm"] = ["ERM", "PriorCorrectedERM", "GuessCDA", "FullCDA"][
            i // 25 % 4
        ]
        results["data"]["fingerprint"] = str(i // 100)
        Path(f"many/{i}/predictions").mkdir(parents=True)
        Path(f"many/{i}/results.json").write_text(json.dumps(results, indent=1))
        shutil.copy("one/predictions/flipped_pairs.json", f"many/{i}/predictions")
    return command([*CDPLUGIN, "report", "many"])


CASES: dict[str, Callable[[], str]] = {case.__name__: case for case in (usage, reviews, audit, prior, rows, report)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in sys.argv[1:] or CASES:
            print(f"{CASES[name].__doc__}: {CASES[name]()}", flush=True)
