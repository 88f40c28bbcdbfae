"""A model that the user names: one of our runs, a Hugging Face classifier, or a function."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cdplugin.api.inference import Run, logits_of
from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError, listing
from cdplugin.core.user_code import import_from_file_or_module
from cdplugin.files.records import cell_text, value_key
from cdplugin.files.stored import MANIFEST, RESULTS, SETTINGS
from cdplugin.inputs.base import InputKind
from cdplugin.inputs.features import FEATURES
from cdplugin.models.base import ModelSpec
from cdplugin.models.building import build_model
from cdplugin.models.hub import model_folder

_INPUTS_A_CALL = 64
log = logging.getLogger(__name__)


class UserModel:
    """Names a class for each input. `flags` make run_expt.py train a model like it, where that is possible."""

    def __init__(self, given: Any, kind: InputKind) -> None:
        self.run: Run | None = None
        self.flags: dict[str, Any] = {}
        self._function, self._kind = given, kind
        if isinstance(given, Run):
            self.name = str(given.log_dir)
            self._use_run(given)
        elif not isinstance(given, str | Path):
            self.name = getattr(given, "__name__", type(given).__name__)
        else:
            self.name = str(given)
            if any(Path(given, file).is_file() for file in (RESULTS, SETTINGS, MANIFEST)):
                self._use_run(Run(given, None))
            elif kind is FEATURES:
                raise UserError(f"For features, the model must be the folder of a finished run, and {given} is none.")
            elif ":" in self.name and not Path(given).is_dir():
                self._function = import_from_file_or_module(self.name)
            else:
                self._use_checkpoint()
        if self.run is None and kind is FEATURES:
            raise UserError("For features, the model must be a finished run, which knows how it scaled them.")

    def predict(self, inputs: Iterable[Any], classes: Sequence[str]) -> np.ndarray:
        """Positions in `classes`, which are matched to the model's by name."""
        names = list(self._names(iter(inputs)))
        code = {value_key(name): i for i, name in enumerate(classes)}
        if foreign := sorted({name for name in names if value_key(name) not in code}):
            example = ",".join(f"{ours}:NAME" for ours in classes[:2])
            raise UserError(
                f"{self.name} predicts {listing(foreign, 5)}, but the labels are {listing(classes, 5)}. Give the "
                f"labels the model's names, as in --label_map {example}."
            )
        return np.array([code[value_key(name)] for name in names])

    def _use_run(self, run: Run) -> None:
        if run.inputs.kind is not self._kind:
            raise UserError(f"{self.name} reads {run.inputs.kind.name}, but the file's inputs are {self._kind.name}.")
        self.run, self._model, self._classes = run, run.model, run.classes
        kept = ("model_kwargs", "freeze_featurizer", "max_token_length", "target_resolution")
        self.flags = {
            name: value for name, value in run.config.as_stored().items() if name in ("model", *kept) and value
        }

    def _use_checkpoint(self) -> None:
        config = json.loads((model_folder(self.name) / "config.json").read_bytes())
        if not any(
            name.endswith(("ForSequenceClassification", "ForImageClassification"))
            for name in config.get("architectures") or ()
        ):
            raise UserError(f"{self.name} has no trained classifier on top. Name a fine-tuned model, or a run.")
        names = config.get("id2label") or {"0": "0", "1": "1"}  # transformers leaves its default out
        self._classes = [re.sub(r"^LABEL_(?=\d+$)", "", str(names[key])) for key in sorted(names, key=int)]
        transform = self._kind.defaults["transform"]
        spec = ModelSpec(self.name, len(names), self._kind.name, transform=transform, classes=self._classes)
        with torch.random.fork_rng(devices=[]):
            self._model = build_model(spec, {}).to(best_device()).eval()
        self._function, self.flags = None, {"model": self.name}

    def _names(self, inputs: Iterator[Any]) -> Iterator[str]:
        if self.run is not None or self._function is None:
            logits = logits_of(self._model, self._kind, inputs, len(self._classes))
            yield from (self._classes[k] for k in logits.argmax(axis=1))
            return
        while chunk := list(islice(inputs, _INPUTS_A_CALL)):
            yield from self._answers_to(chunk)

    def _answers_to(self, inputs: list[Any]) -> list[str]:
        rule = "It is given a list of inputs, and must return a label, or a dict with the key label, for each."
        try:
            function = self._function if callable(self._function) else self._function.predict
            answers = list(function(inputs))
        except UserError:
            raise
        except Exception as error:  # the user's own code
            raise UserError(f"{self.name} failed ({type(error).__name__}: {error}). {rule}") from None
        if len(answers) != len(inputs):
            raise UserError(f"{self.name} gave {len(answers)} answers for {len(inputs)} inputs. {rule}")
        if any(isinstance(answer, list | tuple) or getattr(answer, "ndim", 0) for answer in answers):
            raise UserError(f"{self.name} gave several values for one input, such as probabilities. {rule}")
        return [cell_text(answer.get("label") if isinstance(answer, Mapping) else answer) for answer in answers]
