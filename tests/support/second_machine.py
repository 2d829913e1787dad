"""Helpers for tests that run the control plane and an agent on two simulated hosts.

This module defines the two hosts' IP addresses, and a class that runs `fnplane up` with TLS.
"""

import os

from tests.support.commands import Up
from tests.support.plane import Plane
from tests.support.servers import make_certificates, nats_program

PLANE_ADDRESS, AGENT_ADDRESS = "10.77.0.1", "10.77.0.2"


class TlsUp(Up):
    """An `fnplane up` that serves TLS at `PLANE_ADDRESS` and spawns its own NATS server.

    The constructor only makes the certificates. `start()` or a `with` block starts the process. If it is still running
    at the end of the block, it is stopped gracefully and must exit cleanly, whereas a plain `Up` is killed.
    """

    def __init__(self, directory):
        self.certificates = tls = make_certificates(directory / "tls", PLANE_ADDRESS)
        options = [
            "--host",
            "0.0.0.0",
            "--domain",
            PLANE_ADDRESS,
            "--tls-cert",
            tls.cert_file,
            "--tls-key",
            tls.key_file,
        ]
        super().__init__(
            directory, *options, "--bus", "spawn", port=8443, PATH=f"{nats_program().parent}:{os.environ['PATH']}"
        )

    def connect(self):
        secret = (self.data_dir / "bootstrap-secret").read_text().strip()
        return Plane(
            f"https://{PLANE_ADDRESS}:8443",
            self.directory,
            bootstrap_secret=secret,
            verify=self.certificates.client_context(),
        )

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop()
        super().__exit__()
