import re
import shlex

import pytest

from earsweep import api
from earsweep.settings import COMMANDS, TASKS
from earsweep.settings.base import Settings
from tests.support import ROOT, call

pytestmark = pytest.mark.quick


@pytest.fixture
def shown(monkeypatch):
    """Gives a command's `--help` as plain text, with no line wrapped."""
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 300)
    return lambda *command: re.sub(r"\x1b\[[\d;]*m", "", call(*command, "--help").stdout)


def panels(text):
    """The first word of each line, by the heading of its panel."""
    found = re.findall(r"(?s)[╭┌]─ (.+?) ─.*?\n(.*?)[╰└]", text)
    return {heading: re.findall(r"(?m)^│[ *]+(\S+)", body) for heading, body in found}


def test_commands_are_grouped_by_task(shown):
    expected = {task: [*commands] for task, commands in TASKS.items()}
    expected["Get started"].append("run")
    assert panels(shown()) == {"Options": ["--version", "--help"], **expected}


@pytest.mark.parametrize("command", [*COMMANDS, "run"])
def test_every_flag_has_a_topic_and_the_example_is_a_valid_command(shown, monkeypatch, command):
    text, performed = shown(command), []
    assert panels(text)["Options"] == ["--help"]

    def perform(name, given, progress):
        performed.append(given if isinstance(given, Settings) else COMMANDS[name].parse(given))

    monkeypatch.setattr(api, "perform", perform)
    monkeypatch.chdir(ROOT)  # the example of `run` names a shipped config
    call(command, *shlex.split(re.search(rf"Example: earsweep {command} (.+)", text)[1]))
    assert [type(settings) for settings in performed] == [COMMANDS["sweep" if command == "run" else command]]
