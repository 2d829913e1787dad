"""Recognises calls to a Model Context Protocol (MCP) server.

MCP's SDKs guard a server against DNS rebinding: by default, they refuse a `Host` or an `Origin` that is not local. The
guard protects a server that has no authentication. fnplane has already authenticated the call, so it presents the call
as a local one.
"""

SESSION_HEADER = b"mcp-session-id"

_EVENT_STREAM = b"text/event-stream"
_SESSION_QUERIES = (b"session_id=", b"sessionId=", b"sessionid=")


def is_mcp_call(headers: dict[bytes, bytes], path: bytes, query: bytes) -> bool:
    """Return whether a request belongs to the Streamable HTTP transport, or to the older one on `/sse`."""
    if SESSION_HEADER in headers or b"mcp-protocol-version" in headers:
        return True
    if query and query.startswith(_SESSION_QUERIES):
        return path.rstrip(b"/").endswith((b"/messages", b"/message", b"/sse"))
    accept = headers.get(b"accept", b"")
    return _EVENT_STREAM in accept and (b"application/json" in accept or path.endswith(b"/sse"))
