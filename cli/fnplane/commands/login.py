"""The `fnplane login` and `fnplane token` commands."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.options import AllowPlaintext, CaFile, argument, flag, option
from fnplane.commands.remote import Remote, Reporting, connect, context_names, report
from fnplane.commands.secrets import ask_secret

if TYPE_CHECKING:
    from fnplane.client.oidc import Invitation

app = typer.Typer()
contexts_app = typer.Typer()

ContextName = Annotated[str, typer.Argument(metavar="NAME", help="The context's name.", autocompletion=context_names)]


@app.command(cls=Reporting)
def login(
    server: Annotated[str, argument("The control plane's address, such as https://plane.example.com.", "SERVER")],
    name: Annotated[str | None, option("The context's name. Default: the server's host.", "NAME", "--name")] = None,
    bootstrap_secret: Annotated[
        bool, flag("--bootstrap-secret", "Log in with the bootstrap secret instead of a token.")
    ] = False,
    issuer: Annotated[str | None, option("Log in at this OpenID provider, in a browser.", "URL")] = None,
    client_id: Annotated[
        str, typer.Option(help="A public OpenID client that allows the device flow.", metavar="ID")
    ] = "fnplane",
    scope: Annotated[str, typer.Option(help="The OpenID scopes to request.", metavar="TEXT")] = "openid offline_access",
    audience: Annotated[str | None, option("The token's audience, for a provider that requires it.", "NAME")] = None,
    id_token: Annotated[bool, flag("--id-token", "Use the ID token, if access tokens are opaque.")] = False,
    account: Annotated[str | None, option("The account to act for (admins only).", "ID")] = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Log in to a control plane. Its address and credential are saved as the current context.

    Without --issuer, a token or API key is read from FNPLANE_TOKEN, a prompt or standard input.
    """
    from msgspec.structs import replace

    from fnplane.client import contexts, finding, oidc
    from fnplane.client.blocking import client_of

    server = finding.origin(server if "://" in server else f"https://{server}")
    finding.require_private(server, bool(allow_plaintext))
    if (name := name or server.partition("://")[2]) == contexts.LOCAL:
        raise typer.BadParameter(f"The name {name} stands for the `fnplane up` of this machine.")
    if issuer and bootstrap_secret:
        raise typer.BadParameter("--issuer and --bootstrap-secret are two ways to log in. Choose one.")
    contexts.load()  # Report an unreadable contexts file before the user enters a credential.
    trusted = str(ca_file.absolute()) if ca_file else None
    context = contexts.Context(server, account=account, ca_file=trusted, allow_plaintext=bool(allow_plaintext))
    if issuer:
        request = {"client_id": client_id, "scope": scope} | ({"audience": audience} if audience else {})
        context = oidc.log_in(context, issuer, request, id_token, _invite)
    elif bootstrap_secret:
        context = replace(context, bootstrap_secret=_given("FNPLANE_BOOTSTRAP_SECRET", "Bootstrap secret"))
    else:
        context = replace(context, token=_given("FNPLANE_TOKEN", "Token or API key"))
    with client_of(None, context) as client:
        caller = client.caller()
    with contexts.changing() as saved:
        saved.contexts[name], saved.current = context, name
    output.say(f"Logged in to {server} as {caller.subject}, of the account {caller.account}.")
    _say_in_use(name)


def _say_in_use(name: str) -> None:
    """Print the context that is now in use, and warn if an environment variable overrides it."""
    output.say(f"The context {name} is now in use.")
    for variable in filter(os.getenv, ("FNPLANE_SERVER", "FNPLANE_PLANE", "FNPLANE_DATA_DIR")):
        output.note(f"But while {variable} is set, it overrides the context.")


def _given(variable: str, prompt: str) -> str:
    if not (given := (os.getenv(variable) or ask_secret(prompt)).strip()):
        output.fail(f"No credential was given. Pipe it in, or set {variable}.", 2)
    return given


def _invite(invitation: "Invitation") -> None:
    address = invitation.verification_uri_complete or invitation.verification_uri
    output.note(f"Open {address} and confirm the code {invitation.user_code}.")


@app.command(cls=Remote)
def token(context: typer.Context) -> None:
    """Print the credential in use, for curl or an SDK."""
    client = connect(context)
    report(context, {"server": client.server, "token": client.token()}, client.token())


@contexts_app.command("list", cls=Reporting)
def list_contexts(json: Annotated[bool, flag("--json", "Print JSON, for scripts.")] = False) -> None:
    """List the contexts. Their credentials are not shown."""
    from fnplane.client import contexts

    saved = contexts.load()
    known = [(contexts.LOCAL, None, None), *((name, it.server, it.account) for name, it in saved.contexts.items())]
    if json:
        output.print_json([{"name": n, "current": n == saved.current, "server": s, "account": a} for n, s, a in known])
    else:
        rows = [("*" if n == saved.current else " ", n, s or "this machine's `fnplane up`", a) for n, s, a in known]
        output.table(("", "NAME", "SERVER", "ACCOUNT"), rows)


@contexts_app.command(cls=Reporting)
def use(name: ContextName) -> None:
    """Make a context the current one."""
    from fnplane.client import contexts

    with contexts.changing() as saved:
        if name != contexts.LOCAL:
            saved.named(name)
        saved.current = name
    _say_in_use(name)


@contexts_app.command(cls=Reporting)
def remove(name: ContextName) -> None:
    """Remove a context and its credential."""
    from fnplane.client import contexts

    if name == contexts.LOCAL:
        raise typer.BadParameter(f"Nothing is saved for {name}.")
    with contexts.changing() as saved:
        saved.named(name)
        del saved.contexts[name]
        saved.current = contexts.LOCAL if saved.current == name else saved.current
    output.say(f"Removed {name}. The context in use is {saved.current}.")
