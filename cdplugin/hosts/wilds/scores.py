"""Our metrics and our choice of epoch in place of a checkout's own."""

import copy
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from cdplugin.core.errors import RunStopped
from cdplugin.datasets.base import FLIPPED, AttributeDataset, WILDSSubset
from cdplugin.evaluation.readable import readable
from cdplugin.evaluation.summary import Summary, flat
from cdplugin.models.base import tolerate_single_rows
from cdplugin.training.run import TrainingRun

ROW, CONTEXT = -2, -1  # the columns that the training loader adds to the metadata
Original = Callable[..., Any]


class ScoredAlgorithm:
    """WILDS's algorithm, `theirs`. `logits` and `summaries` are those of the held-out splits in the epoch under way."""

    def __init__(self, run: TrainingRun, theirs: Any, datasets: dict[str, Any]) -> None:
        self._run, self._theirs, self._scorer = run, theirs, run.scorer
        self._loaders = {split: parts["loader"] for split, parts in datasets.items()}
        self.logits: dict[str, np.ndarray] = {}
        self.summaries: dict[str, Summary] = {}
        self._captured: list[Tensor] = []
        tolerate_single_rows(theirs)
        theirs.update, theirs.evaluate = partial(self._capture, theirs.update), partial(self._capture, theirs.evaluate)
        for split, parts in datasets.items():  # on a copy, since the loaders' subsets are pickled for workers
            parts["dataset"] = copy.copy(parts["dataset"])
            parts["dataset"].eval = partial(self._score, split, parts["dataset"].eval)

    def train_epoch(self, one_pass: Original) -> Any:
        self.logits, self.summaries, started = {}, {}, time.monotonic()
        outcome = one_pass()
        self._run.history.train_seconds += time.monotonic() - started
        return outcome

    def state_dict(self) -> dict[str, Any]:
        """That of groupDRO and IRM, which keep it in plain attributes."""
        return {name: value for name, value in vars(self._theirs).items() if name in ("group_weights", "update_count")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._theirs).update(tree_map_only(Tensor, lambda tensor: tensor.to(self._run.processes.device), state))

    def score_every_split(self) -> None:
        """Without the script, and so without a row in its tables."""
        self.logits = {split: self._through(self._loaders[split], self._logits) for split in self._scorer.evaluated}
        self.summaries = {split: self._scorer.summary(split, self.logits) for split in self.logits}

    def outputs(self, rows: np.ndarray, compute: Callable[[Any], Tensor] | None = None) -> np.ndarray:
        """The logits of any rows, or what `compute` gives for their batches, which are made as validation's are."""
        like = self._loaders["val"]
        loader = DataLoader(
            WILDSSubset(like.dataset.dataset, rows, like.dataset.transform, like.dataset.do_transform_y),
            like.batch_size,
            collate_fn=like.collate_fn,
            num_workers=like.num_workers if len(rows) > like.batch_size else 0,
            generator=torch.Generator(),  # or starting it would shift the run's random stream
        )
        return self._through(loader, compute or self._logits)

    @torch.no_grad()
    def _through(self, loader: Iterable[Any], compute: Callable[[Any], Tensor]) -> np.ndarray:
        if self._theirs.training:
            self._theirs.eval()
        return torch.cat([compute(batch).float().cpu() for batch in loader]).numpy()

    def _logits(self, batch: Any) -> Tensor:
        return self._theirs.process_batch(batch)["y_pred"]

    def _capture(self, method: Original, *arguments: Any, **options: Any) -> Any:
        """WILDS takes the argmax before a dataset sees the outputs."""
        results = method(*arguments, **options)
        if not results["y_pred"].isfinite().all():
            raise RunStopped("Training diverged: the outputs are no longer finite. Saved models are kept. Lower --lr.")
        self._captured.append(results["y_pred"].float().cpu())
        return results

    def _score(self, split: str, original: Original, y_pred: Tensor, y: Tensor, metadata: Tensor) -> tuple[Any, str]:
        logits, self._captured = torch.cat(self._captured).numpy(), []
        if split == "train":
            ids, z = metadata[:, [ROW, CONTEXT]].long().numpy().T
            summary = self._scorer.train_summary(ids, y.numpy(), z, logits)
        else:
            self.logits[split] = logits
            if split == "val" and "val" + FLIPPED in self._loaders:  # selection comes before WILDS reaches it
                self.logits["val" + FLIPPED] = self._through(self._loaders["val" + FLIPPED], self._logits)
            summary = self.summaries[split] = self._scorer.summary(split, self.logits)
        row = flat(summary)
        if not isinstance(self._run.dataset, AttributeDataset):  # scripts may read WILDS's own group columns
            scored = self._scorer.scored.get(split, slice(None))
            their_row, _ = original(y_pred[scored], y[scored], metadata[scored])
            row |= {key: value for key, value in their_row.items() if key not in row}
        return row, readable({split: summary}) + "\n"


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
