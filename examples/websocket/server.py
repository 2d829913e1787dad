"""A WebSocket function that responds to each number with the running total."""

import os

from websockets.sync.server import serve


def health(connection, request):
    return connection.respond(200, "") if request.path == "/v2/health/ready" else None


def add(connection):
    total = 0.0
    for message in connection:
        try:
            total += float(message)
        except ValueError:
            connection.close(1003, "Send numbers.")
            return
        connection.send(f"{total:g}")


if __name__ == "__main__":
    host, port = os.getenv("HOST", "127.0.0.1"), int(os.getenv("PORT", "8000"))
    serve(add, host, port, process_request=health).serve_forever()
