"""What tells one dataset's content from another's, so that runs on different data are never taken for one."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cdplugin.data.kinds import FEATURES
from cdplugin.datasets.base import AttributeDataset
from cdplugin.datasets.flipped import FlippedTest, unflipped
from cdplugin.datasets.inferred import as_given
from cdplugin.datasets.interface import Dataset, find_input_kind, input_kind


class DataIdentity(NamedTuple):
    """The digests that a run stores of its data."""

    fingerprint: str = ""
    images: str | None = None  # the content of a WILDS benchmark's images, which the fingerprint knows only by name

    @classmethod
    def of(cls, dataset: Dataset) -> "DataIdentity":
        dataset = as_given(dataset)
        if dataset.stored_images is None or isinstance(unflipped(dataset), AttributeDataset):
            return cls(fingerprint(dataset))
        return cls(fingerprint(dataset), dataset.stored_images.digest())


def fingerprint(dataset: Dataset) -> str:
    """Changes with any label, attribute, split, input or rewrite. WILDS's own images count by file name."""
    digest, rows = hashlib.sha256(), dataset.rows
    for column in (rows.label, *rows.attributes, *rows.strata):
        digest.update((column.codes.astype(np.int64) if column.numbers is None else column.numbers).tobytes())
        if column.known is not None:
            digest.update(column.known.tobytes())
    digest.update(rows.id.astype(np.int64).tobytes() + np.asarray(dataset.split_array, np.int64).tobytes())
    digest.update((dataset.editor.digest if dataset.editor else "").encode())
    digest.update(getattr(dataset.context_model, "digest", "").encode())  # it may be a plain function
    if isinstance(dataset, FlippedTest):
        digest.update(dataset.edits_digest)
    for part in _digests_of_inputs(unflipped(dataset)):
        digest.update(part)
    return digest.hexdigest()[:16]


def _digests_of_inputs(dataset: Dataset) -> Iterable[bytes]:
    if isinstance(dataset, AttributeDataset):
        if dataset.input_digest is not None:
            return [dataset.input_digest]
        if dataset.input_matrix is not None:
            return FEATURES.keys(dataset.input_matrix)
    elif (kind := find_input_kind(dataset)) is None or kind.is_in_files:
        file_names = getattr(dataset, "_input_array", ())  # where most of WILDS's classes keep them
        return [ascii([str(name) for name in file_names]).encode()]
    return map(input_kind(dataset).key, map(dataset.get_input, range(len(dataset))))
