"""A run's model as one ordinary network, with trial inputs that an export of it must answer alike."""

import copy
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from cdplugin.core.errors import UserError
from cdplugin.models.classifier import Classifier
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.models.huggingface import ImageClassifier, encoder_class
from cdplugin.models.huggingface_text import TextClassifier, Tokenize
from cdplugin.models.pooled import PooledClassifier
from cdplugin.models.spec import ModelSpec
from cdplugin.runs.record import RunRecord

# For the code in a model card.
OPENING_IMAGES = """def opened(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
"""
_TRIAL_TEXTS = ["The lid was very poor.", "Great!", "It was quick and sturdy, then it was broken. " * 60 + "Café"]


class PlainModel:
    """A frozen run's head is put on its encoder.

    `classifier` preprocesses the run's own inputs. Of a Hugging Face text model, `network` takes a tokenizer's tensors.
    """

    def __init__(self, model: Classifier, record: RunRecord) -> None:
        assert record.model is not None
        self.record, self.spec = record, record.model
        self.classifier = model.preprocess.pretrained if isinstance(model.preprocess, FrozenFeatures) else model
        # Tracing fixes its batch size, and its image processor keeps an image's shape, which the run did not.
        if isinstance(self.classifier, ImageClassifier) and self.classifier.is_naflex:
            raise UserError(f"{self.spec.name} is a NaFlex model, which neither format can hold. Use cdplugin predict.")
        self.trials = _trials(self.spec)
        self._expected = model.logits_of(self.trials) / record.temperature
        self.network: Any = _with_head(self.classifier, model) if self.spec.is_frozen else model.network

    def check(self, logits: np.ndarray) -> None:
        """They must be the run's for the trials, divided by its temperature."""
        gap = np.abs(logits - self._expected).max()
        if not gap <= 1e-3 * max(1, np.abs(self._expected).max()):
            raise UserError(
                f"The export of {self.spec.name} gives other logits than the run (by {gap:.2g}), so it was not kept. "
                "Try the other format, or use cdplugin predict."
            )

    def tokenizer(self, steps: Tokenize) -> Any:
        """A copy that cuts texts where the run did, and gives just the tensors that the run's network was given."""
        tokenizer = copy.deepcopy(steps.tokenizer)
        settings = {
            "model_max_length": steps.max_length,
            "model_input_names": ["input_ids", "attention_mask", "token_type_ids"][: 3 if steps.has_segments else 2],
            "padding_side": "left" if self.classifier.network.config.model_type == "xlnet" else "right",
        }
        for name, value in settings.items():
            setattr(tokenizer, name, value)
        tokenizer.init_kwargs.update(settings)  # which is what gets saved
        return tokenizer


def _trials(spec: ModelSpec) -> list[Any]:
    rng = np.random.default_rng(0)
    if spec.modality == "features":
        return list(rng.normal(size=(3, spec.n_features or 0)).astype(np.float32))
    if spec.modality == "image":
        patches = (Image.fromarray(rng.integers(256, size=(24, 24, 3), dtype=np.uint8)) for _ in range(3))
        return [patch.resize((300, 260), Image.Resampling.NEAREST) for patch in patches]
    if spec.modality == "text_pair":
        return list(zip(_TRIAL_TEXTS, _TRIAL_TEXTS[1:] + _TRIAL_TEXTS[:1], strict=True))
    return _TRIAL_TEXTS


def _with_head(encoder: Classifier, frozen: Classifier) -> nn.Module:
    """The encoder's network, ending in one layer that does the standardising and the head's work."""
    standardise, head, network = frozen.network.standardise, frozen.network.head, encoder.network
    weight = head.weight.double() / standardise.scale.double()
    head.load_state_dict({"weight": weight, "bias": head.bias.double() - weight @ standardise.mean.double()})
    if isinstance(encoder, TextClassifier) and not isinstance(network, PooledClassifier):  # read by its mean state
        kind, config = encoder_class(copy.deepcopy(network.config))
        body = kind(config)
        body.load_state_dict(network.base_model.state_dict(), strict=False)  # a pooler or a decoder is unused
        network = PooledClassifier.around(body, head.out_features).eval()
    network.set_submodule("classifier" if isinstance(network, PooledClassifier) else encoder.last_layer_name(), head)
    return network
