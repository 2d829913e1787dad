"""The option types that several commands share, and the functions that parse or read their values.

Some commands, such as `up`, also load settings from the environment. Their options default to None, which means "not
given". The value then comes from the matching `FNPLANE_` variable or, if that is unset too, from the setting's own
default.
"""

import sys
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from fnplane.commands import output
from fnplane.deploy import notation


def option(help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def flag(name: str, help: str, *other_names: str) -> Any:
    return typer.Option(name, *other_names, help=help, show_default=False)


def argument(help: str, metavar: str | None = None) -> Any:
    return typer.Argument(help=help, metavar=metavar, show_default=False)


def parse_duration(text: str) -> timedelta:
    """Parse an option's duration, which is written as in `fnplane.yaml`."""
    try:
        return notation.parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(f"{text!r} {error}.") from None


def duration_option(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar="TIME", parser=parse_duration, show_default=False)


def parse_pairs(items: list[str], form: str, separator: str = "=") -> dict[str, str]:
    """Parse `NAME=VALUE` items into a dict, splitting each at its first `separator`.

    If an item is malformed, raise a usage error that shows the expected `form`. The error does not quote the item,
    which may hold a secret.
    """
    parts = [item.partition(separator) for item in items]
    if not all(name and has_separator for name, has_separator, _ in parts):
        raise typer.BadParameter(f"Each must have the form {form}.")
    return {name: value for name, _, value in parts}


def split_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def either(choices: Iterable[str]) -> str:
    """Return the choices as "a, b or c", for a help text."""
    *others, last = choices
    return f"{', '.join(others)} or {last}"


def read_argument(text: str) -> bytes:
    """Return the bytes that a command-line argument stands for.

    `@FILE` stands for that file's content, and `-` for standard input. Any other argument stands for its own text.
    """
    if text == "-":
        return sys.stdin.buffer.read()
    try:
        return (
            Path(text[1:]).expanduser().read_bytes() if text.startswith("@") else text.encode(errors="surrogateescape")
        )
    except OSError as error:
        output.fail(f"{text[1:]} cannot be read: {error.strerror}.")


def read_secret(source: str) -> str:
    """Read a secret from a file (`@FILE`) or from standard input (`-`).

    A final newline and a byte-order mark, which editors may add, are removed.
    """
    try:
        return read_argument(source).decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    except UnicodeDecodeError:
        output.fail("A secret must be text in UTF-8.")


def prompt_secret(prompt: str) -> str:
    """Prompt for a secret without echoing it, or read it from standard input if that is not a terminal."""
    return str(typer.prompt(prompt, hide_input=True, err=True)) if sys.stdin.isatty() else read_secret("-")


DataDir = Annotated[Path | None, option("The data directory. Default: ~/.local/share/fnplane.", "DIR")]
Host = Annotated[str | None, option("The address to listen on. Default: 127.0.0.1.", "ADDRESS")]
Port = Annotated[int | None, option("The port to listen on, or 0 for any free one. Default: 8080.", "NUMBER")]
GrpcPort = Annotated[int | None, option("The gRPC and WebSocket port. Default: 10081, or a free one.", "NUMBER")]
Domain = Annotated[str | None, option("The host name by which other machines reach this one.", "NAME")]
TlsCert = Annotated[Path | None, option("Serve TLS with this certificate, reloaded when it changes.", "FILE")]
TlsKey = Annotated[Path | None, option("The TLS certificate's private key.", "FILE")]
CaFile = Annotated[Path | None, option("Trust the CA certificates in this file instead of the system's.", "FILE")]
AllowPlaintext = Annotated[bool | None, flag("--allow-plaintext", "Allow traffic without TLS to other machines.")]
Store = Annotated[
    str | None, option("The store: sqlite:///FILE or cassandra://[USER:PASSWORD@]HOST[:PORT][,HOST...].", "URL")
]
Vault = Annotated[str | None, option("An OpenBao or Vault server, with VAULT_TOKEN or other credentials.", "URL")]
Server = Annotated[str | None, option("The control plane's address.", "URL")]
KubeContext = Annotated[str | None, option("The kube context. Default: the current one.", "NAME")]
WaitSeconds = Annotated[int | None, option("Seconds to wait for completion. Default: 600.", "NUMBER")]
FakeGpus = Annotated[str | None, option("Offer simulated GPUs, such as `H100=8`.", "NAME=N")]
Gpus = Annotated[str | None, option("Offer only these of the machine's GPUs, such as `0,1`.", "LIST")]
KeepInstances = Annotated[bool | None, flag("--keep-instances", "On exit, leave functions running.")]
OpenTo = Annotated[str | None, option("Other accounts that may run containers on the cluster, or * for all.", "LIST")]
AllowProcess = Annotated[
    bool | None,
    flag(
        "--allow-process",
        "Let users on other machines deploy `process://` functions, which can run anything as this user.",
    ),
]
Yes = Annotated[bool, flag("--yes", "Do not ask for confirmation.", "-y")]
Follow = Annotated[bool, flag("--follow", "Keep printing new lines.", "-f")]
Tail = Annotated[int, typer.Option("--tail", "-n", min=0, metavar="NUMBER", help="How many recent lines to print.")]
