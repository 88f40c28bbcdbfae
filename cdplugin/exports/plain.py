"""A run's model as one ordinary network, with trial inputs that an export of it must answer alike."""

import copy
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cdplugin.causal.group_model import class_logits, dialled_mix
from cdplugin.core.errors import UserError
from cdplugin.models.classifier import Classifier
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.models.huggingface import ImageClassifier, encoder_class
from cdplugin.models.huggingface_text import TextClassifier, Tokenize
from cdplugin.models.pooled import PooledClassifier
from cdplugin.models.preprocessing import TextPreprocess
from cdplugin.models.spec import ModelSpec
from cdplugin.runs.groups import GroupModel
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

    def __init__(self, model: Classifier, record: RunRecord, groups: GroupModel | None) -> None:
        assert record.model is not None
        self.record, self.spec = record, record.model
        self.classifier = model.preprocess.pretrained if isinstance(model.preprocess, FrozenFeatures) else model
        # Tracing fixes its batch size, and its image processor keeps an image's shape, which the run did not.
        if isinstance(self.classifier, ImageClassifier) and self.classifier.is_naflex:
            raise UserError(f"{self.spec.name} is a NaFlex model, which neither format can hold. Use cdplugin predict.")
        self.trials = _trials(self.spec)
        # With a dial, the network gives a logit for each group. A repair's base adds its scores' logs @ `on_base`.
        self.offsets: Tensor | None = None
        self.on_base: Tensor | None = None
        self.on_tokens: Tensor | None = None  # what each id adds, where the attribute is read from a text's tokens
        self.trial_scores = np.random.default_rng(0).dirichlet(np.ones(len(record.classes)), 3).astype(np.float32)
        logits = self._dialled(model, groups) if groups else model.logits_of(self.trials)
        self._expected = logits / record.temperature
        self.network: Any = _with_head(self.classifier, model) if self.spec.is_frozen else model.network

    def _dialled(self, model: Classifier, groups: GroupModel) -> np.ndarray:
        """The run's logits for the trials. Both heads and their calibration then become the model's last layer."""
        record, parts, (n_classes, n_contexts) = self.record, list(model.read(self.trials)), groups.train_mix.shape
        assert record.dial is not None
        if not parts[0][1].shape[1]:
            raise UserError(
                f"{self.spec.name} does not end in one linear layer, to hold the dial. Use cdplugin predict."
            )
        readings, mix = groups.read(parts), dialled_mix(groups.train_mix, record.dial["t"])
        on_logits, on_contexts = np.split(groups.calibration.weight.reshape(-1, mix.size), [n_classes])
        probe, weight = groups.probe, groups.probe.weight[:, :n_contexts].astype(float)
        of_the_probe = ((probe.bias - probe.centre @ weight) @ on_contexts).reshape(mix.shape)
        self.offsets = torch.from_numpy(groups.calibration.bias + of_the_probe + np.log(mix)).float()
        if record.repair:
            readings[:, :n_classes] = np.log(self.trial_scores.clip(record.repair["floor"]))
            self.on_base, on_logits = torch.from_numpy(on_logits).float(), 0 * on_logits
        on_features = torch.from_numpy(weight @ on_contexts)
        self.on_tokens = on_features.float() if isinstance(model.preprocess, TextPreprocess) else None
        model.widen(torch.from_numpy(on_logits), on_features.T if self.on_tokens is None else 0.0)
        return class_logits(groups.flat_logits(readings), mix)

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
