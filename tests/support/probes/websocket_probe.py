"""A WebSocket function that first sends a description of the handshake that it received, then echoes messages.

Like the HTTP test function in `probe.py`, it logs events to a file named `journal` in its working directory.
"""

import json
import os

from probe import note
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve


def handle_http_request(connection, request):
    if "upgrade" not in request.headers:
        return connection.respond(200, "healthy")
    note("began", tag=request.path)
    return connection.respond(418, "no tea") if request.path == "/decline" else None


def handle_websocket(connection):
    request = connection.request
    headers = {name.lower(): value for name, value in request.headers.raw_items()}
    try:
        connection.send(json.dumps({"pid": os.getpid(), "target": request.path, "headers": headers}))
        while (message := connection.recv()) != "close":
            while message == "flood":
                connection.send(bytes(1 << 20))
                note("sent")
            connection.send(message)
        connection.close(4000, "as asked")
    except ConnectionClosed as closed:
        note("closed", code=closed.rcvd and closed.rcvd.code)


def choose_subprotocol(connection, offered):
    return "chat" if "chat" in offered else None


if __name__ == "__main__":
    port = int(os.environ["PORT"])
    serve(
        handle_websocket,
        "127.0.0.1",
        port,
        process_request=handle_http_request,
        select_subprotocol=choose_subprotocol,
        max_size=None,
    ).serve_forever()
