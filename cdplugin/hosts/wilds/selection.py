"""WILDS keeps an epoch's model if its score beats the best so far. That must be the epoch that we select."""

import math


class Steering:
    """Gives WILDS scores under which it agrees with us, on ties and on NaN too."""

    def __init__(self, best_so_far: float | None, lower_is_better: bool) -> None:
        self._sign = -1 if lower_is_better else 1
        self._best = None if best_so_far is None else self._sign * best_so_far

    def score_for_wilds(self, score: float, is_best: bool | None) -> float:
        """`is_best` is None where we have no view. Only a tie changes the score, and then by the last bit."""
        value = -math.inf if math.isnan(score) else self._sign * score  # NaN would stay "best" for ever
        if self._best is not None and is_best is not None:
            value = max(value, math.nextafter(self._best, math.inf)) if is_best else min(value, self._best)
        self._best = value if self._best is None else max(self._best, value)
        return self._sign * value
