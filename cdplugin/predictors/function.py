"""A user's own code as a predictor."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError
from cdplugin.core.user_code import import_from_file_or_module
from cdplugin.data.spellings import class_name
from cdplugin.predictors.base import ROUNDING, Answers, Predictor, are_distributions
from cdplugin.predictors.huggingface import classes_in

_INPUTS_A_CALL = 64
_PIPELINES = ("text-classification", "sentiment-analysis", "image-classification")
_RULE = (
    "For each it must return a label, a probability, a row of probabilities, a dict "
    "with label and score, a list of such dicts, or a dict from each class to its probability."
)


class Function(Predictor):
    """A function, an object with `predict`, or the module:name of either. Its answers take any usual form."""

    argument = "a list of inputs"
    is_a_base = False  # of a repair. Its numbers are then probabilities, even where a few happen to be whole

    def __init__(self, given: Any) -> None:
        if isinstance(given, str | Path):
            self.name, given = str(given), import_from_file_or_module(str(given))
        else:
            self.name = getattr(given, "__name__", type(given).__name__)
        if not callable(given) and not hasattr(given, "predict"):
            raise self._refusal("it is no function and has no method predict")
        self.owner = owner = getattr(given, "__self__", given)  # of a method, such as predict_proba
        if getattr(owner, "task", None) in _PIPELINES:
            classes_in(owner.model.config.to_dict(), self.name)  # which refuses an untrained one
        classes = owner.classes if isinstance(owner, Predictor) else getattr(owner, "classes_", None)
        self.classes = None if classes is None else list(map(_plain, classes))
        self._predict = given if callable(given) else given.predict
        # The two need not agree, where a model has a threshold of its own.
        self._predict_proba = getattr(given, "predict_proba", None) if self.classes and not callable(given) else None

    @staticmethod
    def takes(given: object) -> bool:
        return not isinstance(given, str | Path) or (":" in str(given) and not Path(given).is_dir())

    def ask(self, inputs: Iterator[Any]) -> Answers:
        outputs, rows = [], []
        while chunk := list(islice(inputs, _INPUTS_A_CALL)):
            outputs += self._outputs(self._predict, chunk)
            rows += self._outputs(self._predict_proba, chunk) if self._predict_proba else []
        return Answers(self._labels(outputs), self._of_rows(rows)) if rows else self._read(outputs)

    def _argument(self, inputs: list[Any]) -> Any:
        return inputs

    def _outputs(self, function: Callable[[list[Any]], Any], inputs: list[Any]) -> list[Any]:
        try:
            outputs = list(map(_plain, function(self._argument(inputs))))
        except UserError:
            raise
        except Exception as error:  # the user's own code
            frames = traceback.extract_tb(error.__traceback__)[1:]  # the first is the call above
            where = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
            raise self._refusal(f"it failed ({type(error).__name__}: {str(error)[:300]}){where}") from None
        if len(outputs) != len(inputs):
            raise self._refusal(f"it gave {len(outputs)} answers for {len(inputs)} inputs")
        return outputs

    def _read(self, outputs: list[Any]) -> Answers:
        forms = set(map(_form_of, outputs))
        if forms == {"number"} and (self.is_a_base or not all(float(output).is_integer() for output in outputs)):
            return Answers(scores=pd.Series(self._probabilities(outputs), name=""))
        if forms <= {"name", "number"}:
            return Answers(self._labels(outputs))
        if len(forms) > 1:
            raise self._refusal(f"its answers are of several forms ({', '.join(sorted(forms))})")
        if forms == {"row"}:
            return Answers(scores=self._of_rows(outputs))
        if forms == {"best class"} and not all("score" in output for output in outputs):
            return Answers(self._labels([output["label"] for output in outputs]))
        return self._of_dicts(pd.DataFrame(map(self._by_class, outputs)))

    def _labels(self, outputs: list[Any]) -> pd.Categorical:
        names = [class_name(_plain(output)) for output in outputs]
        if "" in names:
            raise self._refusal(f"{names.count('')} of its answers are empty")
        return pd.Categorical(names)

    def _probabilities(self, scores: Any) -> np.ndarray:
        """NaN may stand in a matrix, for a class that a row does not name."""
        try:
            numbers = np.array(scores, float)
        except (TypeError, ValueError):
            raise self._refusal("its scores are not numbers, or not equally many for each input") from None
        if (numbers < 0).any() or (numbers > 1).any() or np.isnan(numbers.reshape(len(numbers), -1)).all(axis=1).any():
            raise self._refusal("its scores are not probabilities from 0 to 1")
        return numbers

    def _of_rows(self, rows: list[Any]) -> pd.DataFrame:
        matrix = self._probabilities(rows)
        if not are_distributions(matrix):
            raise self._refusal("its scores are not probabilities that add up to 1 over the classes")
        names = self.class_names or list(map(str, range(matrix.shape[1])))
        if len(names) != matrix.shape[1]:
            raise self._refusal(f"it gave {matrix.shape[1]} scores for {len(names)} classes")
        return pd.DataFrame(matrix, columns=names)

    def _by_class(self, output: Any) -> dict[str, Any]:
        if isinstance(output, Mapping) and "label" not in output:
            return {class_name(_plain(label)): score for label, score in output.items()}
        entries = [output] if isinstance(output, Mapping) else output
        if not all(isinstance(entry, Mapping) and {"label", "score"} <= entry.keys() for entry in entries):
            raise self._refusal("a dict in its list lacks the key label or score")
        return {class_name(_plain(entry["label"])): entry["score"] for entry in entries}

    def _of_dicts(self, given: pd.DataFrame) -> Answers:
        """A model may name only its best classes. Of two, one tells the other; of more, the rest stay unknown."""
        scores = pd.DataFrame(self._probabilities(given), columns=given.columns)
        best, unnamed = scores.max(axis=1), 1 - scores.sum(axis=1)
        # A model that names the same classes every time has no others to hide a larger share in.
        hides_a_winner = scores.notna().all(axis=None) and (unnamed > best + 1e-6).any()
        if hides_a_winner or (unnamed < -ROUNDING).any() or (best * scores.shape[1] < 0.1).any():
            raise self._refusal(
                "its scores are not one choice among classes, so it may give several labels at once, or a number. "
                "Wrap it in a function that returns the one probability that matters to you"
            )
        labels = self._labels(scores.idxmax(axis=1).tolist())
        if scores.shape[1] == 2 and (best >= 0.5).all():
            first, second = scores.columns
            scores = scores.fillna({first: 1 - scores[second], second: 1 - scores[first]})
        return Answers(labels, None if scores.isna().any(axis=None) else scores)

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"{self.name} cannot be scored: {cause}. It is given {self.argument}. {_RULE}")


def _plain(value: Any) -> Any:
    """Python's own, for a value of NumPy, pandas or torch."""
    return value.tolist() if hasattr(value, "tolist") else value


def _form_of(output: Any) -> str:
    if isinstance(output, Mapping):
        return "best class" if "label" in output else "dict of classes"
    if isinstance(output, list | tuple):
        return "list of classes" if output and isinstance(output[0], Mapping) else "row"
    return "number" if isinstance(output, Real) and not isinstance(output, bool) else "name"
