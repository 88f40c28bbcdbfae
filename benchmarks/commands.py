"""The time of whole commands, from starting Python to its exit. The two sides of a case take turns.

    python benchmarks/commands.py --wilds_dir PATH --reviews FILE --release FOLDER --root_dir data

Each case needs its own options, and is left out without them. Other flags go to every command.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from cdplugin.files.writing import aligned


class Command(NamedTuple):
    """The arguments of run_expt.py, and the folder whose cdplugin runs them, if not the installed one."""

    arguments: list[str]
    source: Path | None = None

    def seconds(self) -> float:
        module, environment = "cdplugin.cli.run_expt", dict(os.environ)
        if self.source is not None:
            environment["PYTHONPATH"] = str(self.source.resolve())
        with tempfile.TemporaryDirectory() as scratch:
            line = [sys.executable, "-P", "-m", module, *self.arguments, f"--log_dir={scratch}/logs"]
            started = time.perf_counter()
            ended = subprocess.run(line, env=environment, capture_output=True, text=True)
            seconds = time.perf_counter() - started
        if ended.returncode:
            raise SystemExit(ended.stderr)
        return seconds


def side_by_side(title: str, ours: Command, other: Command, n_turns: int) -> list[str]:
    turns = [(ours.seconds(), other.seconds()) for _ in range(n_turns)]
    mine, theirs = map(median, zip(*turns, strict=True))
    each = ", ".join(f"{second / first:.2f}" for first, second in turns)
    return [title, f"{mine:.1f}", f"{theirs:.1f}", f"{theirs / mine:.2f}", each]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wilds_dir", help="a WILDS checkout, to time one epoch of DistilBERT against")
    parser.add_argument("--reviews", help="an Amazon review file, for that case")
    parser.add_argument("--release", type=Path, help="a copy of an earlier release, to time a warm run against")
    parser.add_argument("--root_dir", default="data", help="where Waterbirds is, for that case")
    parser.add_argument("--turns", type=int, default=3)
    options, more_flags = parser.parse_known_args()
    rows = [["median seconds", "ours", "the other", "ratio", "in each turn"]]
    if options.wilds_dir and options.reviews:
        flags = ["-d", "suffix_amazon", "--algorithm=ERM", "--n_epochs=1", "--max_token_length=64"]
        flags += ["--dataset_kwargs", f"path={options.reviews}", "n_per_class=600", *more_flags]
        in_wilds = Command([*flags, f"--wilds_dir={options.wilds_dir}"])
        rows.append(side_by_side("One epoch, against WILDS", Command(flags), in_wilds, options.turns))
    if options.release:
        flags = ["-d", "waterbirds", f"--root_dir={options.root_dir}", "--model=timm/resnet50.a1_in1k"]
        flags += ["--freeze_featurizer", "--algorithm=PriorCorrectedERM", *more_flags]
        commands = Command(flags), Command(flags, options.release)
        for command in commands:
            command.seconds()  # which fills its cache
        rows.append(side_by_side("Warm Waterbirds, against the release", *commands, options.turns))
    print(aligned(rows))


if __name__ == "__main__":
    main()
