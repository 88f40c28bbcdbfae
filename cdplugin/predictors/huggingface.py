"""A fine-tuned Hugging Face classifier as a predictor."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError
from cdplugin.data.kinds import InputKind
from cdplugin.models.building import encoder_identity, published_classifier
from cdplugin.models.hub import model_folder
from cdplugin.models.spec import ModelSpec
from cdplugin.predictors.base import Predictor

_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")
_UNTRAINED = "has no trained classifier on top. Name a run, or a fine-tuned model as save_pretrained wrote it."


class HuggingFaceClassifier(Predictor):
    """A fine-tuned model, by name or folder. It is scored as it is, with its own head and preprocessing."""

    def __init__(self, given: str | Path) -> None:
        self.name, self.flags = str(given), {"model": str(given)}
        if self.name.endswith(".py"):
            raise UserError(f"Name the function too, as in {given}:predict.")
        if Path(given).suffix == ".onnx":
            raise UserError(f"Name the folder of {given}, which says how the model is fed.")
        if Path(given).is_file() or Path(given).suffix in (".joblib", ".pkl", ".pickle"):
            raise UserError(
                f"{given} is not loaded, since a saved model could run code. Load it in a file of your own, "
                "as in model = joblib.load(...) in mine.py, and give --model mine.py:model."
            )
        if "/" in self.name and Path(given).parent.is_dir() and not Path(given).exists():  # a mistyped folder
            raise UserError(f"{given} holds no finished run: there is no such folder.")
        try:
            folder = model_folder(self.name)
        except UserError as error:
            raise UserError(f"{given} holds no finished run. {error}") from None
        self.classes = classes_in(json.loads((folder / "config.json").read_bytes()), self.name)

    @staticmethod
    def takes(given: object) -> bool:
        return isinstance(given, str | Path)

    def expect(self, kind: InputKind) -> None:
        super().expect(kind)
        names = self.class_names
        spec = ModelSpec(self.name, len(names), kind.name, transform=str(kind.defaults["transform"]), classes=names)
        if (model := published_classifier(spec)) is None:
            raise UserError(f"{self.name} {_UNTRAINED}")
        self._model = model.to(best_device()).eval()

    def identity(self) -> str | None:
        return encoder_identity(self.name, {})

    def predict_proba(self, inputs: Iterable[Any]) -> np.ndarray:
        return softmax(self._model.logits_of(inputs).reshape(-1, len(self.class_names)), axis=1)


def classes_in(config: Mapping[str, Any], name: str) -> list[str]:
    """The configuration must be that of a trained choice among classes."""
    if (kinds := config.get("architectures")) and not any(kind.endswith(_CLASSIFIERS) for kind in kinds):
        raise UserError(f"{name} {_UNTRAINED}")
    names = config.get("id2label") or {"0": "0", "1": "1"}  # transformers leaves its default out
    if len(names) < 2 or config.get("problem_type") in ("regression", "multi_label_classification"):
        raise UserError(
            f"{name} gives scores of its own for each output, and does not choose among classes. Wrap it in a "
            "function that returns the probability that matters to you, and name that as module:function."
        )
    return [names[key] for key in sorted(names, key=int)]
