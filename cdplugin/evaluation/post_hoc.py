"""Prior correction after training, for an ERM model whose z is known at prediction time."""

from pathlib import Path

import numpy as np

from cdplugin.causal.priors import offset_table
from cdplugin.core.choices import PriorKind
from cdplugin.core.errors import UserError
from cdplugin.files.stored import RESULTS, SCHEMA, read_versioned_json


def post_hoc_offsets(predictions_folder: Path, prior: PriorKind) -> np.ndarray:
    """[z, y] offsets to subtract: ERM learned P(y | x, z), and the prior that it absorbed is divided out."""
    algorithm = read_versioned_json(predictions_folder.resolve().parent / RESULTS)["algorithm"]
    if algorithm != "ERM":
        raise UserError(
            f"Correction after training is for ERM runs. This is {algorithm}, and would be corrected twice."
        )
    counts = read_versioned_json(predictions_folder / SCHEMA)["train_counts"]
    if counts is None:
        raise UserError(
            "Correction after training needs an attribute with few values, of which training saw labels. "
            "Train PriorCorrectedERM instead."
        )
    return offset_table(np.array(counts), prior)
