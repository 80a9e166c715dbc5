"""The manual's commands have the options that it gives them, and name examples that exist."""

import re
import shlex
from importlib import import_module

import pytest
from typer.main import get_command

from tests.manual.pages import ROOT, blocks

SCRIPTS = [
    script
    for script in blocks("sh", "console")
    if re.search("fedfare |examples/", script.values[0])
]
NOT_SHIPPED = {"examples/heart-disease/patients.csv"}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script(script, monkeypatch):
    monkeypatch.setenv("FEDFARE_TOKEN", "a token")
    for line in re.findall(r"(?:^|\$ |\$\()fedfare ([^>|)\n]+)", script.replace("\\\n", ""), re.M):
        name, *arguments = shlex.split(line, comments=True)
        command = get_command(import_module(f"fedfare.cli.{name}").app)
        if hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        # Parses the arguments, and raises for a wrong one.
        command.make_context(name, arguments)
    examples = set(re.findall(r"examples/[\w./-]+", script)) - NOT_SHIPPED
    assert [example for example in examples if not (ROOT / example).exists()] == []
