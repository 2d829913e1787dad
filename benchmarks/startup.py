"""Measures how long `fnplane up` and `fnplane --help` take to start, and what an idle `up` uses.

Run `python -m benchmarks.startup`.
"""

import socket
import statistics
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection

import psutil

ROUNDS = 5
IDLE_SECONDS = 5
MIB = 1024 * 1024


def is_healthy(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def measure_up(*options: str) -> tuple[float, float, float, float]:
    """Start `fnplane up` on an empty data directory, and return four measurements.

    They are the seconds until it is healthy, the idle RSS and PSS of all its processes in MiB, and the main process's
    idle CPU use in percent.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as data_dir:
        command = [sys.executable, "-m", "fnplane", "up", "--data-dir", data_dir, "--port", str(port), *options]
        started = time.monotonic()
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as up:
            while not is_healthy(port):
                if up.poll() is not None:
                    sys.exit("fnplane up did not start")
                time.sleep(0.01)
            seconds = time.monotonic() - started
            time.sleep(2)
            cpu = up.cpu_percent(IDLE_SECONDS)
            memory = [process.memory_full_info() for process in (up, *up.children(recursive=True))]
            up.terminate()
    return seconds, sum(usage.rss for usage in memory) / MIB, sum(usage.pss for usage in memory) / MIB, cpu


def time_python(*arguments: str) -> float:
    """Run Python with these arguments, and return the seconds that it took."""
    started = time.monotonic()
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started


def main() -> None:
    print(f"| Median of {ROUNDS} | Start to healthy | RSS | PSS | CPU |\n|---|---|---|---|---|")
    for options in ([], ["--demo"]):
        seconds, rss, pss, cpu = map(
            statistics.median, zip(*(measure_up(*options) for _ in range(ROUNDS)), strict=True)
        )
        print(
            f"| `{' '.join(['fnplane up', *options])}` | {seconds:.2f} s | {rss:.0f} MiB | {pss:.0f} MiB | {cpu:.1f}% |"
        )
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
