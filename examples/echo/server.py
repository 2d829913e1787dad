"""An HTTP function that responds to POST /echo with the request's body. It needs only Python."""

import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Echo(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.reply(200 if self.path == "/v2/health/ready" else 404, b"")

    def do_POST(self) -> None:
        if "Transfer-Encoding" in self.headers:
            self.send_error(411)
        else:
            self.reply(200, self.rfile.read(int(self.headers.get("Content-Length", 0))))

    def reply(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", self.headers.get("Content-Type", "text/plain"))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


if __name__ == "__main__":
    Server((os.getenv("HOST", "127.0.0.1"), int(os.getenv("PORT", "8000"))), Echo).serve_forever()
