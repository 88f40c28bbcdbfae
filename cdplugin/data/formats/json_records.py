"""JSON documents and JSON lines, with a column for each key."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.data.formats.source import Lacking, Source
from cdplugin.data.text_files import TextFile

MAX_NESTING = 100
MAX_JSON_CHARACTERS = 2**30  # one JSON document is held in memory; JSON lines stream
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


def open_json(text: TextFile, start: str, lacking: Lacking, finds_every_key: bool) -> Source:
    path = text.path
    leading = list(islice((line for line in text.lines(MAX_JSON_CHARACTERS) if line.strip()), 2))
    # In JSON lines, the second line opens a record too; in one indented document it does not.
    is_lines = start[0] == "{" and len(leading) == 2 and leading[1].lstrip().startswith("{")
    is_lines = is_lines or (start[0] == "{" and len(leading) == 2 and leading[0].rstrip().endswith("}"))
    in_document = [] if is_lines else _records_in(_parse(_whole(text), path, 1), lacking)
    unit = "line" if is_lines else "record"

    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        records: Iterable[tuple[int, Any]] = enumerate(in_document, 1)
        if is_lines:
            records = ((n, _parse(line, path, n)) for n, line in enumerate(text.lines(), 1) if line.strip())
        for number, record in records:
            if not isinstance(record, dict):
                raise UserError(f'{path}, {unit} {number}: expected an object such as {{"text": "..."}}.')
            yield number, record

    # Records may omit keys, so look ahead until the required ones have all been seen.
    spellings: dict[str, None] = {}
    apart: set[str] = set()  # such as Id and id within one record, which are then two columns
    for count, (_, record) in enumerate(objects(), 1):
        spellings.update(dict.fromkeys(record))
        if finds_every_key and len(uses := Counter(map(_key, record))) < len(record):
            apart.update(name for name in record if uses[_key(name)] > 1)
        if not finds_every_key and count % 1000 == 0 and (not lacking(list(spellings)) or count >= 100_000):
            break
    first_spellings = {_key(spelling): spelling for spelling in reversed(spellings)}
    header = [name for name in spellings if name in apart or first_spellings[_key(name)] == name]
    keys = list(map(_key, header))
    if not finds_every_key:
        header = keys

    def cells(record: dict[str, Any]) -> list[Any]:
        by_key = {_key(name): value for name, value in record.items()}
        return [record.get(name) if name in apart else by_key.get(key) for name, key in zip(header, keys, strict=True)]

    return Source(str(path), header, lambda _: ((n, cells(record)) for n, record in objects()), unit)


def _key(name: str) -> str:
    return name.strip().casefold()


def _whole(text: TextFile) -> str:
    whole = io.StringIO()
    for line in text.lines(MAX_JSON_CHARACTERS):
        if whole.write(line) and whole.tell() > MAX_JSON_CHARACTERS:
            raise UserError(f"{text.path} is over the limit for one JSON document. Save it as JSON lines.")
    return whole.getvalue()


def _parse(text: str, path: Path, line: int) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING:
        marks = np.frombuffer(re.sub(r"[^\[\]{}]+", "", _JSON_STRING.sub("", text)).encode(), np.uint8)
        if np.where(np.isin(marks, list(b"[{")), 1, -1).cumsum().max(initial=0) > MAX_NESTING:
            raise UserError(f"{path}, line {line}: nested past the limit of {MAX_NESTING} levels.")
    try:
        return json.loads(text.rstrip(), strict=False)
    except ValueError as error:
        where, cause = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise UserError(f"{path}, line {where}: malformed JSON ({cause}). Correct or remove that line.") from None


def _records_in(document: Any, lacking: Lacking) -> Iterable[Any]:
    if isinstance(document, list):
        return document
    if isinstance(document, dict) and document:
        columns = list(document.values())
        if not lacking(list(document)):
            if all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns):
                return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
            if all(isinstance(c, dict) for c in columns):  # what pandas writes by default
                index = dict.fromkeys(chain.from_iterable(columns))
                return [{name: column.get(i) for name, column in document.items()} for i in index]
        lists = [value for value in columns if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(lists) == 1 and lacking(list(document)):
            return lists[0]
    return [document]
