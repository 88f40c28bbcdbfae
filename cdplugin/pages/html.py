"""Self-contained pages. Jinja escapes every value, and a page's policy forbids any request."""

import base64
import hashlib
import re
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

_FOLDER = Path(__file__).parent / "templates"


def rendered(template: str, **values: Any) -> str:
    script, style = ((_FOLDER / name).read_text(encoding="utf-8") for name in ("tables.js", "style.css"))
    environment = Environment(loader=FileSystemLoader(_FOLDER), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(script=script, script_hash=script_hash, style=style, **values)


Pieces = list[tuple[str, bool]]  # each with whether it is edited
_TOKEN = re.compile(r"\s*(?:\w+|[^\w\s])")


def highlighted(before: str, after: str, margin: int | None = None) -> tuple[Pieces, Pieces]:
    """With a `margin`, only so many words and marks are kept on each side of an edit."""
    old, new = _TOKEN.findall(before), _TOKEN.findall(after)
    sides: tuple[Pieces, Pieces] = ([], [])
    for kind, i, j, k, m in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        for pieces, tokens, start, end in ((sides[0], old, i, j), (sides[1], new, k, m)):
            text = "".join(tokens[start:end])
            if kind != "equal":
                word = text.lstrip()
                pieces += [(text[: len(text) - len(word)], False), (word, True)]
            elif margin is None:
                pieces.append((text, False))
            else:
                pieces.append(
                    (
                        _shortened(
                            tokens[start:end], margin * (i > 0 or k > 0), margin * (j < len(old) or m < len(new))
                        ),
                        False,
                    )
                )
    return [piece for piece in sides[0] if piece[0]], [piece for piece in sides[1] if piece[0]]


def _shortened(tokens: list[str], n_first: int, n_last: int) -> str:
    if len(tokens) <= n_first + n_last + 3:
        return "".join(tokens)
    return "".join([*tokens[:n_first], " …" if n_first else "…", *tokens[len(tokens) - n_last :]])
