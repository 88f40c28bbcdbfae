"""Models that say how well a phrase fits an input: an image-text model, a sentence encoder or an entailment model."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.preprocessing import normalize
from tqdm import tqdm

from cdplugin.core.errors import UserError
from cdplugin.data.images import StoredImages
from cdplugin.data.kinds import IMAGE, TEXT, TEXT_PAIR, InputKind
from cdplugin.models.building import encoder_identity, published_classifier
from cdplugin.models.feature_cache import FeatureCache
from cdplugin.models.frozen import FrozenFeatures, default_features
from cdplugin.models.hub import model_folder
from cdplugin.models.huggingface import IMAGE_TOWERS, reading
from cdplugin.models.spec import ModelSpec

IMAGE_TEXT_MODEL = "google/siglip-base-patch16-224"
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_N_WORDS, _PHRASES_A_BATCH, _PHRASES_A_SHARD = 4000, 32, 512
_ROWS_A_CLASS, _MOST_SAMPLES = 100, 5
_ENDING = re.compile(r"(?:s|es|ed|d|ly)$")


class PhraseModel:
    """A kind that embeds defines `of_phrases`. Any other defines `scores`."""

    n_scored = 400  # rows that are worth its time

    def __init__(self, name: str, kind: InputKind, device: torch.device, cache: Path | None) -> None:
        self.name, self._kind, self._device, self._cache = name, kind, device, cache

    def sample_size(self, n_classes: int) -> int:
        """Many classes get more rows, up to a limit."""
        return int(np.clip(_ROWS_A_CLASS * n_classes, self.n_scored, _MOST_SAMPLES * self.n_scored))

    def of_phrases(self, phrases: Sequence[str]) -> np.ndarray | None:
        """Vectors of length 1, if it has any."""
        return None

    def of_rows(self, rows: np.ndarray, get_input: Callable[[int], Any], images: StoredImages | None) -> np.ndarray:
        return normalize(self._features.of_rows(rows, get_input, images).numpy())

    @cached_property
    def _features(self) -> FrozenFeatures:
        return default_features(self.name, self._kind, self._device, self._cache)

    def scores(
        self, phrases: Sequence[str], rows: np.ndarray, get_input: Callable[[int], Any], images: StoredImages | None
    ) -> np.ndarray:
        """Rows × phrases. The highest fits best."""
        return self.of_rows(rows, get_input, images) @ np.transpose(self.of_phrases(phrases))  # type: ignore[arg-type]


def phrase_model(name: str | None, kind: InputKind, device: torch.device, cache: Path | None) -> PhraseModel:
    if kind is IMAGE:
        return ImageTextModel(name or IMAGE_TEXT_MODEL, device, cache)
    labels = _config_of(name := name or SENTENCE_ENCODER).get("id2label") or {}
    classes = [str(labels[key]).lower() for key in sorted(labels, key=int)]
    if "entailment" in classes:
        return EntailmentModel(name, classes, device, cache)
    return SentenceEncoder(name, kind, device, cache)


def _config_of(name: str) -> dict[str, Any]:
    return dict(json.loads((model_folder(name) / "config.json").read_bytes()))


class ImageTextModel(PhraseModel):
    """Such as SigLIP or CLIP. Its images share their cache with a run that freezes it."""

    def __init__(self, name: str, device: torch.device, cache: Path | None) -> None:
        super().__init__(name, IMAGE, device, cache)
        self._type, self._spec = _config_of(name).get("model_type"), ModelSpec(name, 2, TEXT.name)
        if self._type not in IMAGE_TOWERS:
            raise UserError(f"{name} does not match images with texts. Name a SigLIP or CLIP model.")

    def vocabulary(self) -> list[str]:
        """The commonest whole words of its tokenizer, which numbers them by their frequency in general text."""
        tokenizer, words = self._tokenizer, dict[str, None]()
        for number in range(len(tokenizer)):
            word = tokenizer.decode([number]).strip()
            if not re.fullmatch("[a-z]{3,}", word) or word in ENGLISH_STOP_WORDS or _ENDING.sub("", word) in words:
                continue
            if tokenizer.encode(word, add_special_tokens=False) == [number]:  # and no piece of one
                words[word] = None
            if len(words) == _N_WORDS:
                break
        return list(words)

    def of_phrases(self, phrases: Sequence[str]) -> np.ndarray:
        cache, phrases = self._known_phrases, list(map(_as_caption, phrases))
        missing = [phrase for phrase in dict.fromkeys(phrases) if TEXT.key(phrase) not in cache.known]
        stream = iter(tqdm(missing, "Embedding words", unit=" words", disable=None, delay=1))
        while shard := list(islice(stream, _PHRASES_A_SHARD)):
            batches = (shard[start : start + _PHRASES_A_BATCH] for start in range(0, len(shard), _PHRASES_A_BATCH))
            with cache.claim(0, wait=True):
                cache.add(list(map(TEXT.key, shard)), np.concatenate(list(map(self._embedded, batches))))
        return normalize(cache.matrix(list(map(TEXT.key, phrases))).numpy())

    @torch.no_grad()
    def _embedded(self, phrases: list[str]) -> np.ndarray:
        # SigLIP reads its last position, and was trained on small letters with all the padding and no mask.
        is_siglip, length = (
            str(self._type).startswith("siglip"),
            self._network.config.text_config.max_position_embeddings,
        )
        padding = "max_length" if is_siglip else "longest"
        texts = [phrase.lower() for phrase in phrases]
        tokens = self._tokenizer(texts, padding=padding, max_length=length, truncation=True, return_tensors="pt")
        return self._network.get_text_features(tokens["input_ids"].to(self._device)).pooler_output.cpu().numpy()

    @cached_property
    def _known_phrases(self) -> FeatureCache:
        identity = hashlib.sha256(str(encoder_identity(self.name, {})).encode()).hexdigest()[:16]
        cache = FeatureCache(self._cache and self._cache / f"{Path(self.name).name}-phrases-{identity}")
        cache.read_new_shards()
        return cache

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with reading(self._spec):
            return AutoTokenizer.from_pretrained(model_folder(self.name), trust_remote_code=False)

    @cached_property
    def _network(self) -> Any:
        from transformers import AutoModel

        with reading(self._spec), torch.random.fork_rng(devices=[]):
            network = AutoModel.from_pretrained(model_folder(self.name), dtype="float32", trust_remote_code=False)
        return network.to(self._device).eval()


def _as_caption(phrase: str) -> str:
    """Such models learned from captions, and score a bare phrase less evenly. A sentence stands as it is."""
    return phrase if phrase.endswith(".") else f"a photo of {phrase}."


class SentenceEncoder(PhraseModel):
    """Any text encoder, by its frozen features."""

    n_scored = 4000

    def of_phrases(self, phrases: Sequence[str]) -> np.ndarray:
        return normalize(self._of_one_text.of_rows(np.arange(len(phrases)), phrases.__getitem__, None).numpy())

    @cached_property
    def _of_one_text(self) -> FrozenFeatures:
        """A phrase is one, even where the rows are pairs."""
        return self._features if self._kind is TEXT else default_features(self.name, TEXT, self._device, self._cache)


class EntailmentModel(PhraseModel):
    """A phrase that ends in a full stop is the hypothesis as it stands. Any other is taken for a topic."""

    def __init__(self, name: str, classes: list[str], device: torch.device, cache: Path | None) -> None:
        super().__init__(name, TEXT_PAIR, device, cache)
        self._classes = classes

    def scores(
        self, phrases: Sequence[str], rows: np.ndarray, get_input: Callable[[int], Any], images: StoredImages | None
    ) -> np.ndarray:
        model = published_classifier(ModelSpec(self.name, len(self._classes), TEXT_PAIR.name, classes=self._classes))
        if model is None:
            raise UserError(f"{self.name} has no trained classifier on top. Name a fine-tuned entailment model.")
        claims = [phrase if phrase.endswith(".") else f"This text is about {phrase}." for phrase in phrases]
        texts = (x if isinstance(x, str) else " ".join(x) for x in map(get_input, rows.tolist()))
        pairs = tqdm([(text, claim) for text in texts for claim in claims], "Scoring", disable=None, delay=1)
        logits = model.to(self._device).eval().logits_of(pairs)
        return logits[:, self._classes.index("entailment")].reshape(len(rows), len(phrases))
