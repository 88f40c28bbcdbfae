"""Rows whose groups are known Gaussians, so that the best accuracy under any mix can be worked out."""

import numpy as np
import pandas as pd

USUAL, FLAT, REVERSED = [45, 5, 5, 45], [1, 1, 1, 1], [5, 45, 45, 5]
KEYS = [f"y:{y}_place:{z}" for y in ("bad", "good") for z in ("in", "out")]
COLUMNS = {"features": "a,b,c", "label": "y", "attribute": "place"}
FLAGS = "-d table --dataset_kwargs path=rows.csv features=a,b,c label=y attribute=place"


def rows(shares=USUAL, n=4000, seed=0):
    """`a` alone is right for Φ(1) = 84% of every group. `b` gives the place away, and `c` is noise."""
    rng = np.random.default_rng(seed)
    y, z = np.divmod(rng.choice(4, n, p=np.divide(shares, sum(shares))), 2)
    x = rng.normal(size=(n, 3)) + np.column_stack([2 * y - 1, 6 * z - 3, 0 * y])
    frame = pd.DataFrame((x * [10, 1, 1] + [170, 0, 0]).round(4), columns=["a", "b", "c"])
    return frame.assign(y=np.array(["bad", "good"])[y], place=np.array(["in", "out"])[z])


def by_group(frame, pred):
    return (frame.y == list(pred)).groupby([frame.y, frame.place]).mean().to_numpy()
