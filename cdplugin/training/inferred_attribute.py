"""Fills in the attribute where a run has no label of it, and says how far to trust the result."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cdplugin.causal.attribute_probe import best_probed
from cdplugin.causal.contexts import ColumnContexts
from cdplugin.causal.twins import discover
from cdplugin.core import registry
from cdplugin.core.errors import UserError, listing, printable
from cdplugin.core.rows import Column
from cdplugin.data.attributes import no_attribute
from cdplugin.data.kinds import IMAGE, unit_scaled
from cdplugin.data.stored import FEATURE_CACHE
from cdplugin.datasets.interface import Dataset, input_kind
from cdplugin.editors.base import Example
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.runs.config import RunConfig
from cdplugin.training.requirements import model_spec


def probe_features(
    dataset: Dataset, rows: np.ndarray, n_train: int, config: RunConfig, device: torch.device, is_for_twins: bool
) -> dict[str, Any]:
    """By name, with a row for each of `rows`, of which the first `n_train` set the scale. An encoder's come last.

    A probe tries each kind, but the twins read only the last.
    """
    from sklearn.preprocessing import normalize

    kind, train, found = input_kind(dataset), np.arange(n_train), {}
    inputs = map(dataset.get_input, rows.tolist())
    if kind.coarse_name == "words" and not (is_for_twins and config.freeze_featurizer):
        # Without IDF, which would play down a shortcut, since that is a common word.
        found["words"] = normalize(kind.coarse_features(inputs)).astype(np.float32)
    is_pretrained = config.model not in registry.models and config.model_kwargs.get("pretrained") is not False
    if config.freeze_featurizer or (kind is IMAGE and is_pretrained):
        spec = model_spec(dataset, config)
        encoder = FrozenFeatures(spec, config.model_kwargs, device, Path(config.root_dir) / FEATURE_CACHE)
        matrix = encoder.of_rows(rows, dataset.get_input, dataset.stored_images)
        found[f"frozen {config.model}"] = unit_scaled(matrix.numpy(), train)
    return found or {kind.coarse_name: kind.scaled_features(inputs, train)}


Inferred = tuple[list[Column], dict[str, Any]]  # the attributes of every row, and facts for results.json
_RELIABLE_ACCURACY = 0.75
_FEWEST_LABELS_A_GROUP = 3
_MOST_MINORITY = 0.25
_ROWS_SHOWN, _MOST_CLASSES_SHOWN, _LONGEST_SHOWN = 3, 10, 120
log = logging.getLogger(__name__)


def by_probe(
    dataset: Dataset, attributes: Sequence[Column], rows: np.ndarray, n_fitted: int, features: Mapping[str, Any]
) -> Inferred:
    """Each of `features` is for the dataset's `rows`. The known ones among the first `n_fitted` teach the probe."""
    y, filled, qualities, doubts = dataset.rows.y[rows], [], {}, []
    for column in attributes:
        assert column.known is not None
        labelled = np.flatnonzero(column.known[rows[:n_fitted]])
        if not len(labelled):
            raise UserError(f"No training or validation row has a value of {column.name!r}. Label some, or drop it.")
        z, codes = column.codes[rows[labelled]], column.codes.copy()
        guessed, source, quality = best_probed(features, labelled, y[labelled], z)
        codes[rows] = np.where(column.known[rows], codes[rows], guessed)
        filled.append(replace(column, codes=codes))
        qualities[column.name] = {"n_labels": len(labelled), "features": source, **quality._asdict()}
        log.info(
            "A probe on %s fills in %s from %d labels. On held-out labels it is right for %.0f%% of a group on "
            "average, and for %.0f%% of the worst, which has %d label(s).",
            *(source, column.name, len(labelled), 100 * quality.mean, 100 * quality.worst, quality.n_worst),
        )
        shape = len(dataset.rows.classes), len(column.values)
        sizes = np.bincount(np.ravel_multi_index((y[labelled], z), shape), minlength=shape[0] * shape[1])
        if sizes.min() < _FEWEST_LABELS_A_GROUP:
            label, value = np.unravel_index(sizes.argmin(), shape)
            group = f"{column.name}={column.values[value]} in class {dataset.rows.classes[label]}"
            doubts.append(f"{group} has {sizes.min()} label(s)")
        elif quality.worst < _RELIABLE_ACCURACY:
            doubts.append(f"{column.name} is right for {quality.worst:.0%} of its worst group")
    if doubts:
        log.warning(
            "The inferred attribute looks unreliable: %s. Label more rows of the rare groups, or use features that "
            "show the attribute better.",
            "; ".join(doubts[:3]) + (f" and {len(doubts) - 3} more" if len(doubts) > 3 else ""),
        )
    return filled, {"method": "probe", "probe": qualities}


def classes_alone(dataset: Dataset) -> Inferred:
    """One value on every row, which is no guess."""
    column = replace(no_attribute(len(dataset)), known=np.ones(len(dataset), bool))
    return [column], {"method": "classes"}


def by_twins(
    dataset: Dataset, rows: np.ndarray, n_train: int, n_fitted: int, features: Mapping[str, Any], seed: int
) -> Inferred:
    """The first `n_train` of `rows` are training rows, and those up to `n_fitted` validation rows."""
    y, nobody = dataset.rows.y[rows], np.zeros(len(dataset), bool)
    source = list(features)[-1]  # an encoder's, if there is one
    found = discover(features[source], y, np.arange(n_train), np.arange(n_train, n_fitted), np.random.default_rng(seed))
    codes = np.zeros(len(dataset), np.int64)
    if found is None:
        log.warning(
            "No attribute could be inferred: XRM's twins found no minority rows in some class. The groups are the "
            "classes, so a method can only balance those, and worst-class accuracy selects. Label some rows instead."
        )
        return classes_alone(dataset)
    codes[rows] = found.z
    shares = np.bincount(y[:n_train], (found.z != y)[:n_train]) / np.bincount(y[:n_train])
    by_class = dict(zip(dataset.rows.classes, shares.tolist(), strict=True))
    log.info(
        "With no attribute labels, XRM's twins infer one from %s (rate %g, %.0f%% of labels changed). It disagrees "
        "with the label in this share of training rows: %s.",
        *(source, found.rate, 100 * found.changed_share),
        listing([f"{name} {share:.0%}" for name, share in by_class.items()]),
    )
    examples = _set_apart(dataset, rows[:n_train], found.z[:n_train])
    lines = (f"  row {one['id']}, {one['label']} but like {one['like']}: {one['shown']}" for one in examples)
    log.info("These are some of the rows that it sets apart, and that training will stress:\n%s", "\n".join(lines))
    if shares.max() > _MOST_MINORITY:
        log.warning(
            "The inferred attribute looks unreliable: it disagrees with the label in %.0f%% of one class. The twins "
            "may have found hard rows and not a shortcut, and training against those can do harm. Label some rows, "
            "or look for the shortcut with cdplugin scan.",
            100 * shares.max(),
        )
    else:
        log.warning(
            "No label checks that the inferred attribute is a shortcut. Look at the rows that it sets apart: if they "
            "are merely hard or mislabelled, it is the real signal, and training against it does great harm."
        )
    column = Column("cue", tuple(f"like {name}" for name in dataset.rows.classes), codes, known=nobody)
    record = {"features": source, "rate": found.rate, "changed_share": found.changed_share, "minority_share": by_class}
    return [column], {"method": "twins", "twins": record | {"set_apart": examples}}


def _set_apart(dataset: Dataset, rows: np.ndarray, z: np.ndarray) -> list[dict[str, Any]]:
    """For each class, rows from all over the data whose inferred attribute is another class's."""
    y, classes, examples = dataset.rows.y[rows], dataset.rows.classes, []
    for label in range(min(len(classes), _MOST_CLASSES_SHOWN)):
        odd = np.flatnonzero((y == label) & (z != label))
        for i in odd[:: max(1, len(odd) // _ROWS_SHOWN)][:_ROWS_SHOWN].tolist():
            row = int(rows[i])
            described = {"label": classes[label], "like": classes[z[i]], "shown": _shown(dataset, row)}
            examples.append({"id": int(dataset.rows.id[row]), **described})
    return examples


def _shown(dataset: Dataset, row: int) -> str:
    if dataset.stored_images:
        return str(dataset.stored_images.paths[row])
    return printable(input_kind(dataset).preview(dataset.get_input(row)).get("text", "an image")[:_LONGEST_SHOWN])


def by_editor(dataset: Dataset, rows: np.ndarray, algorithm: str) -> Inferred:
    """An editor has contexts of its own, with which the twins' attribute would not agree."""
    editor, model, codes = dataset.editor, dataset.context_model, np.zeros(len(dataset), np.int64)
    if editor is not None and editor.reveals_context:
        codes[rows] = [editor.context_of(dataset.get_input(row)) or 0 for row in rows.tolist()]
    elif model is not None and not isinstance(model, ColumnContexts):
        codes[rows] = [np.argmax(model(Example(row, dataset.get_input(row), None, None))) for row in rows.tolist()]
    elif editor is None or not editor.ignores_assumed:
        raise UserError(
            f"With no attribute labels, {algorithm} cannot tell which of its editor's contexts a row is in. "
            "Give it some, as with --attribute_labels 200."
        )
    log.info("With no attribute labels, each row's context is taken from the editor.")
    nobody = np.zeros(len(dataset), bool)
    return [replace(c, known=nobody) for c in dataset.rows.attributes_at(codes)], {"method": "editor"}
