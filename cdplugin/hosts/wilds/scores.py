"""Our metrics and our choice of epoch in place of a checkout's own."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from cdplugin.core.errors import RunStopped
from cdplugin.datasets.base import (
    FLIPPED,
    AttributeDataset,
    WILDSSubset,  # by way of our package, which patches wilds first
)
from cdplugin.evaluation.readable import readable
from cdplugin.evaluation.summary import Summary, flat
from cdplugin.hosts.wilds.tagging import CONTEXT, ROW
from cdplugin.models.base import Classifier
from cdplugin.runs.scoring import Scorer


class Predictor:
    """Runs WILDS's algorithm, `theirs`, with the transform and the batches of its validation loader."""

    def __init__(self, theirs: Any, validation: DataLoader[Any]) -> None:
        self._theirs, self._validation = theirs, validation

    def logits(self, rows: np.ndarray) -> np.ndarray:
        return self._outputs(rows, lambda forward: forward())

    def features(self, rows: np.ndarray, model: Classifier) -> np.ndarray:
        return self._outputs(rows, lambda forward: model.with_features(forward)[1])

    @torch.no_grad()
    def _outputs(self, rows: np.ndarray, compute: Callable[[Callable[[], Tensor]], Tensor]) -> np.ndarray:
        like: Any = self._validation
        loader = DataLoader(
            WILDSSubset(like.dataset.dataset, rows, like.dataset.transform, like.dataset.do_transform_y),
            like.batch_size,
            collate_fn=like.collate_fn,
            num_workers=like.num_workers if len(rows) > like.batch_size else 0,
            generator=torch.Generator(),  # or starting it would shift the run's random stream
        )
        if self._theirs.training:
            self._theirs.eval()
        return torch.cat([compute(partial(self._logits, batch)).float().cpu() for batch in loader]).numpy()

    def _logits(self, batch: Any) -> Tensor:
        return self._theirs.process_batch(batch)["y_pred"]


Original = Callable[..., Any]


class Scores:
    """`logits` and `summaries` are those of the held-out splits in the epoch under way."""

    def __init__(self, scorer: Scorer, theirs: Any, datasets: dict[str, Any]) -> None:
        self.scorer, self._theirs = scorer, theirs
        self._loaders = {split: parts["loader"] for split, parts in datasets.items()}
        self.logits: dict[str, np.ndarray] = {}
        self.summaries: dict[str, Summary] = {}
        self._captured: list[torch.Tensor] = []
        for method in ("update", "evaluate"):
            setattr(theirs, method, partial(self._capture, getattr(theirs, method)))
        for split, parts in datasets.items():  # on a copy, since the loaders' subsets are pickled for workers
            parts["dataset"] = copy.copy(parts["dataset"])
            parts["dataset"].eval = partial(self._score, split, parts["dataset"].eval)

    @property
    def last_split(self) -> str:
        """WILDS evaluates val first, and then the others in order."""
        others = [split for split in self.scorer.evaluated if split != "val"]
        return others[-1] if others else "val"

    def score_every_split(self) -> None:
        """Without the script, and so without a row in its tables."""
        self._theirs.eval()
        self.logits = {split: self._predict(split) for split in self.scorer.evaluated}
        self.summaries = {split: self.scorer.summary(split, self.logits) for split in self.logits}

    def _capture(self, method: Original, *arguments: Any, **options: Any) -> Any:
        """WILDS takes the argmax before a dataset sees the outputs."""
        results = method(*arguments, **options)
        if not results["y_pred"].isfinite().all():
            raise RunStopped("Training diverged: the outputs are no longer finite. Saved models are kept. Lower --lr.")
        self._captured.append(results["y_pred"].float().cpu())
        return results

    def _score(
        self, split: str, original: Original, y_pred: Any, y_true: Any, metadata: torch.Tensor
    ) -> tuple[dict[str, float], str]:
        logits, self._captured = torch.cat(self._captured).numpy(), []
        if split == "train":
            ids, z = metadata[:, [ROW, CONTEXT]].long().numpy().T
            summary = self.scorer.train_summary(ids, y_true.numpy(), z, logits)
        else:
            self.logits[split] = logits
            if split == "val" and "val" + FLIPPED in self._loaders:  # selection comes before WILDS reaches it
                self.logits["val" + FLIPPED] = self._predict("val" + FLIPPED)
            summary = self.summaries[split] = self.scorer.summary(split, self.logits)
        row = flat(summary)
        if not isinstance(self.scorer.dataset, AttributeDataset):  # scripts may read WILDS's own group columns
            if split in self.scorer.scored:
                y_pred, y_true, metadata = (values[self.scorer.scored[split]] for values in (y_pred, y_true, metadata))
            row |= {key: value for key, value in original(y_pred, y_true, metadata)[0].items() if key not in row}
        return row, readable({split: summary}) + "\n"

    @torch.no_grad()
    def _predict(self, split: str) -> np.ndarray:
        outputs = [self._theirs.process_batch(batch)["y_pred"].float().cpu() for batch in self._loaders[split]]
        return torch.cat(outputs).numpy()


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
