"""An HTTP function that streams one server-sent event for each word of a text. It needs only Python.

Call it with POST /stream and the body {"text": "..."}.
"""

import json
import os
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECONDS_PER_WORD = 0.1


class Words(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.send_response(200 if self.path == "/v2/health/ready" else 404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_POST(self) -> None:
        try:
            words = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))["text"].split()
        except (ValueError, KeyError, TypeError, AttributeError):
            self.send_error(400, 'Send JSON such as {"text": "one word at a time"}')
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with suppress(ConnectionError):  # fnplane closes the connection when the caller disconnects.
            for word in words:
                self.send_chunk(f"data: {json.dumps({'word': word})}\n\n".encode())
                time.sleep(SECONDS_PER_WORD)
            self.send_chunk(b"")

    def send_chunk(self, chunk: bytes) -> None:
        self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))


if __name__ == "__main__":
    ThreadingHTTPServer((os.getenv("HOST", "127.0.0.1"), int(os.getenv("PORT", "8000"))), Words).serve_forever()
