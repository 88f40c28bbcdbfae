"""Hugging Face networks that read text, with their tokenizers."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cdplugin.core.errors import UserError
from cdplugin.models.classifier import Classifier
from cdplugin.models.packed import can_pack, packed_logits
from cdplugin.models.preprocessing import PAD, SEGMENT, TextPreprocess, Tokens
from cdplugin.models.spec import NO_LIMIT, POOLED, ModelSpec

# Not cuDNN's, which builds a plan for every new length.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Tokenize(TextPreprocess):
    """With a Hugging Face tokenizer. `prompt` goes before each text, or before the first of a pair."""

    def __init__(self, tokenizer: Any, max_length: int, hides_markers: bool, has_segments: bool, prompt: str) -> None:
        super().__init__(max_length)
        self.tokenizer, self.has_segments, self.prompt = tokenizer, has_segments, prompt
        markers = "|".join(re.escape(token) for token in tokenizer.all_special_tokens if len(token) > 1)
        self.hidden_markers = markers if hides_markers else ""  # a regular expression

    @cached_property
    def n_ids(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1

    def encode(self, texts: list[Any]) -> list[list[int]]:
        first, *second = [texts] if isinstance(texts[0], str) else zip(*texts, strict=True)
        encoded = self.tokenizer(
            [self.prompt + without_markers(text, self.hidden_markers) for text in first],
            *([without_markers(text, self.hidden_markers) for text in side] for side in second),
            truncation=True,
            max_length=self.max_length,
            return_token_type_ids=self.has_segments,
        )
        codes = encoded["input_ids"]
        if self.has_segments:
            rows = zip(codes, encoded["token_type_ids"], strict=True)
            codes = [[id + SEGMENT * segment for id, segment in zip(*row, strict=True)] for row in rows]
        return [row or [self.tokenizer.pad_token_id] for row in codes]


def without_markers(text: str, markers: str) -> str:
    """`markers` is a regular expression. split_special_tokens is not enough: T5 has them among its word pieces too."""
    return re.sub(markers, lambda found: f"{found[0][:-1]} {found[0][-1]}", text) if markers else text


class TextClassifier(Classifier):
    """Takes token ids, and with `packed` does no work on padding."""

    without_decay = ("bias", "LayerNorm.weight")  # WILDS's rule

    def __init__(self, network: Any, preprocess: TextPreprocess, packed: bool) -> None:
        super().__init__(network, preprocess)
        self.packed = packed and can_pack(network)

    @sdpa_kernel(_ATTENTION_KERNELS)
    def forward(self, batch: Tokens | Tensor) -> Tensor:
        tokens = Tokens.of(batch)
        return packed_logits(self.network, tokens) if self.packed else self.network(**self._padded(tokens)).logits

    def with_features(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """A decoder applies its head to every position and then picks one, so the head passes its input on too."""
        head = self.last_layer()
        with head.register_forward_hook(lambda _, inputs, output: torch.cat([output, inputs[0]], dim=-1)):
            both = forward()
        return both[:, : head.out_features], both[:, head.out_features :]

    @sdpa_kernel(_ATTENTION_KERNELS)
    def pretrained_features(self, batch: Tokens) -> Tensor:
        """The model's own embedding, or the mean hidden state, which suits a linear head better than the first."""
        inputs, body, config = self._padded(batch), self.network.base_model, self.network.config
        if config.model_type == POOLED:
            return self.network.embed(**inputs)
        if config.is_encoder_decoder and "t5" in config.model_type:  # BART makes its decoder's input by itself
            body = body.encoder
        hidden, mask = body(**inputs)[0], inputs["attention_mask"][..., None]
        return (hidden * mask).sum(dim=1) / mask.sum(dim=1)

    def _padded(self, tokens: Tokens) -> dict[str, Tensor]:
        ids, segments = tokens.ids, tokens.segments
        if self.network.config.model_type == "xlnet":  # it classifies the last position, so padding goes first
            order = (ids != PAD).long().argsort(dim=1, stable=True)
            ids, segments = ids.gather(1, order), None if segments is None else segments.gather(1, order)
        is_token = ids != PAD
        inputs = {"input_ids": ids.where(is_token, self.network.config.pad_token_id), "attention_mask": is_token.long()}
        return inputs if segments is None else {**inputs, "token_type_ids": segments}


def text_classifier(spec: ModelSpec, network: Any, tokenizer: Any, packed: bool) -> TextClassifier:
    # Without its files a tokenizer still loads, knowing hardly more than its markers.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) <= 2 and not spec.has_own_weights:
        raise UserError(
            f"{spec.name} has no tokenizer files, so every word would be unknown to it. Save the tokenizer beside "
            "the weights, with tokenizer.save_pretrained."
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(network.config, "pad_token_id", None) is None:
        network.config.pad_token_id = tokenizer.pad_token_id
    body = network.encoder if network.config.model_type == POOLED else network
    longest = _length_limit(body, tokenizer)
    if (spec.max_token_length or 0) > longest:
        raise UserError(f"--max_token_length is {spec.max_token_length}, but {spec.name} reads at most {longest}.")
    length = spec.max_token_length or min(longest, tokenizer.model_max_length, spec.longest_text or NO_LIMIT)
    # T5 and BART find the end of a text by its </s>, so one that was typed must not pass for it.
    hides_markers = network.config.is_encoder_decoder and spec.hides_end_marker
    knows_segments = getattr(body.config, "type_vocab_size", 0) > 1 or body.config.model_type == "xlnet"
    has_segments = spec.modality == "text_pair" and knows_segments
    if spec.modality == "text_pair" and length < (shortest := tokenizer.num_special_tokens_to_add(pair=True) + 2):
        raise UserError(f"--max_token_length is {length}, but a pair of texts needs at least {shortest}.")
    return TextClassifier(network, Tokenize(tokenizer, length, hides_markers, has_segments, spec.prompt or ""), packed)


def _length_limit(network: Any, tokenizer: Any) -> int:
    """Only a table of positions sets one. XLNet, T5 and DeBERTa-v3 know distances alone."""
    config = network.config
    n_positions = getattr(config, "max_position_embeddings", None) or -1
    if n_positions < 0 or not getattr(config, "position_biased_input", True):
        return NO_LIMIT
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:  # RoBERTa and its kin count from there
        n_positions -= padding + 1
    return min(n_positions, tokenizer.model_max_length)
