"""BERT-style encoders without work on padding. The weights and the mathematics are the plain model's.

All tokens of a batch form one matrix, which is all that the linear layers need. Attention alone needs
sequences, and gets them in buckets of similar length. The last layer computes the classified position only.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cdplugin.models.tokens import Tokens

_LEAST_BUCKET_FILL = 0.8
_SHORT = 32  # below this length, another bucket costs more than its padding


class _Layer(NamedTuple):
    query: nn.Module
    key: nn.Module
    value: nn.Module
    attention_dropout: nn.Dropout
    attention_out: nn.Module
    attention_norm: nn.Module
    feed_forward: Callable[[Tensor], Tensor]
    output_norm: nn.Module


def can_pack(network: Any) -> bool:
    config = network.config
    return (
        config.model_type in ("distilbert", "bert", "roberta", "xlm-roberta")
        and not getattr(config, "is_decoder", False)
        and getattr(config, "position_embedding_type", "absolute") == "absolute"
    )


def packed_logits(network: Any, tokens: Tokens) -> Tensor:
    layout = _Layout(tokens, network.config.num_attention_heads)
    hidden = _embed(network, tokens, layout)
    layers = _layers(network)
    for layer in layers[:-1]:
        hidden = _apply(layer, hidden, layout, first_only=False)
    first = _apply(layers[-1], hidden, layout, first_only=True)[layout.unsort]
    if network.config.model_type == "distilbert":
        return network.classifier(network.dropout(F.relu(network.pre_classifier(first))))
    if network.config.model_type == "bert":
        return network.classifier(network.dropout(network.bert.pooler(first[:, None])))
    return network.classifier(first[:, None])


class _Layout:
    """Where each token lies when packed (longest sequence first) and when bucketed."""

    def __init__(self, tokens: Tokens, n_heads: int) -> None:
        self.n_heads, device = n_heads, tokens.ids.device
        order = np.argsort(-np.array(tokens.lengths), kind="stable")
        lengths = np.array(tokens.lengths)[order]
        starts = np.cumsum(lengths) - lengths
        positions = np.arange(lengths.sum()) - np.repeat(starts, lengths)
        edges = [0]
        for i, length in enumerate(lengths if device.type == "cpu" else []):  # a GPU prefers one large kernel
            if lengths[edges[-1]] > _SHORT and length < _LEAST_BUCKET_FILL * lengths[edges[-1]]:
                edges.append(i)
        buckets = np.split(np.arange(len(lengths)), edges[1:])
        is_token = [np.arange(lengths[rows[0]]) < lengths[rows, None] for rows in buckets]
        slots = [(starts[rows, None] + np.arange(real.shape[1])) * real for rows, real in zip(buckets, is_token, strict=True)]

        def sent(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device, non_blocking=True)

        self.shapes = [real.shape for real in is_token]
        self.masks = [None if real.all() else sent(real)[:, None, None] for real in is_token]
        self.to_buckets = sent(np.concatenate([slot.ravel() for slot in slots]))
        self.from_buckets = sent(np.flatnonzero(np.concatenate([real.ravel() for real in is_token])))
        self.from_batch = sent(np.repeat(order, lengths) * tokens.ids.shape[1] + positions)
        self.positions, self.starts, self.unsort = sent(positions), sent(starts), sent(np.argsort(order))

    def bucketed(self, packed: Tensor) -> list[Tensor]:
        parts = packed.index_select(0, self.to_buckets).split([rows * length for rows, length in self.shapes])
        return [p.view(*shape, self.n_heads, -1).transpose(1, 2) for p, shape in zip(parts, self.shapes, strict=True)]


def _embed(network: Any, tokens: Tokens, layout: _Layout) -> Tensor:
    embeddings, ids = network.base_model.embeddings, tokens.ids.flatten()[layout.from_batch]
    positions = layout.positions
    if "roberta" in network.config.model_type:  # counts from the padding id, and skips a typed "<pad>"
        is_word = (tokens.ids != embeddings.padding_idx).long()
        positions = (is_word.cumsum(1) * is_word).flatten()[layout.from_batch] + embeddings.padding_idx
    hidden = embeddings.word_embeddings(ids) + embeddings.position_embeddings(positions)
    if hasattr(embeddings, "token_type_embeddings"):
        hidden = hidden + embeddings.token_type_embeddings.weight[0]
    return embeddings.dropout(embeddings.LayerNorm(hidden))


def _apply(layer: _Layer, hidden: Tensor, layout: _Layout, first_only: bool) -> Tensor:
    keys, values = layout.bucketed(layer.key(hidden)), layout.bucketed(layer.value(hidden))
    if first_only:
        hidden = hidden.index_select(0, layout.starts)
        by_head = layer.query(hidden).view(len(hidden), layout.n_heads, 1, -1)
        queries = list(by_head.split([rows for rows, _ in layout.shapes]))
    else:
        queries = layout.bucketed(layer.query(hidden))
    dropout = layer.attention_dropout.p if layer.attention_dropout.training else 0.0
    parts = [
        F.scaled_dot_product_attention(query, key, value, mask, dropout).transpose(1, 2).reshape(-1, hidden.shape[1])
        for query, key, value, mask in zip(queries, keys, values, layout.masks, strict=True)
    ]
    attended = torch.cat(parts) if len(parts) > 1 else parts[0]
    if not first_only:
        attended = attended.index_select(0, layout.from_buckets)
    hidden = layer.attention_norm(layer.attention_out(attended) + hidden)
    return layer.output_norm(layer.feed_forward(hidden) + hidden)


def _layers(network: Any) -> list[_Layer]:
    if network.config.model_type == "distilbert":
        return [
            _Layer(
                *(block.attention.q_lin, block.attention.k_lin, block.attention.v_lin, block.attention.dropout),
                *(block.attention.out_lin, block.sa_layer_norm, block.ffn.ff_chunk, block.output_layer_norm),
            )
            for block in network.base_model.transformer.layer
        ]
    layers = []
    for block in network.base_model.encoder.layer:
        inner, out = block.attention.self, block.attention.output
        feed_forward = nn.Sequential(block.intermediate, block.output.dense, block.output.dropout)
        attention = inner.query, inner.key, inner.value, inner.dropout, nn.Sequential(out.dense, out.dropout)
        layers.append(_Layer(*attention, out.LayerNorm, feed_forward, block.output.LayerNorm))
    return layers
