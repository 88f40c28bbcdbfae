"""Features whose rows have a length of about 1, so that one penalty or rate suits every kind of input."""

from typing import Any

import numpy as np


def unit_scaled(features: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Standardised on the rows at `train`. A column that hardly varies is not blown up."""
    features = features.astype(np.float32)
    deviation = features[train].std(axis=0)
    scale = np.maximum(deviation, 0.1 * deviation.mean() + 1e-8) * features.shape[1] ** 0.5
    return (features - features[train].mean(axis=0)) / scale


def tf_idf(words: Any, train: np.ndarray) -> Any:
    """From a sparse matrix of the words that each row has."""
    from sklearn.feature_extraction.text import TfidfTransformer

    return TfidfTransformer().fit(words[train]).transform(words).astype(np.float32)
