"""The embedding of a sentence-transformers model, read from its configuration files."""

import logging
from pathlib import Path
from typing import Any, NoReturn

from cdplugin.core.errors import UserError
from cdplugin.models.checkpoints import Checkpoint, read_settings, read_tensors
from cdplugin.models.hub import MODULES, has_file
from cdplugin.models.spec import NO_LIMIT, ModelSpec

_MODES = {  # by their keys in older files, in the order in which they are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU")
log = logging.getLogger(__name__)


def is_sentence_model(checkpoint: Checkpoint) -> bool:
    """A cross-encoder may list its modules too, but has none that pools."""
    folder = checkpoint.holder_of(MODULES)
    try:
        is_listed = has_file(folder, MODULES)
    except UserError as error:  # offline, with a copy that another program fetched
        log.info("%s The model is taken for a plain encoder.", error)
        return False
    return is_listed and any(_kind(module) == "Pooling" for module in read_settings(folder / MODULES))


class SentenceModel:
    """What its `encode` does to a text."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = checkpoint.holder_of(MODULES)
        modules = [module for module in read_settings(self._folder / MODULES) if _kind(module) != "Dropout"]
        kinds = list(map(_kind, modules))
        if kinds[:2] != ["Transformer", "Pooling"] or not {*kinds[2:]} <= {"Dense", "LayerNorm", "Normalize"}:
            self._refuse(f"the modules {', '.join(kinds)}")
        self._later = modules[2:]
        self._encoder = self._settings("sentence_bert_config.json")
        self._whole = self._settings("config_sentence_transformers.json")
        self._pooling = self._settings(f"{modules[1]['path']}/config.json", is_needed=True)
        if "message" in self._encoder.get("modality_config", ()) or self._encoder.get("processing_kwargs"):
            self._refuse("a chat template or processing_kwargs")
        self.prompt: str = (self._whole.get("prompts") or {}).get(self._whole.get("default_prompt_name")) or ""
        stated = self._encoder.get("max_seq_length") or self._settings("tokenizer_config.json").get("model_max_length")
        self.longest_text = int(min(stated or NO_LIMIT, NO_LIMIT))

    def around(self, encoder: Any, n_classes: int) -> Any:
        """A classifier on the embedding, from the model's first module."""
        from cdplugin.models.pooled import PooledClassifier

        network = PooledClassifier.around(encoder, n_classes, **self._steps(encoder.config.hidden_size))
        for layer, module in zip(network.layers, self._later, strict=True):
            if layer.kind != "Normalize":
                layer.load_state_dict(read_tensors(self._with_weights(module["path"]), "*model"))
        return network

    def adjust(self, tokenizer: Any, network: Any, spec: ModelSpec) -> None:
        """Gives the tokenizer the model's length and letter case, and tells the network how long the prompt is."""
        from tokenizers import normalizers

        tokenizer.model_max_length = max(tokenizer.model_max_length, spec.max_token_length or spec.longest_text or 0)
        if self._encoder.get("do_lower_case"):
            backend = tokenizer.backend_tokenizer
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        if spec.prompt and not self._pooling.get("include_prompt", True):
            ids = tokenizer(spec.prompt)["input_ids"]
            network.config.n_skipped = len(ids) - (ids[-1] in tokenizer.all_special_ids)

    def _steps(self, n_hidden: int) -> dict[str, Any]:
        modes = self._pooling.get("pooling_mode") or [mode for key, mode in _MODES.items() if self._pooling.get(key)]
        modes = [modes] if isinstance(modes, str) else modes or ["mean"]
        if not set(modes) <= set(_MODES.values()):
            self._refuse(f"the pooling {', '.join(modes)}")
        width, layers = n_hidden * len(modes), []
        for module in self._later:
            layer = {"kind": _kind(module), "n_in": width, "n_out": width}
            if layer["kind"] == "Dense":
                dense = self._settings(f"{module['path']}/config.json", is_needed=True)
                activation = dense.get("activation_function", "Tanh").rpartition(".")[2]
                if activation not in _ACTIVATIONS or dense.get("use_residual"):
                    self._refuse(f"a dense layer with {'a residual' if activation in _ACTIVATIONS else activation}")
                width = dense["out_features"]
                layer |= {"n_out": width, "bias": dense.get("bias", True), "activation": activation}
            layers.append(layer)
        return {"modes": modes, "layers": layers, "width": min(width, self._whole.get("truncate_dim") or width)}

    def _with_weights(self, part: str) -> Path:
        """A module's folder. The hub's copy of it comes without weights."""
        names = f"{part}/model.safetensors", f"{part}/pytorch_model.bin"
        if not any((self._folder / name).is_file() for name in names) and not has_file(self._folder, names[0]):
            has_file(self._folder, names[1])
        return self._folder / part

    def _settings(self, name: str, is_needed: bool = False) -> dict[str, Any]:
        return read_settings(self._folder / name) if is_needed or (self._folder / name).is_file() else {}

    def _refuse(self, what: str) -> NoReturn:
        raise UserError(
            f"The sentence-transformers model in {self._folder} uses {what}, which cannot be followed here. Compute "
            "its embeddings with that library, and train on them as a column of features."
        )


def _kind(module: dict[str, Any]) -> str:
    return module["type"].rpartition(".")[2]
