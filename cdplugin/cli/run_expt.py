"""The run_expt.py command."""

import sys
from collections.abc import Sequence

from cdplugin.core.errors import exit_status
from cdplugin.core.global_state import spare_the_collector
from cdplugin.runs.flags import parse_flags, peek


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
    from cdplugin.runs.settings import resolve

    run(resolve(typed))


if __name__ == "__main__":
    raise SystemExit(main())
