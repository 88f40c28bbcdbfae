"""tau=auto: a prior correction that grows as the network memorises its training rows.

A fixed offset stops pushing once the few minority rows are known by heart. Falling errors on the training rows do not
show that, since a slow learner's fall too, and there a larger tau reverses the bias. Their gap to unseen rows does.
"""

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

from cdplugin.algorithms.prior_corrected import PriorCorrectedERM
from cdplugin.runs.scoring import History

_GROWTH = 8.0  # of tau, from a network that has memorised nothing to one that makes no error
_SHARE_OF_AN_EPOCH, _FEWEST_ROWS, _MOST_ROWS = 1 / 8, 256, 4096  # over which the training error is averaged


def is_deep(model: nn.Module) -> bool:
    """Whether it has a layer of activations. A linear model follows any tau above 1 into the reversed bias."""
    return any("activation" in type(module).__module__ for module in model.modules())


class GrowingTau:
    """An error is the probability that the plain logits give to the wrong classes.

    All state is in the history, which both hosts save: a fading sum of the training errors, the same of their number,
    and the lowest error that unseen rows have had. It stays on the device, so that no step waits for a GPU.
    """

    def __init__(self, algorithm: PriorCorrectedERM, n_rows: int) -> None:
        self._algorithm = algorithm
        self._window = min(max(_SHARE_OF_AN_EPOCH * n_rows, _FEWEST_ROWS), _MOST_ROWS)

    def before_loss(self, history: History, logits: Tensor, y: Tensor) -> None:
        """Sets tau from earlier batches, and then notes this one. Every process is given the whole batch."""
        state = logits.new_zeros(3) if history.errors is None else history.errors.to(logits.device)
        total, n, unseen = state
        memorised = (1 - total / n / unseen).nan_to_num(0, 0, 0).clamp(min=0)  # 0 until `unseen` is known
        self._algorithm.tau = 1 + _GROWTH * memorised
        errors = (1 - logits.detach().softmax(dim=1).gather(1, y[:, None])).nan_to_num(1)  # fp16 may overflow
        kept = float(np.exp(-len(y) / self._window))
        history.errors = torch.stack([kept * total + errors.sum(), kept * n + len(y), unseen])

    def after_epoch(self, history: History, logits: np.ndarray, y: np.ndarray) -> None:
        """Given validation's logits and labels.

        The first epoch's rows were unseen too, and serve where validation is harder than they are. The lowest error
        counts, so an overcorrection, which raises the training error, takes tau down again.
        """
        if history.errors is None:
            return
        history.epochs[-1]["tau"] = float(self._algorithm.tau)
        total, n, unseen = history.errors.tolist()
        errors = 1 - softmax(logits, axis=1)[np.arange(len(y)), y]
        surely = errors.mean() - errors.std() / len(y) ** 0.5  # so that a few unlucky rows raise no tau
        history.errors = torch.tensor([total, n, max(min(unseen or total / n, float(surely)), 1e-9)])
