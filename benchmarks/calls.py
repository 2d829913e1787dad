"""Benchmarks function calls through fnplane, and compares them with calls through nginx in the same run.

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
from benchmarks.harness import BenchmarkedControlPlane, Harness, LoadResult, Target
from tests.support.servers.programs import require_program

ROUNDS = int(os.getenv("ROUNDS", "5"))
SECONDS = int(os.getenv("SECONDS_PER_RUN", "2"))
MIB = 1024**2
CHAT = "/v1/chat/completions"


def run_interleaved(
    harness: Harness, targets: dict[str, Target], connections: list[int], *, post: bool = True
) -> dict[tuple[str, int], list[LoadResult]]:
    """Run a load test for every combination of a target and a connection count, and return the results.

    The whole set of tests is repeated for several rounds. Each round uses a new random order, so that a slow period on
    the machine affects all targets alike.
    """
    runs = defaultdict(list)
    cases = [(name, count) for name in targets for count in connections]
    for _ in range(ROUNDS):
        for name, count in random.sample(cases, len(cases)):
            runs[name, count].append(harness.run_wrk(targets[name], count, SECONDS, post=post))
    return runs


def median_ratio(runs: list[LoadResult], baseline_runs: list[LoadResult], attribute: str = "per_second") -> float:
    """Return the median, over all rounds of a benchmark, of one target's result divided by the baseline's.

    `runs` and `baseline_runs` each hold one load test for every round. `attribute` names the measurement to compare,
    such as requests per second.
    """
    return median(getattr(a, attribute) / getattr(b, attribute) for a, b in zip(runs, baseline_runs, strict=True))


def print_table(*rows: list[str]) -> None:
    """Print a Markdown table whose first row is the header."""
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)


def requests(harness: Harness, control_planes: list[BenchmarkedControlPlane]) -> None:
    """Compare throughput, latency and CPU time for 1 KiB requests: direct, through nginx and through fnplane."""
    _, port = harness.serve(workdir := harness.directory / "static", backends.static_kib_command(workdir))
    nginx, proxy_port = harness.serve(workdir := harness.directory / "proxy", backends.proxy_command(workdir, port))
    targets = {
        "direct": Target(f"http://127.0.0.1:{port}/"),
        "nginx": Target(f"http://127.0.0.1:{proxy_port}/", proxy_processes=[nginx]),
    }
    bare, bare_port = harness.serve(
        workdir, [sys.executable, str(Path(__file__).with_name("bare_relay.py")), str(port)]
    )
    targets["a bare relay on uvicorn"] = Target(f"http://127.0.0.1:{bare_port}/", proxy_processes=[bare])
    for control_plane in (*control_planes, BenchmarkedControlPlane(harness, over_nats=False, workers=2)):
        function = control_plane.deploy(
            workdir := control_plane.directory / "static",
            backends.static_kib_command(workdir),
            maxRequestConcurrency=64,
        )
        targets[control_plane.name] = control_plane.target_for(function)
        if control_plane in control_planes:
            pexec = control_plane.target_for(function, function.pexec_path, direct=False)
            targets[f"{control_plane.name}, pexec"] = pexec
    runs = run_interleaved(harness, targets, [1, 64, 640])
    print_table(
        ["1 KiB POST", "req/s at 64", "over nginx", "CPU µs each", "median ms at 1", "over nginx", "640 over 64"],
        *(
            [
                name,
                f"{median(run.per_second for run in runs[name, 64]):,.0f}",
                f"{median_ratio(runs[name, 64], runs['nginx', 64]):.2f}",
                f"{median(run.cpu_us for run in runs[name, 64]):.0f}",
                f"{median(run.median_ms for run in runs[name, 1]):.3f}",
                f"{median_ratio(runs[name, 1], runs['nginx', 1], 'median_ms'):.1f}",
                f"{median_ratio(runs[name, 640], runs[name, 64]):.2f}",
            ]
            for name in targets
        ),
    )
    print_table(
        ["pexec at 64", "over a direct call"],
        *([it.name, f"{median_ratio(runs[f'{it.name}, pexec', 64], runs[it.name, 64]):.2f}"] for it in control_planes),
    )


def llm(harness: Harness, control_planes: list[BenchmarkedControlPlane]) -> None:
    """Compare the throughput and CPU time of chat calls through the LLM frontend and the plain HTTP frontend.

    Both frontends get the same prompt, and call the same kind of function. The results are printed as a table.
    """
    targets, rows = {}, []
    all_features = {"routingMethod": "prefix-aware", "tokenRateLimit": f"{10**12}-S"}
    for control_plane in control_planes:
        functions = {}
        for name, config in {"usual": {}, "full": all_features}.items():
            fields = {"functionType": "LLM", "models": [{"name": "m", "llmConfig": {"uris": [CHAT], **config}}]}
            command = backends.static_chat_command(workdir := control_plane.directory / f"chat-{name}")
            functions[name] = control_plane.deploy(
                workdir, command, fields, minInstances=2, maxInstances=2, maxRequestConcurrency=64
            )
        for case, name, stream in [
            ("HTTP frontend", "usual", True),
            ("LLM frontend", "usual", False),
            ("LLM frontend, streamed", "usual", True),
            ("LLM frontend, streamed, prefix-aware, token limit", "full", True),
        ]:
            target = control_plane.target_for(functions[name], CHAT, direct=case == "HTTP frontend")
            request = {"model": f"{functions[name].id}/m", "messages": [{"role": "user", "content": "x" * 900}]}
            headers, body = (
                target.headers | {"Content-Type": "application/json"},
                json.dumps(request | {"stream": stream}),
            )
            targets[f"{control_plane.name}, {case}"] = replace(target, headers=headers, body=body)
            rows.append((f"{control_plane.name}, {case}", f"{control_plane.name}, HTTP frontend"))
    runs = run_interleaved(harness, targets, [64])
    print_table(
        ["1 KiB chat, 2 instances", "req/s at 64", "over the HTTP frontend", "CPU µs each"],
        *(
            [
                name,
                f"{median(run.per_second for run in runs[name, 64]):,.0f}",
                f"{median_ratio(runs[name, 64], runs[baseline, 64]):.2f}",
                f"{median(run.cpu_us for run in runs[name, 64]):.0f}",
            ]
            for name, baseline in rows
        ),
    )


def call_slowly(target: Target, method: str = "GET", *, upload: bool = False) -> None:
    """Make one request, optionally with a 1 GiB body, and read the response at a limited rate."""
    url = urlsplit(target.url)
    connection = HTTPConnection(url.netloc, timeout=120)
    length = {"content-length": str(backends.GIB)} if upload else {}
    connection.request(method, url.path, (bytes(MIB) for _ in range(1024)) if upload else None, target.headers | length)
    response = connection.getresponse()
    assert response.status == 200, response.read()
    while len(response.read(MIB)) == MIB:
        time.sleep(MIB / backends.SLOW_BYTES_PER_SECOND)
    connection.close()


def peak_memory_growth(target: Target, *, upload: bool) -> float:
    """Send or receive 1 GiB through `target`, and return the peak growth in memory use, in MiB.

    The memory is the total resident memory of `target.proxy_processes`.
    """

    def resident() -> int:
        return sum(process.memory_info().rss for process in target.proxy_processes)

    before = peak = resident()
    with ThreadPoolExecutor() as pool:
        transfer = pool.submit(call_slowly, target, "POST", upload=upload)
        while not transfer.done():
            peak = max(peak, resident())
            time.sleep(0.02)
        transfer.result()
    return (peak - before) / MIB


def streams(harness: Harness, control_planes: list[BenchmarkedControlPlane]) -> None:
    """Measure the rate of server-sent events, and the memory growth during large uploads and downloads."""
    _, port = harness.serve(workdir := harness.directory / "streams", backends.streams_command(workdir))
    targets, growths = {"direct": Target(f"http://127.0.0.1:{port}/events")}, {"direct": ["", ""]}
    for control_plane in control_planes:
        function = control_plane.deploy(
            workdir := control_plane.directory / "streams", backends.streams_command(workdir), maxRequestConcurrency=128
        )
        targets[control_plane.name] = control_plane.target_for(function, "/events")
        download = peak_memory_growth(control_plane.target_for(function, "/download"), upload=False)
        upload = peak_memory_growth(control_plane.target_for(function, "/upload"), upload=True)
        growths[control_plane.name] = [f"{download:.0f} MiB", f"{upload:.0f} MiB"]
    runs = run_interleaved(harness, targets, [100], post=False)
    print_table(
        ["Streams", "events/s in 100 streams", "over direct", "Growth, 1 GiB down", "Growth, 1 GiB up"],
        *(
            [
                name,
                f"{median(run.per_second for run in runs[name, 100]) * backends.EVENTS_PER_STREAM:,.0f}",
                f"{median_ratio(runs[name, 100], runs['direct', 100]):.2f}",
                *growths[name],
            ]
            for name in targets
        ),
    )


def main() -> None:
    os.environ["PATH"] += ":/usr/sbin"
    for program in ("wrk", "nginx"):
        require_program(program)
    parts = {part.__name__: part for part in (streams, requests, llm)}
    with tempfile.TemporaryDirectory() as directory, Harness(Path(directory)) as harness:
        control_planes = [
            BenchmarkedControlPlane(harness, over_nats=False),
            BenchmarkedControlPlane(harness, over_nats=True),
        ]
        for name in sys.argv[1:] or parts:
            parts[name](harness, control_planes)


if __name__ == "__main__":
    main()
