"""The HTTP server that runs in the container image of the test function.

A call passes options in its query string, or as JSON in its `x-options` header. The option `do`, or else the URL path,
selects one of the `on_*` methods, and the other options are that method's arguments. An unknown name selects
`on_inspect`.

If the environment variable EXIT_AT_BOOT is set, the server exits at once with that code. LISTEN_ON sets the port, which
is 8000 by default.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit
from uuid import uuid4

MIB = 1 << 20
BOOT = str(uuid4())
SECRETS = Path("/var/secrets/secrets.json")


class FunctionHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        if "nvcf-reqid" not in self.headers:
            self.reply(503 if Path("/tmp/sick").exists() else 200, {})
            return
        url = urlsplit(self.path)
        options = dict(parse_qsl(url.query)) | json.loads(self.headers.get("x-options", "{}"))
        action = getattr(self, "on_" + options.pop("do", url.path.strip("/")), self.on_inspect)
        try:
            response = 200, action(**options)
        except OSError as error:
            response = 500, {"error": str(error)}
        self.reply(*response)

    def do_POST(self):
        self.do_GET()

    def reply(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def on_inspect(self):
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return {
            "boot": BOOT,
            "hostname": socket.gethostname(),
            "uid": os.getuid(),
            "capabilities": int(status["CapBnd"], 16),
            "no_new_privileges": bool(int(status["NoNewPrivs"])),
            "argv": sys.argv[1:],
            "environment": dict(os.environ),
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "secrets": json.loads(SECRETS.read_text()) if SECRETS.exists() else None,
            "shm_bytes": shutil.disk_usage("/dev/shm").total,
        }

    def on_read(self, path):
        return Path(path).read_text()

    def on_write(self, path, text=""):
        """Write `text` to a file. A relative path is resolved in the call's output directory."""
        return Path(self.headers["nvcf-large-output-dir"], path).write_text(text)

    def on_shell(self, command):
        """Run a shell command in the call's output directory, and return its exit code and output."""
        directory = self.headers["nvcf-large-output-dir"]
        result = subprocess.run(command, shell=True, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return {"code": result.returncode, "output": result.stdout.decode()}

    def on_connect(self, host, port):
        with socket.socket() as probe:
            probe.settimeout(2)
            return probe.connect_ex((host, int(port))) == 0

    def on_hold(self, seconds):
        time.sleep(float(seconds))
        return self.on_inspect()

    def on_eat(self):
        """Allocate memory until the container is killed. Stop at 2 GiB, in case there is no memory limit."""
        print("eating memory", flush=True)
        return len([b"x" * (16 * MIB) for _ in range(128)])

    def on_say(self, words):
        print(words, flush=True)

    def on_crash(self):
        print("out of cheese", flush=True)
        os._exit(7)


if __name__ == "__main__":
    print("loading the model", flush=True)
    if code := os.getenv("EXIT_AT_BOOT"):
        print("weights are missing", file=sys.stderr)
        sys.exit(int(code))
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    (Path.home() / ".cache").mkdir(exist_ok=True)
    (Path.home() / ".cache" / "kernels").write_text("compiled")
    # This is more shared memory than the engines give by default.
    Path("/dev/shm/tensors").write_bytes(bytes(65 * MIB))
    Path("/dev/shm/tensors").unlink()
    ThreadingHTTPServer((os.getenv("BIND", ""), int(os.getenv("LISTEN_ON", "8000"))), FunctionHandler).serve_forever()
