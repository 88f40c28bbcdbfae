"""A text classifier: a linear layer on the mean of an encoder's last hidden states. It needs only transformers."""

from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput


class MeanPooledConfig(PretrainedConfig):
    """`encoder_settings` is the configuration of the encoder, as a dict."""

    model_type = "mean_pooled"

    def __init__(self, encoder_settings: dict[str, Any] | None = None, **settings: Any) -> None:
        self.encoder_settings = encoder_settings
        super().__init__(**settings)


class MeanPooledForSequenceClassification(PreTrainedModel):
    """Padding does not count in the mean."""

    config_class = MeanPooledConfig

    def __init__(self, config: MeanPooledConfig) -> None:
        super().__init__(config)
        self.encoder = AutoModel.from_config(AutoConfig.for_model(**(config.encoder_settings or {})))
        self.classifier = nn.Linear(self.encoder.config.hidden_size, config.num_labels)
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Any:
        is_t5 = self.encoder.config.is_encoder_decoder and "t5" in self.encoder.config.model_type
        encoder = self.encoder.encoder if is_t5 else self.encoder
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        hidden = encoder(input_ids=input_ids, attention_mask=attention_mask, **segments)[0]
        mask = attention_mask[..., None].to(hidden.dtype)
        return SequenceClassifierOutput(logits=self.classifier((hidden * mask).sum(dim=1) / mask.sum(dim=1)))
