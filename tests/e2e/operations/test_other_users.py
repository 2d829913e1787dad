"""Tests that other Unix users of the machine get no admin access to an `fnplane up` that listens on loopback."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest

from fnplane_contracts.errors import Misconfigured
from fnplane_core.identity.keys import FUNCTIONS_SERVICE
from fnplane_core.server.loopback import listening_as_localhost, peer_uid
from tests.support.commands import FNPLANE, Up, error_line, fnplane
from tests.support.network import NamespaceHost
from tests.support.plane import ok
from tests.support.servers.programs import install_debian_packages

OWNER, OTHER_USER = 41001, 41002


def as_user(uid):
    """Return a command prefix that runs a program as the Unix user `uid`.

    The program still bypasses file permissions, as root does. Otherwise it could not read the source checkout, which
    may be in root's home directory.
    """
    keep = "+dac_override"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "--inh-caps", keep, "--ambient-caps", keep]


def status_for(uid, url, *options):
    command = [
        *as_user(uid),
        "curl",
        "-q",
        "--silent",
        "--noproxy",
        "*",
        "--write-out",
        "\n%{http_code}",
        url,
        *options,
    ]
    return int(subprocess.run(command, capture_output=True, text=True, check=True).stdout.rpartition("\n")[2])


@pytest.mark.real
@pytest.mark.parametrize(("host", "workers"), [("127.0.0.1", ""), ("::1", ""), ("::1", 1)])
def test_open_admin_is_for_the_user_who_runs_up_and_for_root(tmp_path, host, workers):
    install_debian_packages({"curl": "curl", "setpriv": "util-linux"})
    up = Up(tmp_path, "--host", host, program=[*as_user(OWNER), *FNPLANE], workers=workers, PYTHONDONTWRITEBYTECODE=1)
    try:
        url = up.launch().until_output_matches(r"is up at (\S+),")[1]
        owner = ("-H", f"Key-Issuer-Id: {FUNCTIONS_SERVICE}", "-H", "Key-Owner-Id: me")
        page = ("-H", f"Origin: {url}", "-H", "Sec-Fetch-Site: same-origin", "-H", "Fnplane-Console: 1")
        for uid, allowed in [(OWNER, True), (0, True), (OTHER_USER, False)]:
            get_status = partial(status_for, uid)
            assert get_status(f"{url}/v1/admin/keys", "-X", "POST") == (200 if allowed else 403)
            assert get_status(f"{url}/v1/admin/keys", "-XPOST", "--http2-prior-knowledge") == (200 if allowed else 403)
            assert get_status(f"{url}/v1/keys", *owner) == (200 if allowed else 403)
            assert get_status(f"{url}/ui/session", "--json", json.dumps({}), *page) in (
                (200, 204) if allowed else (403,)
            )
        secret = (up.data_dir / "bootstrap-secret").read_text().strip()
        assert status_for(OTHER_USER, f"{url}/v1/admin/keys", "-XPOST", "-H", f"Authorization: Bearer {secret}") == 200
        address, family = (host, int(url.rpartition(":")[2])), socket.AF_INET6 if ":" in host else socket.AF_INET
        join = f"import socket; socket.create_server({address}, family={family:d}, reuse_port=True)"
        command = [*as_user(OTHER_USER), sys.executable, "-Bc", join]
        assert "in use" in subprocess.run(command, capture_output=True, text=True).stderr
        up.stop()
    finally:
        up.kill()


def test_a_connection_has_a_user_only_while_its_client_has_it_open():
    """Check that the lookup of a connection's Unix user gives None once the client has closed its socket.

    Linux reports a closed socket as belonging to root. Trusting that would give admin access to any user who sent a
    request and then disconnected.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        accepted, peer = server.accept()
        with accepted:
            assert peer_uid(peer, server.getsockname()) == os.geteuid()
            client.shutdown(socket.SHUT_WR)
            assert peer_uid(peer, server.getsockname()) == os.geteuid()
            client.close()
            assert peer_uid(peer, server.getsockname()) is None
        assert peer_uid(server.getsockname(), ("127.0.0.1", 1)) is None, "A listener is not a client."


def test_no_other_process_can_impersonate_up_on_localhost(tmp_path):
    """Check that another process cannot receive the requests that are meant for `fnplane up` on `localhost`.

    `localhost` resolves to `::1` first, so a process that listened there would receive the clients' credentials.
    `fnplane up` must therefore hold its port on `::1` too. Also, once `fnplane up` has stopped, a client command such
    as `fnplane list` must not connect to another server that has taken the port.
    """
    with Up(tmp_path) as up:
        port = int(up.settings["port"])
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("::1", port), family=socket.AF_INET6)
        ok(up.plane.anonymous.get(f"http://localhost:{port}/health"))
        up.stop()
    with socket.create_server(("::1", port), family=socket.AF_INET6):
        assert "on ::1" in error_line(fnplane("up", "--data-dir", up.data_dir, "--port", port, "--grpc-port", 0))
    with socket.create_server(("127.0.0.1", port)) as squatter:
        assert "is not running" in fnplane("list", "--data-dir", up.data_dir).stderr
        squatter.setblocking(False)
        with pytest.raises(BlockingIOError):
            squatter.accept()


@pytest.mark.real
def test_port_0_selects_a_port_that_is_free_on_both_loopback_addresses():
    with closing(NamespaceHost()) as host, host.entered(), ExitStack() as sockets:
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40015")

        def take_on_ipv6(port):
            sockets.enter_context(socket.create_server(("::1", port), family=socket.AF_INET6))

        for port in range(40_000, 40_008):
            take_on_ipv6(port)
        for _ in range(20):
            with listening_as_localhost("127.0.0.1", 0, "--port") as listener:
                assert listener.getsockname()[1] >= 40_008
        for port in range(40_008, 40_016):
            take_on_ipv6(port)
        with pytest.raises(Misconfigured, match="in use"), listening_as_localhost("127.0.0.1", 0, "--port"):
            pass
