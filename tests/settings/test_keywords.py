"""The typed keywords cannot drift from the settings classes."""

import inspect
from dataclasses import MISSING, fields

import pytest

import earsweep
from earsweep.settings import COMMANDS, keywords
from earsweep.settings.base import help_text
from tests.support import ROOT, python

pytestmark = pytest.mark.quick


def test_the_keywords_file_is_what_make_keywords_writes():
    pytest.importorskip("ruff")
    source = python(ROOT / "tools/keywords.py", check=True).stdout
    formatted = python("-m", "ruff", "format", "-", input=source, cwd=ROOT, check=True).stdout
    assert (ROOT / "engine/earsweep/settings/keywords.py").read_text() == formatted, "run `make keywords`"


@pytest.mark.parametrize("command", COMMANDS)
def test_a_functions_keywords_and_parameters_are_its_settings(command):
    code = getattr(earsweep, command).__code__  # as a type checker sees it, unlike `inspect.signature`
    own = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    typed = getattr(keywords, f"{command.title()}Keywords").__annotations__.keys() - {"progress"}
    assert sorted([*own, *typed]) == sorted(entry.name for entry in fields(COMMANDS[command]))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_signature_and_the_docstring_give_every_keyword(command):
    function = getattr(earsweep, command)
    parameters = inspect.signature(function).parameters
    for entry in fields(COMMANDS[command]):
        parameter = parameters[entry.name]
        assert parameter.default == (parameter.empty if entry.default is MISSING else entry.default)
        assert parameter.annotation is not parameter.empty
        assert f"{entry.name}: {help_text(entry)}" in function.__doc__
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values())
