"""The `fnplane open` command."""

import webbrowser
from typing import Annotated

import typer

from fnplane.commands.common import ApiCommand, FunctionName, connect, report, wants_json
from fnplane.commands.options import argument, flag

app = typer.Typer()


@app.command("open", cls=ApiCommand)
def open_in_browser(
    context: typer.Context,
    name: FunctionName,
    path: Annotated[str, argument("The path to open. Default: /.", "PATH")] = "/",
    print_link: Annotated[bool, flag("--print", "Print the sign-in link instead of opening it.")] = False,
) -> None:
    """Open a function's web page in your browser, which can then call that function as you for up to 12 hours."""
    link = connect(context).browser_link(name, path)
    is_open = not (print_link or wants_json(context)) and webbrowser.open(link)
    report(context, {"url": link}, f"Opened {name} in your browser." if is_open else link)
