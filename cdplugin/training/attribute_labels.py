"""Which attribute labels a run may see, and the dataset that it gets in place of one with the others."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cdplugin.core.errors import UserError
from cdplugin.core.rows import Column
from cdplugin.data.stored import ATTRIBUTES, FORMAT, check_format
from cdplugin.datasets.base import FLIPPED
from cdplugin.datasets.flipped import unflipped
from cdplugin.datasets.inferred import InferredDataset, has_labelled_test
from cdplugin.datasets.interface import Dataset, Splits
from cdplugin.runs.config import RunConfig
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.run_log import recorded_warnings
from cdplugin.runs.weights import load_tensors, save_tensors
from cdplugin.training import inferred_attribute as inferring
from cdplugin.training.inferred_attribute import probe_features

log = logging.getLogger(__name__)


def lacks_labels(dataset: Dataset, config: RunConfig) -> bool:
    """Whether the run fills in an attribute. A stage is given its run's."""
    return not config.is_stage and (config.attribute_labels != "all" or dataset.rows.is_known is not None)


def as_the_run_sees_it(
    dataset: Dataset,
    splits: Splits,
    folder: RunFolder,
    requires: Collection[str],
    device: torch.device,
    of_main_process: Callable[[inferring.Inferred], inferring.Inferred] = lambda own: own,
) -> Dataset:
    """`dataset` itself if the run has every label. `requires` is the algorithm's."""
    config = folder.config
    if not lacks_labels(dataset, config):
        if config.infer_attribute and not config.is_stage:
            raise UserError(
                "--infer_attribute is for data without an attribute, and every row here has one. Drop it, or hide "
                "them with --attribute_labels none."
            )
        return dataset
    if folder.recorded.get("infers_attributes") and (folder.path / ATTRIBUTES).exists():
        return InferredDataset(dataset, splits, *_read(folder.path / ATTRIBUTES))
    _check(dataset, splits, config, requires)
    is_visible = _visible_rows(dataset, splits, config)
    attributes = [_hidden(column, is_visible) for column in dataset.rows.attributes]
    has_label = np.any([column.known for column in attributes if column.known is not None], axis=0)
    n_labels = {split: int(has_label[splits[split]].sum()) for split in ("train", "val")}
    with recorded_warnings() as warnings:
        if not any(n_labels.values()) and has_label.any() and not has_labelled_test(dataset, splits):
            log.warning("Only some test rows have an attribute. They cannot teach a probe, and are not used.")
        attributes, record = _inferred(dataset, splits, attributes, any(n_labels.values()), config, requires, device)
    record |= {"labels": n_labels, "hides_labels": config.attribute_labels != "all", "warnings": warnings}
    return InferredDataset(dataset, splits, *of_main_process((attributes, record)))  # rounding may differ between them


def keep_attributes(dataset: Dataset, folder: RunFolder) -> None:
    """So that a resumed run builds on the very same groups, on any machine."""
    is_kept = folder.config.eval_only or (folder.recorded and (folder.path / ATTRIBUTES).exists())
    if isinstance(dataset, InferredDataset) and folder.infers_attributes and not is_kept:
        columns = [
            {"name": c.name, "values": c.values, "codes": torch.tensor(c.codes), "known": torch.tensor(c.known)}
            for c in dataset.rows.attributes
        ]
        save_tensors(folder.path / ATTRIBUTES, {"format": FORMAT, "attributes": columns, "record": dataset.record})


def _read(path: Path) -> inferring.Inferred:
    stored = load_tensors(path)
    check_format(path, stored.get("format"))
    for warning in stored["record"]["warnings"]:
        log.warning("%s", warning)
    columns = [
        Column(c["name"], c["values"], c["codes"].numpy(), known=c["known"].numpy()) for c in stored["attributes"]
    ]
    return columns, stored["record"]


def _check(dataset: Dataset, splits: Splits, config: RunConfig, requires: Collection[str]) -> None:
    budget, known = config.attribute_labels, dataset.rows.is_known
    if budget == "all":
        return
    flag, has_none = f"--attribute_labels {budget}", known is not None and not known.any()
    if has_none and budget != "none":
        raise UserError(f"{flag} keeps some of the attribute's labels, and this data has none. Drop it.")
    if not has_none and not has_labelled_test(dataset, splits):
        raise UserError(f"{flag} is for comparisons on the true attribute, which some test rows lack. Drop it.")
    if "val" + FLIPPED in splits and budget != "val":
        raise UserError(f"Flip rate on validation needs each row's true attribute, which {flag} hides. Drop one.")
    if "editor" in requires and getattr(dataset.editor, "reads_attribute_labels", False):
        raise UserError(
            f"This data's editor chooses backgrounds by the attribute labels that {flag} hides. "
            f"Run {config.algorithm} without it."
        )
    ids = unflipped(dataset).rows.id
    if "editor" in requires and len(np.unique(ids)) < len(ids):
        raise UserError(
            f"This data's editor comes from its pairs, which hold the attribute labels that {flag} hides. "
            f"Run {config.algorithm} without it."
        )


def _visible_rows(dataset: Dataset, splits: Splits, config: RunConfig) -> np.ndarray:
    budget, val = config.attribute_labels, splits["val"]
    is_visible = np.full(len(dataset), budget == "all")
    if budget == "val":
        is_visible[np.concatenate([val, splits.get("val" + FLIPPED, val)])] = True
    elif isinstance(budget, int):
        labelled = val if dataset.rows.is_known is None else val[dataset.rows.is_known[val]]
        if budget > len(labelled):
            raise UserError(
                f"--attribute_labels {budget} asks for more than the {len(labelled):,} validation rows that have an "
                "attribute. Lower it, or use --attribute_labels val."
            )
        is_visible[np.random.default_rng(config.seed).permutation(labelled)[:budget]] = True
    return is_visible


def _hidden(column: Column, is_visible: np.ndarray) -> Column:
    """A continuous column becomes the quartiles of its visible numbers."""
    known = is_visible if column.known is None else is_visible & column.known
    if column.numbers is not None and known.any():
        visible = Column.continuous(column.name, column.numbers[known])
    else:
        visible = replace(column, known=None).take(np.flatnonzero(known))
    return replace(visible, numbers=None).spread(known)


def _inferred(
    dataset: Dataset,
    splits: Splits,
    attributes: list[Column],
    has_labels: bool,
    config: RunConfig,
    requires: Collection[str],
    device: torch.device,
) -> inferring.Inferred:
    rows = np.concatenate([splits[split] for split in dict.fromkeys(["train", "val", *splits])])
    n_train, n_fitted = len(splits["train"]), len(splits["train"]) + len(splits["val"])
    if not has_labels and "editor" in requires and dataset.editor is not None:
        return inferring.by_editor(dataset, rows, config.algorithm)
    if not has_labels and not config.infer_attribute and config.attribute_labels != "none":
        log.warning(
            "There is no attribute, so no shortcut is removed: the groups are the classes, and balancing them is all "
            "that a method can do. Name an attribute, look for one with cdplugin scan, or try --infer_attribute."
        )
        return inferring.classes_alone(dataset)
    features = probe_features(dataset, rows, n_train, config, device, is_for_twins=not has_labels)
    if has_labels:
        return inferring.by_probe(dataset, attributes, rows, n_fitted, features)
    return inferring.by_twins(dataset, rows, n_train, n_fitted, features, config.seed)
