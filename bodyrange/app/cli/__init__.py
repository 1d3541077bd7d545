"""The command line. Commands import their dependencies lazily, so that ``--help`` starts quickly."""

import sys
from typing import Annotated
lazy from importlib import metadata

import typer

from bodyrange.app.cli import admin, export, label, operations, routes, training
from bodyrange.app.cli.common import print_message
from bodyrange.errors import BodyrangeError

app = typer.Typer(
    help="Identify the body region that a CT series shows, from its pixel data. Not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (label, admin, routes, operations, export, training):
    app.add_typer(module.commands)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"bodyrange {metadata.version('bodyrange')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. Print expected errors without a traceback, and exit with 1."""
    try:
        app(prog_name="bodyrange")
    except (BodyrangeError, OSError) as error:
        for line in f"error: {error}".split("\n"):
            print_message(line)
        sys.exit(1)
