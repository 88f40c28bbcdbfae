"""Hugging Face encoders, for text and for images."""

from pathlib import Path
from typing import Any

from torch import Tensor

from cdplugin.errors import UserError, unknown
from cdplugin.models.base import Classifier, ModelSpec
from cdplugin.models.packed import can_pack, packed_logits
from cdplugin.models.tokens import PAD, TextPreprocess, Tokens

_LONGEST = 512


class _Tokenize(TextPreprocess):
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        super().__init__(max_length)
        self.tokenizer = tokenizer

    def encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length)["input_ids"]
        return [ids or [self.tokenizer.pad_token_id] for ids in encoded]


class TextClassifier(Classifier):
    def __init__(self, network: Any, preprocess: TextPreprocess, packed: bool) -> None:
        super().__init__(network, preprocess)
        self.packed = packed and can_pack(network)

    def forward(self, batch: Tokens | Tensor) -> Tensor:
        tokens = Tokens.of(batch)
        return packed_logits(self.network, tokens) if self.packed else self.network(**self._padded(tokens)).logits

    def pretrained_features(self, batch: Tokens) -> Tensor:
        """The mean of the last hidden states, which suits a linear head better than the first position."""
        inputs = self._padded(batch)
        hidden, mask = self.network.base_model(**inputs)[0], inputs["attention_mask"][..., None]
        return (hidden * mask).sum(dim=1) / mask.sum(dim=1)

    def _padded(self, tokens: Tokens) -> dict[str, Tensor]:
        is_token = tokens.ids != PAD
        return {
            "input_ids": tokens.ids.where(is_token, self.network.config.pad_token_id),
            "attention_mask": is_token.long(),
        }


class ImageClassifier(Classifier):
    def forward(self, batch: Tensor) -> Tensor:
        return self.network(pixel_values=batch).logits


def load(spec: ModelSpec, folder: Path, pretrained: bool, packed: bool, settings: dict[str, Any]) -> Classifier:
    """`settings` override the model's configuration, such as dropout=0."""
    import transformers

    transformers.logging.set_verbosity_error()  # a fresh head is the plan, not a cause for warning
    transformers.logging.disable_progress_bar()
    is_text = spec.modality == "text"
    auto = transformers.AutoModelForSequenceClassification if is_text else transformers.AutoModelForImageClassification
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for name, value in settings.items():
            if not hasattr(config, name):
                raise unknown(f"{spec.name} option", name, ["pretrained", "packed", *config.to_dict()])
            setattr(config, name, value)
        config.num_labels, config.dtype = spec.n_classes, "float32"
        if pretrained:
            network = auto.from_pretrained(folder, config=config, ignore_mismatched_sizes=True, dtype="float32")
        else:
            network = auto.from_config(config)
        loader = transformers.AutoTokenizer if is_text else transformers.AutoImageProcessor
        processor = loader.from_pretrained(folder, trust_remote_code=False)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0][:200]
        raise UserError(f"The model {spec.name} cannot classify {spec.modality}: {cause}") from None
    if not is_text:
        from cdplugin.models.pixels import ImagePreprocess

        side = getattr(config, "image_size", 224)
        return ImageClassifier(network, ImagePreprocess(spec, (side, side), processor.image_mean, processor.image_std))
    if processor.pad_token is None:
        processor.pad_token = processor.eos_token
    if getattr(network.config, "pad_token_id", None) is None:
        network.config.pad_token_id = processor.pad_token_id
    longest = min(processor.model_max_length, getattr(config, "max_position_embeddings", 10**9))
    if (spec.max_token_length or 0) > longest:
        raise UserError(f"--max_token_length is {spec.max_token_length}, but {spec.name} reads at most {longest}.")
    return TextClassifier(network, _Tokenize(processor, spec.max_token_length or min(longest, _LONGEST)), packed)
