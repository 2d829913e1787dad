"""Measures how long one tenant's heaviest requests delay another tenant's calls, and how much memory they take.

Run `python -m benchmarks.stalls`. One `fnplane up` process serves both tenants. A separate process calls the second
tenant's function without pause, and records its slowest call while each load runs.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import select
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from uuid import uuid4

import httpx2 as httpx
import psutil
import yaml

from benchmarks import backends, synthetic_fleet
from benchmarks.harness import Harness
from fnplane_apikeys.keys.model import new_key
from fnplane_contracts.bundles import BundleFile, Manifest, sha256_of
from fnplane_core.files import write_atomically
from tests.support.commands import Up
from tests.support.llms import CHAT, HELLO, llm
from tests.support.plane import CONTAINER, CPU, PROBE, bearer, ok
from tests.support.teams import Team, ids_of
from tests.support.waiting import until

MIB = 1024**2
JSON = {"content-type": "application/json"}
FLOOD_SECONDS = 3
_VANITY = "ai.example.com"
_ROTATING_SCRIPT = """
local requests, n = {%s}, 0
function request() n = n %% #requests + 1; return requests[n] end
"""

Statuses = Iterable[int | str]


def call_without_pause(port: int, request: bytes, commands: Connection) -> None:
    """Send `request` again and again. Answer each command with the seconds of the slowest call since the last one."""
    slowest = 0.0
    with socket.create_connection(("127.0.0.1", port)) as connection:
        while True:
            started = time.monotonic()
            connection.sendall(request)
            response = connection.recv(65536)
            assert response.startswith(b"HTTP/1.1 200"), response
            while not response.endswith(b"x" * 1024):
                response += connection.recv(65536)
            slowest = max(slowest, time.monotonic() - started)
            if commands.poll(0.001):
                commands.recv()
                commands.send(slowest)
                slowest = 0.0


class Installation:
    """A running `fnplane up` with many functions in the default account, and a bystander who calls in another."""

    def __init__(self, harness: Harness, functions: int) -> None:
        self.harness, directory = harness, harness.directory
        (vanity := directory / "vanity.yaml").write_text("v2config: {}")
        self.up = Up(directory, "--open-to", "bystander", vanity_file=vanity)
        samples = synthetic_fleet.sample_records(directory / "samples")
        size = synthetic_fleet.FleetSize(functions, warm=functions // 10, instances_each=1, clusters=1)
        offers = asyncio.run(synthetic_fleet.fill_store(self.up.data_dir, samples, size))
        self.plane = plane = harness.enter_context(self.up).plane
        harness.callback(self.up.stop)
        harness.enter_context(synthetic_fleet.FakeAgents(offers).running(plane.url))
        self.process = psutil.Process(self.up.process.pid)
        ok(plane.http.patch("/v2/nvcf/accounts/nvcf-default", json={"maxFunctionsAllowed": 2 * functions + 10}))
        self.function = plane.probe().deploy(clusters=["local"])
        self.model = llm(plane, uris=(CHAT, "/v1/responses", "/v1/embeddings")).deploy(clusters=["local"])
        models = {"big": {"modelName": "big", "functionID": self.model.id}}
        write_atomically(vanity, yaml.dump({"v2config": {"openai": {"host": _VANITY, "chatCompletions": models}}}))
        self.key = bearer(plane.key("invoke_function", "list_functions")["value"])
        self._commands = self._start_bystander()
        until(lambda: self.process.cpu_percent(1) < 50, within=600)  # The reconcilers' first pass is over.

    def _start_bystander(self) -> Connection:
        team, http, directory = Team(self.plane, "bystander"), self.plane.http, self.harness.directory / "bystander"
        definition = backends.function_definition(directory, backends.static_kib_command(directory))
        function = ok(http.post(f"{team.path}/functions", json=definition))["function"]
        deployment = f"{team.path}/deployments/{ids_of(function)}"
        ok(http.post(deployment, json={"deploymentSpecifications": [CPU]}))
        until(lambda: ok(http.get(deployment))["deployment"]["functionStatus"] == "ACTIVE")
        request = _head("GET", "/", team.headers | {"function-id": function["id"]})
        ours, theirs = multiprocessing.Pipe()
        caller = multiprocessing.get_context("spawn").Process(
            target=call_without_pause, args=(httpx.URL(self.plane.url).port, request, theirs)
        )
        caller.start()
        theirs.close()
        self.harness.callback(caller.kill)
        return ours

    def measure(self, load: Callable[[], Statuses]) -> tuple[float, float, str]:
        """Run a load. Return the bystander's slowest call in ms, the growth of peak memory in MiB, and the statuses."""
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")  # Reset the peak to the current use.
        before = self._peak_mib()
        self._slowest_call()
        statuses = Counter(load())
        time.sleep(0.3)  # Freeing what the load built can stall too.
        summary = ", ".join(f"{status}" + f" ({count})" * (count > 1) for status, count in statuses.items())
        return self._slowest_call() * 1000, max(0, self._peak_mib() - before), summary

    def _slowest_call(self) -> float:
        self._commands.send(None)
        return self._commands.recv()

    def _peak_mib(self) -> float:
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024

    def post(self, path: str, body: str | bytes, *, times: int = 1, **headers: str) -> Statuses:
        def send(_: int) -> int:
            return self.plane.http.post(path, content=body, headers=JSON | headers).status_code

        return self.plane.threads.map(send, range(times))

    def get(self, *paths: str, times: int = 1, **headers: str) -> Statuses:
        return self.plane.threads.map(lambda it: self.plane.http.get(it, headers=headers).status_code, paths * times)

    def register(self, *, times: int = 1, **fields: object) -> Statuses:
        return self.post("/v2/nvcf/functions", json.dumps(CONTAINER | fields, separators=(",", ":")), times=times)

    def chat(self, messages: str, model: str | None = None, *, times: int = 1, **headers: str) -> Statuses:
        body = f'{{"model":"{model or self.model.model}","messages":{messages}}}'
        return self.post(CHAT, body, times=times, **headers)

    def respond(self, *repeated: tuple[str, int], path: str = CHAT, stream: bool = False, kind: str = "") -> Statuses:
        """Make an LLM call whose response is each text, repeated as often as it says."""
        test = {"status": 200, "repeated": repeated, "headers": {"Content-Type": kind or "text/event-stream"}}
        body = {"model": self.model.model, "messages": HELLO, "input": "a", "stream": stream, "test": test}
        return self.post(path, json.dumps(body))

    def probe(self, **options: object) -> Statuses:
        return self.post(self.function.pexec_path, "{}", **{"x-probe": json.dumps(options)})

    def leave_unfinished(self, path: str, headers: dict[str, str], size: int, count: int) -> Statuses:
        """Send all but the last byte of `count` requests, unless they are refused sooner."""
        with ExitStack() as stack:
            connections = [stack.enter_context(self.plane.connect()) for _ in range(count)]
            for connection in connections:
                connection.sendall(_head("POST", path, headers | JSON | {"content-length": str(size)}))
                for start in range(1, size, MIB):
                    if select.select([connection], [connection], [])[0]:
                        break
                    connection.sendall(bytes(min(MIB, size - start)))
            time.sleep(0.5)
            answered = select.select(connections, [], [], 0)[0]
            return [int(it.recv(12)[-3:]) if it in answered else "held" for it in connections]

    def flood(self, requests: Iterable[bytes], connections: int = 64, url: str | None = None) -> Statuses:
        """Send `requests` in rotation on several connections, as fast as they are answered."""
        script = self.harness.directory / "flood.lua"
        script.write_text(_ROTATING_SCRIPT % ",".join(json.dumps(request.decode()) for request in requests))
        command = ["wrk", "-t1", f"-c{connections}", f"-d{FLOOD_SECONDS}", "-s", str(script), url or self.plane.url]
        report = subprocess.run(command, capture_output=True, check=True, text=True).stdout
        refused = re.search(r"Non-2xx or 3xx responses: (\d+)", report)
        total = re.search(r"(\d+) requests in", report)[1]
        return [f"{int(refused[1]) if refused else 0:,} of {int(total):,} refused"]

    def print_and_read(self, lines: int) -> Statuses:
        """Deploy a function that prints many lines as it starts, and read the end of its log."""
        program = f"seq {lines}; exec {shlex.join([sys.executable, '-S', str(PROBE)])}"
        function = self.plane.probe(containerArgs=shlex.join(["sh", "-c", program])).deploy(clusters=["local"])
        path = f"/v2/nvcf/logs/{function.ids}"
        until(lambda: f'"{lines}"' in self.plane.http.get(path, params={"tail": 1}).text)
        return self.get(f"{path}?tail=10000", times=4)

    def upload_manifest(self, files: int) -> Statuses:
        listed = [BundleFile(path=f"d{n % 99}/{n}", size=1, chunks=[sha256_of(b"%d" % n)]) for n in range(files)]
        manifest = Manifest(files=listed).encode()
        return [self.plane.http.put(f"/v2/nvcf/bundles/{sha256_of(manifest)}", content=manifest).status_code]


def _head(method: str, path: str, headers: dict[str, str]) -> bytes:
    lines = [f"{method} {path} HTTP/1.1", "host: localhost", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def loads(it: Installation, functions: int) -> dict[str, Callable[[], Statuses]]:
    """Return each load, by its label in the table."""
    exec_path, calling = f"/v2/nvcf/exec/{it.function.ids}", {"function-id": it.function.id}
    token, done = 'data: {"choices":[{"index":0,"delta":{"content":"a"}}]}\n\n', ("data: [DONE]\n\n", 1)
    dense = ('data: {"choices":[{"index":0,"logprobs":[', 1), ("{},", MIB), ("{}]}]}\n\n", 1)
    numbers = ('{"data":[', 1), ("0.5,", 15 * MIB), ("0]}", 1)
    revoked = it.plane.key("invoke_function")
    ok(it.plane.http.delete(f"/v1/keys/{revoked['id']}", headers=revoked["headers"]), 204)
    grpc_url = re.search(r"gRPC and WebSocket are at (\S+)\.", it.up.output)[1]
    methods = ("PURGE", "REPORT", "SEARCH", "LOCK", "MOVE", "COPY", "MERGE", "NOTIFY", "LINK", "BIND")

    def text(size: int) -> str:
        return f'[{{"role":"user","content":"{"x" * size}"}}]'

    return {
        "Nothing": lambda: time.sleep(FLOOD_SECONDS) or (),
        "A registration with 340,000 empty objects": lambda: it.register(containerEnvironment=[{}] * 340_000),
        "16 registrations with 16,000 errors each": lambda: it.register(
            times=16, **dict.fromkeys(("containerEnvironment", "models", "resources", "secrets"), [{}] * 2000)
        ),
        "A manifest of 20,000 files": lambda: it.upload_manifest(20_000),
        "12 unfinished 60 MiB `exec` calls to made-up functions": lambda: it.leave_unfinished(
            f"/v2/nvcf/exec/functions/{uuid4()}", it.key, 60 * MIB, 12
        ),
        "12 unfinished 60 MiB `exec` calls to a real function": lambda: it.leave_unfinished(
            exec_path, it.key, 60 * MIB, 12
        ),
        "300 unfinished 1 MiB LLM calls with no key": lambda: it.leave_unfinished(CHAT, {}, MIB, 300),
        "A 62 MiB prompt": lambda: it.chat(text(62 * MIB)),
        "A 62 MiB prompt of numbers": lambda: it.chat(f'[{{"content":[{"1.5," * (62 * MIB // 4)}1]}}]'),
        "32 prompts of 4,000 messages": lambda: it.chat(json.dumps([{"content": 1}] * 4000), times=32),
        "A 24 MiB prompt to a vanity host": lambda: it.chat(text(24 * MIB), "big", host=_VANITY),
        "A 62 MiB `exec` call": lambda: it.post(exec_path, f'{{"requestBody":[{"{}," * (62 * MIB // 3)}1]}}'),
        "An LLM stream of 200,000 tokens": lambda: it.respond((token, 200_000), done, stream=True),
        "The same, merged into one response": lambda: it.respond((token, 200_000), done),
        "An LLM stream of 2 million comments": lambda: it.respond((token, 1), (":\n\n", 2 * 10**6), done, stream=True),
        "An LLM event with a million objects": lambda: it.respond(*dense, done, stream=True),
        "A 60 MiB event of the Responses API": lambda: it.respond(
            ('data: {"type":"response.completed","response":', 1), *numbers, ("}\n\n", 1), path="/v1/responses"
        ),
        "60 MiB of embeddings": lambda: it.respond(*numbers, path="/v1/embeddings", kind="application/json"),
        "A call that leaves 60,000 files": lambda: it.probe(do="litter", files=60_000),
        "A response of 500,000 1-byte chunks": lambda: it.probe(do="crumbs", bytes=500_000),
        "A function that prints 300,000 lines, and reading them": lambda: it.print_and_read(300_000),
        f"Listing {functions:,} functions": lambda: it.get("/v2/nvcf/functions"),
        "The same, 8 at once": lambda: it.get("/v2/nvcf/functions", times=8),
        "Their summaries, as the console lists them": lambda: it.get("/v2/nvcf/summaries/functions"),
        "Their ids, models, usage and audit log": lambda: it.get(
            "/v2/nvcf/functions/ids", "/v1/models", "/v2/nvcf/usage", "/v2/nvcf/audit"
        ),
        "Their metrics": lambda: [
            status for host in ("api", "sis", "invocation", "autoscaler") for status in it.get("/metrics", host=host)
        ],
        "Odd methods on the gRPC port, with no key": lambda: it.flood(
            (_head(method, "/", {}) for method in methods), url=grpc_url
        ),
        "Calls with a revoked key": lambda: it.flood([_head("GET", "/", calling | bearer(revoked["value"]))]),
        "Calls with made-up keys": lambda: it.flood(
            _head("GET", "/", calling | bearer(new_key())) for _ in range(9999)
        ),
        "Management requests on 256 connections": lambda: it.flood(
            [_head("GET", f"/v2/nvcf/{it.function.ids}", it.key)], 256
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the loads whose labels match this regular expression")
    parser.add_argument("--functions", type=int, default=3000, help="the number of deployed functions to simulate")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Harness(Path(directory)) as harness:
        installation = Installation(harness, options.functions)
        print("\n| One tenant sends | Another's slowest call, ms | Peak memory growth, MiB | Responses |")
        print("|---|---|---|---|")
        for label, load in loads(installation, options.functions).items():
            if re.search(options.only, label):
                print("| {} | {:.0f} | {:.0f} | {} |".format(label, *installation.measure(load)), flush=True)
        assert "Traceback" not in installation.up.output, installation.up.output


if __name__ == "__main__":
    main()
