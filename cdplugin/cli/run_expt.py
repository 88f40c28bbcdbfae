"""The run_expt.py command."""

import sys
from collections.abc import Sequence
from typing import Any

from cdplugin.core import registry
from cdplugin.core.errors import UserError, exit_status
from cdplugin.core.global_state import spare_the_collector
from cdplugin.runs.flags import FLAGS, Parser, add_flag, peek, unknown_flag


def main(arguments: Sequence[str] | None = None) -> int:
    """Without `arguments` this is the command itself, and may tune its process for good."""
    if arguments is None:
        return exit_status(lambda: _run(sys.argv[1:], owns_process=True))
    return exit_status(lambda: _run(list(arguments), owns_process=False))


def _run(arguments: list[str], owns_process: bool) -> None:
    if "wilds_dir" in peek(arguments, "wilds_dir")[0]:
        from cdplugin.hosts.wilds.launch import run_checkout

        return run_checkout(arguments)
    typed = parse_flags(arguments)  # before the slow imports, for --help and for a mistyped flag
    if owns_process:
        spare_the_collector()
    from cdplugin.core.devices import best_device, keep_freed_memory

    if owns_process and (typed.get("device") == ["cpu"] or best_device().type == "cpu"):
        keep_freed_memory()
    from cdplugin.hosts.builtin.runner import run
    from cdplugin.predictors.base_scores import scorer_of
    from cdplugin.runs.settings import resolve

    run(config := resolve(typed), base=scorer_of(config))


def _parser() -> Parser:
    parser = Parser(
        prog="run_expt.py",
        usage="run_expt.py --algorithm NAME [-d DATASET] [flags]",
        description="Train a classifier and measure its reliance on a shortcut. Takes WILDS's flags.",
    )
    names = {kind: ", ".join(getattr(registry, kind).targets) for kind in ("datasets", "algorithms", "models")}
    titles = dict.fromkeys(flag.section for flag in FLAGS.values())
    sections = {title: parser.add_argument_group(title) for title in titles}
    for name, flag in FLAGS.items():
        add_flag(sections[flag.section], name, flag.help.format(**names))
    return parser


def parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """The flags that were typed, for the built-in runner."""
    given, rest = _parser().parse_known_args(arguments)
    if rest and rest[0].startswith("-"):
        raise unknown_flag(rest[0].lstrip("-").partition("=")[0])
    if rest:
        raise UserError(
            f"Unexpected {rest[0]!r}. Options go after --dataset_kwargs or --algorithm_kwargs. "
            "To try several values of a flag, list them in a sweep file."
        )
    return vars(given)


if __name__ == "__main__":
    raise SystemExit(main())
