"""The function that is called while faults are injected.

Each of its processes logs the start and end of every call to a journal file in its working directory.
"""

import json
import os
import select
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

INSTANCE = Path(os.environ["SECRETS_PATH"]).parent.name

journal = Path(f"{os.getpid()}.journal")
running = {}
lock = threading.Lock()


def write_journal(**entry):
    with journal.open("a") as file:
        file.write(json.dumps(entry) + "\n")


def disconnects_within(connection, within):
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(within * 1000))


def end(handler):
    if id := running.pop(handler, None):
        write_journal(call=id, ended=time.monotonic())


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_ok_headers(0)

    def do_POST(self):
        id, door = self.headers["x-call"], self.headers["nvcf-invocation-region"]
        with lock:
            # A cancelled call has freed its slot, even if its thread has not noticed yet.
            for cancelled in [other for other in running if disconnects_within(other.connection, 0)]:
                end(cancelled)
            running[self] = id
            write_journal(
                call=id, began=time.monotonic(), door=door, cluster=os.environ["NVCF_BACKEND"], instance=INSTANCE
            )
        try:
            if streams := "x-stream" in self.headers:
                self.send_ok_headers(len(id))
            disconnects_within(self.connection, float(self.headers["x-seconds"]))
        finally:
            with lock:
                end(self)
        if not streams:
            self.send_ok_headers(len(id))
        self.wfile.write(id.encode())

    def send_ok_headers(self, length):
        self.send_response(200)
        self.send_header("Content-Length", str(length))
        self.end_headers()


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
