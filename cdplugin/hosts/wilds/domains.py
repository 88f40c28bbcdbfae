"""Domains for WILDS's algorithms that make them alike. Groups that hold the label would make the classes alike."""

import logging
from argparse import Namespace
from collections.abc import Collection

from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.datasets.entries import DatasetEntry
from cdplugin.files.tables import split_names

_ALIGNING_ALGORITHMS = ("deepCORAL", "IRM", "DANN")
_MOST_DOMAINS_A_BATCH = 4  # WILDS's default
log = logging.getLogger(__name__)


def choose_domains(config: Namespace, typed: Collection[str]) -> None:
    """The attribute, unless the user or a benchmark has chosen groups without the label."""
    fields = config.groupby_fields or []
    if config.algorithm not in _ALIGNING_ALGORITHMS or "groupby_fields" in typed or not {"y", "group"} & set(fields):
        return
    if config.dataset in registry.datasets and not DatasetEntry.named(config.dataset).is_wilds_benchmark:
        config.groupby_fields = ["z"]
    else:
        named = split_names(config.dataset_kwargs.get("attribute"))
        config.groupby_fields = named or [field for field in fields if field != "y"] or fields


def aligns_labelled_domains(config: Namespace) -> bool:
    """With unlabelled data, one labelled domain a batch is enough."""
    has_unlabelled = getattr(config, "unlabeled_split", None) or "from_source_domain" in config.groupby_fields
    return config.algorithm in _ALIGNING_ALGORITHMS and not has_unlabelled


def domains_a_batch(config: Namespace, n_domains: int) -> int:
    """Two or more, so that there is something to compare, with equally many rows and at least two of each."""
    candidates = [config.n_groups_per_batch, *range(_MOST_DOMAINS_A_BATCH, 1, -1), *range(5, n_domains + 1)]
    for n in candidates:
        if 2 <= n <= n_domains and config.batch_size % n == 0 and config.batch_size >= 2 * n:
            fields = " × ".join(config.groupby_fields)
            log.info("%s has %d domains (%s), %d in each batch.", config.algorithm, n_domains, fields, n)
            return n
    raise UserError(
        f"{config.algorithm} compares two or more domains in each batch, with equally many rows of each. Training has "
        f"{n_domains} and --batch_size is {config.batch_size}. Choose an even size of 4 or more, or other "
        "--groupby_fields."
    )
