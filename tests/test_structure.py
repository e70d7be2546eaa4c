"""Rules of the engine's layout that the import linter cannot state."""

import ast
import re

import pytest

from earsweep.settings import COMMANDS
from tests.support import ROOT

pytestmark = pytest.mark.quick

ENGINE = ROOT / "engine" / "earsweep"
SOURCES = {file.relative_to(ENGINE).as_posix(): file.read_text() for file in ENGINE.rglob("*.py")}
# Anything else that differs between devices belongs in core/ops.py or core/tuning.py.
MAY_ASK_FOR_THE_DEVICE = {
    "diagnostics/backends.py",  # it reports on the device
    "imaging/dali.py",  # DALI's decoder has a CPU form and a GPU form
    "pipeline/masks.py",  # it warns that SAM is slow on a CPU
    "training/group.py",  # NCCL or Gloo
}


def test_jobs_holds_one_file_per_command_and_the_results():
    found = {name for name in SOURCES if name.startswith("jobs/")}
    assert found == {f"jobs/{name}.py" for name in (*COMMANDS, "results", "__init__")}


def test_few_files_outside_core_ask_which_device_they_are_on():
    asking = re.compile(r"\bis_(gpu|cuda|cpu)\b|\.type (==|!=|in|not in) |\btorch\.cuda\.")
    found = {name for name, text in SOURCES.items() if not name.startswith("core/") and asking.search(text)}
    assert found == MAY_ASK_FOR_THE_DEVICE


def test_tuning_values_are_read_when_they_are_used():
    """A value that is copied at import would not see a test's patch, or a user's."""

    def evaluated_at_import(node):
        yield node
        for child in (
            [node.args] if isinstance(node, ast.FunctionDef | ast.Lambda) else ast.iter_child_nodes(node)
        ):
            yield from evaluated_at_import(child)

    for name, text in SOURCES.items():
        assert "core.tuning import" not in text, name
        copied = [
            node for node in evaluated_at_import(ast.parse(text)) if getattr(node, "id", "") == "tuning"
        ]
        assert not copied, f"{name}, line {copied[0].lineno}"
