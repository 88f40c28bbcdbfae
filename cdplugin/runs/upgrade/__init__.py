"""Opens what earlier releases stored. Past `upgrade`, a record has every fact of the current format."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cdplugin.runs.upgrade.models import model_record
from cdplugin.runs.upgrade.scores import upgraded_epochs, upgraded_scores
from cdplugin.runs.upgrade.settings import resolved_settings

if TYPE_CHECKING:
    from cdplugin.core.rows import Rows
    from cdplugin.datasets.preparation import Preparation


def upgrade(record: dict[str, Any], algorithm: str | None = None) -> dict[str, Any]:
    """A run.json or results.json. `algorithm` is the one that a command names: no file's own is ever imported."""
    if record["format"] > 1:
        return record
    stored, is_finished = record["config"], "splits" in record
    has_inferred = "inference" in record or record.get("infers_attributes", False)
    upgraded: dict[str, Any] = record | {"config": resolved_settings(stored, has_inferred, algorithm)}
    if not is_finished or record.get("model"):  # a finished run has none if only WILDS can load it
        upgraded["model"] = model_record(stored, record.get("model"), record.get("model_revision"))
    if is_finished:
        upgraded = upgraded_scores(upgraded) | {"class_type": "text", "requires": _requires(record)}
        upgraded["config"]["algorithm_kwargs"] = _options_of_the_algorithm(upgraded)
        if stored["algorithm"] == "DFR" and stored["algorithm_kwargs"].get("recipe") == "paper":
            upgraded["config"]["algorithm_code"] = "format 1"  # it scaled and broke ties otherwise, so it stands apart
    else:  # only the data can tell the rest
        upgraded["preparation"] = {"format_1": {"input_rules": stored.get("input_rules", 1)}}
    return upgraded


def preparation_from(facts: Mapping[str, object]) -> "Preparation":
    """Gives a dataset the splits and the preprocessing of a run, from the `preparation` of its run.json."""
    from cdplugin.datasets.preparation import Preparation  # a report does without the datasets' imports
    from cdplugin.runs.upgrade.data import FormerPreparation

    return FormerPreparation(facts) if "format_1" in facts else Preparation(facts)


def history_of(checkpoint: Mapping[str, Any], config: Mapping[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
    """The `history` of a resume.pt. `notes` are the dataset's."""
    history = checkpoint["history"]
    return (
        history if checkpoint["format"] > 1 else history | {"epochs": upgraded_epochs(history["epochs"], config, notes)}
    )


def seen_of(checkpoint: Mapping[str, Any], rows: "Rows") -> list[list[Any]]:
    """The batches of a resume.pt's unfinished epoch. The first release kept no record of their labels' edits."""

    def completed(part: list[Any]) -> list[Any]:
        unedited = rows.take(part[0].numpy())
        return [*part, part[0].new_tensor(unedited.y), part[0].new_tensor(unedited.z.codes)]

    return [completed(part) if len(part) == 3 else part for part in checkpoint["progress"]["seen"]]


def _requires(results: dict[str, Any]) -> list[str]:
    """The first runs said it only in a board's words."""
    if "requires" in results or "attribute labels" not in results.get("needs", ()):
        return results.get("requires", [])
    return ["val_attribute" if results.get("fits_on_validation") else "train_attribute"]


def _options_of_the_algorithm(results: dict[str, Any]) -> dict[str, Any]:
    """Of a user's algorithm, only the numeric defaults were noted."""
    config = results["config"]
    noted = {k: v for k, v in results.pop("algorithm_defaults", {}).items() if k not in config["algorithm_kwargs"]}
    config["defaulted"] += [f"algorithm_kwargs.{name}" for name in noted]
    return noted | config["algorithm_kwargs"]
