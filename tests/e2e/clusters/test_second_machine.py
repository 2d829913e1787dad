"""Tests of `fnplane up --bus spawn` on one host and an agent on another, with TLS between them."""

import shlex
import shutil
import socket
import ssl
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.support.commands import Daemon, error_line, fnplane
from tests.support.network import NamespaceHost
from tests.support.plane import ok
from tests.support.second_machine import AGENT_ADDRESS, PLANE_ADDRESS, TlsUp
from tests.support.servers import make_certificates
from tests.support.waiting import until

pytestmark = pytest.mark.real


@pytest.fixture
def hosts():
    with closing(NamespaceHost()) as plane, closing(NamespaceHost()) as agent_host:
        plane.wire(PLANE_ADDRESS, agent_host, AGENT_ADDRESS)
        with plane.entered():
            yield agent_host


def trusts(certificates, port):
    with socket.create_connection((PLANE_ADDRESS, port)) as connection:
        if port == 4222:
            connection.recv(65536)  # NATS sends its INFO line first, and only then starts TLS.
        try:
            certificates.client_context().wrap_socket(connection, server_hostname=PLANE_ADDRESS).close()
        except ssl.SSLCertVerificationError:
            return False
    return True


def test_host_joins_and_serves_calls_over_tls_without_listening_on_any_port(tmp_path, hosts):
    with TlsUp(tmp_path) as up, ExitStack() as stack:
        assert "as --ca-file" in error_line(fnplane("cluster", "register", "box", "--data-dir", up.data_dir))
        registered = fnplane(
            "cluster", "register", "box", "--data-dir", up.data_dir, "--ca-file", up.certificates.ca_file
        )
        key, program, *arguments = shlex.split(registered.stdout)
        assert program == "fnplane", registered.stderr
        with hosts.entered():
            agent = Daemon(tmp_path, *arguments, cluster_key=key.partition("=")[2], XDG_DATA_HOME=tmp_path).start()
            stack.callback(agent.kill)
        until(
            lambda: (
                "READY"
                in [
                    it["status"]
                    for it in ok(up.plane.http.get("/v1/accounts/nvcf-default/clusters"))
                    if it["clusterName"] == "box"
                ]
            )
        )

        function = up.plane.probe(secrets=[{"name": "A", "value": "x"}]).deploy(clusters=["box"])
        seen = ok(function.call())
        assert (seen["secrets"], seen["environment"]["NVCF_BACKEND"]) == ({"A": "x"}, "box")
        with hosts.entered(), open("/proc/thread-self/net/tcp") as table:  # noqa: PTH123
            sockets = [line.split()[1:3] for line in list(table)[1:] if not line.split()[1].startswith("0100007F")]
        assert {int(remote.partition(":")[2], 16) for _, remote in sockets} == {8443, 4222}
        assert not [it for it in psutil.Process(agent.process.pid).net_connections() if it.status == psutil.CONN_LISTEN]

        up.kill()  # The kill leaves its NATS server running, and the next start must clean that up.
        up.start()
        assert ok(function.call())["pid"] == seen["pid"]
        agent.stop()
        assert function.pids() == set()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((PLANE_ADDRESS, 4222))


def test_certificates_reload_and_a_broken_one_leaves_the_last_in_use(tmp_path, hosts):
    with TlsUp(tmp_path) as up:
        old, new = up.certificates, make_certificates(tmp_path / "new", PLANE_ADDRESS)
        shutil.copy(new.cert_file, old.cert_file)
        up.until_output_matches("last good certificate")
        assert trusts(old, 8443)
        assert trusts(old, 4222)
        shutil.copy(new.key_file, old.key_file)
        until(lambda: trusts(new, 8443) and trusts(new, 4222))
        assert not trusts(old, 8443)
