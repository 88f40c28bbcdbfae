"""A model that the user names: one of our runs, a Hugging Face classifier, or a function."""

import json
import logging
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import softmax

from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError, listing
from cdplugin.core.user_code import import_from_file_or_module
from cdplugin.data.kinds import FEATURES, IMAGE, InputKind
from cdplugin.data.records import class_name
from cdplugin.data.stored import MANIFEST, RESULTS, SETTINGS
from cdplugin.models.base import Classifier, ModelSpec
from cdplugin.models.building import build_model
from cdplugin.models.hub import model_folder
from cdplugin.predictors.answers import RULE, Answers, LabelWithRow, Unreadable, answers_in
from cdplugin.predictors.classes import matched, positive_code
from cdplugin.predictors.run import Run, logits_of

_INPUTS_A_CALL = 64
_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")
_PIPELINES = ("text-classification", "sentiment-analysis", "image-classification")
_PICKLE_SUFFIXES = (".joblib", ".pkl", ".pickle")
log = logging.getLogger(__name__)


def run_named(given: Any) -> Run | None:
    if isinstance(given, str | Path) and any(Path(given, file).is_file() for file in (RESULTS, SETTINGS, MANIFEST)):
        return Run(given, None)
    return given if isinstance(given, Run) else None


class UserModel:
    """`classes` are None where only its answers tell them. `flags` make run_expt.py train a model like it."""

    def __init__(self, given: Any, kind: InputKind) -> None:
        self.run = run_named(given)
        self.flags: dict[str, Any] = {}
        self.classes: list[str] | None = None
        self._network: Classifier | None = None
        self._kind = kind
        if self.run is not None:
            self.name = str(self.run.log_dir)
            self._use_run(self.run)
        elif kind is FEATURES:
            raise UserError("For features, the model must be a finished run, which knows how it scaled them.")
        elif not isinstance(given, str | Path):
            self.name = getattr(given, "__name__", type(given).__name__)
            self._use_function(given)
        else:
            self.name = str(given)
            if ":" in self.name and not Path(given).is_dir():
                self._use_function(import_from_file_or_module(self.name))
            elif self.name.endswith(".py"):
                raise UserError(f"Name the function too, as in {self.name}:predict.")
            elif Path(given, "model.onnx").is_file():
                raise UserError(
                    f"{self.name} is an ONNX export. Name the run that it came from, which predicts the same."
                )
            elif Path(given).suffix in _PICKLE_SUFFIXES or Path(given).is_file():
                raise UserError(
                    f"{self.name} is not loaded, since a saved model could run code. Load it in a file of your own, "
                    "as in model = joblib.load(...) in mine.py, and give --model mine.py:model."
                )
            else:
                self._use_checkpoint()

    def outputs(self, inputs: Iterable[Any]) -> list[Any]:
        """As the model gives them. `answers` reads them."""
        stream, outputs = iter(inputs), []
        if self.run is not None:
            return list(self.run.probabilities_of(stream))
        if self._network is not None:
            assert self.classes is not None
            return list(softmax(logits_of(self._network, self._kind, stream, len(self.classes)), axis=1))
        while chunk := list(islice(stream, _INPUTS_A_CALL)):
            outputs += self._outputs_of_function(chunk)
        return outputs

    def answers(self, outputs: Sequence[Any], binary: Callable[[], Sequence[str]] = lambda: ("0", "1")) -> Answers:
        """A lone probability is that of the second name that `binary` gives."""
        try:
            return answers_in(outputs, self.classes, binary)
        except Unreadable as error:
            raise UserError(f"{self.name} cannot be scored: {error}. {RULE if self._network is None else ''}") from None

    def predict(self, inputs: Iterable[Any], classes: Sequence[str]) -> np.ndarray:
        """Positions in `classes`, which are matched to the model's by name."""

        def binary() -> Sequence[str]:
            names = self.classes or classes
            return names if len(names) == 2 and (self.classes or positive_code(names, None)) else ("0", "1")

        own = self.answers(self.outputs(inputs), binary).labels
        names, code = matched(sorted(set(own)), classes, self.name), {name: i for i, name in enumerate(classes)}
        if foreign := [name for name, label in names.items() if label not in code]:
            raise self.mismatch(foreign, classes)
        return np.array([code[names[name]] for name in own])

    def mismatch(self, own: Sequence[str], labels: Sequence[str]) -> UserError:
        example = ",".join(f"{label}:NAME" for label in labels[:5]) + (",..." if len(labels) > 5 else "")
        return UserError(
            f"{self.name} predicts {listing(own, 5)}, but the labels are {listing(labels, 5)}. Give the labels the "
            f"model's names, as in --label_map {example}."
        )

    def warn_if_trained_on(self, data: Any) -> None:
        if self.run and self.run.was_trained_on(data):
            log.warning(
                "%s was trained on this file, so it errs too rarely here. Use other rows if you can.", self.name
            )

    def _use_run(self, run: Run) -> None:
        if run.inputs.kind is not self._kind:
            raise UserError(f"{self.name} reads {run.inputs.kind.name}, but the file's inputs are {self._kind.name}.")
        self._network, self.classes = run.model, run.class_names
        kept = ("model_kwargs", "freeze_featurizer", "max_token_length", "target_resolution")
        stored = run.config.as_stored() | {"model_kwargs": run.config.given_options("model_kwargs")}
        self.flags = {name: value for name, value in stored.items() if name in ("model", *kept) and value}

    def _use_checkpoint(self) -> None:
        folder = model_folder(self.name)
        config = json.loads((folder / "config.json").read_bytes())
        self.classes = self._classes_in(config)
        transform = self._kind.defaults["transform"]
        spec = ModelSpec(self.name, len(self.classes), self._kind.name, transform=transform, classes=self.classes)
        # Whatever the configuration claims, a weight that the files lack comes out otherwise under another seed.
        sums = _sums_of_weights(_built(spec, seed=0))
        self._network = _built(spec, seed=1)
        if _sums_of_weights(self._network) != sums:
            raise self._untrained()
        self._network.to(best_device()).eval()
        if self._kind is IMAGE:
            from cdplugin.models.huggingface_images import use_own_processor

            use_own_processor(self._network, folder)
        self.flags = {"model": self.name}

    def _classes_in(self, config: Mapping[str, Any]) -> list[str]:
        """From a Hugging Face configuration, which must be that of a trained choice among classes."""
        if (kinds := config.get("architectures")) and not any(kind.endswith(_CLASSIFIERS) for kind in kinds):
            raise self._untrained()
        names = config.get("id2label") or {"0": "0", "1": "1"}  # transformers leaves its default out
        if len(names) < 2 or config.get("problem_type") in ("regression", "multi_label_classification"):
            raise UserError(
                f"{self.name} gives scores of its own for each output, and does not choose among classes. Wrap it in "
                "a function that returns the probability that matters to you, and name that as module:function."
            )
        return [class_name(names[key]) for key in sorted(names, key=int)]

    def _untrained(self) -> UserError:
        return UserError(
            f"{self.name} has no trained classifier on top. Name a run, or a fine-tuned model as save_pretrained "
            "wrote it."
        )

    def _use_function(self, given: Any) -> None:
        if not callable(given) and not hasattr(given, "predict"):
            raise UserError(f"{self.name} is no function and has no method predict. {RULE}")
        self._function = given
        owner = getattr(given, "__self__", given)  # of a method, such as predict_proba
        if getattr(owner, "task", None) in _PIPELINES:
            self._classes_in(owner.model.config.to_dict())
        classes = owner.class_names if isinstance(owner, Run) else getattr(owner, "classes_", None)
        self.classes = None if classes is None else list(map(class_name, classes))

    def _outputs_of_function(self, inputs: list[Any]) -> list[Any]:
        function = self._function
        try:
            outputs = list(function(inputs) if callable(function) else function.predict(inputs))
            if not callable(function) and hasattr(function, "predict_proba") and self.classes:
                outputs = list(map(LabelWithRow, outputs, function.predict_proba(inputs)))
        except UserError:
            raise
        except Exception as error:  # the user's own code
            frames = traceback.extract_tb(error.__traceback__)[1:]  # the first is the call above
            where = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
            raise UserError(f"{self.name} failed ({type(error).__name__}: {error}){where}. {RULE}") from None
        if len(outputs) != len(inputs):
            raise UserError(f"{self.name} gave {len(outputs)} answers for {len(inputs)} inputs. {RULE}")
        return [output.tolist() if isinstance(output, torch.Tensor) else output for output in outputs]


def _built(spec: ModelSpec, seed: int) -> Classifier:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build_model(spec, {})


def _sums_of_weights(network: Classifier) -> list[float]:
    return [float(weight.detach().nan_to_num().sum()) for weight in network.parameters()]
