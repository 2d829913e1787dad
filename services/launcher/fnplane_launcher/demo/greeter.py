"""The demo function. A function is any HTTP server that listens on $PORT and has a health route."""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Greeter(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.reply(200 if self.path == "/health" else 404, {})

    def do_POST(self) -> None:
        try:
            name = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))["name"]
        except (ValueError, KeyError, TypeError):
            self.reply(400, {"error": 'Send JSON such as {"name": "world"}.'})
        else:
            self.reply(200, {"greeting": f"Hello, {name}!", "requestId": self.headers["NVCF-REQID"]})

    def reply(self, status: int, document: dict[str, str]) -> None:
        body = json.dumps(document).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Greeter).serve_forever()
