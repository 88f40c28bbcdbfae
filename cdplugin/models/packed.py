"""BERT-style encoders without work on padding. The weights and the mathematics are the plain model's.

All tokens of a batch form one matrix, which is all that the linear layers need. Attention alone needs
sequences, and gets them in buckets of similar length. The last layer computes the classified position only.
"""

from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cdplugin.core.devices import sent
from cdplugin.models.preprocessing import Tokens

_LEAST_BUCKET_FILL = 0.8
_SHORT = 32  # below this length, another bucket costs more than its padding


class _Layer(NamedTuple):
    """The parts of one encoder layer, which each family of models names in its own way."""

    query: nn.Module
    key: nn.Linear
    value: nn.Linear
    weights_dropout: nn.Dropout
    attention_out: nn.Module
    attention_dropout: nn.Dropout | None
    attention_norm: nn.Module
    widen: nn.Module
    activation: Any
    narrow: nn.Module
    output_dropout: nn.Dropout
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
        if device.type == "cpu":  # a GPU prefers one large kernel
            for i, length in enumerate(lengths):
                if lengths[edges[-1]] > _SHORT and length < _LEAST_BUCKET_FILL * lengths[edges[-1]]:
                    edges.append(i)
        buckets = np.split(np.arange(len(lengths)), edges[1:])
        is_token = [np.arange(lengths[rows[0]]) < lengths[rows, None] for rows in buckets]
        sources = [
            (starts[rows, None] + np.arange(real.shape[1])) * real for rows, real in zip(buckets, is_token, strict=True)
        ]

        def on_device(array: np.ndarray) -> Tensor:
            return sent(torch.from_numpy(array), device)

        def slots(n_parts: int) -> _Slots:
            """Each token is cut into parts, which then lie by text, part and position, as attention wants them."""
            parts = np.arange(n_parts)[:, None]
            source = np.concatenate([(tokens[:, None] * n_parts + parts).ravel() for tokens in sources])
            filled = np.flatnonzero(np.concatenate([real.repeat(n_parts, axis=0).ravel() for real in is_token]))
            place = np.empty_like(filled)
            place[source[filled]] = filled
            return _Slots(on_device(source), on_device(place))

        self.shapes = [real.shape for real in is_token]
        self.masks = [None if real.all() else on_device(real)[:, None, None] for real in is_token]
        self._slots = {n_parts: slots(n_parts) for n_parts in (1, n_heads)}
        self.from_batch = on_device(np.repeat(order, lengths) * tokens.ids.shape[1] + positions)
        self.positions, self.starts, self.unsort = on_device(positions), on_device(starts), on_device(np.argsort(order))

    def bucketed(self, packed: Tensor, n_parts: int) -> list[Tensor]:
        """Texts × parts × positions × a part's width, for each bucket."""
        rows = _IntoSlots.apply(packed.view(len(packed) * n_parts, -1), *self._slots[n_parts])
        sizes = [n_texts * n_parts * length for n_texts, length in self.shapes]
        buckets = rows.split(sizes) if len(sizes) > 1 else [rows]  # the gradient of a split is a copy
        return [one.view(n, n_parts, length, -1) for one, (n, length) in zip(buckets, self.shapes, strict=True)]

    def packed(self, buckets: list[Tensor]) -> Tensor:
        parts = [one.flatten(0, 2) for one in buckets]
        rows = (torch.cat(parts) if len(parts) > 1 else parts[0]).index_select(0, self._slots[self.n_heads].place)
        return rows.view(len(self.positions), -1)


class _Slots(NamedTuple):
    source: Tensor  # the packed row that each slot holds, or any for padding
    place: Tensor  # the slot of each packed row


class _IntoSlots(torch.autograd.Function):
    """Padding gets no gradient, so the gradient is fetched from each row's slot, and nothing need be added up."""

    @staticmethod
    def forward(context: Any, rows: Tensor, source: Tensor, place: Tensor) -> Tensor:
        context.save_for_backward(place)
        return rows.index_select(0, source)

    @staticmethod
    def backward(context: Any, by_slot: Tensor) -> tuple[Tensor, None, None]:
        return by_slot.index_select(0, *context.saved_tensors), None, None


def _embed(network: Any, tokens: Tokens, layout: _Layout) -> Tensor:
    embeddings, ids = network.base_model.embeddings, tokens.ids.flatten()[layout.from_batch]
    positions = layout.positions
    if "roberta" in network.config.model_type:  # counts from the padding id, and skips a typed "<pad>"
        is_word = (tokens.ids != embeddings.padding_idx).long()
        positions = (is_word.cumsum(1) * is_word).flatten()[layout.from_batch] + embeddings.padding_idx
    hidden = embeddings.word_embeddings(ids) + embeddings.position_embeddings(positions)
    if tokens.segments is not None:
        hidden = hidden + embeddings.token_type_embeddings(tokens.segments.flatten()[layout.from_batch])
    elif hasattr(embeddings, "token_type_embeddings"):
        hidden = hidden + embeddings.token_type_embeddings.weight[0]
    return dropped(embeddings.LayerNorm(hidden), embeddings.dropout)


def _apply(layer: _Layer, hidden: Tensor, layout: _Layout, first_only: bool) -> Tensor:
    if first_only:
        attended, hidden = _attention_of_first(layer, hidden, layout), hidden.index_select(0, layout.starts)
    else:
        attended = _attention(layer, hidden, layout)
    hidden = layer.attention_norm(dropped(layer.attention_out(attended), layer.attention_dropout) + hidden)
    output = layer.narrow(layer.activation(layer.widen(hidden)))
    return layer.output_norm(dropped(output, layer.output_dropout) + hidden)


def _attention(layer: _Layer, hidden: Tensor, layout: _Layout) -> Tensor:
    queries, keys, values = (layout.bucketed(part(hidden), layout.n_heads) for part in layer[:3])
    buckets = zip(queries, keys, values, layout.masks, strict=True)
    return layout.packed([_attend(*bucket, layer.weights_dropout) for bucket in buckets])


def _attention_of_first(layer: _Layer, hidden: Tensor, layout: _Layout) -> Tensor:
    """With one query a text, no token needs a key or a value: q·(Wx) is (Wᵀq)·x, and Σ a·Wx is W Σ a·x."""
    by_head = layout.n_heads, -1
    query = layer.query(hidden.index_select(0, layout.starts)).unflatten(1, by_head)  # texts × heads × a head's width
    query = query * query.shape[-1] ** -0.5
    probes = torch.einsum("thd,hdw->thw", query, layer.key.weight.unflatten(0, by_head))
    offsets = (query * layer.key.bias.view(by_head)).sum(dim=2, keepdim=True)
    sizes, sums, totals = [n_texts for n_texts, _ in layout.shapes], [], []
    buckets = probes.split(sizes), offsets.split(sizes), layout.bucketed(hidden, 1), layout.masks
    for probe, offset, tokens, mask in zip(*buckets, strict=True):
        scores = (probe @ tokens[:, 0].mT + offset)[:, :, None]
        weights = _weights(scores, mask, layer.weights_dropout)[:, :, 0]
        sums.append(weights @ tokens[:, 0])
        totals.append(weights.sum(dim=2, keepdim=True))  # not 1 under dropout
    values = torch.einsum("thw,hdw->thd", torch.cat(sums), layer.value.weight.unflatten(0, by_head))
    return (values + torch.cat(totals) * layer.value.bias.view(by_head)).flatten(1)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: nn.Dropout) -> Tensor:
    if not query.is_cpu or not dropout.training:
        return F.scaled_dot_product_attention(query, key, value, mask, dropout.p if dropout.training else 0.0)
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)  # CPUs have no fused kernel with dropout
    return _weights(scores, mask, dropout) @ value


def _weights(scores: Tensor, mask: Tensor | None, dropout: nn.Dropout) -> Tensor:
    if mask is not None:
        scores += torch.where(mask, 0.0, -torch.inf)
    return dropped(scores.softmax(dim=-1), dropout)


def dropped(x: Tensor, dropout: nn.Dropout | None) -> Tensor:
    """Dropout from 16 random bits a value. torch's CPU generator took an eighth of a step on long texts."""
    if dropout is None or not dropout.training or not dropout.p:
        return x
    threshold = round(dropout.p * 2**16)
    if not x.is_cpu or threshold == 2**16:
        return dropout(x)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(ceil(x.numel() / 4)).view(np.uint16)
    noise = (bits[: x.numel()] >= threshold) * np.float32(2**16 / (2**16 - threshold))
    return x * torch.from_numpy(noise).view(x.shape).to(x.dtype)


def _layers(network: Any) -> list[_Layer]:
    layers = []
    if network.config.model_type == "distilbert":
        for block in network.base_model.transformer.layer:
            inner, ffn = block.attention, block.ffn
            attention = inner.q_lin, inner.k_lin, inner.v_lin, inner.dropout, inner.out_lin, None
            output = ffn.lin1, ffn.activation, ffn.lin2, ffn.dropout, block.output_layer_norm
            layers.append(_Layer(*attention, block.sa_layer_norm, *output))
        return layers
    for block in network.base_model.encoder.layer:
        inner, out, middle, last = (block.attention.self, block.attention.output, block.intermediate, block.output)
        attention = inner.query, inner.key, inner.value, inner.dropout, out.dense, out.dropout
        output = middle.dense, middle.intermediate_act_fn, last.dense, last.dropout, last.LayerNorm
        layers.append(_Layer(*attention, out.LayerNorm, *output))
    return layers
