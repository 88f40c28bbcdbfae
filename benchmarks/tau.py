"""tau=auto against tau=1, at the selected epoch and at the last. docs/results.md says what goes in data/."""

import argparse
import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from cdplugin.cli.run_expt import main

GAMES = "-d suffix_amazon --dataset_kwargs path=data/amazon2018_video_games.json.gz n_per_class=3000"
COMMENTS = "-d table --dataset_kwargs path=data/civilcomments_part.csv.gz text=comment_text label=toxic attribute=black"
BIRDS = "path=data/waterbirds_dinov2_small.parquet features=embedding label=bird attribute=background split=split"
CASES = {
    "games": f"{GAMES} --model ENCODER --n_epochs 4 --lr 5e-5",
    "games-one-epoch": f"{GAMES} --model ENCODER --n_epochs 1 --lr 1e-5",
    "comments": f"{COMMENTS} --model ENCODER --n_epochs 2 --lr 5e-5 --frac 0.25 --max_token_length 32",
    "comments-words": f"{COMMENTS} --model bag_of_words",
    "digits": "-d colored_digits",
    "linear-head": f"-d table --dataset_kwargs {BIRDS} --solver sgd",
}


def figures(flags: str, folder: Path) -> list[float]:
    """A finished run is not made again."""
    if not (folder / "results.json").exists():
        with redirect_stdout(io.StringIO()):
            assert main(f"--algorithm PriorCorrectedERM {flags} --log_dir {folder} --resume".split()) == 0
    results, found = json.loads((folder / "results.json").read_text()), []
    for epoch in (results["history"][results["best_epoch"]], results["history"][-1]):
        test, flipped = epoch["splits"]["test"], epoch["splits"].get("test_flipped", {})
        found += [test["acc_wg"], test["acc_avg"], flipped.get("flip_rate", np.nan)]
    return [*found, results["history"][-1].get("tau", 1)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--taus", nargs="+", default=["1", "auto"])
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    given = parser.parse_args()
    print("Worst group, average and flip rate at the selected epoch; the same at the last; and the last tau.")
    for case in given.cases:
        for tau in given.taus:
            flags = f"{CASES[case].replace('ENCODER', given.encoder)} --algorithm_kwargs tau={tau}"
            rows = [figures(f"{flags} --seed {seed}", Path(f"runs/tau/{case}_{tau}_{seed}")) for seed in given.seeds]
            shown = (f"{one.mean():.3f} ({one.min():.3f} to {one.max():.3f})" for one in np.transpose(rows))
            print(f"{case}, tau={tau}:", ", ".join(shown), flush=True)
