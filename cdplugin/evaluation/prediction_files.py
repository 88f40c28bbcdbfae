"""predictions/{split}.csv, and the schema.json beside it that names the codes."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.core.options import PriorKind
from cdplugin.core.rows import Column, Rows
from cdplugin.data.records import Records
from cdplugin.data.stored import FORMAT, RESULTS, SCHEMA, read_versioned_json
from cdplugin.data.tables import Table
from cdplugin.data.writing import csv_text, write_json, write_text
from cdplugin.evaluation.predictions import Predictions

_REQUIRED = ["id", "y", "z", "group", "pred", "logit_*"]


def write_predictions(path: Path, predictions: Predictions) -> None:
    rows, logits = predictions.rows, predictions.logits
    assert logits is not None
    columns = {"id": rows.id, "y": rows.y, "z": predictions.z, "group": predictions.group, "pred": predictions.pred}
    columns |= {f"logit_{k}": values for k, values in enumerate(logits.T)}
    if predictions.offsets is not None:
        columns |= {f"offset_{k}": values for k, values in enumerate(predictions.offsets.T)}
    if predictions.train_weight is not None:
        columns["train_weight"] = predictions.train_weight
    if predictions.example is not None:
        columns["example"] = predictions.example
    columns |= {"y_name": rows.label.names(), "pred_name": replace(rows.label, codes=predictions.pred).names()}
    for column in (*rows.attributes, *rows.strata):
        columns[f"attribute:{column.name}"] = column.codes
        columns[f"value:{column.name}"] = column.names() if column.numbers is None else column.numbers
    if rows.is_known is not None:
        columns["inferred"] = (~rows.is_known).astype(int)
    write_text(path, csv_text(list(columns), zip(*(c.tolist() for c in columns.values()), strict=True)))


def write_schema(
    folder: Path, tested: Rows, trained_on: Rows, train_counts: np.ndarray, pairs_within_flipped: bool
) -> None:
    """The two sets of rows differ where training had an inferred attribute, and the test rows have the true one."""
    can_correct = tested.has_few_contexts and tested.z.values == trained_on.z.values
    schema = {"format": FORMAT, "classes": tested.classes, **_names_of(tested), "label": tested.label.name}
    schema["train_counts"] = train_counts.tolist() if can_correct else None
    if trained_on.is_known is not None:
        schema["inferred"] = _names_of(trained_on)
    if pairs_within_flipped:
        schema["pairs_within_flipped"] = True
    write_json(folder / SCHEMA, schema)


def has_pairs_within_flipped(folder: Path) -> bool:
    """Whether a flipped split holds every member of its pairs, so that the untouched rows are no part of them."""
    return (folder / SCHEMA).exists() and read_versioned_json(folder / SCHEMA).get("pairs_within_flipped", False)


def _names_of(rows: Rows) -> dict[str, object]:
    def described(columns: tuple[Column, ...]) -> list[dict[str, object]]:
        return [{"name": c.name, "values": c.values, "continuous": c.numbers is not None} for c in columns]

    return {
        "attributes": described(rows.attributes),
        "strata": described(rows.strata),
        "z": rows.z.values,
        "groups": rows.group.values,
        "min_group_size": rows.min_group_size,
    }


def read_predictions(path: Path) -> Predictions:
    """Without its schema.json a file still opens, with codes for names and z as its one attribute."""
    schema = read_versioned_json(path.with_name(SCHEMA)) if path.with_name(SCHEMA).exists() else {}
    if Records(path, [], ["inferred"]).names:
        schema |= schema.get("inferred", {})
    described = [*schema.get("attributes", ()), *schema.get("strata", ())]
    required = [*_REQUIRED, *(f"attribute:{c['name']}" for c in described)]
    required += [f"value:{c['name']}" for c in described if c["continuous"]]
    table = Table.read(path, required, ["offset_*", "train_weight", "example", "inferred"])
    known = table.numbers("inferred") == 0 if "inferred" in table else None

    def codes(name: str) -> np.ndarray:
        return table.numbers(name).astype(np.int64)

    def matrix(pattern: str) -> np.ndarray:
        names = sorted(table.matches[pattern], key=lambda name: (len(name), name))
        return np.column_stack([table.numbers(name) for name in names])

    def column(name: str, values: list[str], continuous: bool) -> Column:
        numbers = table.numbers(f"value:{name}") if continuous else None
        return Column(name, tuple(values), codes(f"attribute:{name}"), numbers, known)

    logits = matrix("logit_*")
    label = Column.of(schema.get("label", "y"), codes("y"), schema.get("classes", range(logits.shape[1])))
    z, group = Column.of("z", codes("z"), schema.get("z")), Column.of("group", codes("group"), schema.get("groups"))
    attributes = tuple(column(**c) for c in schema.get("attributes", ())) or (replace(z, known=known),)
    strata = tuple(column(**c) for c in schema.get("strata", ()))
    return Predictions(
        Rows(codes("id"), label, attributes, strata, z, group, schema.get("min_group_size", 1)),
        logits,
        Column("pred", label.values, codes("pred")).codes,
        offsets=matrix("offset_*") if table.matches["offset_*"] else None,
        train_weight=table.numbers("train_weight") if "train_weight" in table else None,
        example=codes("example") if "example" in table else None,
    )


def post_hoc_offsets(predictions_folder: Path, prior: PriorKind) -> np.ndarray:
    """[z, y] offsets to subtract: ERM learned P(y | x, z), and the prior that it absorbed is divided out."""
    from cdplugin.causal.priors import offset_table  # which brings scikit-learn along

    algorithm = read_versioned_json(predictions_folder.resolve().parent / RESULTS)["algorithm"]
    if algorithm != "ERM":
        raise UserError(
            f"Correction after training is for ERM runs. This is {algorithm}, and would be corrected twice."
        )
    counts = read_versioned_json(predictions_folder / SCHEMA)["train_counts"]
    if counts is None:
        raise UserError(
            "Correction after training needs an attribute with few values, of which training saw labels. "
            "Train PriorCorrectedERM instead."
        )
    return offset_table(np.array(counts), prior)
