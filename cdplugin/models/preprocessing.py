"""From inputs to batches. Texts become token ids once, and are batched by length."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from cdplugin.core.devices import sent

PAD = -1
SEGMENT = 2**24  # a token's code is its id plus this times its segment, so that one tensor holds both
_MOST_REMEMBERED = 2_000_000  # an editor may invent new texts for ever


class Preprocess:
    """Turns one raw input into a tensor, and tensors into a batch."""

    varies_in_length = False  # if so, inputs are hashable, and evaluation sorts the distinct ones by length
    n_gpu_workers = 4  # the loader workers that keep a GPU busy
    runs_in_workers = True

    def __call__(self, x: Any) -> Tensor:
        raise NotImplementedError

    def for_training(self, x: Any) -> Tensor:
        return self(x)

    def collate(self, items: list[Tensor]) -> Any:
        return torch.stack(items)

    def prime(self, inputs: Iterable[Any]) -> None:
        """A chance to do the work for many inputs at once."""

    def once(self, inputs: Sequence[Any]) -> list[Tensor]:
        """For inputs that will not come again, so that nothing is kept of them."""
        return [self(x) for x in inputs]

    def padded(self, x: Any) -> Tensor:
        """At one shape for all inputs, for loaders that can only stack."""
        return self(x)

    def in_batches(self, items: Sequence[Tensor], budget: int, compute: Callable[[Any], np.ndarray]) -> np.ndarray:
        """A row of `compute` for each item. A batch's first dimensions add up to `budget` at most."""
        batches = batches_by_length([len(item) for item in items], budget)
        parts = [compute(self.collate([items[i] for i in positions])) for positions in batches]
        return np.concatenate(parts)[np.argsort(np.concatenate(batches))]


class Vectors(Preprocess):
    """The dataset has scaled them already, so rows of its matrix are a batch as they are."""

    n_gpu_workers = 0

    def __call__(self, x: np.ndarray) -> Tensor:
        return torch.tensor(x, dtype=torch.float32)


class Tokens(NamedTuple):
    """A batch of texts."""

    ids: Tensor  # batch × longest, filled up with PAD
    lengths: list[int]  # on the host, so that laying a batch out never waits for a GPU
    segments: Tensor | None = None  # None where all are 0

    @classmethod
    def of(cls, batch: "Tokens | Tensor") -> "Tokens":
        if isinstance(batch, Tokens):
            return batch
        lengths = (batch != PAD).sum(dim=1).tolist()
        return cls.of_codes(batch[:, : max(lengths)], lengths)

    @classmethod
    def of_codes(cls, codes: Tensor, lengths: list[int]) -> "Tokens":
        if codes.max() < SEGMENT:
            return cls(codes, lengths)
        segments = codes.clamp(min=0) // SEGMENT
        return cls(codes - SEGMENT * segments, lengths, segments)


class TextPreprocess(Preprocess):
    """Remembers the token codes of each text, or pair of texts. A subclass says how to find them."""

    varies_in_length = True
    n_gpu_workers = 0

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length
        self._known: dict[str, Tensor] = {}

    def encode(self, texts: list[Any]) -> list[list[int]]:
        raise NotImplementedError

    @property
    def n_ids(self) -> int:
        raise NotImplementedError

    def __call__(self, x: str) -> Tensor:
        if x not in self._known:
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
            self.prime([x])
        return self._known[x]

    def prime(self, inputs: Iterable[str]) -> None:
        new = [text for text in dict.fromkeys(inputs) if text not in self._known]
        for start in range(0, len(new), 2048):
            texts = new[start : start + 2048]
            self._known.update(zip(texts, self.once(texts), strict=True))

    def once(self, inputs: Sequence[Any]) -> list[Tensor]:
        return [torch.from_numpy(np.array(codes, np.int32)) for codes in self.encode(list(inputs))]

    def collate(self, items: list[Tensor]) -> Tokens:
        codes = pad_sequence(items, batch_first=True, padding_value=PAD).long()
        return Tokens.of_codes(codes, [item.shape[0] for item in items])

    def counts(self, items: Sequence[Tensor]) -> sparse.csr_array:
        """Texts × ids: how often each occurs, over the root of the text's length."""
        lengths, ids = np.array(list(map(len, items))), torch.cat(list(items)).numpy() % SEGMENT
        weights = np.repeat(np.float32(lengths**-0.5), lengths)
        counts = sparse.csr_array((weights, ids, np.r_[0, lengths.cumsum()]), (len(items), self.n_ids))
        counts.sum_duplicates()
        return counts

    def padded(self, x: str) -> Tensor:
        ids = self(x)
        return F.pad(ids, (0, self.max_length - len(ids)), value=PAD).long()

    def __getstate__(self) -> dict[str, object]:
        # Sending a spawned worker each tensor through shared memory would exhaust file handles.
        return {**vars(self), "_known": {}}


def batches_by_length(lengths: Sequence[int], most_tokens: int) -> list[np.ndarray]:
    """Positions, longest first, cut into batches of at most `most_tokens` with padding."""
    order, batches, start = np.argsort(-np.asarray(lengths), kind="stable"), [], 0
    while start < len(order):
        size = max(1, most_tokens // lengths[order[start]])
        batches.append(order[start : start + size])
        start += size
    return batches


def to_device(batch: Tokens | Tensor, device: torch.device) -> Tokens | Tensor:
    if isinstance(batch, Tokens):
        segments = None if batch.segments is None else sent(batch.segments, device)
        return Tokens(sent(batch.ids, device), batch.lengths, segments)
    return sent(batch, device)
