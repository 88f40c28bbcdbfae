"""The values of the `editor` option, and the files that some of them name."""

from typing import Any

from cdplugin.causal.editors import ColorEditor, RewriteTable, SuffixEditor
from cdplugin.causal.protocols import Editor
from cdplugin.causal.word_swap import GenderSwap, WordSwap
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.user_code import import_named
from cdplugin.datasets.interface import Dataset, input_kind
from cdplugin.files.records import Records
from cdplugin.files.tables import Table, code_of
from cdplugin.files.writing import unprotect
from cdplugin.inputs.text import text_key

_BUILT_IN: dict[str, tuple[Any, str, int]] = {  # class, input, most contexts
    "suffix": (SuffixEditor, "text", 2),
    "color": (ColorEditor, "image", 3),
    "gender": (GenderSwap, "text", 2),
}


def editor_named(name: str, dataset: Dataset) -> Editor:
    kind, _, argument = name.partition(":")
    contexts = dataset.rows.z.values

    def require(modality: str, most_contexts: int = len(contexts)) -> None:
        if input_kind(dataset).name != modality:
            raise UserError(f"editor={kind} edits {modality}, but this dataset holds {input_kind(dataset).name}.")
        if not 2 <= len(contexts) <= most_contexts:
            wanted = "at least 2" if len(contexts) < 2 else f"at most {most_contexts}"
            raise UserError(f"editor={kind} needs {wanted} attribute values, but the data has {listing(contexts)}.")

    if name in _BUILT_IN:
        require(*_BUILT_IN[name][1:])
        return _BUILT_IN[name][0]()
    if not argument:
        raise unknown("editor", name, [*_BUILT_IN, "words:FILE", "rewrites:FILE", "module:function"])
    if kind == "words":
        require("text")
        try:
            records = Records(argument, contexts)
        except UserError as error:
            rule = f"A word list needs a column for each attribute value ({listing(contexts)})."
            raise UserError(f"{rule} {error}") from None
        records.skips_repeated_header = False  # the contexts' own names may well be words to swap
        table = Table.of_records(records).complete([], contexts)
        return WordSwap(list(zip(*(table.texts(context) for context in contexts), strict=True)))
    if kind == "rewrites":
        require("text")
        return _rewrites(argument, contexts)
    return import_named(name)


def _rewrites(path: str, contexts: tuple[str, ...]) -> RewriteTable:
    columns = ["text", "target", "rewrite"]
    table = Table.read(path, columns, ["assumed"]).complete([], columns, " (a worksheet must be imported first)")
    assumed = table.texts("assumed") if "assumed" in table else [""] * len(table)
    texts, targets, rewrites = (map(unprotect, table.texts(column)) for column in columns)

    def code(name: str) -> int:
        return code_of(name, contexts, f"context in {path},")

    return RewriteTable(
        (text_key(text), code(unprotect(source)) if source else None, code(target), rewrite)
        for text, source, target, rewrite in zip(texts, assumed, targets, rewrites, strict=True)
    )
