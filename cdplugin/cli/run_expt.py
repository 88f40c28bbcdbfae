"""The run_expt.py command."""

import sys
from collections.abc import Sequence

from cdplugin.cli.exits import exit_status
from cdplugin.runs.flags import parse_flags, peek


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _run(sys.argv[1:] if arguments is None else list(arguments)))


def _run(arguments: list[str]) -> None:
    if "wilds_dir" in peek(arguments, "wilds_dir")[0]:
        from cdplugin.hosts.wilds.launch import run_checkout

        return run_checkout(arguments)
    typed = parse_flags(arguments)
    from cdplugin.hosts.builtin.runner import run
    from cdplugin.runs.settings import resolve

    run(resolve(typed), typed)


if __name__ == "__main__":
    raise SystemExit(main())
