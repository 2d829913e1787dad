"""Benchmarks the invocation path against nginx, side by side in one run.

Run `python -m benchmarks.calls [PART...]`. It needs wrk, nginx and go.
"""

import json
import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

from benchmarks import backends
from benchmarks.rig import Fnplane, Rig, Run, Way
from tests.servers.programs import tool
from tests.waiting import until

ROUNDS = int(os.getenv("ROUNDS", "5"))
SECONDS = int(os.getenv("SECONDS_PER_RUN", "3"))
MIB = 1024**2
CHAT = "/v1/chat/completions"


def interleaved(
    rig: Rig, ways: dict[str, Way], connections: list[int], *, post: bool = True
) -> dict[tuple[str, int], list[Run]]:
    """Load each target at each number of connections, once in every round, and return the results.

    Each round uses a new random order, so that a slow period on the machine affects all targets alike.
    """
    runs = defaultdict(list)
    cases = [(name, count) for name in ways for count in connections]
    for _ in range(ROUNDS):
        for name, count in random.sample(cases, len(cases)):
            runs[name, count].append(rig.wrk(ways[name], count, SECONDS, post=post))
    return runs


def ratio(ours: list[Run], theirs: list[Run], measure: str = "per_second") -> float:
    """Return the median ratio of one measurement to the baseline's, comparing the runs round by round."""
    return median(getattr(a, measure) / getattr(b, measure) for a, b in zip(ours, theirs, strict=True))


def table(*rows: list[str]) -> None:
    """Print a Markdown table whose first row is the header."""
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)


def requests(rig: Rig, planes: list[Fnplane]) -> None:
    """Compare throughput, latency and CPU time for 1 KiB requests: direct, through nginx and through fnplane."""
    _, port = rig.serve(home := rig.directory / "static", backends.static_kib(home))
    nginx, proxy_port = rig.serve(home := rig.directory / "proxy", backends.proxy(home, port))
    ways = {"direct": Way(f"http://127.0.0.1:{port}/"), "nginx": Way(f"http://127.0.0.1:{proxy_port}/", middle=[nginx])}
    bare, bare_port = rig.serve(home, [sys.executable, str(Path(__file__).with_name("bare_relay.py")), str(port)])
    ways["a bare relay on uvicorn"] = Way(f"http://127.0.0.1:{bare_port}/", middle=[bare])
    for plane in planes:
        function = plane.deploy(home := plane.directory / "static", backends.static_kib(home), maxRequestConcurrency=64)
        ways[plane.name] = plane.path(function)
        if plane is planes[0]:
            ways[f"{plane.name}, pexec"] = plane.path(function, function.pexec_path, direct=False)
    runs = interleaved(rig, ways, [1, 64, 640])
    table(
        ["1 KiB POST", "req/s at 64", "over nginx", "CPU µs each", "median ms at 1", "over nginx", "640 over 64"],
        *(
            [
                name,
                f"{median(run.per_second for run in runs[name, 64]):,.0f}",
                f"{ratio(runs[name, 64], runs['nginx', 64]):.2f}",
                f"{median(run.cpu_us for run in runs[name, 64]):.0f}",
                f"{median(run.median_ms for run in runs[name, 1]):.3f}",
                f"{ratio(runs[name, 1], runs['nginx', 1], 'median_ms'):.1f}",
                f"{ratio(runs[name, 640], runs[name, 64]):.2f}",
            ]
            for name in ways
        ),
    )


def llm(rig: Rig, planes: list[Fnplane]) -> None:
    """Compare the LLM frontend with the HTTP frontend, sending the same request to the same kind of function."""
    ways, rows = {}, []
    full = {"routingMethod": "prefix-aware", "tokenRateLimit": f"{10**12}-S"}
    for plane in planes:
        functions = {}
        for name, config in {"usual": {}, "full": full}.items():
            fields = {"functionType": "LLM", "models": [{"name": "m", "llmConfig": {"uris": [CHAT], **config}}]}
            command = backends.static_chat(home := plane.directory / f"chat-{name}")
            functions[name] = plane.deploy(
                home, command, fields, minInstances=2, maxInstances=2, maxRequestConcurrency=64
            )
        for case, name, stream in [
            ("HTTP frontend", "usual", True),
            ("LLM frontend", "usual", False),
            ("LLM frontend, streamed", "usual", True),
            ("LLM frontend, streamed, prefix-aware, token limit", "full", True),
        ]:
            way = plane.path(functions[name], CHAT, direct=case == "HTTP frontend")
            asked = {"model": f"{functions[name].id}/m", "messages": [{"role": "user", "content": "x" * 900}]}
            headers, body = way.headers | {"Content-Type": "application/json"}, json.dumps(asked | {"stream": stream})
            ways[f"{plane.name}, {case}"] = replace(way, headers=headers, body=body)
            rows.append((f"{plane.name}, {case}", f"{plane.name}, HTTP frontend"))
    runs = interleaved(rig, ways, [64])
    table(
        ["1 KiB chat, 2 instances", "req/s at 64", "over the HTTP frontend", "CPU µs each"],
        *(
            [
                name,
                f"{median(run.per_second for run in runs[name, 64]):,.0f}",
                f"{ratio(runs[name, 64], runs[plain, 64]):.2f}",
                f"{median(run.cpu_us for run in runs[name, 64]):.0f}",
            ]
            for name, plain in rows
        ),
    )


def call(way: Way, method: str = "GET", *, upload: bool = False) -> None:
    """Make one request, optionally with a 1 GiB body, and read the response at a limited rate."""
    url = urlsplit(way.url)
    connection = HTTPConnection(url.netloc, timeout=120)
    length = {"content-length": str(backends.GIB)} if upload else {}
    connection.request(method, url.path, (bytes(MIB) for _ in range(1024)) if upload else None, way.headers | length)
    response = connection.getresponse()
    assert response.status == 200, response.read()
    while len(response.read(MIB)) == MIB:
        time.sleep(MIB / backends.SLOW_BYTES_PER_SECOND)
    connection.close()


def cold(rig: Rig, planes: list[Fnplane]) -> None:
    """Measure how much a call to a function at zero instances adds to the function's own start-up time."""
    rows = []
    for plane in planes:
        command = backends.static_kib(home := plane.directory / "cold")
        function = plane.deploy(home, command, minInstances=0, scaleToZeroAfter="PT1S")
        boots, calls = [], []
        for _ in range(ROUNDS):
            began = time.monotonic()
            process, port = rig.serve(home, command)
            call(Way(f"http://127.0.0.1:{port}/"))
            boots.append(time.monotonic() - began)
            process.terminate()
            began = time.monotonic()
            call(plane.path(function))
            calls.append(time.monotonic() - began)
            until(lambda function=function: not function.instances())
        beyond = median(call - boot for call, boot in zip(calls, boots, strict=True))
        rows.append([plane.name, *(f"{seconds * 1000:.0f} ms" for seconds in (median(calls), median(boots), beyond))])
    table(["Cold start", "Call", "Function start-up", "Overhead"], *rows)


def growth(way: Way, *, upload: bool) -> float:
    """Return the peak growth, in MiB, of the control plane's total resident memory during a 1 GiB transfer."""

    def resident() -> int:
        return sum(process.memory_info().rss for process in way.middle)

    before = most = resident()
    with ThreadPoolExecutor() as pool:
        transfer = pool.submit(call, way, "POST", upload=upload)
        while not transfer.done():
            most = max(most, resident())
            time.sleep(0.02)
        transfer.result()
    return (most - before) / MIB


def streams(rig: Rig, planes: list[Fnplane]) -> None:
    """Measure the rate of server-sent events, and the memory growth during large uploads and downloads."""
    _, port = rig.serve(home := rig.directory / "streams", backends.streams(home))
    ways, grown = {"direct": Way(f"http://127.0.0.1:{port}/events")}, {"direct": ["", ""]}
    for plane in planes:
        function = plane.deploy(home := plane.directory / "streams", backends.streams(home), maxRequestConcurrency=128)
        ways[plane.name] = plane.path(function, "/events")
        grown[plane.name] = [
            f"{growth(plane.path(function, f'/{way}'), upload=way == 'upload'):.0f} MiB"
            for way in ("download", "upload")
        ]
    runs = interleaved(rig, ways, [100], post=False)
    table(
        ["Streams", "events/s in 100 streams", "over direct", "Growth, 1 GiB down", "Growth, 1 GiB up"],
        *(
            [
                name,
                f"{median(run.per_second for run in runs[name, 100]) * backends.EVENTS_PER_STREAM:,.0f}",
                f"{ratio(runs[name, 100], runs['direct', 100]):.2f}",
                *grown[name],
            ]
            for name in ways
        ),
    )


def main() -> None:
    os.environ["PATH"] += ":/usr/sbin"
    for program in ("wrk", "nginx"):
        tool(program)
    parts = {part.__name__: part for part in (cold, streams, requests, llm)}
    with tempfile.TemporaryDirectory() as directory, Rig(Path(directory)) as rig:
        planes = [Fnplane(rig, over_nats=False), Fnplane(rig, over_nats=True)]
        for name in sys.argv[1:] or parts:
            parts[name](rig, planes)


if __name__ == "__main__":
    main()
