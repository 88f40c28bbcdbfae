"""A linear layer on an encoder's embedding. It needs only transformers, so it can be saved with its weights."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput


class PooledConfig(transformers.PretrainedConfig):
    """What lies between an input and its embedding.

    Attributes:
        encoder_class, encoder_settings: A class of transformers, and its configuration as a dict.
        modes: How a text's hidden states are pooled, by sentence-transformers' names. The results are joined.
        n_skipped: How many tokens at the start of a text, those of a prompt, are left out of that.
        layers: The arguments of each `Layer` that follows.
        width: How many numbers of the result are the embedding.
    """

    model_type = "pooled_encoder"

    def __init__(self, **settings: Any) -> None:
        defaults = {"encoder_class": "", "encoder_settings": {}, "modes": [], "n_skipped": 0, "layers": [], "width": 1}
        for name, default in defaults.items():
            setattr(self, name, settings.pop(name, default))
        super().__init__(**settings)


class Layer(nn.Module):
    """A module of sentence-transformers, with its names for the weights."""

    def __init__(self, kind: str, n_in: int, n_out: int, bias: bool = True, activation: str = "Identity") -> None:
        super().__init__()
        self.kind, self.activation = kind, getattr(nn, activation)()
        if kind == "Dense":
            self.linear = nn.Linear(n_in, n_out, bias=bias)
        elif kind == "LayerNorm":
            self.norm = nn.LayerNorm(n_in)

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "Normalize":
            return nn.functional.normalize(x, dim=1)
        return self.activation(self.linear(x)) if self.kind == "Dense" else self.norm(x)


class PooledClassifier(transformers.PreTrainedModel):
    """Reads token ids that are padded on the right, or pixels."""

    config_class = PooledConfig

    def __init__(self, config: PooledConfig, encoder: nn.Module | None = None) -> None:
        super().__init__(config)
        self.encoder: Any = nn.Identity()
        if encoder is None:
            kind = getattr(transformers, config.encoder_class)
            self.encoder = kind(kind.config_class.from_dict(config.encoder_settings))
        self.layers = nn.Sequential(*(Layer(**settings) for settings in config.layers))
        self.classifier = nn.Linear(config.width, config.num_labels)
        self.post_init()
        if encoder is not None:  # only now, so that its weights stay
            self.encoder = encoder

    @classmethod
    def around(cls, encoder: Any, n_classes: int, **steps: Any) -> "PooledClassifier":
        """Without `steps`, which are for a `PooledConfig`, it reads an image's embedding or a text's mean state."""
        config, name = encoder.config, type(encoder).__name__
        if name.endswith("WithProjection"):
            width = config.projection_dim
        else:
            width = getattr(config, "hidden_size", None) or config.hidden_sizes[-1]
        settings = {key: value for key, value in config.to_dict().items() if not key.startswith("_")}
        steps = steps or {"modes": ["mean"], "width": width}
        pooled = PooledConfig(encoder_class=name, encoder_settings=settings, num_labels=n_classes, **steps)
        pooled.pad_token_id = getattr(config, "pad_token_id", None)
        return cls(pooled, encoder)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **pixels: Tensor,
    ) -> Any:
        inputs = given(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids, **pixels)
        return SequenceClassifierOutput(logits=self.classifier(self.embed(**inputs)))

    def embed(self, **inputs: Tensor) -> Tensor:
        output = self.encoder(**inputs)
        if "pixel_values" in inputs:
            return output["image_embeds" if "image_embeds" in output else "pooler_output"]
        hidden, mask = output[0], inputs["attention_mask"][..., None].to(output[0].dtype)
        position = torch.ones_like(mask).cumsum(dim=1)  # from 1
        mask = mask * (position > self.config.n_skipped)
        pooled = torch.cat([_pooled(mode, hidden, mask, position) for mode in self.config.modes], dim=1)
        return self.layers(pooled)[:, : self.config.width]


def given(**inputs: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in inputs.items() if tensor is not None}


def _pooled(mode: str, hidden: Tensor, mask: Tensor, position: Tensor) -> Tensor:
    if mode == "max":
        return hidden.masked_fill(mask == 0, -1e9).amax(dim=1)
    weights = {
        "mean": mask,
        "mean_sqrt_len_tokens": mask,
        "weightedmean": mask * position,
        "cls": mask * (mask.cumsum(dim=1) == 1),
        "lasttoken": mask * (mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True)),
    }[mode]
    total = weights.sum(dim=1).clamp(min=1e-9)
    return (hidden * weights).sum(dim=1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
