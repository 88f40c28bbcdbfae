"""Self-contained pages. Jinja escapes every value, and a page's policy forbids any request."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

_FOLDER = Path(__file__).parent / "page"


def rendered(template: str, **values: Any) -> str:
    script, style = ((_FOLDER / name).read_text(encoding="utf-8") for name in ("tables.js", "style.css"))
    environment = Environment(loader=FileSystemLoader(_FOLDER), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(script=script, script_hash=script_hash, style=style, **values)
