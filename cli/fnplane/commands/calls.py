"""The `fnplane invoke` command."""

import codecs
import sys
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fnplane.commands import output
from fnplane.commands.options import argument, duration_option, flag, option, pairs
from fnplane.commands.remote import FunctionName, Remote, VersionId, connect, wants_json

if TYPE_CHECKING:
    from fnplane.client import Answer
    from fnplane.client.calls import CallOptions

app = typer.Typer()


@app.command(cls=Remote)
def invoke(
    context: typer.Context,
    name: FunctionName,
    body: Annotated[
        str | None, argument("The request body: text, @FILE, or - for standard input. Default: {}.", "BODY")
    ] = None,
    version: VersionId = None,
    stream: Annotated[bool, flag("--stream", "Print the response as it arrives.")] = False,
    path: Annotated[
        str | None, option("Call this path instead of the function's inferenceUrl.", "PATH", "--path")
    ] = None,
    method: Annotated[str, option("The HTTP method, with --path. Default: POST.", "METHOD", "--method", "-X")] = "POST",
    header: Annotated[
        list[str] | None, option("Add a request header. Repeatable.", "NAME:VALUE", "--header", "-H")
    ] = None,
    timeout: Annotated[
        timedelta | None, duration_option("How long to wait for the response to start. Default: 5m.")
    ] = None,
) -> None:
    """Call a function, and print its response."""
    if stream and wants_json(context):
        raise typer.BadParameter("--json wraps a whole response, so it cannot go with --stream.")
    if method.upper() != "POST" and not path:
        raise typer.BadParameter("--method needs --path.")
    content = read_given(body) if body is not None else b"{}" if method.upper() == "POST" else None
    headers = {"content-type": _type_of(content)} if content else {}
    headers |= {key.strip().lower(): value.strip() for key, value in pairs(header or [], "NAME:VALUE", ":").items()}
    options: CallOptions = {"path": path, "method": method, "headers": headers, "on_progress": _show_progress}
    if timeout is not None:
        options["timeout"] = timeout.total_seconds()
    client = connect(context)
    callee = client.function(name).version(version) if version else name
    if stream:
        _print(client.stream(callee, content, **options))
    elif wants_json(context):
        output.print_json(_wrapped(client.invoke(callee, content, **options)))
    else:
        _print([client.invoke(callee, content, **options).content], is_whole=True)


def read_given(text: str) -> bytes:
    """Return the bytes of an argument, which is literal text, `@FILE`, or `-` for standard input."""
    if text == "-":
        return sys.stdin.buffer.read()
    try:
        return (
            Path(text[1:]).expanduser().read_bytes() if text.startswith("@") else text.encode(errors="surrogateescape")
        )
    except OSError as error:
        output.fail(f"{text[1:]} cannot be read: {error.strerror}.")


def _type_of(content: bytes) -> str:
    return "application/octet-stream" if _as_json(content) is ... else "application/json"


def _as_json(content: bytes) -> Any:
    """Return the parsed JSON, or Ellipsis if the content is not JSON. None would be ambiguous with `null`."""
    import msgspec

    try:
        return msgspec.json.decode(content)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return ...


def _wrapped(answer: "Answer") -> dict[str, Any]:
    """Return the `--json` form of a response, with its body as JSON, text or base64."""
    import base64

    wrapped = {"status": answer.status, "requestId": answer.request_id, "headers": dict(answer.headers)}
    if (document := _as_json(answer.content)) is not ...:
        return wrapped | {"body": document}
    if answer.text.encode() == answer.content:
        return wrapped | {"text": answer.text}
    return wrapped | {"base64": base64.b64encode(answer.content).decode()}


def _show_progress(answer: "Answer") -> None:
    if percent := answer.headers.get("nvcf-percent-complete"):
        output.note(f"{percent}% done")


def _print(chunks: Iterable[bytes], *, is_whole: bool = False) -> None:
    """Print a response body. A pipe or file gets the exact bytes, and a terminal gets sanitised text."""
    decoder, last = codecs.getincrementaldecoder("utf-8")("backslashreplace"), b"\n"
    for chunk in filter(None, chunks):
        if not sys.stdout.isatty():
            typer.echo(chunk, nl=False)
        elif is_whole and b"\0" in chunk:
            output.note(f"The response is {len(chunk):,} bytes that are not text. Redirect the output to keep them.")
        else:
            typer.echo(output.plain(decoder.decode(last := chunk)), nl=False)
    if not last.endswith(b"\n"):
        typer.echo()
