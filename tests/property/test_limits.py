"""Tests that reach and then exceed each default limit, and check that memory use stays bounded.

The limits on charts are tested in tests/unit/reval.
"""

import json
import re
import resource
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.commands import FNPLANE, Up
from tests.support.llms import CHAT, HELLO, llm, openai_error
from tests.support.plane import CONTAINER, ok, refused
from tests.support.registries import try_add_credential
from tests.support.seeded import THOROUGH
from tests.support.tasks import ON_CPU
from tests.support.waiting import DEADLINE, until

pytestmark = pytest.mark.slow

MIB = 1024 * 1024
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    """An `fnplane up` that starts with the usual soft limit of 1024 open files."""
    with Up(tmp_path_factory.mktemp("limits"), program=["prlimit", "--nofile=1024:", *FNPLANE]) as up:
        yield up
        assert "Traceback" not in up.output, up.output


@pytest.fixture
def plane(up):
    yield up.plane
    up.plane.clear()


@contextmanager
def assert_memory_growth_below(up, mib):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{up.process.pid}/status").read_text())[1]) / 1024

    Path(f"/proc/{up.process.pid}/clear_refs").write_text("5")  # Reset the peak memory to the current usage.
    before = peak()
    yield
    assert peak() - before < mib


def zeros(size):
    yield from [bytes(MIB)] * (size // MIB)
    yield bytes(size % MIB)


def test_management_body_size_and_depth_are_limited(up, plane):
    def post(filler):
        return plane.http.post("/v2/nvcf/functions", content=f'{json.dumps(CONTAINER)[:-1]}, "unknown": {filler}}}')

    room = MIB - len(json.dumps(CONTAINER | {"unknown": ""}))
    with assert_memory_growth_below(up, 40):
        for accepted in (json.dumps("x" * room), "[" * 63 + "]" * 63):
            created = ok(post(accepted))["function"]
            ok(plane.http.delete(f"/v2/nvcf/functions/{created['id']}/versions/{created['versionId']}"), 204)
        refused(post(json.dumps("x" * (room + 1))), 413, "FNPLANE_MAX_BODY_BYTES")
        refused(post("[" * 64 + "]" * 64), 400, "FNPLANE_MAX_JSON_DEPTH")
        refused(plane.http.post("/v2/nvcf/functions", content=zeros(200 * MIB)), 413, "FNPLANE_MAX_BODY_BYTES")


def test_a_streamed_body_has_no_limit(up, plane):
    function = plane.probe().deploy()
    with assert_memory_growth_below(up, 40):
        assert ok(function.call(content=zeros(300 * MIB)))["size"] == 300 * MIB


def test_buffered_body_size_is_limited(up, plane):
    def padded(body, size):
        return json.dumps(body | {"pad": ""}).encode()[:-2].ljust(size - 2, b"x") + b'"}'

    function, model = plane.probe().deploy(), llm(plane).deploy()
    path, chat_request = f"/v2/nvcf/exec/{function.ids}", {"model": model.model, "messages": HELLO}
    envelope = b'{"requestBody": "%b"}' % (b"x" * (64 * MIB - 19))
    with assert_memory_growth_below(up, 5 * 64):
        assert ok(plane.http.post(path, content=envelope))["response"]["size"] == 64 * MIB - 17
        refused(plane.http.post(path, content=envelope + b" "), 413, "FNPLANE_MAX_BUFFERED_BYTES")
        ok(plane.http.post(CHAT, content=padded(chat_request, 64 * MIB), headers=JSON))
        openai_error(
            plane.http.post(CHAT, content=padded(chat_request, 64 * MIB + 1), headers=JSON),
            413,
            "FNPLANE_MAX_BUFFERED_BYTES",
        )


def test_collected_result_size_is_limited(up, plane):
    function = plane.probe().deploy()

    def call_returning(size):
        return function.pexec(headers={"x-probe": json.dumps({"do": "zeros", "bytes": size})})

    with assert_memory_growth_below(up, 40):
        assert call_returning(256 * MIB).status_code in (200, 302)
        refused(call_returning(256 * MIB + 1), 502, "FNPLANE_MAX_RESULT_BYTES")


@pytest.mark.timeout(900)
def test_queued_calls_are_limited(up, plane):
    maximum = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (maximum, maximum))
    function = plane.probe(environment={"BOOT_GATE": "1"}).deploy(minInstances=0)
    with assert_memory_growth_below(up, 300), ExitStack() as stack:
        for _ in range(10_000):
            stack.enter_context(plane.connect()).sendall(function.raw_request("/inspect", "nvcf-poll-seconds: 600"))
        until(lambda: function.queue_depth() == 10_000, within=5 * DEADLINE, every=0.5)
        refused(function.call(), 429, "FNPLANE_MAX_QUEUED_CALLS")
    until(lambda: function.queue_depth() == 0, within=5 * DEADLINE, every=0.5)


def test_queued_bytes_are_limited(up, plane):
    function = plane.probe(environment={"BOOT_GATE": "1"}).deploy(minInstances=0)
    envelope, path = b'{"requestBody": "%b"}' % (b"x" * (32 * MIB - 4096)), f"/v2/nvcf/exec/{function.ids}"
    with assert_memory_growth_below(up, 2 * 256), ExitStack() as stack:
        for _ in range(8):
            connection = stack.enter_context(plane.connect())
            connection.sendall(function.raw_pexec(f"content-length: {len(envelope)}", target=path) + envelope)
        until(lambda: function.queue_depth() == 8)
        refused(plane.http.post(path, json={"requestBody": "x" * 8 * 4096}), 429, "FNPLANE_MAX_QUEUED_BYTES")


def test_ports_and_arguments_are_validated(plane):
    for port in (1, 65535):
        plane.register(CONTAINER | {"inferencePort": port, "containerArgs": "serve 'a b'"})
    for field, bad in [("inferencePort", 0), ("inferencePort", 65536), ("containerArgs", "serve 'a b")]:
        refused(plane.http.post("/v2/nvcf/functions", json=CONTAINER | {field: bad}), 400, field)


@pytest.mark.timeout(900)
def test_default_account_quotas_are_enforced(up, plane):
    """Check that an account cannot exceed its default quotas.

    Filling the function and task quotas takes minutes, so the test lowers those two unless the environment variable
    THOROUGH is above 1. It leaves the quotas full, so it must be the last test of this module.
    """
    path, maximum = "/v2/nvcf/accounts/nvcf-default", 1000 if THOROUGH > 1 else 30
    account = ok(plane.http.get(path))["account"]
    assert (account["maxFunctionsAllowed"], account["maxTasksAllowed"]) == (1000, 1000)
    ok(plane.http.patch(path, json={"maxFunctionsAllowed": maximum, "maxTasksAllowed": maximum}))
    task = {"name": "job", "gpuSpecification": ON_CPU, "containerImage": "example.com/job"}
    telemetry = {
        "endpoint": "https://otel.example",
        "protocol": "HTTP",
        "provider": "OTEL_COLLECTOR",
        "types": ["LOGS"],
    }

    def add_telemetry(n):
        return plane.http.post("/v2/nvcf/telemetries", json=telemetry | {"secret": {"name": f"t{n}", "value": "v"}})

    quotas = {
        "functions": (maximum, lambda _: plane.http.post("/v2/nvcf/functions", json=CONTAINER)),
        "tasks": (maximum, lambda _: plane.http.post("/v1/nvct/tasks", json=task)),
        "credentials": (50, lambda n: try_add_credential(plane, "example.com", f"c{n}")),
        "telemetries": (50, add_telemetry),
    }
    with assert_memory_growth_below(up, 100):
        for name, (limit, add) in quotas.items():
            for n in range(limit):
                ok(add(n))
            refused(add(limit), 400, f"{name} allowed: {limit}")
