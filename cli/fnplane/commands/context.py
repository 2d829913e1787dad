"""The `fnplane context` commands, which manage contexts.

A context is a control plane's address and credential, saved under a name by `fnplane login`.
"""

import os
from typing import Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import ErrorReportingCommand, complete_context_names
from fnplane.commands.options import flag

app = typer.Typer()

ContextName = Annotated[
    str, typer.Argument(metavar="NAME", help="The context's name.", autocompletion=complete_context_names)
]


def print_current_context(name: str) -> None:
    """Print which context (saved login) is now in use, and warn if an environment variable overrides it."""
    output.print_line(f"The context {name} is now in use.")
    for variable in filter(os.getenv, ("FNPLANE_SERVER", "FNPLANE_PLANE", "FNPLANE_DATA_DIR")):
        output.print_note(f"But while {variable} is set, it overrides the context.")


@app.command("list", cls=ErrorReportingCommand)
def list_contexts(json: Annotated[bool, flag("--json", "Print JSON, for scripts.")] = False) -> None:
    """List the saved logins (contexts), without their credentials."""
    from fnplane.client import contexts

    saved = contexts.load()
    known = [(contexts.LOCAL, None, None), *((name, it.server, it.account) for name, it in saved.contexts.items())]
    if json:
        output.print_json(
            [
                {"name": name, "current": name == saved.current, "server": server, "account": account}
                for name, server, account in known
            ]
        )
    else:
        rows = [
            ("*" if name == saved.current else " ", name, server or "this machine's `fnplane up`", account)
            for name, server, account in known
        ]
        output.print_table(("", "NAME", "SERVER", "ACCOUNT"), rows)


@app.command(cls=ErrorReportingCommand)
def use(name: ContextName) -> None:
    """Select the current context (control plane)."""
    from fnplane.client import contexts

    with contexts.edit() as saved:
        if name != contexts.LOCAL:
            saved.require(name)
        saved.current = name
    print_current_context(name)


@app.command(cls=ErrorReportingCommand)
def remove(name: ContextName) -> None:
    """Remove a context and its credential."""
    from fnplane.client import contexts

    if name == contexts.LOCAL:
        raise typer.BadParameter(f"Nothing is saved for {name}.")
    with contexts.edit() as saved:
        saved.require(name)
        del saved.contexts[name]
        saved.current = contexts.LOCAL if saved.current == name else saved.current
    output.print_line(f"Removed {name}. The context in use is {saved.current}.")
