"""Our metrics in place of a dataset's own, from the logits of the script's own passes."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from cdplugin.core.errors import RunStopped
from cdplugin.datasets.base import FLIPPED, AttributeDataset
from cdplugin.evaluation.readable import readable
from cdplugin.evaluation.summary import Summary, flat
from cdplugin.hosts.wilds.tagging import CONTEXT, ROW
from cdplugin.runs.scoring import Scorer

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
