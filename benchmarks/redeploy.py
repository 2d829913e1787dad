"""Measures the first deploy of a folder with 1 GiB of weights, and the redeploy of a one-line change to it.

Run `python -m benchmarks.redeploy`. The client, the control plane and the agent are separate processes. The function
runs as a process, and has one dependency, which a local index serves.
"""

import os
import re
import shutil
import socket
import socketserver
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx2 as httpx

from benchmarks.harness import BenchmarkedControlPlane, Harness
from tests.support.commands import FNPLANE, environment
from tests.support.folders import PROBE
from tests.support.servers.package_index import PackageIndex

ROUNDS = 5
MIB = 2**20
WEIGHTS_MIB = 1024
DESCRIPTION = "name: {name}\ncommand: python main.py\nclusters: box\n"


class CountingProxy(socketserver.ThreadingTCPServer):
    """A TCP proxy that records what its clients send."""

    daemon_threads = True

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.sent: list[bytes] = []
        self._port = port
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request: socket.socket, client_address: object) -> None:
        with socket.create_connection(("127.0.0.1", self._port)) as upstream:
            for each in (request, upstream):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_copy, args=(upstream, request, []), daemon=True).start()
            _copy(request, upstream, self.sent)


def _copy(source: socket.socket, destination: socket.socket, record: list[bytes]) -> None:
    with suppress(OSError):
        while data := source.recv(MIB):
            record.append(data)
            destination.sendall(data)
        destination.shutdown(socket.SHUT_WR)


def write_folder(folder: Path, index: PackageIndex, weights_mib: int) -> Path:
    folder.mkdir()
    shutil.copy(PROBE, folder / "main.py")
    (folder / "fnplane.yaml").write_text(DESCRIPTION.format(name=folder.name))
    (folder / "requirements.txt").write_text(f"--index-url {index.url}\ndependency\n")
    with (folder / "weights").open("wb") as weights:
        weights.writelines(os.urandom(MIB) for _ in range(weights_mib))
    return folder


def deploy(folder: Path, server: str, token: str) -> tuple[float, float, str]:
    """Run `fnplane deploy`, and return its seconds, its peak RSS in MiB and its output."""
    variables = environment(server=server, token=token, XDG_CACHE_HOME=folder.with_name("cache"))
    # A child's `ru_maxrss` starts at its parent's, so the command reports its own peak as it exits.
    report = "import atexit, runpy; atexit.register(lambda: print(open('/proc/self/status').read()))"
    command = [FNPLANE[0], "-c", f"{report}; runpy.run_module('fnplane', run_name='__main__')", "deploy", str(folder)]
    started = time.monotonic()
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return time.monotonic() - started, status_mib(result.stdout, "VmHWM"), result.stderr


def status_mib(status: str, field: str) -> float:
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def process_mib(pid: int, field: str) -> float:
    return status_mib(Path(f"/proc/{pid}/status").read_text(), field)


def disk_bytes(directory: Path) -> int:
    """Return the size of a directory's files, counting hard links to one file once."""
    statuses = (Path(parent, name).lstat() for parent, _, names in os.walk(directory) for name in names)
    return sum({status.st_ino: status.st_size for status in statuses}.values())


def boot_seconds(harness: Harness, folder: Path) -> float:
    """Return the seconds that the function takes to listen when it is run by hand."""
    started = time.monotonic()
    process, _ = harness.serve(folder, ["env", "HOST=127.0.0.1", sys.executable, "-c", _QUIETLY])
    process.kill()
    return time.monotonic() - started


_QUIETLY = "import os, runpy, sys; sys.stdout = open(os.devnull, 'w'); runpy.run_path('main.py')"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, Harness(Path(scratch)) as harness, PackageIndex() as index:
        index.add_wheel("dependency")
        installation = BenchmarkedControlPlane(harness, over_nats=True)
        url, token = installation.plane.url, installation.plane.token
        pids = {"Control plane": installation.processes[0].pid, "Agent": installation.processes[-1].pid}

        # A small deploy loads the code that every deploy needs, so that what follows is the cost of the weights.
        _, small_peak, _ = deploy(write_folder(Path(scratch, "small"), index, 0), url, token)
        before = {name: process_mib(pid, "VmRSS") for name, pid in pids.items()}
        folder = write_folder(Path(scratch, "large"), index, WEIGHTS_MIB)
        seconds, peak, _ = deploy(folder, url, token)
        print(f"| First deploy of {WEIGHTS_MIB} MiB, in {seconds:.1f} s | Growth of peak RSS |\n|---|---|")
        print(f"| Client | {peak - small_peak:.0f} MiB |")
        for name, pid in pids.items():
            print(f"| {name} | {process_mib(pid, 'VmHWM') - before[name]:.0f} MiB |")

        proxy = harness.enter_context(CountingProxy(httpx.URL(url).port))
        agent_dir, rounds = installation.directory / "fnplane-agent", []
        for number in range(ROUNDS):
            with (folder / "main.py").open("a") as code:
                code.write(f"# Change {number}.\n")
            proxy.sent.clear()
            stored = disk_bytes(agent_dir)
            seconds, _, output = deploy(folder, proxy.url, token)
            traffic = b"".join(proxy.sent)
            bodies = sum(map(int, re.findall(rb"(?i)\r\ncontent-length: (\d+)", traffic)))
            rounds.append((seconds, bodies, len(traffic), disk_bytes(agent_dir) - stored, output.count("Installed")))
        seconds, uploaded, sent, written, installs = zip(*rounds, strict=True)
        boot = statistics.median(boot_seconds(harness, folder) for _ in range(ROUNDS))
        print(f"\n| One-line change, {ROUNDS} rounds | Median | Most |\n|---|---|---|")
        for name, values, unit in (
            ("Uploaded, in the bodies of all requests", [it / 1024 for it in uploaded], "KiB"),
            ("Sent, with the headers of all requests and polls", [it / 1024 for it in sent], "KiB"),
            ("Added to the agent's disk", [it / 1024 for it in written], "KiB"),
            (f"`fnplane deploy`, beyond the function's own boot of {boot:.2f} s", [it - boot for it in seconds], "s"),
        ):
            print(f"| {name} | {statistics.median(values):.1f} {unit} | {max(values):.1f} {unit} |")
        print(f"| Installs | {statistics.median(installs)} | {max(installs)} |")


if __name__ == "__main__":
    main()
