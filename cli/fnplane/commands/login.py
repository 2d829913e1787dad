"""The `fnplane login` and `fnplane token` commands."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, ErrorReportingCommand, connect, report
from fnplane.commands.context import print_current_context
from fnplane.commands.options import AllowPlaintext, CaFile, argument, flag, option, prompt_secret

if TYPE_CHECKING:
    from fnplane.client.oidc import DeviceAuthorization

app = typer.Typer()


@app.command(cls=ErrorReportingCommand)
def login(
    server: Annotated[str, argument("The control plane's address, such as https://plane.example.com.", "SERVER")],
    name: Annotated[str | None, option("The context's name. Default: the server's host.", "NAME", "--name")] = None,
    bootstrap_secret: Annotated[
        bool,
        flag(
            "--bootstrap-secret",
            "Log in with the bootstrap secret (the control plane's admin password) instead of a token.",
        ),
    ] = False,
    issuer: Annotated[str | None, option("Log in at this OpenID provider, in a browser.", "URL")] = None,
    client_id: Annotated[
        str, typer.Option(help="A public OpenID client that allows the device flow.", metavar="ID")
    ] = "fnplane",
    scope: Annotated[str, typer.Option(help="The OpenID scopes to request.", metavar="TEXT")] = "openid offline_access",
    audience: Annotated[str | None, option("The token's audience, for a provider that requires it.", "NAME")] = None,
    id_token: Annotated[
        bool, flag("--id-token", "Use the provider's ID token, if its access tokens are not JWTs.")
    ] = False,
    account: Annotated[str | None, option("The account to act for (admins only).", "ID")] = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Log in to a control plane. Its address and credential are saved as the current context.

    Without --issuer, a token or API key is read from FNPLANE_TOKEN, a prompt or standard input.
    """
    from msgspec.structs import replace

    from fnplane.client import config, contexts, oidc
    from fnplane.client.blocking import client_for_context

    server = config.parse_origin(server if "://" in server else f"https://{server}")
    config.require_tls(server, bool(allow_plaintext))
    if (name := name or server.partition("://")[2]) == contexts.LOCAL:
        raise typer.BadParameter(f"The name {name} stands for the `fnplane up` of this machine.")
    if issuer and bootstrap_secret:
        raise typer.BadParameter("--issuer and --bootstrap-secret are two ways to log in. Choose one.")
    contexts.load()  # Report an unreadable contexts file before the user enters a credential.
    ca_path = str(ca_file.absolute()) if ca_file else None
    context = contexts.Context(server, account=account, ca_file=ca_path, allow_plaintext=bool(allow_plaintext))
    if issuer:
        request = {"client_id": client_id, "scope": scope} | ({"audience": audience} if audience else {})
        context = oidc.log_in(context, issuer, request, id_token, _show_device_code)
    elif bootstrap_secret:
        context = replace(context, bootstrap_secret=_read_credential("FNPLANE_BOOTSTRAP_SECRET", "Bootstrap secret"))
    else:
        context = replace(context, token=_read_credential("FNPLANE_TOKEN", "Token or API key"))
    with client_for_context(None, context) as client:
        caller = client.caller()
    with contexts.edit() as saved:
        saved.contexts[name], saved.current = context, name
    output.print_line(f"Logged in to {server} as {caller.subject}, of the account {caller.account}.")
    print_current_context(name)


def _read_credential(variable: str, prompt: str) -> str:
    if not (credential := (os.getenv(variable) or prompt_secret(prompt)).strip()):
        output.fail(f"No credential was given. Pipe it in, or set {variable}.", 2)
    return credential


def _show_device_code(authorization: "DeviceAuthorization") -> None:
    address = authorization.verification_uri_complete or authorization.verification_uri
    output.print_note(f"Open {address} and confirm the code {authorization.user_code}.")


@app.command(cls=ApiCommand)
def token(context: typer.Context) -> None:
    """Print the credential in use, for curl or an SDK."""
    client = connect(context)
    report(context, {"server": client.server, "token": client.token()}, client.token())
