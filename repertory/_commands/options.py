"""Options that commands in several files share."""

from typing import Annotated

from typer import Option

Trust = Annotated[
    bool,
    Option("--trust", help="Import the modules and read the variables that the folder names, whoever made it."),
]
