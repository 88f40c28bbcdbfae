"""Prints what the installed cdplugin offers, as JSON. a43dcd7.json is that commit's answer; never regenerate it."""

import contextlib
import inspect
import io
import json
import re

import cdplugin
from cdplugin.cli import main, run_expt

COMMANDS = ["list", "sweep", "report", "audit", "worksheet export", "worksheet import"]


def printed(command, arguments):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
        command(arguments)
    return output.getvalue()


def flags_in(usage):
    """Each flag, with the values that it lists."""
    flags = {}
    for line in re.findall(r"^  (-\S.*?)(?:  |$)", usage, re.MULTILINE):
        listed = re.search(r"[\w-]+(?:\|[\w-]+)+|(?<={)[\w,]+", line)
        for flag in re.findall(r"(?<![\w-])--?[a-z_]+", line):
            flags[flag] = re.split("[|,]", listed[0]) if listed else []
    return flags


def entries_in(listing):
    """Each registered name, with its options. An option's first value is its default."""
    entries = {}
    for name, options in re.findall(r"^  (\S.*?): .*\n(?: {6}(.*))?", listing + "\n", re.MULTILINE):
        entries[name] = {key: values.split("|") for key, values in re.findall(r"(\w+)=(\S*)", options)}
    return entries


def parameters_of(target):
    """Each parameter as [name, kind, default]."""
    parameters = inspect.signature(target).parameters.values()
    return [[p.name, p.kind.name, "REQUIRED" if p.default is p.empty else repr(p.default)] for p in parameters]


def surface():
    flags = {"run_expt.py": flags_in(printed(run_expt.main, ["--help"]))}
    for command in COMMANDS:
        flags[f"cdplugin {command}"] = flags_in(printed(main.main, [*command.split(), "--help"]))
    kinds = ("algorithms", "datasets", "models", "metrics")
    names = [name for name in sorted(cdplugin.__all__) if name != "UserError"]
    return {
        "flags": flags,
        "entries": {kind: entries_in(printed(main.main, ["list", kind])) for kind in kinds},
        "sweeps": re.findall(r"\w+", printed(main.main, ["list", "sweeps"]))[1:],
        "signatures": {name: parameters_of(getattr(cdplugin, name)) for name in names},
    }


if __name__ == "__main__":
    print(json.dumps(surface()))
