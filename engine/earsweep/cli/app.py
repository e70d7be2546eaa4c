"""The `earsweep` command. Each subcommand's flags are made from its settings class."""

import atexit
import gc
import sys
from collections.abc import Callable, Iterable
from dataclasses import MISSING, Field, fields
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from earsweep import api
from earsweep.cli.terminal import Terminal
from earsweep.core.errors import EarsweepError
from earsweep.core.memory import keep_freed_memory
from earsweep.core.version import VERSION
from earsweep.settings import COMMANDS
from earsweep.settings.base import option
from earsweep.settings.parse import REPEATABLE, as_paths, switch

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_JSON = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
_FIELDS = {entry.name: entry for settings in COMMANDS.values() for entry in fields(settings)}
_MANY = {option(name) for name, entry in _FIELDS.items() if entry.metadata["parse"] is as_paths}
_SWEEP = {entry.name: entry for entry in fields(COMMANDS["sweep"])}


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"earsweep {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """The exact EER of every layer of a network, for ear and periocular biometrics."""


def _execute(job: Callable[[Terminal], Any], as_json: bool) -> None:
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


def _parameter(entry: Field[Any], as_option: bool = False, hidden: bool = False) -> Parameter:
    """Values reach the settings class as text, and None means that the flag was not given."""
    parse, metavar, text = (entry.metadata[key] for key in ("parse", "metavar", "help"))
    if entry.default not in (MISSING, None, False, ()):
        shown = ",".join(map(str, entry.default)) if isinstance(entry.default, tuple) else entry.default
        text += f" Default: {shown}."
    kind: Any = bool | None if parse is switch else list[str] | None if parse in REPEATABLE else str | None
    if entry.metadata["positional"] and not as_option:
        default = typer.Argument(... if entry.default is MISSING else None, metavar=metavar, help=text)
    else:
        default = typer.Option(
            None, option(entry.name), metavar=metavar or None, help=text, show_default=False, hidden=hidden
        )
    return Parameter(entry.name, Parameter.KEYWORD_ONLY, default=default, annotation=kind)


class _Command(TyperCommand):
    """Reads `--with a b c` as three values. Otherwise b and c would pass for arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        for argument in args:
            if spread[-2:-1] and spread[-2] in _MANY and not argument.startswith("-"):
                spread.append(spread[-2])
            spread.append(argument)
        return super().parse_args(ctx, spread)


def _register(
    name: str, text: str | None, body: Callable[..., None], parameters: Iterable[Parameter]
) -> None:
    def command(**given: Any) -> None:
        body(**{key: value for key, value in given.items() if value not in (None, [])})

    json = Parameter("json", Parameter.KEYWORD_ONLY, default=False, annotation=_JSON)
    command.__signature__ = Signature([*parameters, json])  # type: ignore[attr-defined]
    app.command(name, help=text, cls=_Command)(command)


def _perform(command: str, /, json: bool, **given: Any) -> None:
    _execute(partial(api.perform, command, given), json)


def _run(config: str, json: bool, **given: Any) -> None:
    from earsweep.jobs.run import asks_for_json

    _execute(
        lambda terminal: api.run(config, progress=terminal, **given), json or asks_for_json(Path(config))
    )


for _name, _settings in COMMANDS.items():
    _register(_name, _settings.__doc__, partial(_perform, _name), map(_parameter, fields(_settings)))

_register(
    "run",
    "Run the command that a YAML file describes. Its keys are the flags' names; flags given here win. "
    "Those of `sweep` are listed, and those of every command are taken.",
    _run,
    [
        Parameter(
            "config", Parameter.KEYWORD_ONLY, default=typer.Argument(metavar="CONFIG.yaml"), annotation=str
        ),
        *(_parameter(entry, True, name not in _SWEEP) for name, entry in (_SWEEP | _FIELDS | _SWEEP).items()),
    ],
)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    keep_freed_memory()
    # Python's collector would walk the libraries' million objects again and again as they load, and at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    app(prog_name="earsweep")
