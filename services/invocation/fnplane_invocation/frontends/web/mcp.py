"""Recognises calls to a Model Context Protocol (MCP) server.

MCP's SDKs guard a server against DNS rebinding: by default, they refuse a `Host` or an `Origin` that is not local. The
guard protects a server that has no authentication. fnplane has already authenticated the call, so it presents the call
as a local one.
"""

from fnplane_invocation.pipeline.context import RequestContext

SESSION_HEADER = b"mcp-session-id"

_MESSAGE_PATHS = (b"/messages/", b"/messages", b"/message", b"/sse")
_SESSION_QUERIES = (b"session_id=", b"sessionId=", b"sessionid=")


def is_mcp_call(context: RequestContext) -> bool:
    """Return whether a request looks like one of the Streamable HTTP transport, or of the older one on `/sse`."""
    accept = context.headers.get(b"accept", b"")
    if b"text/event-stream" in accept and (
        b"application/json" in accept or context.scope["raw_path"].endswith(b"/sse")
    ):
        return True
    return is_later_message(context)


def is_later_message(context: RequestContext) -> bool:
    """Return whether a request has what only an MCP client sends, which its very first request may not."""
    headers, query = context.headers, context.scope["query_string"]
    if SESSION_HEADER in headers or b"mcp-protocol-version" in headers:
        return True
    return bool(query and query.startswith(_SESSION_QUERIES) and context.scope["raw_path"].endswith(_MESSAGE_PATHS))
