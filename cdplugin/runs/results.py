"""results.json and the predictions folder."""

import logging
import platform
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import cdplugin
from cdplugin.causal.temperature import calibrating_temperature
from cdplugin.core.labels import class_type
from cdplugin.data.stored import FLIPPED_PAIRS, FORMAT, MISTAKES, PREDICTIONS, RESULTS, SETTINGS
from cdplugin.data.writing import write_json
from cdplugin.datasets.base import FLIPPED
from cdplugin.datasets.identity import DataIdentity
from cdplugin.datasets.inferred import InferredDataset
from cdplugin.editors.base import edits_own_context
from cdplugin.evaluation.prediction_files import write_predictions, write_schema
from cdplugin.evaluation.readable import readable
from cdplugin.evaluation.summary import details
from cdplugin.models.base import ModelSpec
from cdplugin.runs.config import RunConfig
from cdplugin.runs.history import History
from cdplugin.runs.label_use import costs_of, in_words, labels_used
from cdplugin.runs.scoring import Logits, Scorer
from cdplugin.runs.shown_rows import most_confident_flips, worst_group_mistakes
from cdplugin.runs.upgrade import read_record

log = logging.getLogger(__name__)


@dataclass
class Results:
    """Writes a run's outcome. results.json comes last, so its presence marks a finished run."""

    scorer: Scorer
    settings: dict[str, Any]  # as they are stored
    data: DataIdentity
    spec: ModelSpec | None
    needs: Sequence[str]
    hardware: str
    warnings: list[str]

    def write_training(self, history: History) -> None:
        history.log_tie(self.settings["val_metric"])
        self._write(history)

    def _write(self, history: History) -> None:
        scorer, settings, folder = self.scorer, self.settings, Path(self.scorer.config.log_dir)
        logits = {split: values.numpy() for split, values in history.best_logits.items() if split in scorer.evaluated}
        validation = scorer.predictions("val", logits)
        assert validation.logits is not None
        temperature = calibrating_temperature(validation.logits, validation.y)
        within_flipped = edits_own_context(scorer.dataset.editor)
        write_schema(folder / PREDICTIONS, scorer.tested.rows, scorer.dataset.rows, scorer.train_counts, within_flipped)
        splits = {}
        for split in logits:
            predictions = scorer.predictions(split, logits)
            write_predictions(folder / PREDICTIONS / f"{split}.csv", predictions)
            pairs = scorer.pairs(split, logits)
            splits[split] = scorer.summary(split, logits) | details(predictions, pairs, temperature)
        if "test" in logits:
            write_json(folder / PREDICTIONS / MISTAKES, {"format": FORMAT, **worst_group_mistakes(scorer, logits)})
        if "test" + FLIPPED in logits:
            examples = {"format": FORMAT, "pairs": most_confident_flips(scorer, logits)}
            write_json(folder / PREDICTIONS / FLIPPED_PAIRS, examples)
        packages = {name: version(name) for name in ("torch", "transformers", "timm", "wilds", "numpy", "scikit-learn")}
        notes = dict(scorer.dataset.notes)
        results = {
            "format": FORMAT,
            **{key: settings[key] for key in ("dataset", "algorithm", "seed")},
            "best_epoch": history.best_epoch,
            "config": settings,
            "versions": {"cdplugin": cdplugin.__version__, "python": platform.python_version(), **packages},
            "hardware": self.hardware,
            "train_seconds": history.train_seconds,
            "needs": list(dict.fromkeys([*self.needs, *costs_of(history.requires)])),
            "requires": sorted({*scorer.requires, *history.requires}),
            "fits_on_validation": scorer.fits_on_validation,
            "is_validation_held_out": scorer.is_validation_held_out,
            "classes": scorer.dataset.rows.classes,
            "class_type": class_type(scorer.dataset.rows.classes, notes.pop("label_type", None)),
            "model": None if self.spec is None else asdict(self.spec),
            "data": {
                **{name: digest for name, digest in self.data._asdict().items() if digest},
                "rows": {split: len(rows) for split, rows in scorer.splits.items()},
                **notes,
            },
            "temperature": temperature,
            "warnings": self.warnings,
            "splits": splits,
            "history": history.epochs,
        }
        if history.l2 is not None:
            results["l2"] = history.l2
        if isinstance(scorer.dataset, InferredDataset):
            results["inference"] = {key: value for key, value in scorer.dataset.record.items() if key != "warnings"}
        results["labels_used"] = labels_used(results)
        write_json(folder / RESULTS, results)
        log_results(results, folder)

    def write_evaluation(self, logits: Logits, epoch: int) -> None:
        """For --eval_only. Only the selected epoch of a finished run may replace its results, and none is lost."""
        scorer, folder = self.scorer, Path(self.scorer.config.log_dir)
        summaries = {split: scorer.summary(split, logits) for split in logits}
        earlier = read_record(folder / RESULTS) if (folder / RESULTS).exists() else None
        is_from_plain_wilds = not earlier and not (folder / SETTINGS).exists()
        covers_earlier = (
            earlier and set(logits) >= set(earlier["splits"]) and earlier["data"]["rows"]["val"] == len(logits["val"])
        )
        if scorer.config.eval_epoch is not None or not (covers_earlier or is_from_plain_wilds):
            return log.info("Epoch %d:\n%s", epoch, readable(summaries))
        history = History()
        history.add(summaries, logits, scorer.config)
        history.best_epoch = history.epochs[0]["epoch"] = epoch
        if not earlier:
            return self._write(history)
        history.epochs, history.train_seconds = earlier["history"], earlier["train_seconds"]
        history.l2, history.requires = earlier.get("l2"), earlier["requires"]
        for entry in history.epochs:
            if entry["epoch"] == epoch:
                entry["splits"] = summaries
        as_trained = {"settings": earlier["config"], "hardware": earlier["hardware"], "warnings": earlier["warnings"]}
        replace(self, **as_trained)._write(history)


def log_results(results: dict[str, Any], folder: Path) -> None:
    config = RunConfig.from_stored(results["config"])
    chosen, how = f"epoch {results['best_epoch']}", f", selected by validation {results['config']['val_metric']}"
    if "l2" in results:
        chosen = f"L2 strength {results['l2']['chosen']:g}"
        if len(results["l2"]["path"]) == 1:
            how = ""
    log.info(
        "\n%s on %s, seed %s: %s. Brackets are 95%% intervals.\n%s\nTraining and selection used %s.\nResults: %s",
        config.method_name,
        config.data_name,
        results["seed"],
        chosen + how,
        readable(results["splits"]),
        in_words(labels_used(results)) or "no attribute labels",
        folder / RESULTS,
    )
    if results["config"].get("save_best") and results["model"] and not results["config"].get("is_stage"):
        log.info("To use the model: cdplugin predict %s FILE --out scored.csv", shlex.quote(str(folder)))


def hardware_of(device: torch.device, n_processes: int = 1) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "mps":
        name = "Apple GPU (MPS)"
    else:
        name = f"CPU, {torch.get_num_threads()} thread(s)"
    return name if n_processes == 1 else f"{n_processes} processes, each on {name}"
