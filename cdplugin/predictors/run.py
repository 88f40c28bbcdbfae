"""A finished run, which predicts from new inputs as its training table's were prepared."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from cdplugin.causal.group_model import class_logits, dialled_mix, log_posterior
from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError, printable
from cdplugin.core.labels import typed_classes
from cdplugin.core.options import DEFAULT_PRIOR, ExportFormat, PriorKind, checked_options
from cdplugin.data.examples import Examples, Inputs
from cdplugin.data.features import FeatureEncoding
from cdplugin.data.kinds import FEATURES, KINDS
from cdplugin.data.layouts import parts_of
from cdplugin.data.spec import IN_MEMORY, one_column, order_conflict
from cdplugin.data.spellings import code_of
from cdplugin.data.stored import GROUPS, MANIFEST, PREDICTIONS, RESULTS, SCHEMA, SETTINGS, read_versioned_json
from cdplugin.data.tables import Table
from cdplugin.evaluation.predictions import post_hoc_offsets
from cdplugin.evaluation.readable import figure_rows, notes_on, readable
from cdplugin.predictors.arguments import prepared, table_for
from cdplugin.predictors.base import Answers, Predictor
from cdplugin.predictors.mixes import Estimate, Sample, given_mix
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.groups import MOST_CLASSES, GroupModel
from cdplugin.runs.record import RunRecord

_MODEL_FLAGS = ("model", "model_kwargs", "freeze_featurizer", "max_token_length", "target_resolution")
log = logging.getLogger(__name__)


class Probabilities(np.ndarray):
    """Rows × classes. `class_names` follows a choice of rows or columns, and is None after any other change."""

    class_names: tuple[str, ...] | None = None

    @classmethod
    def of(cls, values: np.ndarray, class_names: Sequence[str]) -> "Probabilities":
        named = values.view(cls)
        named.class_names = tuple(class_names)
        return named

    def __getitem__(self, key: Any) -> Any:
        chosen, names = self.view(np.ndarray)[key], self.class_names
        if names is None or not isinstance(chosen, np.ndarray):
            return chosen
        if self.ndim == 1:  # one class's column
            return self.of(chosen, names)
        # The same choice among the columns' numbers tells which column each value came from.
        origin = np.broadcast_to(np.arange(len(names)), self.shape)[key]
        if origin.ndim > 2 or not origin.size or (origin != origin[0]).any():
            return chosen
        return self.of(chosen, [names[k] for k in np.ravel(origin[0])])

    def __array_wrap__(self, result: Any, *_: Any) -> Any:
        return result.view(np.ndarray)[()]

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


class BaseOfARepair(Protocol):
    """It is asked about inputs, or if it `reads_table`, about the rows that they come from."""

    @property
    def reads_table(self) -> bool: ...

    def logits_of(self, inputs: Iterable[Any], table: Table | None) -> np.ndarray: ...


class Run(Predictor):
    """A finished run's selected model. `classes` names its outputs, and `results` is the results.json in `log_dir`."""

    classes: list[Any]
    inputs: Inputs
    open_base: Callable[[], BaseOfARepair]  # `load_run` gives a repair this

    def __init__(self, log_dir: str | os.PathLike[str], device: str | None = None) -> None:
        self.log_dir = folder = Path(log_dir)
        if (folder / MANIFEST).is_file():
            raise UserError(f"{folder} is a sweep. Choose one of its runs: the `run` column of leaderboard.csv.")
        if not (folder / RESULTS).is_file():
            cause = f"it has no {RESULTS}" if folder.is_dir() else "there is no such folder"
            raise UserError(f"{folder} holds no finished run: {cause}.")
        self.record = record = RunRecord.read(folder)
        if record.model is None:
            raise UserError("This run's model reads neither text nor images, so only WILDS can load it.")
        self.name, self.results, self.temperature = str(folder), record.as_stored(), record.temperature
        self.class_names, self.classes = list(record.classes), typed_classes(record.classes, record.class_type)
        self.config = config = replace(record.config, log_dir=str(folder))
        stored = config.as_stored() | {"model_kwargs": config.given_options("model_kwargs")}
        self.flags = {name: stored[name] for name in _MODEL_FLAGS if stored.get(name)}
        self.has_header = bool(config.dataset_kwargs.get("header", True))

        kind = KINDS[record.model.modality]
        if kind is FEATURES:
            columns = record.data.get("features")
            encoding = FeatureEncoding(columns) if columns else FeatureEncoding.unscaled(record.model.n_features or 0)
            self.inputs = Inputs(kind, encoding.names, encoding)
        else:
            column = config.dataset_kwargs.get(kind.option)
            self.inputs = Inputs(kind, record.data.get("input_columns") or ([str(column)] if column else []))
        self.model = RunFolder(config).selected_model(record.model, torch.device(device or best_device()))

        self._table: Callable[[], Table | None] | None = None
        # With a mix, it predicts through its model of the groups.
        self._mix = dialled_mix(self.groups.train_mix, record.dial["t"]) if record.dial else None
        if repair := record.repair:
            scores = repair["columns"] if repair["kind"] == "scores" else ()
            self.inputs = replace(self.inputs, beside=repair["columns"], scores=scores, keeps_cells=not scores)

        with suppress(UserError):  # now, since the folder may change. Whoever needs it hears why it cannot be had
            _ = self.groups

    @cached_property
    def groups(self) -> GroupModel:
        if not (self.log_dir / GROUPS).is_file():
            raise UserError(
                f"{self.name} has no model of its groups ({GROUPS}). If an earlier release trained it, its command "
                f"with --eval_only adds one. That takes at most {MOST_CLASSES} classes, and validation rows whose "
                "attribute values training has too."
            )
        return GroupModel.load(self.log_dir / GROUPS)

    @staticmethod
    def takes(given: object) -> bool:
        files = (RESULTS, SETTINGS, MANIFEST)
        return isinstance(given, str | Path) and any(Path(given, file).is_file() for file in files)

    def __repr__(self) -> str:
        return f"{self._title()}\n{readable(self.record.splits)}"

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        header, *rows = figure_rows(self.record.splits)
        lines = ["".join(f"<th>{escape(cell)}</th>" for cell in header)]
        lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows]
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        notes = "".join(f"<p>{escape(note)}</p>" for note in notes_on(self.record.splits))
        # Without that class, Jupyter takes a class named $5 for mathematics.
        table = f"<table><caption>{escape(self._title())}</caption>{body}</table>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{notes}</div>'

    def _title(self) -> str:
        method, model = self.config.method_name, self.config.model_name
        return printable(f"{method} with {model}, in {self.log_dir}. Brackets are 95% intervals.")

    def predict(
        self,
        inputs: Any,
        *,
        adapt: bool = False,
        base_score: Any = None,
        z: Any = None,
        prior: PriorKind = DEFAULT_PRIOR,
    ) -> list[Any]:
        """One of `classes` for each text, pair of texts, image or image path, or each row of a DataFrame or matrix."""
        probabilities = self.predict_proba(inputs, adapt=adapt, base_score=base_score, z=z, prior=prior)
        return np.array(self.classes, object)[np.asarray(probabilities).argmax(axis=1)].tolist()

    def predict_proba(
        self,
        inputs: Any,
        *,
        calibrated: bool = True,
        adapt: bool = False,
        base_score: Any = None,
        z: Any = None,
        prior: PriorKind = DEFAULT_PRIOR,
    ) -> np.ndarray:
        """Rows × classes. `calibrated` applies the temperature fitted on validation.

        `adapt` estimates the mix of groups among the inputs, and predicts for that. `base_score` has the scores that
        the run repairs, unless the inputs hold their columns.
        For an ERM run, giving each input's attribute value as `z` applies prior correction after training.
        """
        if conflict := order_conflict({"inputs": inputs, "z": z}):
            raise UserError(conflict)
        if adapt and z is not None:
            raise UserError("z corrects for a balanced mix, and adapt for that of the inputs. Drop one.")
        run, ready = self._ready_for(inputs, base_score)
        if adapt:
            readings = run.readings_of(ready)
            run = run.adapted_to(Sample.of(self.groups, readings))
            logits = run._logits_from(readings)
        else:
            logits = run.logits_of(ready)
        if z is not None:
            logits = logits - self._offsets(one_column("z", z), prior, len(logits))
        scaled = np.asfortranarray(logits) / (run.temperature if calibrated else 1)  # short rows are slow to add up
        return Probabilities.of(np.ascontiguousarray(softmax(scaled, axis=1)), self.class_names)

    def predict_groups(
        self, inputs: Any, *, mix: Mapping[str, float] | None = None, base_score: Any = None
    ) -> pd.DataFrame:
        """P(label, attribute | input), with a column for each group, where the groups have the shares `mix`.

        By default they have those of the training rows.
        """
        groups, (run, ready) = self.groups, self._ready_for(inputs, base_score)
        shares = groups.train_mix if mix is None else given_mix(groups, mix)
        logs = log_posterior(groups.flat_logits(run.readings_of(ready)), shares)
        index = inputs.index if isinstance(inputs, pd.DataFrame | pd.Series) else None
        return pd.DataFrame(np.exp(logs).reshape(-1, shares.size), index, groups.keys)

    def estimate(self, inputs: Any, *, base_score: Any = None) -> Estimate:
        """The `mix` of groups among inputs without labels, and the `acc_avg` and `acc_wg` to expect of `predict`."""
        run, ready = self._ready_for(inputs, base_score)
        return Sample.of(self.groups, run.readings_of(ready)).estimate(self.predicted)

    def _ready_for(self, inputs: Any, base_score: Any) -> tuple[Self, Iterable[Any]]:
        if base_score is not None and not self.inputs.scores:
            raise UserError(f"{self.name} was not made from a base_score, so it takes none. Drop that.")
        ready = prepared(inputs, self.inputs)
        if (repair := self.record.repair) is None:
            return self, ready
        table = partial(table_for, inputs, base_score, self.inputs, repair["classes"], self.class_names)
        return self.for_rows(table), ready

    def _offsets(self, z: np.ndarray, prior: PriorKind, n_rows: int) -> np.ndarray:
        checked_options(self.predict_proba, {"prior": prior}, "predict")
        if len(z) != n_rows:
            raise UserError(f"z needs one value for each input, but has {len(z):,} for {n_rows:,}.")
        names = read_versioned_json(self.log_dir / PREDICTIONS / SCHEMA)["z"]
        offsets = post_hoc_offsets(self.log_dir / PREDICTIONS, self.config.predicts_as, prior)
        return offsets[[code_of(str(value), names, "attribute value") for value in z.tolist()]]

    def ask(self, inputs: Iterator[Any]) -> Answers:
        """Unlike those of `predict_proba`, these inputs are prepared already, so features are not scaled again."""
        probabilities = softmax(self.logits_of(inputs) / self.temperature, axis=1)
        return Answers(scores=pd.DataFrame(probabilities, columns=self.class_names))

    def answers(self, inputs: Iterable[Any]) -> Answers:
        """In a repair, equal inputs may have different scores."""
        return self.ask(iter(inputs)) if self.record.repair else super().answers(inputs)

    def for_rows(self, table: Callable[[], Table | None]) -> Self:
        run = copy(self)
        run._table = table
        return run

    def adapted_to(self, sample: Sample) -> Self:
        """The group model is calibrated for any mix, so no temperature applies."""
        run = copy(self)
        if (mix := sample.mix_to_adapt_to()) is not None:
            run._mix, run.temperature = mix, 1.0
        return run

    def logits_of(self, inputs: Iterable[Any]) -> np.ndarray:
        if self._mix is None:
            return self.model.logits_of(inputs).reshape(-1, len(self.classes))
        return self._logits_from(self.readings_of(inputs))

    def predicted(self, readings: np.ndarray) -> np.ndarray:
        return self._logits_from(readings).argmax(axis=1)

    def _logits_from(self, readings: np.ndarray) -> np.ndarray:
        if self._mix is None or not len(readings):
            return readings[:, : len(self.classes)]
        return class_logits(self.groups.flat_logits(readings), self._mix)

    def readings_of(self, inputs: Iterable[Any]) -> np.ndarray:
        """What the group model reads. In a repair, the base's logits take the place of the model's own."""
        base = self.open_base() if self.record.repair else None
        if base and not base.reads_table:
            stream, n = iter(inputs), self.inputs.kind.rows_a_shard
            parts = [self._with_base(base, some) for some in iter(lambda: list(islice(stream, n)), [])]
            return np.vstack([self.groups.read(()), *parts])
        return self._with_base(base, inputs) if base else self.groups.read(self.model.read(inputs))

    def _with_base(self, base: BaseOfARepair, inputs: Iterable[Any]) -> np.ndarray:
        if not len(readings := self.groups.read(self.model.read(inputs))):
            return readings
        table = self._table() if self._table and base.reads_table else None
        if base.reads_table and (table is None or len(table) != len(readings)):
            raise UserError(
                f"{self.name} needs its base's score of every input, and has {len(table or ()):,} for "
                f"{len(readings):,}. Give one for each row. An edited input has none, so there is no flip test."
            )
        readings[:, : len(self.classes)] = base.logits_of(inputs, table)
        return readings

    def identity(self) -> str:
        with RunFolder(self.config).model_file("best").open("rb") as file:
            return f"{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}, max_cost {self.config.max_cost}"

    def export(self, out: str | os.PathLike[str], *, to: ExportFormat) -> None:
        """Writes a folder that needs no cdplugin, for "huggingface" or "onnx"."""
        from cdplugin.exports.export import export_model

        own = Run(self.log_dir, "cpu")  # since exporting changes its layers
        export_model(own.model, own.record, self.log_dir, Path(out), to)

    def unseen(self, examples: Examples) -> Examples:
        options, stored = self.config.dataset_kwargs, self.log_dir / PREDICTIONS / "test.csv"
        if "test_path" in options:  # its own file then has no test rows to keep to
            self.warn_if_trained_on(examples.spec.path)
        if "test_path" in options or not self._was_trained_on(examples.spec.path):
            return examples
        if not stored.exists():
            raise UserError(f"{self.name} was trained on this file, and has no test rows. Audit it on other rows.")
        log.warning("%s was trained on this file, so the audit keeps to its test rows.", self.name)
        ids = examples.table.positions
        if pair := str(options.get("pair") or ""):  # a pair has the id of its first row
            ids = Table.of_parts(parts_of(options["path"]), [pair], (), examples.spec.reading).pair_ids(pair)[ids]
        return examples.only(np.isin(ids, Table.read(stored, ["id"]).numbers("id")))

    def warn_if_trained_on(self, data: object) -> None:
        if self._was_trained_on(data):
            log.warning("%s was trained on this file, so it errs too rarely here. Use other rows.", self.name)

    def has_trained_on(self, data: object, ids: np.ndarray) -> bool:
        """Whether some of these rows of a file were among its training rows."""
        files = (self.log_dir / PREDICTIONS).glob("*.csv") if self._was_trained_on(data) else ()
        held_out = [Table.read(file, ["id"]).numbers("id") for file in files]
        return bool(held_out) and not np.isin(ids, np.concatenate(held_out)).all()

    def _was_trained_on(self, data: object) -> bool:
        if self.config.dataset != "table" or not isinstance(data, str) or data == IN_MEMORY:
            return False
        return Path(str(self.config.dataset_kwargs["path"])).resolve() == Path(data).resolve()
