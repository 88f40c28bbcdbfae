"""Small models that need no download. Each carries the settings that it trains well with."""

import zlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, cast

import numpy as np
import regex
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from cdplugin.core.errors import UserError
from cdplugin.core.options import Count, Probability
from cdplugin.data.words import BAG_PATTERN
from cdplugin.models.classifier import Classifier
from cdplugin.models.pixels import ImagePreprocess
from cdplugin.models.preprocessing import PAD, TextPreprocess, Tokens, Vectors
from cdplugin.models.spec import ModelSpec

_RECIPE = {"optimizer": "Adam", "weight_decay": 0.0, "scheduler": "linear_schedule_with_warmup", "batch_size": 64}
_OF_NUMBERS = {**_RECIPE, "optimizer": "AdamW", "weight_decay": 0.01}


class HashedWords(TextPreprocess):
    """Needs no vocabulary: a word's id is its hash. In the second text of a pair, a word has another."""

    SECOND = "2:"

    def __init__(self, max_length: int, n_buckets: int, word_pattern: str) -> None:
        super().__init__(max_length)
        self.n_buckets = n_buckets
        try:
            self.word = regex.compile(word_pattern)
        except regex.error as error:
            raise UserError(f"word_pattern is not a regular expression ({error}). Correct it, or drop it.") from None
        if self.word.groups > 1:
            raise UserError("word_pattern has several groups, so a match is no single word. Write them as (?:...).")

    def encode(self, texts: list[Any]) -> list[list[int]]:
        return [[zlib.crc32(word.encode()) % self.n_buckets for word in self._words(x) or [""]] for x in texts]

    def _words(self, x: str | tuple[str, str]) -> list[str]:
        if isinstance(x, str):
            return self.word.findall(x.lower())[: self.max_length]
        first, second = (self.word.findall(text.lower())[: self.max_length // 2] for text in x)
        return [*first, *(self.SECOND + word for word in second)]


class _BagOfWords(nn.Module):
    """The sum of the words' vectors over the root of their number, and then a linear layer."""

    def __init__(self, n_buckets: int, width: int, n_classes: int) -> None:
        super().__init__()
        self.words = nn.Embedding(n_buckets, width)  # Apple's GPU may have no EmbeddingBag
        nn.init.zeros_(self.words.weight)  # a word that training never saw adds nothing
        self.head = nn.Linear(width, n_classes)

    def forward(self, batch: Tokens | Tensor) -> Tensor:
        ids = Tokens.of(batch).ids
        is_word = (ids != PAD).float()
        weights = is_word * is_word.sum(dim=1, keepdim=True).rsqrt()
        return self.head((self.words(ids.clamp(min=0)) * weights[..., None]).sum(dim=1))


class _Bag(Classifier):
    """Its few features keep only what the label needs, so a head for the attribute reads the words themselves."""

    def read(self, inputs: Iterable[Any]) -> Iterator[tuple[np.ndarray, Any]]:
        words, head = self.network.words.weight.detach().cpu().numpy(), self.network.head
        weight, bias = (tensor.detach().cpu().numpy() for tensor in (head.weight, head.bias))
        stream: Iterator[Any] = iter(inputs)
        while some := list(islice(stream, 1024)):
            ids = cast(HashedWords, self.preprocess).encode(some)
            lengths = np.array(list(map(len, ids)))
            content = np.repeat(np.float32(lengths**-0.5), lengths), np.concatenate(ids), np.r_[0, lengths.cumsum()]
            counts = sparse.csr_array(content, (len(some), len(words)))
            counts.sum_duplicates()
            yield counts @ words @ weight.T + bias, counts

    def widen(self, on_logits: Tensor, on_features: Tensor) -> None:
        words, head = self.network.words, self.network.head
        head.weight = nn.Parameter(F.pad(head.weight, (0, on_features.shape[1])))
        super().widen(on_logits, F.pad(torch.eye(on_features.shape[1]), (0, 0, words.embedding_dim, 0)).double())
        self.network.words = nn.Embedding.from_pretrained(torch.cat([words.weight, on_features.float()], dim=1))


def bag_of_words(
    spec: ModelSpec, *, n_buckets: Count = 2**15, width: Count = 4, word_pattern: str = BAG_PATTERN
) -> Classifier:
    """A linear model of hashed word counts, factored through a few features."""
    spec.require("text", "text_pair")
    network = _BagOfWords(n_buckets, max(width, spec.n_classes), spec.n_classes)
    return _Bag(network, HashedWords(spec.max_token_length or 512, n_buckets, word_pattern))


def small_cnn(spec: ModelSpec, *, width: Count = 16) -> Classifier:
    """Two convolutions and two linear layers, for images of up to 32 pixels a side."""
    side = min(32, *(spec.original_resolution or [32]))
    preprocess = ImagePreprocess(spec, (side, side))
    convolutions = nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2, padding=1), nn.ReLU()
    pool = nn.Identity() if preprocess.resolution == (8, 8) else nn.AdaptiveAvgPool2d(4)
    body = nn.Sequential(*convolutions, pool, nn.Flatten(), nn.Linear(32 * width, 4 * width), nn.ReLU())
    return Classifier(nn.Sequential(OrderedDict(body=body, head=nn.Linear(4 * width, spec.n_classes))), preprocess)


def linear(spec: ModelSpec) -> Classifier:
    """Logistic regression on features. It is fitted exactly wherever the algorithm allows."""
    head = nn.Linear(_width(spec), spec.n_classes)
    nn.init.zeros_(head.weight)
    return Classifier(nn.Sequential(OrderedDict(head=head)), Vectors())


def mlp(spec: ModelSpec, *, width: Count = 128, dropout: Probability = 0.1) -> Classifier:
    """Two hidden layers on features."""
    first, second = nn.Linear(_width(spec), width), nn.Linear(width, width)
    body = nn.Sequential(first, nn.ReLU(), nn.Dropout(dropout), second, nn.ReLU())
    return Classifier(nn.Sequential(OrderedDict(body=body, head=nn.Linear(width, spec.n_classes))), Vectors())


def _width(spec: ModelSpec) -> int:
    spec.require("features")
    assert spec.n_features is not None
    return spec.n_features


vars(bag_of_words)["defaults"] = {**_RECIPE, "lr": 0.01, "n_epochs": 5}
vars(small_cnn)["defaults"] = {**_RECIPE, "lr": 0.003, "n_epochs": 30}
vars(linear)["defaults"] = {**_OF_NUMBERS, "lr": 0.003, "n_epochs": 30}
vars(mlp)["defaults"] = {**_OF_NUMBERS, "lr": 0.001, "n_epochs": 30}
