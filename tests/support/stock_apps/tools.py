"""An MCP server with the SDK's defaults, which include sessions and a guard against DNS rebinding."""

import os
import sys

from mcp.server import MCPServer

server = MCPServer("tools")


@server.tool()
def pid() -> int:
    return os.getpid()


server.run(sys.argv[1], port=int(os.environ["PORT"]))
