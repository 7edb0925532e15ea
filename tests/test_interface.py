"""What release 0.1 offered is still there. The fixture was read from that release."""

import argparse
import importlib
import inspect
import json
import pathlib
import pkgutil
import re

import pytest

from crec_jax.config import flat_config, load_packaged

RELEASED = json.loads((pathlib.Path(__file__).parent / "fixtures/interface_0.1.json").read_text())


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"crec_jax.commands.{command}").add_arguments(parser)
    usage, flags = (
        x.replace("_", "-") for x in (parser.format_usage(), RELEASED["flags"][command])
    )
    assert set(flags.split()) <= set(re.findall(r"--[\w-]+", usage))


@pytest.mark.parametrize("preset", RELEASED["keys"])
def test_a_preset_keeps_its_keys(preset):
    keys = f"{RELEASED['keys']['']} {RELEASED['keys'][preset]}"
    assert set(keys.split()) <= flat_config(load_packaged(preset)).keys()


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_a_name_keeps_its_parameters_in_their_places(name):
    found, before = pkgutil.resolve_name(name), RELEASED["parameters"][name].split()
    if before:
        signature = inspect.signature(found)
        assert list(signature.parameters)[: len(before)] == before
        signature.bind(*before)  # Whatever was added has a default.
