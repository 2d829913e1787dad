"""A function for tests of uploaded folders. It evaluates the Python expression in each call's body."""

import json
import os
from http import server

GREETING = "one"


class Handler(server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send({})

    def do_POST(self):
        try:
            self.send({"value": eval(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["eval"])})
        except Exception as error:
            self.send({"value": type(error).__name__})

    def send(self, document):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body := json.dumps(document).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, *_):
        pass


print(f"Greeting is {GREETING}", flush=True)
server.ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Handler).serve_forever()
