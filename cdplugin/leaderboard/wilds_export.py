"""Predictions in the layout that WILDS's evaluate.py and leaderboard read."""

import re
import shutil
from pathlib import Path

from cdplugin.errors import UserError
from cdplugin.leaderboard.selection import Board


def export_for_wilds(boards: list[Board], folder: Path) -> list[str]:
    """{method}/{dataset}/ holds one file a split and seed, since evaluate.py takes the first that matches."""
    copies: dict[Path, list[Path]] = {}
    for board in boards:
        for method in board.methods:
            files = []
            for pick in method.picks.values():
                is_last = pick.entry is pick.results["history"][-1]
                name = "best" if pick.is_saved_epoch else "last" if is_last else pick.entry["epoch"]
                if not (saved := sorted(pick.folder.glob(f"*_epoch:{name}_pred.csv"))):
                    raise UserError(
                        f"{pick.folder} kept no predictions for epoch {name}. Export with --rule val_metric."
                    )
                files += saved
            target = folder / re.sub(r"[^\w=-]+", "_", method.name).strip("_") / Path(pick.results["dataset"]).name
            if target in copies:
                raise UserError(f"Two boards use {target.name}, and WILDS's layout holds one. Export them separately.")
            copies[target] = files
    for target, files in copies.items():
        target.mkdir(parents=True, exist_ok=True)
        for stale in target.glob("*_pred.csv"):
            stale.unlink()
        for file in files:
            shutil.copyfile(file, target / file.name)
    return [f"For WILDS's evaluate.py: {folder}/METHOD/DATASET"]
