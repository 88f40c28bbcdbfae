"""Amazon Review Data (Ni, Li and McAuley, 2019): fetching it, streaming it, and sampling it in bounded memory."""

import hashlib
import heapq
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

from cdplugin.core.errors import UserError
from cdplugin.data.downloads import Remote, fetch
from cdplugin.data.records import Records
from cdplugin.data.spellings import folded

ADDRESS = "https://mcauleylab.ucsd.edu/public_datasets/data/amazon_v2"
FOLDER = "amazon_reviews"
_KNOWN_SIZES = {"Appliances.json.gz": 68_569_830}  # no checksum is published
_TEXT = ("reviewText", "text", "review_body", "review")
_VERDICT = ("overall", "rating", "stars", "star_rating", "sentiment")
_CATEGORY = ("category", "domain", "product_category")
_STARS = {"1": 0, "2": 0, "3": None, "4": 1, "5": 1}
_SENTIMENTS = {"0": 0, "-1": 0, "negative": 0, "neg": 0, "neutral": None, "1": 1, "positive": 1, "pos": 1}
log = logging.getLogger(__name__)


def category_file(category: str, root_dir: str, download: bool, n_first: int | None = None) -> Path:
    """All its reviews, or the `n_first` of its five-core subset."""
    if not re.fullmatch(r"\w+", category):
        raise UserError(f"category={category!r} must be a name such as Video_Games. For a file, use path=.")
    shelf, stem = ("categoryFilesSmall", f"{category}_5") if n_first else ("categoryFiles", category)
    name = f"{stem}.json.gz"
    remote = Remote(f"{ADDRESS}/{shelf}/{name}", name, _KNOWN_SIZES.get(name), most_lines=n_first)
    return fetch([remote], Path(root_dir, FOLDER, f"{stem}_start.json.gz" if n_first else name), download)


def read_reviews(path: str | Path, need_category: bool = False) -> Iterator[tuple[str, int, str]]:
    """(text, 1 if positive else 0, category) for each review that has text and is not neutral."""
    required, optional = ([_TEXT, _VERDICT, _CATEGORY], []) if need_category else ([_TEXT, _VERDICT], [_CATEGORY])
    records = Records(path, required, optional)
    column = folded(records.source.header[records.columns[_VERDICT[0]]])
    meanings = dict(_SENTIMENTS if column == "sentiment" else _STARS)
    skipped: Counter[str] = Counter()
    for number, (text, verdict, *category) in records:
        if verdict not in meanings:
            if folded(verdict) not in meanings:
                expected = "0, 1, negative or positive" if column == "sentiment" else "1 to 5 stars"
                raise UserError(f"{records.where(number)}: {column} is {verdict!r}, not {expected}.")
            meanings[verdict] = meanings[folded(verdict)]
        sentiment = meanings[verdict]
        if need_category and not category[0]:
            raise UserError(f"{records.where(number)}: the category is empty.")
        if not text or sentiment is None:
            skipped["neutral" if text else "empty"] += 1
        else:
            yield text, sentiment, category[0] if category else ""
    log.info("%s: left out %d neutral reviews and %d without text.", path, skipped["neutral"], skipped["empty"])


def sample_distinct(texts: Iterable[tuple[Hashable, str]], most: int, seed: int) -> dict[Hashable, list[str]]:
    """Up to `most` distinct texts from each cell, in a random order that ignores the file's order.

    A text is ranked by its seeded hash, so copies meet. One that turns up in two cells is dropped.
    """
    spare = 2 * most + 100
    cells: dict[Hashable, dict[bytes, str]] = defaultdict(dict)
    for cell, text in texts:
        plain = " ".join(text.casefold().split()).encode()
        rank = hashlib.blake2b(plain, digest_size=12, key=str(seed).encode()).digest()
        kept = cells[cell]
        kept[rank] = min(kept.get(rank, text), text)
        if len(kept) > 2 * spare:
            cells[cell] = dict(heapq.nsmallest(spare, kept.items()))
    n_cells = Counter(rank for kept in cells.values() for rank in kept)
    if n_conflicts := sum(n > 1 for n in n_cells.values()):
        log.info("Left out %d texts that occur with different labels.", n_conflicts)
    ranked = {cell: [kept[r] for r in sorted(kept) if n_cells[r] == 1][:most] for cell, kept in cells.items()}
    return defaultdict(list, ranked)
