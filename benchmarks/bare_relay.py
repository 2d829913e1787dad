"""A minimal reverse proxy on the uvicorn server, used as a baseline in the benchmarks.

It has no authentication, routing, concurrency limits, message bus or metrics. Its throughput is therefore an upper
bound for fnplane's own proxy, which does all of that work.
"""

import os
import sys

import uvicorn
from starlette.types import Receive, Scope, Send

from fnplane_relay.protocol.http1_client import ConnectionPool

pool = ConnectionPool("127.0.0.1", int(sys.argv[1]))


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    body = (await receive()).get("body", b"")
    connection = pool.take_idle() or await pool.connect()
    connection.request(scope["method"], scope["raw_path"], scope["headers"], b"", body, True)
    await connection.read_headers()
    body, _ = await connection.read()
    await send({"type": "http.response.start", "status": connection.status, "headers": connection.headers})
    await send({"type": "http.response.body", "body": body})
    pool.release(connection)


uvicorn.run(app, port=int(os.environ["PORT"]), lifespan="off", log_level="critical", proxy_headers=False)
