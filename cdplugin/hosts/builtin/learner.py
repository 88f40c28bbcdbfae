"""A run's model with its optimiser: one training step or an exact fit, and prediction."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdplugin.algorithms.base import Batch, Outputs
from cdplugin.core import registry
from cdplugin.core.devices import sent
from cdplugin.core.errors import UserError
from cdplugin.core.exact_head import L2_PATH, Fit, fit_path
from cdplugin.core.global_state import seed_torch
from cdplugin.core.selection import Selection
from cdplugin.data.stored import FEATURE_CACHE
from cdplugin.datasets.flipped import EditedGroups
from cdplugin.datasets.interface import Splits
from cdplugin.evaluation.summary import Summary, flat
from cdplugin.hosts.builtin.batches import (
    EvaluationBatches,
    FeatureInputs,
    Inputs,
    Loader,
    TrainingBatch,
    TrainingBatches,
    epoch_batches,
)
from cdplugin.hosts.builtin.optimization import Optimization
from cdplugin.models.arithmetic import Arithmetic
from cdplugin.models.building import build_model, pinned
from cdplugin.models.classifier import Classifier
from cdplugin.models.frozen import FrozenFeatures, linear_head
from cdplugin.models.preprocessing import Vectors, to_device
from cdplugin.models.spec import ModelSpec
from cdplugin.runs.record import L2Trial
from cdplugin.runs.weights import load_tensors, restore_saved
from cdplugin.training.group_fit import Read
from cdplugin.training.requirements import edits_inputs, model_spec
from cdplugin.training.run import TrainingRun
from cdplugin.training.training_set import Grouper, groupby_fields

log = logging.getLogger(__name__)


class Seen(NamedTuple):
    """Training rows as they were trained on. They stay on the device until the epoch ends."""

    id: Tensor
    logits: Tensor
    objective: Tensor  # of each row's batch
    y: Tensor
    z: Tensor


class Learner:
    """Assembles a run that has its dataset, and learns from each of its `batches`."""

    def __init__(self, run: TrainingRun, splits: Splits) -> None:
        self.run, self.config, self.processes = run, run.config, run.processes
        config, device = run.config, run.processes.device
        grouper = Grouper(run.dataset, groupby_fields(run.dataset, config.groupby_fields))
        run.assemble(splits, grouper, config)
        run.spec = pinned(model_spec(run.dataset, config), config.model_kwargs, run.stored_model)
        self.groups = EditedGroups(run.dataset, grouper)
        self.n_batches = len(epoch_batches(run.train, config, 0))
        self.n_steps = ceil(self.n_batches / config.gradient_accumulation_steps)
        self.model, self.inputs = _model_and_inputs(run, run.spec)
        self._arithmetic = Arithmetic(self.model.to(device), run.precision, device)
        self._loader = Loader(config.loader_kwargs, self.model.preprocess, self.processes.on_cuda)
        self.step = run.step_for(self.model, lambda: self.features(run.train.id[:1]).shape[1])
        n_steps, own_parameters = self.n_steps * config.n_epochs, self.step.own_parameters
        self.optimization = Optimization(self.model, config, n_steps, self.model.without_decay, own_parameters)
        run.reader = partial(_reader, model=self.model, inputs=self.inputs)
        self._parallel = self.processes.parallel(self.model)
        if rank := self.processes.rank:  # dropout must differ between processes
            seed_torch(config.seed + 2**32 * rank + rank, device)

    def batches(self, epoch: int, start: int = 0, positions: list[np.ndarray] | None = None) -> Iterator[TrainingBatch]:
        if positions is None and self.run.subsample.choose_batches:
            positions = self.run.subsample.chosen_batches(epoch, self.n_batches)
        elif positions is None:
            drawn = epoch_batches(self.run.train, self.config, epoch)
            positions = [self.run.subsample.in_place_of(batch, epoch) for batch in drawn]
        self.model.train()
        make_batch = TrainingBatches(self.run, self.inputs, self.groups, epoch)
        return self._loader(make_batch, list(enumerate(positions))[start:])

    def learn(self, batch: TrainingBatch, ends_step: bool = True) -> Seen:
        """Every process computes the loss of the whole batch, so any algorithm is right on any number."""
        processes = self.processes
        labels = processes.summed(sent(batch.labels, processes.device))
        assert self.run.visitor is not None
        gather = partial(processes.whole_batch, n_rows=labels.shape[1])
        (id, y, z), seen = labels[:3].clone(), list[Seen]()

        def update(loss: Tensor, out: Outputs) -> None:
            self.optimization.backward(loss * processes.count if processes.count > 1 else loss)  # DDP averages
            if ends_step:
                processes.agree_on_gradients(self.step.own_parameters)
                self.optimization.step()
            logits = out.logits.detach().contiguous()  # a slice would keep the whole epoch's features alive
            seen.append(Seen(id, logits, loss.detach().expand(len(logits)), y, z))

        # Until a step ends, gradients are only added up, and not yet exchanged.
        with nullcontext() if ends_step else getattr(self._parallel, "no_sync", nullcontext)():
            forward, x = partial(self._forward, self._parallel), to_device(batch.x, processes.device)
            self.step.take(forward, x, Batch(*labels), update, self.run.visitor.n_views, gather)
        return seen[0]

    def fit_exactly(self, validate: Callable[[], Summary]) -> Seen:
        """Fits the head at each L2 strength, and leaves the model with the one that validation prefers.

        `validate` scores the model as it is then. The choice never sees another split.
        """
        run, config, head = self.run, self.config, self.model.last_layer()
        codes = [array[run.subsample.kept] for array in (run.train.id, run.train.y, run.train.z, run.train.group)]
        batch = Batch(*(torch.from_numpy(array).to(run.processes.device) for array in codes))

        def features() -> Tensor:
            """They are not kept, since the solver has its own copy."""
            return self.model.features(self.inputs.batch(codes[0]).to(run.processes.device)).detach()

        def loss(logits: Tensor) -> Tensor:
            run.algorithm.to(logits.dtype)  # class weights, for one, must have the type of the logits
            try:
                return self.step.loss(Outputs(logits), batch)
            except RuntimeError as error:
                if "double" not in str(error).lower():
                    raise
                raise UserError(
                    f"--solver exact gives {config.algorithm} logits in double precision, and its loss mixes them "
                    "with another type. Add .to(logits) to the tensors that it uses, or use --solver sgd."
                ) from None

        tried: list[tuple[Fit, float, float]] = []
        strengths = L2_PATH if config.weight_decay is None else [config.weight_decay]
        for fit in fit_path(features(), loss, head.out_features, strengths):
            head.load_state_dict({"weight": fit.weight, "bias": fit.bias})
            row = flat(validate())
            tried.append((fit, row[config.val_metric], row["acc_avg"]))
        best, _, _ = Selection(config.val_metric_decreasing).best(tried, lambda one: one[1:])
        if len(tried) > 1 and len({one[1:] for one in tried}) == 1:
            log.info("Every L2 strength scores the same on validation, so the strongest is kept.")
        if not best.is_converged:
            log.warning("The head has not converged at --weight_decay %g. A larger one converges.", best.strength)
        head.load_state_dict({"weight": best.weight, "bias": best.bias})
        path = [
            L2Trial(strength=fit.strength, val_score=score, val_acc_avg=accuracy, converged=fit.is_converged)
            for fit, score, accuracy in tried
        ]
        run.history.l2 = {"chosen": best.strength, "path": path}
        logits = head.forward(features())
        return Seen(batch.id, logits.detach(), loss(logits).detach().expand(len(logits)), batch.y, batch.z)

    def evaluation_batches(self, rows: np.ndarray) -> EvaluationBatches:
        return EvaluationBatches.of(self.inputs, rows, self.config.batch_size, self.processes.device.type != "cpu")

    def features(self, rows: np.ndarray) -> np.ndarray:
        return self.predict(self.evaluation_batches(rows), features=True)

    @torch.no_grad()
    def predict(
        self, rows: EvaluationBatches, features: bool = False, after_batch: Callable[[], None] = lambda: None
    ) -> np.ndarray:
        """Logits or last-layer inputs. Processes take whole batches in turn, so each row counts once."""
        processes, parts = self.processes, []
        self.model.eval()
        processes.share_buffers(self.model)
        for batch in self._loader(self.inputs.batch, rows.batches[processes.rank :: processes.count]):
            parts.append(self._forward(self.model.features if features else self.model, batch).float())
            after_batch()
        shares = processes.gathered([part.cpu().numpy() for part in parts])
        in_turn = [shares[i % processes.count][i // processes.count] for i in range(len(rows.batches))]
        return np.concatenate(in_turn)[rows.positions]

    def state_dict(self) -> dict[str, Any]:
        """All processes must call this together."""
        name, keys, *rest = np.random.get_state()
        streams: dict[str, Any] = {"numpy": (name, np.asarray(keys).tolist(), *rest), "python": random.getstate()}
        streams |= {name: module.get_rng_state().tolist() for name, module in self._torch_streams().items()}
        return {
            "model": self.model.state_dict(),
            "algorithm": self.run.algorithm.state_dict(),
            **self.optimization.state_dict(),
            "random": self.processes.gathered({"cuda": None, "mps": None} | streams),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.run.algorithm.load_state_dict(state["algorithm"])
        self.optimization.load_state_dict(state)
        if len(state["random"]) != self.processes.count:
            log.warning("The number of processes has changed. Batches stay the same, but dropout's draws do not.")
            return
        streams = state["random"][self.processes.rank]
        np.random.set_state(streams["numpy"])
        random.setstate(streams["python"])
        for name, module in self._torch_streams().items():
            if streams.get(name):  # the run may have begun on another device
                module.set_rng_state(torch.tensor(streams[name], dtype=torch.uint8))

    def _torch_streams(self) -> dict[str, Any]:
        gpu = self.processes.device.type
        return {"torch": torch} | ({} if gpu == "cpu" else {gpu: getattr(torch, gpu)})

    def _forward(self, function: Callable[[Any], Tensor], x: Any) -> Tensor:
        with self._arithmetic.applied():
            return function(to_device(x, self.processes.device))


def _model_and_inputs(run: TrainingRun, spec: ModelSpec) -> tuple[Classifier, Inputs]:
    config, dataset, train = run.config, run.dataset, run.train
    rows = np.concatenate([run.splits[split] for split in ("train", *run.scorer.evaluated)])
    counterfactuals: Iterator[Any] = iter(())  # those that training may meet, where the editor can list them
    if edits_inputs(run.algorithm) and train.editor is not None:
        originals = (example.x for example in train.examples())
        counterfactuals = train.editor.every_outcome(originals, len(train.rows.z.values))
    if config.freeze_featurizer:
        cache = Path(config.root_dir) / FEATURE_CACHE
        precision = run.precision if spec.identity else "fp32"  # without a digest, it is known by its numbers
        features = FrozenFeatures(spec, config.model_kwargs, run.processes.device, cache, precision)
        inputs = FeatureInputs(dataset, features, rows)
        features.prime(counterfactuals)
        return linear_head(features, inputs.batch(train.id), spec.n_classes), inputs
    model = build_model(spec, config.model_kwargs)
    if config.dataset == "table" and registry.models.is_ours(config.model):
        # A class gets its random start by where it first occurs, so what it is called changes no prediction.
        rank = np.unique(dataset.rows.y, return_index=True)[1].argsort().argsort()
        head = model.last_layer()
        head.load_state_dict({name: values[rank] for name, values in head.state_dict().items()})
    model.preprocess.prime(chain(map(dataset.get_input, rows.tolist()), counterfactuals))
    return model, Inputs(dataset, model.preprocess)


def _reader(run: TrainingRun, model: Classifier, inputs: Inputs) -> Read:
    """Leaves the model with its selected weights. It computes in single precision, as a loaded run does.

    It is no method, since the run outlives the process group, which a learner would keep from ending.
    """
    model.eval()
    if not run.base:
        restore_saved(model, load_tensors(run.folder.model_file("best")))
    if isinstance(inputs, FeatureInputs) or isinstance(model.preprocess, Vectors):
        return lambda rows: map(model.read_batch, map(inputs.batch, np.array_split(rows, len(rows) // 4096 + 1)))
    return lambda rows: model.read(map(run.dataset.get_input, rows.tolist()))
