"""The probe: an HTTP function whose behavior tests control, and which logs events to a file named `journal`.

A call selects an `on_*` action by its path, or by a `do` option in its query or its `x-probe` header. If BOOT_GATE is
set, the probe does not listen until a file named `boot` exists. It is unhealthy while a file named `sick` exists. All
of these files are in its working directory.
"""

import hashlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

running = set()
request_counts = Counter()
earlier_outputs = []


def note(event, **details):
    """Append an event, as a line of JSON, to the file `journal` in the working directory, for tests to read."""
    with Path("journal").open("a") as journal:
        journal.write(json.dumps({"event": event, "pid": os.getpid(), **details}) + "\n")


class Probe(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = float(os.getenv("KEEP_ALIVE", "600"))

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self.handle_call

    def log_message(self, *_):
        pass

    def handle_call(self):
        if "nvcf-reqid" not in self.headers:
            self.reply(b"", 503 if Path("sick").exists() else 200)
            return
        url = urlsplit(self.path)
        self.options = dict(parse_qsl(url.query)) | json.loads(self.headers.get("x-probe", "{}"))
        self.id = self.headers["nvcf-reqid"]
        running.add(self.id)
        note("began", id=self.id, tag=self.options.get("tag"), at_once=len(running))
        try:
            getattr(self, "on_" + self.options.get("do", url.path.strip("/")), self.on_inspect)()
        except ConnectionError:
            note("closed", id=self.id, tag=self.options.get("tag"))
            self.close_connection = True
        finally:
            running.discard(self.id)

    def pieces(self):
        """Yield the request body in pieces, whether it is chunked or has a Content-Length."""
        if "chunked" in self.headers.get("transfer-encoding", ""):
            while size := int(self.rfile.readline() or b"0", 16):
                yield self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        remaining = int(self.headers.get("content-length", 0))
        while remaining and (piece := self.rfile.read(min(remaining, 1 << 20))):
            remaining -= len(piece)
            yield piece

    def reply(self, body, status=200):
        running.discard(getattr(self, "id", None))
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if body.startswith(b'{"method"') else "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def begin_stream(self):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def chunk(self, body):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(body), body))

    def wait_for(self, gate):
        """Block until a file exists at the path `gate`.

        Raise `ConnectionError` if the HTTP client disconnects first.
        """
        while not Path(gate).exists():
            if select.select([self.connection], [], [], 0.01)[0] and not self.connection.recv(1, socket.MSG_PEEK):
                raise ConnectionError

    def on_inspect(self):
        digest, size = hashlib.sha256(), 0
        for piece in self.pieces():
            digest.update(piece)
            size += len(piece)
        secrets = Path(os.getenv("SECRETS_PATH", "none"))
        report = {
            "method": self.command,
            "target": self.path,
            "headers": [[name.lower(), value] for name, value in self.headers.items()],
            "size": size,
            "sha256": digest.hexdigest(),
            "environment": dict(os.environ),
            "argv": sys.argv[1:],
            "pid": os.getpid(),
            "output_dir_exists": Path(self.headers["nvcf-large-output-dir"]).is_dir(),
            "secrets": json.loads(secrets.read_text()) if secrets.exists() else None,
        }
        self.reply(json.dumps(report).encode())

    def on_mirror(self):
        body = b"".join(self.pieces())
        if "gate" in self.options:
            self.wait_for(self.options["gate"])
        self.reply(body)

    def on_late(self):
        """Try to write into the output directories of earlier `late` calls, then list this call's output directory.

        Each write is tried both by path and through a file descriptor that was kept open. The response is the list of
        file names, which shows whether such a write can end up in another call's output.
        """
        list(self.pieces())
        for path, descriptor in earlier_outputs:
            with suppress(OSError):
                os.close(os.open("by-descriptor", os.O_CREAT, dir_fd=descriptor))
            with suppress(OSError):
                (path / "by-name").touch()
        output_dir = Path(self.headers["nvcf-large-output-dir"])
        earlier_outputs.append((output_dir, os.open(output_dir, os.O_RDONLY)))
        self.reply(json.dumps([path.name for path in output_dir.iterdir()]).encode())

    def on_duplex(self):
        self.begin_stream()
        for piece in self.pieces():
            self.chunk(piece)
        self.chunk(b"")

    def on_hold(self):
        """Respond only once a certain file exists.

        The call's `gate` option names the file, which is `go` by default.
        """
        list(self.pieces())
        self.wait_for(self.options.get("gate", "go"))
        self.reply(str(os.getpid()).encode())

    def on_work(self):
        list(self.pieces())
        time.sleep(float(self.options["seconds"]))
        self.reply(str(os.getpid()).encode())

    def on_events(self):
        """Stream three server-sent events, numbered from 0.

        Events 1 and 2 are held back until the test creates the files `event-1` and `event-2`, respectively.
        """
        list(self.pieces())
        self.begin_stream()
        for number in range(3):
            if number:
                self.wait_for(f"event-{number}")
            self.chunk(b"data: event %06d\n\n" % number)
        self.chunk(b"")

    def on_raw(self):
        """Send the request body back as the raw HTTP response, including its status line and headers."""
        response = b"".join(self.pieces())
        # Send the end of the connection along with the response, so that the worker does not reuse the connection.
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        self.wfile.write(response)
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)
        self.close_connection = True

    def on_zeros(self):
        list(self.pieces())
        self.begin_stream()
        remaining = int(self.options["bytes"])
        while remaining:
            self.chunk(bytes(size := min(remaining, 1 << 20)))
            remaining -= size
        self.chunk(b"")

    def on_crumbs(self):
        """Send as many bytes as the option `bytes` says, each in a chunk of its own."""
        list(self.pieces())
        self.begin_stream()
        self.wfile.write(b"1\r\nx\r\n" * int(self.options["bytes"]) + b"0\r\n\r\n")

    def on_litter(self):
        """Leave as many files as the option `files` says in the output directory, and respond with its path."""
        list(self.pieces())
        directory = Path(self.headers["nvcf-large-output-dir"])
        for number in range(int(self.options["files"])):
            (directory / str(number)).touch()
        note("output", directory=str(directory))
        self.reply(str(directory).encode())

    def on_report(self):
        """Log the call's output directory in the file `journal`, and then wait for the test before responding.

        Meanwhile, the test can write progress and result files into that directory. The test ends the wait by creating
        a file, which is named `go` by default.
        """
        note("output", directory=self.headers["nvcf-large-output-dir"])
        self.on_hold()

    def on_later(self):
        """Respond with 202 to the call and to its first poll, and with 200 to later polls."""
        list(self.pieces())
        request_counts[self.id] += 1
        self.reply(f"{self.command} {request_counts[self.id]}".encode(), 202 if request_counts[self.id] < 3 else 200)

    def on_daemon(self):
        daemon = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"], start_new_session=True)
        self.reply(str(daemon.pid).encode())

    def on_crash(self):
        print("out of cheese", flush=True)
        os._exit(7)


def handle_sigterm_slowly(*_):
    note("terminated")
    threading.Thread(target=exit_when_released).start()


def exit_when_released():
    while not Path("die").exists():
        time.sleep(0.01)
    os._exit(0)


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


if __name__ == "__main__":
    note("booted")
    if Path("broken").exists():
        sys.exit("loading the model\nweights are missing")
    if os.getenv("SLOW_TO_DIE"):
        signal.signal(signal.SIGTERM, handle_sigterm_slowly)
    while os.getenv("BOOT_GATE") and not Path("boot").exists():
        time.sleep(0.01)
    Server(("127.0.0.1", int(os.environ["PORT"])), Probe).serve_forever()
