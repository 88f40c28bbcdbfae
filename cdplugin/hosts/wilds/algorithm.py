"""A checkout's algorithm with our metrics, and one of our algorithms inside its ERM."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from cdplugin.algorithms.base import Batch, Outputs
from cdplugin.core.errors import RunStopped, UserError
from cdplugin.datasets.base import FLIPPED, AttributeDataset, WILDSSubset
from cdplugin.datasets.flipped import EditedMetadata
from cdplugin.datasets.interface import find_input_kind
from cdplugin.editors.base import Example
from cdplugin.evaluation.readable import readable
from cdplugin.evaluation.summary import Summary, flat
from cdplugin.models.classifier import Classifier, tolerate_single_rows
from cdplugin.models.preprocessing import to_device
from cdplugin.training.refitting import Head, head_of, put_head, refitted_head
from cdplugin.training.run import TrainingRun
from cdplugin.training.training_set import Subsample
from cdplugin.training.visitor import Visitor

_ROW, _CONTEXT = -2, -1  # the columns that the training loader adds to the metadata
_TRAINED_HEAD = "trained head"  # its key among the algorithm's own state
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

    @cached_property
    def model(self) -> Classifier:
        model = self._theirs.model
        return model if isinstance(model, Classifier) else Classifier(model, None)

    def features(self, rows: np.ndarray) -> np.ndarray:
        if isinstance(self._theirs.model, nn.DataParallel):
            raise UserError(f"{self._run.config.algorithm} needs features, so under --wilds_dir it takes one --device.")
        return self.outputs(rows, lambda batch: self.model.with_features(partial(self._logits, batch))[1])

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
            ids, z = metadata[:, [_ROW, _CONTEXT]].long().numpy().T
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


class OurAlgorithm(ScoredAlgorithm):
    """Replaces the training step of `theirs`. It is no submodule of it, so that checkpoints load as ERM's."""

    def __init__(self, run: TrainingRun, theirs: Any, datasets: dict[str, Any]) -> None:
        super().__init__(run, theirs, datasets)
        self._step = run.step_for(self.model, lambda: self.features(run.train.id[:1]).shape[1])
        self._trained_head: Head = {}
        theirs.update, theirs.for_model_file = partial(self._update, theirs.update), self._step.for_model_file
        if run.subsample.choose_batches:
            datasets["train"]["loader"] = self._with_chosen_batches(datasets["train"]["loader"])
        if self._step.own_parameters:
            self._optimise_too(self._step.own_parameters)

    def train_epoch(self, one_pass: Original) -> Any:
        """A refitted head stays in the model only while WILDS scores and saves it."""
        run, model = self._run, self.model
        if self._trained_head:
            put_head(model, self._trained_head)
        outcome = super().train_epoch(one_pass)
        if (rows := run.refit_rows) is not None:
            self._trained_head = head_of(model)
            put_head(model, refitted_head(run.algorithm, model, run.dataset, rows, self.features(rows)))
        return outcome

    def state_dict(self) -> dict[str, Any]:
        head = {_TRAINED_HEAD: self._trained_head} if self._trained_head else {}
        return {**self._run.algorithm.state_dict(), **head}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trained_head = state.get(_TRAINED_HEAD, {})
        self._run.algorithm.load_state_dict({key: value for key, value in state.items() if key != _TRAINED_HEAD})

    def _update(self, original: Original, batch: Any, *others: Any, **options: Any) -> Any:
        """Our step makes the results and the loss, which their update then finds ready. It reads no unlabelled rows."""
        assert self._run.visitor is not None
        (x, y, metadata), n_views, device = batch, self._run.visitor.n_views, self._run.processes.device
        tags, results, returned = metadata.to(device).long(), dict[str, Any](), []
        group = self._theirs.grouper.metadata_to_group(metadata).to(device)

        def forward(inputs: Any) -> Tensor:
            results.update(self._theirs.process_batch((inputs, y, metadata)))
            return results["y_pred"]

        def update(loss: Tensor, out: Outputs) -> None:
            ready = results | {"y_pred": out.logits}
            vars(self._theirs).update(process_batch=lambda *_: ready, objective=lambda _: loss)
            returned.append(original(batch, *others, **options))
            del self._theirs.process_batch, self._theirs.objective

        x = to_device(x.flatten(0, 1) if n_views > 1 else x, device)
        self._step.take(forward, x, Batch(tags[:, _ROW], y.to(device), tags[:, _CONTEXT], group), update, n_views)
        return returned[0]

    def _with_chosen_batches(self, loader: Any) -> DataLoader[Any]:
        """The script made its loader before there was an algorithm."""
        batches = _ChosenBatches(self._run.subsample, loader.dataset.epoch, len(loader))
        options: dict[str, Any] = dict(self._run.config.loader_kwargs)
        return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn, **options)

    def _optimise_too(self, own: list[nn.Parameter]) -> None:
        """WILDS clips and zeroes the gradients of its model alone."""
        optimizer, most = self._theirs.optimizer, self._run.config.max_grad_norm

        def clip(*_: Any) -> None:
            nn.utils.clip_grad_norm_([*self.model.parameters(), *own], most)

        optimizer.param_groups[0]["params"].extend(own)  # a group of their own would have no place in the schedule
        optimizer.register_step_post_hook(lambda *_: self._run.algorithm.zero_grad())
        if most:
            self._theirs.max_grad_norm = None
            optimizer.register_step_pre_hook(clip)


@dataclass
class _ChosenBatches:
    """A loader's sampler, which follows the epoch."""

    subsample: Subsample
    epoch: Tensor
    n_batches: int

    def __len__(self) -> int:
        return self.n_batches

    def __iter__(self) -> Iterator[list[int]]:
        return (batch.tolist() for batch in self.subsample.chosen_batches(int(self.epoch), self.n_batches))


class TaggedSubset(WILDSSubset):
    """The training split. WILDS's batches do not say which rows they hold, so this adds that to the metadata."""

    def __init__(self, subset: WILDSSubset) -> None:
        super().__init__(subset.dataset, subset.indices, subset.transform, subset.do_transform_y)
        self._visitor: Visitor | None = None
        self._subsample: Subsample | None = None
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # persistent workers must see it change
        self._edited_metadata = EditedMetadata(subset.dataset)
        kind = find_input_kind(subset.dataset)
        self._is_random = kind is None or kind.has_random_transforms

    def follow(self, run: TrainingRun) -> None:
        """From now on it gives the rows that our algorithm keeps, each as its edit or as a stack of its views."""
        if run.is_ours and not run.subsample.choose_batches:
            self._subsample = run.subsample
        if run.visitor and run.visitor.edits_inputs and not run.config.eval_only:
            self._visitor = run.visitor

    def __getitem__(self, idx: int) -> tuple[Any, Tensor, Tensor]:
        if self._subsample:
            idx = int(self._subsample.in_place_of(np.asarray(idx), int(self.epoch)))
        row = int(self.indices[idx])
        z = int(self.dataset.rows.z.codes[row])
        if self._visitor is None:
            x, y, metadata = super().__getitem__(idx)
        else:
            x, y, metadata = self.dataset[row]
            transform = self.transform or (lambda same: same)
            views = self._visitor.visit(Example(row, x, int(y), z), int(self.epoch), row, transform, self._is_random)
            x = views[0].x if len(views) == 1 else torch.stack([view.x for view in views])
            y, z = y.new_tensor(views[0].y), views[0].z or 0
            metadata = self._edited_metadata(np.array([row]), np.array([views[0].y]), np.array([z]))[0]
        return x, y, torch.cat([metadata, metadata.new_tensor([row, z])])
