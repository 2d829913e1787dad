"""Tests that a start imports only what it needs. `benchmarks/startup.py` measures the time."""

import re
import socket
from uuid import uuid4

from fnplane_contracts.services import CORE_SERVICES
from fnplane_core.clients.registration import HostIdentity
from fnplane_core.identity.tokens import new_signing_key
from tests.support.commands import Daemon, Up
from tests.support.servers import free_port
from tests.support.waiting import DEADLINE

LOG_IMPORTS = {"PYTHONPROFILEIMPORTTIME": 1}
OPTIONAL = {
    *(
        "aiodocker",
        "aiohttp.client",
        "authlib",
        "cassandra",
        "grpc",
        "hvac",
        "lightkube",
        "nats",
        "pyinstrument",
        "rich",
    ),
    *("yaml", "google.protobuf", "opentelemetry.sdk", "fnplane.client", "fnplane_ui.app"),
}
"""The modules that are slow to import, and that only some backend, runtime or command needs."""


def imported(output):
    return set(re.findall(r"^import time: .*\| +(\S+)$", output, re.MULTILINE))


def test_up_starts_without_the_modules_that_it_may_never_need(tmp_path):
    with Up(tmp_path, **LOG_IMPORTS) as up:
        modules = imported(up.output.partition("fnplane is up at")[0])
    assert "fastapi" in modules
    assert modules & {*OPTIONAL, "httpcore2", "pydantic.v1.main"} == set()


def test_a_service_imports_no_other_service(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    peers = {f"{name}_url": f"http://{address}" for name in CORE_SERVICES}
    options = ("--port", 0, "--store", f"sqlite:///{tmp_path}/store.db", "--bus", f"nats://{address}")
    daemon = Daemon(tmp_path, "serve", "icms", *options, client_secret="s" * 32, **peers, **LOG_IMPORTS).start()
    try:
        daemon.until_output_matches("is up at")
    finally:
        daemon.kill()
    modules = imported(daemon.output)
    assert "fnplane_icms.fleet" in modules
    assert modules & {*OPTIONAL - {"nats"}, "fnplane_agent", "fnplane_api", "fnplane_invocation"} == set()


def test_an_agent_reports_to_the_control_plane_before_it_imports_the_rest_of_its_code(tmp_path):
    identity = HostIdentity(uuid4(), new_signing_key())
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(DEADLINE)
        options = ("--runtime", "process", "--server", f"http://127.0.0.1:{server.getsockname()[1]}")
        agent = Daemon(tmp_path, "agent", *options, cluster_key=identity.encode(), **LOG_IMPORTS).start()
        try:
            with server.accept()[0] as connection:
                request, modules = connection.recv(4096).decode(), imported(agent.output)
        finally:
            agent.kill()
    assert request.startswith(f"GET /v1/agent/clusters/{identity.cluster_id}/")
    assert "httpx2" in modules
    assert modules & {*OPTIONAL, "fastapi", "sqlalchemy", "fnplane_agent", "fnplane_relay"} == set()
