"""Turns a script's functions into its subcommands."""

from collections.abc import Callable

import typer


def run_one_of(description: str | None, *functions: Callable[..., None]) -> None:
    """Call the function that the command line names. Its parameters are the arguments, and its docstring the help."""
    app = typer.Typer(help=description, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    for function in functions:
        app.command()(function)
    app()
