"""A small web app that reports each request, and sends the response that the request's query asks for.

`status` sets the status, and `hold` names a file to wait for. Any other parameter is a response header, in which `SELF`
stands for the address at which the app was called. If `ONLY_HOST` is set, any other `Host` gets 400.
"""

import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from probe import note


class WebProbe(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        status, host = 200, self.headers["host"]
        options = parse_qsl(urlsplit(self.path).query)
        if gate := dict(options).get("hold"):
            note("began")
            while not Path(gate).exists():
                time.sleep(0.01)
        if host.partition(":")[0] != os.getenv("ONLY_HOST", host.partition(":")[0]):
            status = 400
        self.send_response(int(dict(options).get("status", status)))
        for name, value in options:
            if name not in ("status", "hold"):
                self.send_header(name, value.replace("SELF", f"http://{host}"))
        headers = [[name.lower(), value] for name, value in self.headers.items()]
        body = json.dumps({"pid": os.getpid(), "target": self.path, "headers": headers}).encode()
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), WebProbe).serve_forever()
