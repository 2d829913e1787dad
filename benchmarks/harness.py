"""Starts the servers that a benchmark compares, and sends them load with the HTTP load generator wrk."""

import json
import os
import shlex
import socket
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks import backends
from tests.support.commands import Daemon, Up, fnplane
from tests.support.idle_functions import FAKE_GPUS
from tests.support.plane import Function, ok
from tests.support.servers import free_port, nats_program
from tests.support.waiting import until

_WRK_SCRIPT = """
if %s then wrk.method = "POST"; wrk.body = [==[%s]==] end
function done(summary, latency)
  local errors = summary.errors
  io.stderr:write(string.format('[%%d, %%d, %%d, %%d]', summary.requests, summary.duration, latency:percentile(50),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"""


@dataclass(frozen=True)
class LoadResult:
    """The measurements of one wrk run."""

    per_second: float
    median_ms: float
    cpu_us: float
    """The CPU time per request, in microseconds, that the proxy under test (such as nginx or fnplane) used."""


@dataclass(frozen=True)
class Target:
    """A request for wrk to send repeatedly, and the proxy processes that it passes through.

    The benchmark measures the CPU time of those processes.
    """

    url: str
    headers: dict[str, str] = field(default_factory=dict)
    proxy_processes: list[psutil.Process] = field(default_factory=list)
    body: str = "x" * 1024


class Harness(ExitStack):
    """Owns a benchmark's processes, and stops them on exit."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory

    def serve(self, directory: Path, command: list[str]) -> tuple[psutil.Popen, int]:
        """Run a function's command directly, without fnplane. Return its process and port once it listens."""
        port = free_port()
        command = [word.replace("$PORT", str(port)) for word in command]
        process = self.enter_context(psutil.Popen(command, cwd=directory, env=os.environ | {"PORT": str(port)}))
        self.callback(process.kill)
        while process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return process, port
            time.sleep(0.001)
        raise RuntimeError(f"{shlex.join(command)} did not start")

    def run_wrk(self, target: Target, connections: int, seconds: int, *, post: bool = True) -> LoadResult:
        """Run a load test against `target` with wrk, and return the measurements.

        Raise RuntimeError if any request fails, or if none completes.
        """
        script = self.directory / "wrk.lua"
        script.write_text(_WRK_SCRIPT % (json.dumps(post), target.body))
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout", "60", "-s", str(script), target.url]
        command += [f"-H{name}: {value}" for name, value in target.headers.items()]
        before = _cpu_seconds(target.proxy_processes)
        requests, micros, median, failed = json.loads(subprocess.run(command, capture_output=True, check=True).stderr)
        if failed or not requests:
            raise RuntimeError(f"{failed} of {requests} requests to {target.url} failed")
        return LoadResult(
            requests / micros * 1e6, median / 1000, (_cpu_seconds(target.proxy_processes) - before) / requests * 1e6
        )


class BenchmarkedControlPlane:
    """A running `fnplane up` for a benchmark to call.

    The constructor starts it and waits until it is ready. It is stopped when `harness` exits.

    If `over_nats` is true, calls cross a real NATS server, which `fnplane up` starts. The functions then run on an
    agent in a separate process. `workers` is the value of `--workers`, if any.
    """

    def __init__(self, harness: Harness, *, over_nats: bool, workers: int | None = None) -> None:
        self.name = "fnplane over NATS" if over_nats else "fnplane embedded"
        self.name += f", {workers} replicas" if workers else ""
        self.directory = harness.directory / f"{'nats' if over_nats else 'embedded'}{workers or ''}"
        self.directory.mkdir()
        options = ["--bus", "spawn", "--bus-port", free_port()] if over_nats else FAKE_GPUS
        environment = {"PATH": f"{nats_program().parent}:{os.environ['PATH']}"}
        replicas = ["--workers", workers] if workers else []
        up = harness.enter_context(Up(self.directory, *options, *replicas, **environment))
        harness.callback(up.stop)
        self.plane = up.plane
        self.processes = [process := psutil.Process(up.process.pid), *process.children()]
        self.cluster = "box" if over_nats else "local"
        self._key = self.plane.key("invoke_function")["value"]
        if over_nats:
            key, _, *arguments = shlex.split(fnplane("cluster", "register", "box", "--data-dir", up.data_dir).stdout)
            agent = Daemon(
                self.directory,
                *arguments,
                *FAKE_GPUS,
                cluster_key=key.partition("=")[2],
                XDG_DATA_HOME=self.directory,
                **environment,
            )
            harness.callback(agent.start().stop)
            self.processes.append(psutil.Process(agent.process.pid))
            clusters = "/v1/accounts/nvcf-default/clusters"
            until(lambda: {cluster["status"] for cluster in ok(self.plane.http.get(clusters))} == {"READY"})

    def deploy(
        self, directory: Path, command: list[str], fields: dict[str, object] | None = None, **specification: object
    ) -> Function:
        function = self.plane.register(backends.function_definition(directory, command) | (fields or {}))
        return function.deploy(clusters=[self.cluster], **specification)

    def target_for(self, function: Function, url_path: str = "/", *, direct: bool = True) -> Target:
        """Return the load-test target (a URL and headers) for calls to a function through this control plane.

        With `direct`, the request names the function in its `function-id` header. Otherwise the request's path or body
        must name it.
        """
        headers = {"Authorization": f"Bearer {self._key}"} | ({"function-id": function.id} if direct else {})
        return Target(self.plane.url + url_path, headers, self.processes)


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
