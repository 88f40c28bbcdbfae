"""What tells one dataset's content from another's, so that runs on different data are never taken for one."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from wilds.datasets.wilds_dataset import WILDSDataset

from cdplugin.datasets.base import AttributeDataset, modality_of
from cdplugin.files.images import content_key
from cdplugin.files.text import file_digest


class DataIdentity(NamedTuple):
    fingerprint: str = ""
    images: str | None = None  # the content of a WILDS benchmark's images, which the fingerprint knows only by name

    @classmethod
    def of(cls, dataset: WILDSDataset) -> "DataIdentity":
        files = getattr(getattr(dataset, "original", dataset), "image_files", None)
        return cls(fingerprint(dataset), _digest_of_files(files) if files else None)

    def matches(self, record: Mapping[str, Any]) -> bool:
        """Whether a run's run.json describes this data, as far as it tells."""
        return record["fingerprint"] == self.fingerprint and record.get("images") in (None, self.images)


def _digest_of_files(paths: list[str]) -> str:
    digests = (file_digest(path) if path.is_file() else "absent" for path in map(Path, paths))
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def fingerprint(dataset: WILDSDataset) -> str:
    """Changes with any label, attribute, split, input or rewrite. WILDS's own images count by file name."""
    digest, rows = hashlib.sha256(), dataset.rows
    for column in (rows.label, *rows.attributes, *rows.strata):
        digest.update((column.codes.astype(np.int64) if column.numbers is None else column.numbers).tobytes())
    digest.update(rows.id.astype(np.int64).tobytes() + np.asarray(dataset.split_array, np.int64).tobytes())
    for helper in ("editor", "context_model"):
        digest.update(getattr(getattr(dataset, helper, None), "digest", "").encode())
    source = getattr(dataset, "original", dataset)
    digest.update(getattr(dataset, "edits_digest", b""))
    if hasattr(source, "input_digest"):
        digest.update(source.input_digest)
    elif isinstance(source, AttributeDataset) or modality_of(source) == "text":
        for i in range(len(source)):
            digest.update(content_key(source.get_input(i)))
    else:
        digest.update(ascii([str(name) for name in getattr(source, "_input_array", ())]).encode())
    return digest.hexdigest()[:16]
