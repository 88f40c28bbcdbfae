"""An audit that runs the model itself, on the rows and on their edits."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from cdplugin.audits.classes import Classes
from cdplugin.audits.flips import FlipTest, Questions, row_editor
from cdplugin.audits.rows import AuditedRows
from cdplugin.audits.scoring import logits_of_probabilities, table_summary
from cdplugin.core.errors import UserError
from cdplugin.core.options import TOGGLE
from cdplugin.data.spec import Request
from cdplugin.evaluation.summary import Summary
from cdplugin.predictors.user_models import UserModel, run_named
from cdplugin.runs.next_command import training_command

log = logging.getLogger(__name__)


def audit_model(
    data: Any, request: Request, given: Any, editors: Sequence[Any], positive: Any, min_group_size: int | None
) -> Summary:
    if not request.label and not editors:
        raise UserError("There is nothing to score the model by. Give --label, --editor or both.")
    if not request.label and (request.pair or min_group_size):
        raise UserError("--pair and --min_group_size need --label.")
    run = run_named(given)
    rows = AuditedRows(data, request, run)
    tests = {_name_of(editor): FlipTest(row_editor(editor, rows, request.masks), rows) for editor in editors}
    if len(tests) < len(editors):
        raise UserError("Two editors have one name. Name each once.")
    model = UserModel(run or given, rows.kind)
    classes = Classes(model, rows, positive, request.threshold)
    if run and "test_path" in run.config.dataset_kwargs:  # its file then has no test rows to keep to
        model.warn_if_trained_on(data)

    questions = Questions(rows.kind)
    numbers: list[int] = []

    def asked(inputs: Iterator[Any], their_numbers: list[int], title: str) -> list[Any]:
        new = questions.new_among(inputs, their_numbers)
        return model.outputs(tqdm(new, title, unit=" inputs", disable=None, delay=1))

    outputs = []
    if rows.labels is not None:  # otherwise a row that no editor can change need not be predicted
        outputs = asked(map(rows.input_at, range(len(rows))), numbers, "Predicting")
        classes.answers(outputs)  # a function's classes show only now, and a mismatch should not wait for the edits
    for name, test in tests.items():
        outputs += asked(test.inputs(), test.numbers, name)
    answers = classes.answers(outputs) if outputs else model.answers([])

    summary: Summary = {"n": len(rows), "is_constant": len(outputs) > 1 and len(set(answers.labels)) == 1}
    if rows.labels is not None:
        labels, probabilities, predicted = classes.scored(answers, numbers)
        logits = None if probabilities is None else logits_of_probabilities(probabilities)
        summary = table_summary(labels, rows.attributes, logits, predicted, rows.ids, min_group_size, rows.copies)
    summary |= {"model": model.name, "editors": {name: test.findings(answers) for name, test in tests.items()}}
    return summary | {"command": _next_run(data, request, rows, model, summary["editors"], editors)}


def _name_of(editor: Any) -> str:
    return editor if isinstance(editor, str) else getattr(editor, "__name__", type(editor).__name__)


def _next_run(
    data: Any, request: Request, rows: AuditedRows, model: UserModel, found: Summary, editors: Sequence[Any]
) -> str | None:
    """The run that trains against the editor with the most flips, where the table has all that it needs."""
    flipping = [name for name in editors if isinstance(name, str) and found[name]["n_flipped"]]
    if not flipping or not (request.label and request.attribute) or not isinstance(data, str | os.PathLike):
        return None
    editor = max(flipping, key=lambda name: found[name]["flip_rate"])
    n_contexts = np.prod([len(column.values) for column in rows.attributes])
    if editor.startswith(("words:", "rewrites:", f"{TOGGLE}:")) or (editor in ("gender", "suffix") and n_contexts != 2):
        return None  # in training, their contexts must be the attribute's values
    is_background = editor == "background"
    request = replace(
        request,
        pair=None,
        masks=request.masks if is_background else None,
        threshold=request.threshold if rows.cut else None,
    )
    options = {} if request.text or request.image else {rows.kind.option: ",".join(rows.columns)}
    options |= {} if is_background else {"editor": editor}
    return training_command(data, request, editor, options, {"algorithm": "FullCDA", **model.flags})
