"""The `earsweep` command. Each subcommand's flags are made from its settings class."""

import atexit
import gc
import sys
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from earsweep import api
from earsweep.cli.terminal import Terminal
from earsweep.core.errors import EarsweepError
from earsweep.core.memory import keep_freed_memory
from earsweep.core.version import VERSION
from earsweep.settings import COMMANDS, TASKS
from earsweep.settings.base import Settings, help_text, option
from earsweep.settings.parse import REPEATABLE, paths, switch

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_JSON = Annotated[bool, typer.Option("--json", help="Print the result as JSON.", rich_help_panel="Output")]
_FIELDS = {entry.name: entry for settings in COMMANDS.values() for entry in fields(settings)}
_MANY = {option(name) for name, entry in _FIELDS.items() if entry.metadata["parse"] is paths}
# The order of the headings in `--help`. Any other topic is a command's own, and comes first.
_TOPICS = "Data", "Model", "Scoring", "Output", "Alignment", "Masks and landmarks", "HOG and SIFT", "Hardware"


class _HidesTypes:
    """Leaves `<bool>` and `<str>` out of `--help`. Flags that take a value show their own placeholder."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for parameter in ctx.command.get_params(ctx):
            if parameter.param_type_name == "argument" or parameter.is_flag:
                parameter.display_type_rich = lambda ctx: None
        super().format_help(ctx, formatter)  # type: ignore[misc]


class _Group(_HidesTypes, TyperGroup):
    pass


class _Command(_HidesTypes, TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Read `--with a b c` as three values. Otherwise b and c would pass for arguments."""
        spread: list[str] = []
        for argument in args:
            if spread[-2:-1] and spread[-2] in _MANY and not argument.startswith("-"):
                spread.append(spread[-2])
            spread.append(argument)
        return super().parse_args(ctx, spread)


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"earsweep {VERSION}")
        raise typer.Exit


@app.callback(cls=_Group)
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """The exact EER of every layer of a network, for ear and periocular biometrics.

    Example: earsweep sweep ears --model resnet18.a1_in1k --size 112 --out runs/resnet18
    """


def _execute(job: Callable[[Terminal], Any], as_json: bool) -> None:
    """Run a job and print its result. Exits with 1 for a failed check, 2 for an error and 130 for Ctrl-C."""
    with Terminal() as terminal:
        try:
            result = job(terminal)
        except EarsweepError as error:
            terminal.say(f"Error: {error}", "red")
            raise typer.Exit(2) from None
        except KeyboardInterrupt:
            terminal.say("Stopped. Finished work is kept: run the same command again to resume.", "yellow")
            raise typer.Exit(130) from None
    from earsweep.cli.show import show, show_json

    if result is not None:  # under `torchrun`, only the first process has one
        (show_json if as_json else show)(result)
    if getattr(result, "ok", True) is False:
        raise typer.Exit(1)


def _parameter(entry: Field[Any], topic: str | None, as_option: bool = False) -> Parameter:
    """Turn a field into an argument or a flag, hidden if it has no topic. Its value is passed on as text."""
    parse = entry.metadata["parse"]
    metavar = entry.metadata["metavar"]
    text = help_text(entry)
    kind: Any = bool | None if parse is switch else list[str] | None if parse in REPEATABLE else str | None
    if entry.metadata["positional"] and not as_option:
        default = typer.Argument(... if entry.default is MISSING else None, metavar=metavar, help=text)
    else:
        shown: Any = {"metavar": metavar or None, "help": text, "rich_help_panel": topic, "hidden": not topic}
        default = typer.Option(None, option(entry.name), show_default=False, **shown)
    return Parameter(entry.name, Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _parameters(settings: type[Settings], as_options: bool = False) -> list[Parameter]:
    def rank(entry: Field[Any]) -> tuple[int, bool]:
        topic = settings.topics[entry.name]
        return _TOPICS.index(topic) if topic in _TOPICS else -1, entry.name not in ("model", "out")

    entries = sorted(fields(settings), key=rank)
    return [_parameter(entry, settings.topics[entry.name], as_options) for entry in entries]


def _register(name: str, task: str, doc: str | None, body: Callable, flags: list[Parameter]) -> None:
    """Add a subcommand, under the heading `task`, that calls `body` with the flags that were given."""

    def command(**given: Any) -> None:
        body(**{key: value for key, value in given.items() if value not in (None, [])})

    json = Parameter("json", Parameter.KEYWORD_ONLY, default=False, annotation=_JSON)
    command.__signature__ = Signature([*flags, json])  # type: ignore[attr-defined]
    app.command(name, help=doc, cls=_Command, rich_help_panel=task)(command)


def _perform(command: str, /, json: bool, **given: Any) -> None:
    _execute(partial(api.perform, command, given), json)


def _run(config: str, json: bool, **given: Any) -> None:
    """Run the command that a YAML file describes, with the flags' names as keys.

    Flags given here replace the file's values. Those of `sweep` are listed, and those of every command work.

    Example: earsweep run configs/resnet18.yaml --data ears
    """
    from earsweep.data.config import asks_for_json

    as_json = json or asks_for_json(Path(config))
    _execute(lambda terminal: api.run(config, progress=terminal, **given), as_json)


def _register_all() -> None:
    for task, commands in TASKS.items():
        for name, settings in commands.items():
            _register(name, task, settings.__doc__, partial(_perform, name), _parameters(settings))
    sweep = COMMANDS["sweep"]
    file = typer.Argument(metavar="CONFIG.yaml")
    flags = [Parameter("config", Parameter.KEYWORD_ONLY, default=file, annotation=str)]
    flags += _parameters(sweep, as_options=True)
    flags += [_parameter(entry, None, True) for name, entry in _FIELDS.items() if name not in sweep.topics]
    _register("run", "Get started", _run.__doc__, _run, flags)


_register_all()


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    keep_freed_memory()
    # Python's collector would walk the libraries' million objects again and again as they load, and at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    app(prog_name="earsweep")
