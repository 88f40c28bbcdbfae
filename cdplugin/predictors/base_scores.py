"""A base model's scores for the rows that fit its repair, and the signs that it has seen them before."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import Column
from cdplugin.data.examples import Inputs
from cdplugin.data.kinds import FEATURES
from cdplugin.data.tables import Table
from cdplugin.datasets.flipped import unflipped
from cdplugin.datasets.inferred import as_given
from cdplugin.datasets.interface import Dataset, Splits, input_kind
from cdplugin.datasets.table import TableDataset
from cdplugin.predictors.base import Predictor
from cdplugin.predictors.classes import classes_of_scores, of_lone_score
from cdplugin.predictors.kinds import predictor_for
from cdplugin.predictors.repair import Base, OfColumns
from cdplugin.predictors.run import Run
from cdplugin.runs.config import RunConfig
from cdplugin.runs.record import Repair
from cdplugin.training.deployment import BaseScores, ScoreBase

_LOWEST_FLOOR = 1e-16  # about the least that 1 - p can be
_FEWEST_TO_JUDGE, _FAR_FROM_CHANCE = 50, 3.0
_HARDLY_ANY_ERRORS, _FEW_ERRORS = 0.005, 0.02  # the second counts where its own probabilities foretell far more
log = logging.getLogger(__name__)


def _classes_of(columns: Sequence[str], table: Table, labels: Column) -> list[str]:
    """Whose probability each column of scores is."""
    if len(columns) == 1 and len(labels.values) == 2:
        try:
            return [of_lone_score(pd.Series(table.numbers(columns[0]), name=columns[0]), labels, None)[2]]
        except UserError as error:
            if "--positive" not in str(error):
                raise
    elif sorted(found := [name or "" for name in classes_of_scores(columns, labels.values)]) == sorted(labels.values):
        return found
    wanted = listing([f"p_{name}" for name in labels.values], 3)
    raise UserError(
        f"It is ambiguous which class base_score={','.join(columns)} is the probability of. Name a column for each "
        f"class, as in {wanted}. Of two classes, one is enough."
    )


def scorer_of(config: RunConfig, model: object = None) -> ScoreBase | None:
    """For the runner. `model` is a base that no flag can name."""

    def score(dataset: Dataset, held_out: Splits) -> BaseScores:
        rows, source = np.unique(np.concatenate(list(held_out.values()))), unflipped(as_given(dataset))
        labels, given = dataset.rows.label.take(rows), config.base if model is None else model
        inputs = source.spec_inputs if isinstance(source, TableDataset) else Inputs(input_kind(dataset), [])
        facts = Repair(
            name=config.repaired or "", kind="scores", columns=[], classes=[], numbers=[], identity=None, floor=0.0
        )
        facts["kind"] = "scores" if given is None else "code"
        if inputs.kind is FEATURES and not isinstance(source, TableDataset):
            raise UserError("A base model of features reads the columns of a table. Use -d table.")
        label_map = config.dataset_kwargs.get("label_map")
        base, table = Base(facts, given, inputs, labels.values, label_map, predictor_for), None
        if (predictor := base.predictor) and (identity := predictor.identity()):
            name = os.path.abspath(predictor.name) if Path(predictor.name).is_dir() else predictor.name
            facts |= {"kind": "folder", "name": name, "identity": identity}
        facts["columns"] = list(_columns_read(predictor, inputs))
        if base.reads_table:
            if not isinstance(source, TableDataset) or rows.max() >= len(source):
                raise UserError(
                    "The base's scores come from the table's columns, which an edit lacks. Drop the editor."
                )
            table = source.as_written(rows, facts["columns"])
            facts["numbers"] = [name for name in table.untouched if table.spells_numbers(name)]
            if predictor is None:
                facts["columns"] = source.score_columns
                facts["classes"] = _classes_of(source.score_columns, table, labels)
        found = base.probabilities_of(map(dataset.get_input, rows.tolist()), table, labels)
        if np.isin(found, (0, 1)).all():
            raise UserError(f"{facts['name']} gives no probability but 0 and 1, and a repair needs those between.")
        # A forest's or a rounded 0 stands for less than its smallest other score, and not for certainty.
        of_val = found[np.isin(rows, held_out["val"])]
        facts["floor"] = max(float(of_val[of_val > 0].min(initial=0.5)) / 2, _LOWEST_FLOOR)
        logits = np.full((len(dataset), len(labels.values)), np.nan)
        logits[rows] = base.as_logits(found)
        for sign in _signs_of_having_seen(predictor, config, dataset, held_out, logits):
            log.warning(
                "The base model seems to have been trained on these rows: %s. The repair then trusts it too much, and "
                "the figures flatter both. Repair it on rows that it has never seen.",
                sign,
            )
            break
        return BaseScores(logits, facts)

    return score if config.repaired else None


def _columns_read(predictor: Predictor | None, inputs: Inputs) -> Sequence[str]:
    """Beside the run's own features."""
    if isinstance(predictor, OfColumns):
        theirs: Sequence[str] = predictor.own_columns
    elif predictor and predictor.inputs:
        theirs = [*(predictor.inputs.columns if inputs.kind is FEATURES else ()), *predictor.inputs.beside]
    else:
        theirs = []
    return [name for name in theirs if inputs.kind is not FEATURES or name not in inputs.columns]


def _signs_of_having_seen(
    predictor: Predictor | None, config: RunConfig, dataset: Dataset, held_out: Splits, logits: np.ndarray
) -> Iterator[str]:
    """Only validation's rows matter, since the base is never asked about a training row."""
    is_wrong, val = logits.argmax(axis=1) != dataset.rows.y, held_out["val"]
    if isinstance(predictor, Run) and predictor.has_trained_on(config.dataset_kwargs.get("path"), dataset.rows.id[val]):
        yield "it is a run on this very file"
    is_too_good = is_wrong[val].mean() <= min(_FEW_ERRORS, (1 - np.exp(logits[val].max(axis=1))).mean() / 4)
    if len(val) >= _FEWEST_TO_JUDGE and (is_too_good or is_wrong[val].mean() <= _HARDLY_ANY_ERRORS):
        yield f"it gets {is_wrong[val].sum()} of {len(val):,} validation rows wrong"
    if "test" in held_out:  # group by group, since the two may be mixed differently (Mantel and Haenszel)
        group, test = dataset.rows.group, held_out["test"]
        n_val, n_test, wrong_val, wrong_test = (
            np.bincount(group.codes[rows], weight, len(group.values)).astype(float)
            for rows, weight in ((val, None), (test, None), (val, is_wrong[val]), (test, is_wrong[test]))
        )
        n = np.maximum(n_val + n_test, 2)
        rate = (wrong_val + wrong_test) / n
        expected, variance = n_val @ rate, (n_val * n_test / (n - 1)) @ (rate * (1 - rate))
        if wrong_val.sum() < min(0.7 * expected, expected - _FAR_FROM_CHANCE * variance**0.5):
            yield "it errs far less on the validation rows than on the test rows"
