"""Reads and replaces the `model` field of a request body.

That is the only field needed to route a request on a vanity host (a custom host name for functions).
"""

import re

from fnplane_contracts.errors import Invalid
from fnplane_invocation.frontends.llm import prompts

_MAX_PART_HEADER_BYTES = 8192
_MAX_PARTS = 256
_DISPOSITION = re.compile(rb"\r\ncontent-disposition:([^\r]*)", re.IGNORECASE)
_PARAMETER = re.compile(rb';\s*([^\s;="]+)\s*=\s*(?:"((?:\\.|[^"\\])*)"|([^\s;]*))')


def read_model(body: bytes, content_type: bytes) -> str:
    """Return the `model` field of a request body. The body is JSON, or a multipart form for the image endpoints."""
    if not content_type.lower().startswith(b"multipart/"):
        return prompts.parse_fields(body)[1]
    if not (boundary := _header_parameter(content_type[:_MAX_PART_HEADER_BYTES], b"boundary")):
        raise Invalid("The Content-Type of a form must have a `boundary`.")
    for part in (b"\r\n" + body).split(b"\r\n--" + boundary, _MAX_PARTS):
        part_headers, _, value = part.partition(b"\r\n\r\n")
        disposition = _DISPOSITION.search(part_headers, 0, _MAX_PART_HEADER_BYTES)
        if value and disposition and _header_parameter(disposition[1], b"name") == b"model":
            return value[:_MAX_PART_HEADER_BYTES].decode(errors="replace")
    raise Invalid("The request must name a `model`.")


def replace_model(body: bytes, name: str) -> bytes:
    return prompts.encode(prompts.parse_fields(body)[0] | {"model": name})


def _header_parameter(header: bytes, name: bytes) -> bytes:
    """Return the value of one parameter of a header, such as `boundary`, or empty bytes if it is absent.

    Python's `email` package could parse this, but it raises many kinds of exception on the extended `name*=` syntax.
    Multipart forms do not need that syntax.
    """
    return next((it[2] or it[3] or b"" for it in _PARAMETER.finditer(header) if it[1].lower() == name), b"")
