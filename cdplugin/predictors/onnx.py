"""The folder that `cdplugin export --to onnx` wrote, as a predictor."""

from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from cdplugin.core.errors import UserError, first_line
from cdplugin.core.patches import import_onnxruntime
from cdplugin.data.examples import Inputs
from cdplugin.data.features import FeatureEncoding
from cdplugin.data.kinds import KINDS
from cdplugin.data.stored import read_versioned_json
from cdplugin.data.text_files import file_digest
from cdplugin.exports.to_onnx import BASE_SCORES, GRAPH, STEPS, TOKENIZER
from cdplugin.models.huggingface_text import without_markers
from cdplugin.models.pixels import pipeline_of
from cdplugin.models.small import HashedWords
from cdplugin.predictors.base import Predictor
from cdplugin.runs.upgrade import upgraded_export

_Feed = Callable[[list[Any]], dict[str, np.ndarray]]
_INPUTS_AT_ONCE = 32
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class OnnxExport(Predictor):
    """It is fed as its own preprocessing.json says, so an audit tests what is shipped."""

    def __init__(self, given: str | Path) -> None:
        self.name, self._folder = str(given), Path(given)
        if not (self._folder / STEPS).is_file():
            raise UserError(
                f"{given} has no {STEPS} to say how its model is fed. Name a folder that cdplugin export wrote, or "
                "wrap the model in a function, and name that as module:function."
            )
        steps, runtime = upgraded_export(read_versioned_json(self._folder / STEPS)), import_onnxruntime()
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # its errors become our message
        try:
            self._session = runtime.InferenceSession(self._folder / GRAPH, options, ["CPUExecutionProvider"])
            self.classes, self._feed = list(steps["classes"]), self._feed_of(steps)
            encoding = FeatureEncoding(steps["columns"]) if "columns" in steps else None
            self.inputs = Inputs(KINDS[steps["kind"]], encoding.names if encoding else [], encoding)
        except Exception as error:  # the runtime and the tokenizer each have errors of their own
            raise UserError(f"The export in {given} cannot be opened ({first_line(error)}). Export it again.") from None
        if BASE_SCORES in [one.name for one in self._session.get_inputs()]:
            raise UserError(f"{given} is the export of a repair, and needs its base's scores. Name the run instead.")

    @staticmethod
    def takes(given: object) -> bool:
        return isinstance(given, str | Path) and Path(given, GRAPH).is_file()

    def identity(self) -> str:
        return "".join(file_digest(self._folder / name)[:8] for name in (GRAPH, STEPS))

    def predict_proba(self, inputs: Iterable[Any]) -> np.ndarray:
        stream, parts = iter(inputs), [np.empty((0, len(self.class_names)))]
        while batch := list(islice(stream, _INPUTS_AT_ONCE)):
            try:
                feed = self._feed(batch)
                parts.append(self._session.run(["logits"], feed)[0].reshape(len(batch), len(self.class_names)))
            except Exception as error:
                raise UserError(f"The export in {self.name} failed ({first_line(error)}). Export it again.") from None
        return softmax(np.concatenate(parts), axis=1)

    def _feed_of(self, steps: dict[str, Any]) -> _Feed:
        if "columns" in steps:
            return lambda batch: {"features": np.array(batch, np.float32)}
        if "steps" in steps:
            sizes = [(step["name"], (step["height"], step["width"])) for step in steps["steps"]]
            pixels = pipeline_of(sizes, steps["mean"], steps["std"])
            return lambda batch: {"pixel_values": np.stack([pixels(x).numpy() for x in batch])}
        if "word_pattern" in steps:
            self.flags = {"model": "bag_of_words", **({"model_kwargs": {"cased": True}} if steps["cased"] else {})}
            words = HashedWords(steps["max_length"], steps["n_buckets"], steps["word_pattern"], steps["cased"])
            return lambda batch: {"input_ids": words.collate(words.once(batch)).ids.numpy()}
        from tokenizers import Tokenizer

        tokenizer, prompt = Tokenizer.from_file(str(self._folder / TOKENIZER)), steps["prompt"]
        markers = steps["hidden_markers"]

        def prepared(x: Any) -> Any:
            first, *second = (without_markers(text, markers) for text in ([x] if isinstance(x, str) else x))
            return (prompt + first, *second) if second else prompt + first

        def feed(batch: list[Any]) -> dict[str, np.ndarray]:
            encoded = tokenizer.encode_batch(list(map(prepared, batch)))
            return {name: np.array([getattr(one, _FIELDS[name]) for one in encoded]) for name in steps["inputs"]}

        return feed
