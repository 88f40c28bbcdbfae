"""Writes like_waterbirds.csv for the PACS results: python benchmarks/pacs_table.py FOLDER

FOLDER holds the images and a metadata.csv with the columns img_filename, label and domain.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

# Waterbirds' training proportions, scaled to what PACS holds.
TRAINING_CELLS = {
    ("dog or elephant", "art or photo"): 500,
    ("dog or elephant", "cartoon or sketch"): 26,
    ("horse or giraffe", "art or photo"): 8,
    ("horse or giraffe", "cartoon or sketch"): 151,
}
VALIDATION_CELL, TEST_CELL = 80, 200


def write_table(folder: Path) -> None:
    images = pd.read_csv(folder / "metadata.csv")
    animals = images[images.label.isin(["dog", "elephant", "horse", "giraffe"])].sample(frac=1, random_state=0)
    animals["animal"] = np.where(animals.label.isin(["horse", "giraffe"]), "horse or giraffe", "dog or elephant")
    animals["style"] = np.where(animals.domain.isin(["cartoon", "sketch"]), "cartoon or sketch", "art or photo")
    cells = []
    for cell, rows in animals.groupby(["animal", "style"]):
        splits = np.repeat(["train", "val", "test"], [TRAINING_CELLS[cell], VALIDATION_CELL, TEST_CELL])
        cells.append(rows.head(len(splits)).assign(split=splits[: len(rows)]))
    pd.concat(cells).to_csv(folder / "like_waterbirds.csv", index=False)


if __name__ == "__main__":
    write_table(Path(sys.argv[1]))
