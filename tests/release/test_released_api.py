"""A program written against a release keeps working."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.surface import surface
from tests.support import ROOT

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "a43dcd7.json").read_text())
CHANGED_DEFAULTS = ("prior", "calibrated", "tau")  # each has its step in CHANGELOG.md


@pytest.fixture(scope="module")
def today():
    return surface()


@pytest.mark.slow
def test_a_program_on_the_whole_public_api(tiny_bert):
    command = [sys.executable, HERE / "program.py", ROOT / "tests/standin_checkout", tiny_bert]
    assert subprocess.check_output(command, text=True).endswith("The program ran to its end.\n")


def test_the_program_uses_every_released_name():
    program = (HERE / "program.py").read_text()
    assert [name for name in RELEASED["signatures"] if name not in program] == []


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_remains_with_its_values(command, today):
    for flag, values in RELEASED["flags"][command].items():
        assert set(values) <= set(today["flags"][command][flag]), flag


@pytest.mark.parametrize("kind", RELEASED["entries"])
def test_every_registered_name_remains_with_its_options_and_their_defaults(kind, today):
    for name, options in RELEASED["entries"][kind].items():
        now = today["entries"][kind][name]
        for option, values in options.items():
            assert option in CHANGED_DEFAULTS or values[0] in ("REQUIRED", now[option][0]), (name, option)
            assert set(values[1:]) <= set(now[option]), (name, option)
        assert all(values != ["REQUIRED"] for option, values in now.items() if option not in options), name


def test_every_installed_sweep_remains(today):
    assert set(RELEASED["sweeps"]) <= set(today["sweeps"])


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_every_parameter_keeps_its_name_place_and_default(name, today):
    before, now = RELEASED["signatures"][name], today["signatures"][name]
    by_name = {parameter: (position, kind, default) for position, (parameter, kind, default) in enumerate(now)}
    for position, (parameter, kind, default) in enumerate(before):
        position_now, kind_now, default_now = by_name.pop(parameter)
        assert kind_now == kind and (parameter in CHANGED_DEFAULTS or default in ("REQUIRED", default_now)), parameter
        assert position_now == position or not kind.startswith("POSITIONAL"), parameter
    assert all(default != "REQUIRED" or kind.startswith("VAR_") for _, kind, default in by_name.values())
