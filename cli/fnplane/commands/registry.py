"""The `fnplane registry` commands, which manage the credentials with which clusters pull from registries.

They never take a password as a command-line argument, because it would show in the process list and in the shell's
history.
"""

import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, connect, report, wants_json
from fnplane.commands.options import argument, either, flag, option, prompt_secret, read_secret, split_commas

if TYPE_CHECKING:
    from fnplane.client import Client, RegistryCredential

app = typer.Typer()

_ARTIFACT_TYPES = ("container", "helm", "model", "resource")
_DEFAULT_NAME = "login"

Host = Annotated[str, argument("The registry's host, with its port if it has one.", "HOST")]


@app.command(cls=ApiCommand)
def login(
    context: typer.Context,
    host: Host,
    username: Annotated[str | None, option("The user name. Default: a prompt.", "NAME", "--username", "-u")] = None,
    password_stdin: Annotated[
        bool, flag("--password-stdin", "Read the password or token from standard input. Default: a prompt.")
    ] = False,
    uses: Annotated[
        str,
        option(
            f"What to pull with it, comma-separated: {either(_ARTIFACT_TYPES)}. Default: container.", "LIST", "--for"
        ),
    ] = "container",
    name: Annotated[
        str, option(f"A name, to keep several credentials for one registry. Default: `{_DEFAULT_NAME}`.", "NAME")
    ] = _DEFAULT_NAME,
) -> None:
    """Save a credential with which the account's functions and tasks pull from a registry.

    Logging in again replaces the credential. To push with `build`, log in with Docker or Podman too.
    """
    host, kinds = _registry_host(host), split_commas(uses.lower())
    if not kinds or not set(kinds) <= set(_ARTIFACT_TYPES):
        raise typer.BadParameter(f"--for takes {either(_ARTIFACT_TYPES)}.")
    if not (sys.stdin.isatty() or (username and password_stdin)):
        output.fail("There is no terminal to ask on, so pass --username and --password-stdin.", 2)
    client = connect(context)
    existing = next((it for it in _credentials_for(client, host) if it.name == name), None)
    username = (username or typer.prompt("Username", err=True)).strip()
    if not username or ":" in username:
        output.fail("A user name cannot be empty or hold a colon.", 2)
    password = (read_secret("-") if password_stdin else prompt_secret("Password")).strip()
    if not password:
        output.fail("No password was given.", 2)
    if "\0" in password:
        output.fail("The password must be text in UTF-8.", 2)
    saved = client.save_registry_credential(
        host, username, password, name=name, artifact_types=[kind.upper() for kind in kinds], replacing=existing
    )
    verb = "Replaced" if existing else "Saved"
    report(context, saved.raw, f"{verb} the credential for {host} ({_uses(saved)}). The next pull will try it.")


@app.command("list", cls=ApiCommand)
def list_credentials(context: typer.Context) -> None:
    """List the account's registry credentials. Passwords cannot be read back."""
    credentials = connect(context).registry_credentials()
    if wants_json(context):
        output.print_json([it.raw for it in credentials])
        return
    rows = [(it.host, it.name, _uses(it), it.updated_at) for it in credentials]
    output.print_table(
        ("HOST", "NAME", "FOR", "UPDATED"), rows, "There are no credentials. `fnplane registry login` saves one."
    )


@app.command(cls=ApiCommand)
def logout(
    context: typer.Context,
    host: Host,
    name: Annotated[str | None, option("Which credential to delete, if the registry has several.", "NAME")] = None,
) -> None:
    """Delete a registry's credential. It is kept if a function uses the registry and has no other."""
    client, host = connect(context), _registry_host(host)
    found = [it for it in _credentials_for(client, host) if name in (None, it.name)]
    if not found:
        output.fail(f"There is no credential {f'named {name} ' if name else ''}for {host}.", 3)
    if len(found) > 1:
        output.fail(f"{host} has several credentials. Choose with --name: {either(it.name for it in found)}.", 2)
    client.delete_registry_credential(found[0])
    report(context, {"deleted": found[0].id}, f"Deleted the credential for {host}.")


def _registry_host(text: str) -> str:
    """Return the host in a registry's address, which may be a URL or an image's name, as `docker login` allows."""
    from fnplane_contracts.workloads import canonical_registry

    host = re.sub(r"^\w+://", "", text.strip()).partition("/")[0]
    if not host or "@" in host:  # The text is not quoted, because it may hold a password.
        raise typer.BadParameter("HOST must be a registry's host, with no user name or password.")
    return canonical_registry(host)


def _credentials_for(client: "Client", host: str) -> "list[RegistryCredential]":
    return [it for it in client.registry_credentials() if _registry_host(it.host) == host]


def _uses(credential: "RegistryCredential") -> str:
    return ", ".join(credential.artifact_types).lower()
