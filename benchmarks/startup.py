"""Measures how long `fnplane up`, `serve`, `agent` and `--help` take to start, and what an idle `up` uses.

Run `python -m benchmarks.startup`.
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from secrets import token_urlsafe
from signal import SIGKILL, SIGTERM
from subprocess import DEVNULL
from uuid import uuid4

import psutil

from fnplane_contracts.services import CORE_SERVICES
from fnplane_core.clients.registration import HostIdentity
from fnplane_core.identity.tokens import new_signing_key

ROUNDS = 7
IDLE_SECONDS = 5
MIB = 1024 * 1024
BASELINE = "import fastapi, sqlmodel, uvicorn, httpx2"
"""The imports that any service on these libraries must pay for. fnplane's httpx is the package `httpx2`."""
FNPLANE = (sys.executable, "-m", "fnplane")


def is_healthy(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@contextmanager
def running(*arguments: str, **settings: str) -> Iterator[tuple[psutil.Popen, float]]:
    """Run an `fnplane` command on a free port, and yield its process and the seconds until it was healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, started = [*FNPLANE, *arguments, "--port", str(port)], time.monotonic()
    with psutil.Popen(command, env=os.environ | settings, stdout=DEVNULL, stderr=DEVNULL) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    sys.exit(f"fnplane {arguments[0]} did not start")
                time.sleep(0.005)
            yield process, time.monotonic() - started
        finally:
            if process.poll() is None:
                process.send_signal(SIGKILL if arguments[0] == "serve" else SIGTERM)  # A service would linger for 3 s.


def time_up(data_dir: Path) -> float:
    with running("up", "--data-dir", str(data_dir)) as (_, seconds):
        return seconds


def time_serve(service: str, directory: Path) -> float:
    """Return the seconds until a service is alive. It needs no other service for that, so none is running."""
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        peers = {f"FNPLANE_{name.upper()}_URL": f"http://{address}" for name in CORE_SERVICES}
        options = ("--store", f"sqlite:///{directory}/{service}.db", "--bus", f"nats://{address}")
        with running("serve", service, *options, FNPLANE_CLIENT_SECRET=token_urlsafe(), **peers) as (_, seconds):
            return seconds


def time_agent(directory: Path) -> tuple[float, float]:
    """Return the seconds until an agent first connects to its control plane, and until it has loaded its code."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as thread:

        def first_connection() -> float:
            with server:
                server.settimeout(60)
                server.accept()[0].close()
                return time.monotonic()

        options = ("--server", f"http://127.0.0.1:{server.getsockname()[1]}", "--data-dir", str(directory / "agent"))
        key = HostIdentity(uuid4(), new_signing_key()).encode()
        connected, started = thread.submit(first_connection), time.monotonic()
        with running("agent", "--runtime", "process", *options, FNPLANE_CLUSTER_KEY=key) as (_, seconds):
            return connected.result() - started, seconds


def start_times() -> dict[str, float]:
    """Time the baseline and each kind of start once."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        times = {
            f'`python -c "{BASELINE}"`': time_python("-c", BASELINE),
            "`fnplane up` is healthy, on an empty data directory": time_up(directory / "data"),
            "`fnplane up` is healthy, after a restart": time_up(directory / "data"),
            **{f"`fnplane serve {it}` is alive": time_serve(it, directory) for it in ("api", "invocation")},
        }
        reported, loaded = time_agent(directory)
        return times | {"`fnplane agent` sends its first heartbeat": reported, "`fnplane agent` is alive": loaded}


def measure_idle(*options: str) -> tuple[float, float, float]:
    """Return the RSS and PSS of an idle `fnplane up`'s processes in MiB, and its main process's CPU percentage."""
    with tempfile.TemporaryDirectory() as data_dir, running("up", "--data-dir", data_dir, *options) as (up, _):
        time.sleep(3)
        cpu = up.cpu_percent(IDLE_SECONDS)
        memory = [process.memory_full_info() for process in (up, *up.children(recursive=True))]
    return sum(usage.rss for usage in memory) / MIB, sum(usage.pss for usage in memory) / MIB, cpu


def time_python(*arguments: str) -> float:
    """Run Python with these arguments, and return the seconds that it took."""
    started = time.monotonic()
    subprocess.run([sys.executable, *arguments], stdout=DEVNULL, check=True)
    return time.monotonic() - started


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    start_times()  # This compiles the source, and fills the file cache.
    rounds = [start_times() for _ in range(ROUNDS)]
    baseline = next(iter(rounds[0]))
    print(f"| Median of {ROUNDS} | Takes | Over the baseline of the same round |\n|---|---|---|")
    for name in rounds[0]:
        seconds = statistics.median(times[name] for times in rounds)
        print(f"| {name} | {seconds:.2f} s | {statistics.median(it[name] / it[baseline] for it in rounds):.2f} |")
    print("\n| Idle | RSS | PSS | CPU |\n|---|---|---|---|")
    for options in ([], ["--demo"]):
        rss, pss, cpu = measure_idle(*options)
        print(f"| `{' '.join(['fnplane up', *options])}` | {rss:.0f} MiB | {pss:.0f} MiB | {cpu:.1f}% |")
    print(f"\n| Median of {ROUNDS} | Takes | Against a bare Python |\n|---|---|---|")
    bare = statistics.median(time_python("-c", "") for _ in range(ROUNDS))
    for name, arguments in {
        "fnplane --help": ("-m", "fnplane", "--help"),
        "import fnplane.client": ("-c", "import fnplane.client"),
    }.items():
        seconds = statistics.median(time_python(*arguments) for _ in range(ROUNDS))
        print(f"| `{name}` | {seconds:.2f} s | {seconds / bare:.1f} times |")


if __name__ == "__main__":
    main()
