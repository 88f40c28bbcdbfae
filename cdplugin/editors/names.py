"""The values of the `editor` option, and the files that some of them name."""

from collections.abc import Sequence
from typing import Any

from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.options import TOGGLE
from cdplugin.core.user_code import import_from_file_or_module, import_named
from cdplugin.data.kinds import InputKind, text_key
from cdplugin.data.records import Records, value_key
from cdplugin.data.tables import Table, code_of
from cdplugin.data.writing import unprotect
from cdplugin.datasets.interface import Dataset, input_kind
from cdplugin.editors.backgrounds import BackgroundEditor
from cdplugin.editors.base import Editor
from cdplugin.editors.simple import ColorEditor, RewriteTable, SuffixEditor
from cdplugin.editors.term_swap import IdentitySwap, NameSwap
from cdplugin.editors.word_swap import GenderSwap, WordSwap, WordToggle

OF_FIXED_CONTEXTS: dict[str, tuple[Any, int]] = {  # the class, and the most contexts
    "suffix": (SuffixEditor, 2),
    "color": (ColorEditor, 3),
    "gender": (GenderSwap, 2),
}
OF_TERMS = {"names": NameSwap, "identity": IdentitySwap}
_BUILT_IN = [*OF_FIXED_CONTEXTS, *OF_TERMS, "background"]


_WITH_AN_ARGUMENT = {"words": "FILE", "rewrites": "FILE", TOGGLE: "PHRASE"}


def is_own_editor(name: str) -> bool:
    """Whether the name is a module:function."""
    return ":" in name and name.partition(":")[0] not in _WITH_AN_ARGUMENT


def parts_of_name(name: str, inputs: InputKind) -> tuple[str, str]:
    """The kind of editor and its argument, if it is one of ours and fits the inputs. A user's own is "function"."""
    kind, _, argument = name.partition(":")
    if name not in _BUILT_IN and not argument:
        others = [f"{prefix}:{what}" for prefix, what in _WITH_AN_ARGUMENT.items()]
        raise unknown("editor", name, [*_BUILT_IN, *others, "module:function"])
    if is_own_editor(name):
        return "function", ""
    edited = "image" if kind in ("color", "background") else "text"
    if inputs.name != edited:
        raise UserError(f"editor={kind} edits {edited}, but this dataset holds {inputs.name}.")
    return kind, argument


def editor_named(name: str, dataset: Dataset) -> Editor:
    (kind, argument), contexts = parts_of_name(name, input_kind(dataset)), dataset.rows.z.values
    if kind == "function":
        return own_editor(name)
    most = OF_FIXED_CONTEXTS[kind][1] if kind in OF_FIXED_CONTEXTS else len(contexts)
    if not 2 <= len(contexts) <= most:
        wanted = "at least 2" if len(contexts) < 2 else f"at most {most}"
        raise UserError(f"editor={kind} needs {wanted} attribute values, but the data has {listing(contexts)}.")
    if kind in OF_FIXED_CONTEXTS:
        return OF_FIXED_CONTEXTS[kind][0]()
    if kind in OF_TERMS:
        return OF_TERMS[kind](contexts)
    if kind == TOGGLE:
        if not dataset.rows.z.is_flag:
            raise UserError(f"editor={TOGGLE} needs the words as the attribute. Give them as attribute_words too.")
        return WordToggle(argument)
    if kind == "words":
        return word_list(argument, contexts)[0]
    if kind == "rewrites":
        return rewrite_table(argument, contexts)[0]
    if not isinstance(dataset.editor, BackgroundEditor):
        raise UserError("editor=background needs a mask of each image. Add masks=FOLDER to waterbirds or table.")
    return dataset.editor


def own_editor(name: str) -> Editor:
    return import_from_file_or_module(name) if name.rpartition(":")[0].endswith(".py") else import_named(name)


def word_list(path: str, contexts: Sequence[str] = ()) -> tuple[WordSwap, int]:
    """The editor, and its number of contexts. Without `contexts`, every column is one."""
    try:
        records = Records(path, contexts or ["*"])
    except UserError as error:
        rule = f"A word list needs a column for each attribute value ({listing(contexts)})." if contexts else ""
        raise UserError(f"{rule} {error}".strip()) from None
    records.skips_repeated_header = False  # the contexts' own names may well be words to swap
    contexts = contexts or records.names
    if len(contexts) < 2:
        raise UserError(f"{path} has one column. A word list has one for each context, with words to swap in a row.")
    table = Table.of_records(records).complete([], contexts)
    return WordSwap(list(zip(*(table.texts(context) for context in contexts), strict=True))), len(contexts)


def rewrite_table(path: str, contexts: Sequence[str] = ()) -> tuple[RewriteTable, int]:
    """The editor, and its number of contexts. Without `contexts`, they are those that the file names."""
    columns = ["text", "target", "rewrite"]
    table = Table.read(path, columns, ["assumed"]).complete([], columns, " (a worksheet must be imported first)")
    assumed = list(map(unprotect, table.texts("assumed"))) if "assumed" in table else [""] * len(table)
    texts, targets, rewrites = (list(map(unprotect, table.texts(column))) for column in columns)
    contexts = contexts or sorted({value_key(name) for name in (*assumed, *targets) if name})

    def code(name: str) -> int:
        return code_of(name, contexts, f"context in {path},")

    entries = (
        (text_key(text), code(source) if source else None, code(target), rewrite)
        for text, source, target, rewrite in zip(texts, assumed, targets, rewrites, strict=True)
    )
    return RewriteTable(entries), len(contexts)
