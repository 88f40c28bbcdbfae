"""One epoch of DistilBERT, from starting Python to its exit, in the built-in runner and in WILDS. They take turns.

    python benchmarks/commands.py --wilds_dir PATH --reviews FILE

Other flags go to every command.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from statistics import mean

from ratios import ratio_as_text


def seconds_of(flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        line = [sys.executable, "-P", "-m", "cdplugin.cli.run_expt", *flags, f"--log_dir={scratch}/logs"]
        started = time.perf_counter()
        ended = subprocess.run(line, capture_output=True, text=True)
        seconds = time.perf_counter() - started
    if ended.returncode:
        raise SystemExit(ended.stderr)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wilds_dir", required=True, help="a WILDS checkout")
    parser.add_argument("--reviews", required=True, help="an Amazon review file, for suffix_amazon")
    parser.add_argument("--turns", type=int, default=3)
    options, more_flags = parser.parse_known_args()
    flags = ["-d", "suffix_amazon", "--algorithm=ERM", "--n_epochs=1", "--max_token_length=64"]
    flags += ["--dataset_kwargs", f"path={options.reviews}", "n_per_class=600", *more_flags]
    ours, theirs = [], []
    for _ in range(options.turns):
        ours.append(seconds_of(flags))
        theirs.append(seconds_of([*flags, f"--wilds_dir={options.wilds_dir}"]))
    print(f"Ours {mean(ours):.0f} s, against {mean(theirs):.0f} s in WILDS: {ratio_as_text(theirs, ours)}")


if __name__ == "__main__":
    main()
