"""A classifier of groups, read as one of classes. It needs only transformers, so it can be saved with its weights."""

from importlib import import_module
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput

from .pooled import PooledClassifier, given


def summed_over_contexts(logits: Tensor, offsets: Tensor, temperature: float) -> Tensor:
    """`offsets` is classes × contexts, and `logits` has a column for each of them, row by row."""
    groups = (logits + offsets.flatten()).log_softmax(dim=1)
    return groups.reshape(-1, *offsets.shape).logsumexp(dim=2) / temperature


def of_tokens(table: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
    """The sum of each text's rows of `table`, over the root of its length."""
    mask = mask.to(table.dtype)
    weights = mask * mask.sum(dim=1, keepdim=True).rsqrt()
    return (nn.functional.embedding(ids.clamp(min=0), table) * weights[..., None]).sum(dim=1)


class DialledConfig(transformers.PretrainedConfig):
    """What lies between an input and the probability of each class.

    Attributes:
        inner_class, inner_settings: The classifier of groups, as a class of transformers with its configuration. For
            "timm", the settings are the arguments of its create_model.
        offsets: What is added to each group's logit, as classes × contexts. It holds the log of the dial's mix.
        n_tokens: How many token ids add to the groups' logits by themselves, or 0.
        calibration: The temperature by which the classes' logits are divided.
    """

    model_type = "dialled_classifier"

    def __init__(self, **settings: Any) -> None:
        defaults = {"inner_class": "", "inner_settings": {}, "offsets": [], "n_tokens": 0, "calibration": 1.0}
        for name, default in defaults.items():
            setattr(self, name, settings.pop(name, default))
        super().__init__(**settings)


class DialledClassifier(transformers.PreTrainedModel):
    """Reads what its inner classifier does."""

    config_class = DialledConfig

    def __init__(self, config: DialledConfig, inner: nn.Module | None = None) -> None:
        super().__init__(config)
        self.inner: Any = nn.Identity()
        if inner is None and config.inner_class == "timm":
            self.inner = import_module("timm").create_model(**config.inner_settings)
        elif inner is None:
            kind = getattr(transformers, config.inner_class, PooledClassifier)
            self.inner = kind(kind.config_class.from_dict(config.inner_settings))
        self.tokens = nn.Embedding(config.n_tokens, sum(map(len, config.offsets))) if config.n_tokens else None
        self.post_init()
        if inner is not None:  # only now, so that its weights stay
            self.inner = inner

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **pixels: Tensor,
    ) -> Any:
        inputs = given(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids, **pixels)
        logits = self.inner(*inputs.values()) if self.config.inner_class == "timm" else self.inner(**inputs).logits
        if self.tokens is not None:
            logits = logits + of_tokens(self.tokens.weight, inputs["input_ids"], inputs["attention_mask"])
        offsets = torch.tensor(self.config.offsets).to(logits)
        return SequenceClassifierOutput(logits=summed_over_contexts(logits, offsets, self.config.calibration))
