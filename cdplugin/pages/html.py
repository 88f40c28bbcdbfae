"""Self-contained pages. Jinja escapes every value, and a page's policy forbids any request."""

import base64
import hashlib
import re
from difflib import SequenceMatcher
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

Pieces = list[tuple[str, bool]]  # of a text, each with whether it is edited
_SHARED = Path(__file__).parent / "templates"
_TOKEN = re.compile(r"\s*(?:\w+|[^\w\s])")


def rendered(template: Path, **values: object) -> str:
    """`template` lies in its product's folder. It extends base.html, and may import from table.html."""
    script, style = ((_SHARED / name).read_text(encoding="utf-8") for name in ("tables.js", "style.css"))
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    loader = FileSystemLoader([template.parent, _SHARED])
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(template.name).render(script=script, script_hash=script_hash, style=style, **values)


def highlighted(before: str, after: str, margin: int | None = None) -> tuple[Pieces, Pieces]:
    """With a `margin`, only so many words and marks are kept on each side of an edit."""
    old, new = _TOKEN.findall(before), _TOKEN.findall(after)
    steps = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    sides: tuple[Pieces, Pieces] = ([], [])
    for number, (kind, i, j, k, m) in enumerate(steps):
        for pieces, tokens in zip(sides, (old[i:j], new[k:m]), strict=True):
            text = "".join(tokens)
            if kind != "equal":
                word = text.lstrip()
                pieces += [(text.removesuffix(word), False), (word, True)]
                continue
            if margin is not None:
                text = _shortened(tokens, margin if number else 0, margin if number < len(steps) - 1 else 0)
            pieces.append((text, False))
    return [piece for piece in sides[0] if piece[0]], [piece for piece in sides[1] if piece[0]]


def _shortened(tokens: list[str], n_first: int, n_last: int) -> str:
    if len(tokens) <= n_first + n_last + 3:
        return "".join(tokens)
    return "".join([*tokens[:n_first], " …" if n_first else "…", *tokens[len(tokens) - n_last :]])
