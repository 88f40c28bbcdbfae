"""What `predict` and the exports must give, worked out from a run's files."""

import pandas as pd
from scipy.special import softmax

from cdplugin import load_run


def calibrated_probabilities(log_dir):
    """The positions of a run's test rows in its table, and their saved logits as calibrated probabilities."""
    saved = pd.read_csv(f"{log_dir}/predictions/test.csv")
    return saved.id.to_numpy(), softmax(saved.filter(like="logit_").to_numpy() / load_run(log_dir).temperature, axis=1)
