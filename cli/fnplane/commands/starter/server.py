"""A function is any HTTP server that listens on $PORT and has a health route."""

import json
import os
from http import server
from typing import Any


def respond(request: dict[str, Any]) -> dict[str, Any]:
    name = request.get("name", "world")
    print(f"Greeting {name}", flush=True)  # `fnplane logs` shows this.
    return {"greeting": f"{os.getenv('GREETING', 'Hello')}, {name}!"}


class Handler(server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send(200 if self.path == "/health" else 404, {})

    def do_POST(self) -> None:
        try:
            request = dict(json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}"))
        except (ValueError, TypeError):
            self.send(400, {"error": "Send a JSON object."})
        else:
            self.send(200, respond(request))

    def send(self, status: int, document: dict[str, Any]) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body := json.dumps(document).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, *_: object) -> None:
        """Log no requests, because health checks would fill the log."""


if __name__ == "__main__":
    server.ThreadingHTTPServer.request_queue_size = 128
    server.ThreadingHTTPServer((os.getenv("HOST", "127.0.0.1"), int(os.environ["PORT"])), Handler).serve_forever()
