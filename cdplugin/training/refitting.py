"""A last layer that an algorithm fits on held-out rows. It is scored and saved, but never trained on."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from cdplugin.algorithms.base import Algorithm, HeldOut
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.datasets.interface import Dataset
from cdplugin.models.classifier import Classifier
from cdplugin.runs.folder import RunFolder
from cdplugin.training.requirements import TRAIN, VAL, own_hook, use_of

Head = dict[str, Tensor]  # the last layer's entries of the model's state dict
_SOURCES = {
    "half_val": "half of validation",
    "all_val": "validation",
    "left_out": "the training rows that it leaves out",
}
log = logging.getLogger(__name__)


def rows_to_refit_on(
    algorithm: Algorithm, dataset: Dataset, val: np.ndarray, left_out: np.ndarray, folder: RunFolder
) -> np.ndarray | None:
    """Rows of `val`, or the training rows that were `left_out`. None for an algorithm that does not refit."""
    if own_hook(algorithm, "refit") is None:
        return None
    if algorithm.refit_on not in _SOURCES:
        raise unknown(f"refit_on of {folder.config.algorithm},", str(algorithm.refit_on), _SOURCES)
    if algorithm.refit_on == "half_val":
        chosen = val[folder.preparation.rows_to_refit_on(dataset.rows.take(val))]
        n_others = len(val) - len(chosen)
        log.info("%d validation rows refit the last layer; the other %d select the epoch.", len(chosen), n_others)
    elif algorithm.refit_on == "all_val":
        chosen = val
        log.warning(
            "The last layer is fitted on all of validation, so its validation scores are not held out. They run high, "
            "and cannot be compared with another method's."
        )
    else:
        chosen = left_out
    if absent := sorted(set(dataset.rows.classes) - set(dataset.rows.label.names()[chosen])):
        raise UserError(
            f"{folder.config.algorithm} fits on {_SOURCES[algorithm.refit_on]}, where no row has the label "
            f"{listing(absent)}. Correct that label if it is a typo, or add rows."
        )
    return chosen


def refitted_head(
    algorithm: Algorithm, model: Classifier, dataset: Dataset, index: np.ndarray, features: np.ndarray
) -> Head:
    """`features` are the model's for the dataset's rows at `index`."""
    rows, name = dataset.rows.take(index), model.last_layer_name()
    trained = {key: tensor.double().numpy() for key, tensor in head_of(model).items()}
    weight, bias = trained[f"{name}.weight"], trained.get(f"{name}.bias")
    held_out = HeldOut(features.astype(np.float64), index, rows.y, rows.z.codes, rows.group.codes, weight, bias)
    if use := use_of(algorithm):
        held_out = use.record(held_out, TRAIN if algorithm.refit_on == "left_out" else VAL)
    refitted = algorithm.refit(held_out)
    if not isinstance(refitted, tuple | list):
        raise UserError(f"refit must return a weight and a bias, not a {type(refitted).__name__}.")
    if (found := _shapes(refitted)) != (wanted := _shapes([weight, bias])):
        raise UserError(f"refit must return a weight and a bias with the shapes {wanted}, not {found}.")
    new = {f"{name}.weight": refitted[0], f"{name}.bias": refitted[1]}
    return {key: torch.tensor(np.asarray(new[key])).float() for key in trained}


def head_of(model: Classifier) -> Head:
    """A copy, on the CPU."""
    state = model.last_layer().state_dict(prefix=f"{model.last_layer_name()}.")
    return {key: tensor.to("cpu", copy=True) for key, tensor in state.items()}


def put_head(model: Classifier, head: Mapping[str, Tensor]) -> None:
    model.load_state_dict(head, strict=False)


@contextmanager
def with_head(model: Classifier, head: Head) -> Iterator[None]:
    """Afterwards the model has its trained head again. An empty `head` changes nothing."""
    trained = head_of(model) if head else {}
    put_head(model, head)
    try:
        yield
    finally:
        put_head(model, trained)


def _shapes(arrays: Iterable[np.ndarray | None]) -> tuple[tuple[int, ...] | None, ...]:
    return tuple(None if array is None else tuple(np.shape(array)) for array in arrays)
