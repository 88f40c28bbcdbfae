"""A run's model as one ordinary network, with trial inputs that an export of it must answer alike."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from cdplugin.core.errors import UserError
from cdplugin.data.kinds import FEATURES, IMAGE, TEXT_PAIR
from cdplugin.models.base import Classifier
from cdplugin.models.embeddings import encoder_of, pooled_network
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.models.huggingface_text import TextClassifier, Tokenize
from cdplugin.models.pooled import PooledClassifier
from cdplugin.predictors.run import Run

_TRIAL_TEXTS = ["The lid was very poor.", "Great!", "It was quick and sturdy, then it was broken. " * 60 + "Café"]


@dataclass
class Plain:
    """`classifier` has the preprocessing of the run's own inputs, even if the run was frozen."""

    run: Run
    classifier: Classifier
    network: Any  # for a Hugging Face text model, one that takes a tokenizer's tensors
    trials: list[Any]
    expected: np.ndarray  # the run's logits for those, divided by its temperature

    def check(self, logits: np.ndarray) -> None:
        gap = np.abs(logits - self.expected).max()
        if not gap <= 1e-3 * max(1, np.abs(self.expected).max()):
            raise UserError(
                f"The export of {self.run.spec.name} gives other logits than the run (by {gap:.2g}), so it was not "
                "kept. Try the other format, or use cdplugin predict."
            )

    def tokenizer(self) -> Any:
        """A copy that cuts texts where the run did, and gives just the tensors that the run's network was given."""
        preprocess = self.classifier.preprocess
        assert isinstance(preprocess, Tokenize)
        names = ["input_ids", "attention_mask", "token_type_ids"][: 3 if preprocess.has_segments else 2]
        tokenizer = copy.deepcopy(preprocess.tokenizer)
        is_xlnet = self.classifier.network.config.model_type == "xlnet"
        settings = {
            "model_max_length": preprocess.max_length,
            "model_input_names": names,
            "padding_side": "left" if is_xlnet else "right",
        }
        for name, value in settings.items():
            setattr(tokenizer, name, value)
        tokenizer.init_kwargs.update(settings)  # which is what gets saved
        return tokenizer

    def text_steps(self) -> dict[str, str]:
        """What is done to a text before its tokenizer sees it."""
        preprocess = self.classifier.preprocess
        assert isinstance(preprocess, Tokenize)
        return {"prompt": preprocess.prompt, "hidden_markers": getattr(preprocess._markers, "pattern", "")}

    def tokenized(self, tokenizer: Any, n_trials: int | None = None) -> dict[str, Tensor]:
        prompt = self.text_steps()["prompt"]
        texts = [prompt + x if isinstance(x, str) else (prompt + x[0], x[1]) for x in self.trials[:n_trials]]
        return dict(tokenizer(texts, padding=True, truncation=True, return_tensors="pt"))


def plain_model(run: Run) -> Plain:
    _refuse_naflex(run)
    trials = _trials(run)
    expected, classifier = run.logits_of(iter(trials)) / run.temperature, run.model
    if not isinstance(classifier.preprocess, FrozenFeatures):
        return Plain(run, classifier, classifier.network, trials, expected)
    head, encoder = _folded_head(run.model), classifier.preprocess.pretrained
    network = encoder.network
    if isinstance(encoder, TextClassifier) and not isinstance(network, PooledClassifier):
        network = _mean_pooled(run, network)
    network.set_submodule("classifier" if isinstance(network, PooledClassifier) else encoder.last_layer_name(), head)
    return Plain(run, encoder, network, trials, expected)


def _refuse_naflex(run: Run) -> None:
    """Tracing fixes its batch size, and its image processor keeps an image's shape, which the run did not."""
    preprocess = run.model.preprocess
    network = (preprocess.pretrained if isinstance(preprocess, FrozenFeatures) else run.model).network
    config = getattr(network.encoder if isinstance(network, PooledClassifier) else network, "config", None)
    if getattr(config, "model_type", "").startswith("siglip2"):
        raise UserError(f"{run.spec.name} is a NaFlex model, which neither format can hold. Use cdplugin predict.")


def _trials(run: Run) -> list[Any]:
    rng = np.random.default_rng(0)
    if run.inputs.kind is FEATURES:
        return list(rng.normal(size=(3, run.spec.n_features or 0)).astype(np.float32))
    if run.inputs.kind is IMAGE:
        patches = (Image.fromarray(rng.integers(256, size=(24, 24, 3), dtype=np.uint8)) for _ in range(3))
        return [patch.resize((300, 260), Image.Resampling.NEAREST) for patch in patches]
    if run.inputs.kind is TEXT_PAIR:
        return list(zip(_TRIAL_TEXTS, _TRIAL_TEXTS[1:] + _TRIAL_TEXTS[:1], strict=True))
    return _TRIAL_TEXTS


def _folded_head(frozen: Classifier) -> nn.Linear:
    """Standardising and the linear head, as one layer."""
    standardise, head = frozen.network.standardise, copy.deepcopy(frozen.network.head)
    weight = head.weight.double() / standardise.scale.double()
    head.load_state_dict({"weight": weight, "bias": head.bias.double() - weight @ standardise.mean.double()})
    return head


def _mean_pooled(run: Run, network: Any) -> Any:
    kind, config = encoder_of(copy.deepcopy(network.config))
    encoder = kind(config)
    encoder.load_state_dict(network.base_model.state_dict(), strict=False)  # a pooler or a decoder is unused
    return pooled_network(run.spec, encoder, None).eval()
