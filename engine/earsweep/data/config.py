"""Read the YAML file of `earsweep run`: a command and its settings."""

from pathlib import Path
from typing import Any

import yaml

from earsweep.core.errors import EarsweepError, suggest
from earsweep.core.limits import MAX_TEXT_BYTES
from earsweep.data.table import read_text
from earsweep.settings import COMMANDS
from earsweep.settings.parse import column_name, switch


def _parts(node: yaml.Node) -> list[yaml.Node]:
    """Return a mapping's keys and values, a list's items, or else the node itself."""
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def read_config(path: Path) -> tuple[str, dict[str, Any]]:
    """Return the command (`sweep` by default) and its settings by flag name. Values stay text."""
    # `safe_load` would read the layer 4.10 as 4.1 and the subject 010 as 8, and let a repeated key pass.
    try:
        document = yaml.compose(read_text(path, MAX_TEXT_BYTES), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise EarsweepError(f"{path}: is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, yaml.MappingNode):
        raise EarsweepError(f"{path}: holds no settings. Write one `key: value` per line.")

    settings: dict[str, Any] = {}
    for key, node in document.value:
        name = column_name(str(key.value).lstrip("-"))
        where = f"{path}, line {key.start_mark.line + 1}"
        if name in settings:
            raise EarsweepError(f"{where}: `{key.value}` is set twice. Keep one.")
        if not all(isinstance(part, yaml.ScalarNode) for part in _parts(node)):
            raise EarsweepError(f"{where}: `{key.value}` nests too deeply. Give a value or a list.")
        is_null = node.tag == "tag:yaml.org,2002:null"
        settings[name] = None if is_null else yaml.BaseLoader("").construct_document(node)
    command = str(settings.pop("command", None) or "sweep").lower()
    if command not in COMMANDS:
        raise EarsweepError(f"{path}: unknown command `{command}`.{suggest(command, COMMANDS)}")
    return command, settings


def asks_for_json(path: Path) -> bool:
    """Return whether the file sets `json: true`. Errors in it are reported later, when it is run."""
    try:
        return switch(read_config(path)[1].get("json"))
    except (EarsweepError, OSError, ValueError):
        return False
