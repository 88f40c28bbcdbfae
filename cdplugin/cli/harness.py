"""cdplugin harness."""

import argparse
from pathlib import Path
from typing import Any

from cdplugin.cli.command import add_command


def add_to(commands: Any) -> None:
    add = add_command(commands, "harness", run_in_harness).add_argument
    add("harness", choices=["domainbed", "subpopbench"])
    add("checkout", type=Path, metavar="DIR", help="a clone of the harness")
    add("script", choices=["train", "sweep", "collect_results"])
    add("arguments", nargs=argparse.REMAINDER, metavar="...", help="the script's own, which its --help lists")


def run_in_harness(harness: str, checkout: Path, script: str, arguments: list[str]) -> None:
    """Run a script of DomainBed or SubpopBench with our algorithms registered.

    The checkout is not changed. cdplugin report reads the folders that the script writes.
    """
    from cdplugin.hosts.domainbed import DomainBed
    from cdplugin.hosts.subpopbench import SubpopBench

    (DomainBed if harness == "domainbed" else SubpopBench)(checkout, script, arguments).run()
