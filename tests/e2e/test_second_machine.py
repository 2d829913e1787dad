"""Tests of `fnplane up --bus spawn` on one host and an agent on another, with TLS between them."""

import os
import shlex
import shutil
import socket
import ssl
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.e2e.commands import Daemon, Up, complaint, fnplane
from tests.e2e.network import Host
from tests.e2e.plane import Plane, ok
from tests.servers import make_certificates, nats_program
from tests.waiting import until

pytestmark = pytest.mark.real

PLANE, BOX = "10.77.0.1", "10.77.0.2"


class TlsUp(Up):
    """An `fnplane up` that serves TLS at `PLANE_ADDRESS` and spawns its own NATS server."""

    def __init__(self, directory):
        self.certificates = tls = make_certificates(directory / "tls", PLANE)
        options = ["--host", "0.0.0.0", "--domain", PLANE, "--tls-cert", tls.cert_file, "--tls-key", tls.key_file]
        super().__init__(
            directory, *options, "--bus", "spawn", port=8443, PATH=f"{nats_program().parent}:{os.environ['PATH']}"
        )

    def connect(self):
        secret = (self.data_dir / "bootstrap-secret").read_text().strip()
        return Plane(
            f"https://{PLANE}:8443", self.directory, bootstrap_secret=secret, verify=self.certificates.client_context()
        )

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop()
        super().__exit__()


@pytest.fixture
def hosts():
    with closing(Host()) as plane, closing(Host()) as box:
        plane.wire(PLANE, box, BOX)
        with plane.entered():
            yield box


def trusts(certificates, port):
    with socket.create_connection((PLANE, port)) as connection:
        if port == 4222:
            connection.recv(65536)  # NATS sends its INFO line first, and only then starts TLS.
        try:
            certificates.client_context().wrap_socket(connection, server_hostname=PLANE).close()
        except ssl.SSLCertVerificationError:
            return False
    return True


def test_a_host_joins_and_serves_over_tls_accepting_no_connection(tmp_path, hosts):
    with TlsUp(tmp_path) as up, ExitStack() as stack:
        assert "as --ca-file" in complaint(fnplane("cluster", "register", "box", "--data-dir", up.data_dir))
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
        socket.create_connection((PLANE, 4222))


def test_certificates_reload_and_a_broken_one_leaves_the_last_in_use(tmp_path, hosts):
    with TlsUp(tmp_path) as up:
        old, new = up.certificates, make_certificates(tmp_path / "new", PLANE)
        shutil.copy(new.cert_file, old.cert_file)
        up.until_it_says("last good certificate")
        assert trusts(old, 8443)
        assert trusts(old, 4222)
        shutil.copy(new.key_file, old.key_file)
        until(lambda: trusts(new, 8443) and trusts(new, 4222))
        assert not trusts(old, 8443)
