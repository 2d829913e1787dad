"""The `fnplane invoke` command."""

import codecs
import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, FunctionName, VersionId, connect, wants_json
from fnplane.commands.options import argument, duration_option, flag, option, parse_pairs, read_argument
from fnplane.deploy.formatting import sanitise

if TYPE_CHECKING:
    from fnplane.client import Answer
    from fnplane.client.calls import CallOptions

app = typer.Typer()


@app.command(cls=ApiCommand)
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
    """Call a function, and print its response. Name another account's function as NAME@ACCOUNT."""
    if stream and wants_json(context):
        raise typer.BadParameter("--json wraps a whole response, so it cannot go with --stream.")
    if method.upper() != "POST" and not path:
        raise typer.BadParameter("--method needs --path.")
    content = read_argument(body) if body is not None else b"{}" if method.upper() == "POST" else None
    headers = {"content-type": _content_type(content)} if content else {}
    headers |= {
        key.strip().lower(): value.strip() for key, value in parse_pairs(header or [], "NAME:VALUE", ":").items()
    }
    options: CallOptions = {"path": path, "method": method, "headers": headers, "on_progress": _show_progress}
    options["follow_redirects"] = True
    if timeout is not None:
        options["timeout"] = timeout.total_seconds()
    client = connect(context)
    target = client.function(name).version(version) if version else name
    if stream:
        _print_body(client.stream(target, content, **options))
    elif wants_json(context):
        output.print_json(_response_document(client.invoke(target, content, **options)))
    else:
        _print_body([client.invoke(target, content, **options).content], is_whole=True)


def _content_type(content: bytes) -> str:
    return "application/octet-stream" if _try_parse_json(content) is ... else "application/json"


def _try_parse_json(content: bytes) -> Any:
    """Return the parsed JSON, or Ellipsis if the content is not JSON.

    None cannot signal that failure, because the valid JSON `null` parses to None.
    """
    import msgspec

    try:
        return msgspec.json.decode(content)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return ...


def _response_document(response: "Answer") -> dict[str, Any]:
    """Return the `--json` form of a response, with its body as JSON, text or base64."""
    import base64

    envelope = {"status": response.status, "requestId": response.request_id, "headers": dict(response.headers)}
    if (document := _try_parse_json(response.content)) is not ...:
        return envelope | {"body": document}
    if response.text.encode() == response.content:
        return envelope | {"text": response.text}
    return envelope | {"base64": base64.b64encode(response.content).decode()}


def _show_progress(response: "Answer") -> None:
    if percent := response.headers.get("nvcf-percent-complete"):
        output.print_note(f"{percent}% done")


def _print_body(chunks: Iterable[bytes], *, is_whole: bool = False) -> None:
    """Print a response body.

    A pipe or file gets the exact bytes. A terminal gets text with its control characters escaped. `is_whole` says that
    the body is a single chunk. If such a body is binary, a terminal gets only a note of its size.
    """
    decoder, last = codecs.getincrementaldecoder("utf-8")("backslashreplace"), b"\n"
    for chunk in filter(None, chunks):
        if not sys.stdout.isatty():
            typer.echo(chunk, nl=False)
        elif is_whole and b"\0" in chunk:
            output.print_note(
                f"The response is {len(chunk):,} bytes that are not text. Redirect the output to keep them."
            )
        else:
            typer.echo(sanitise(decoder.decode(last := chunk)), nl=False)
    if not last.endswith(b"\n"):
        typer.echo()
