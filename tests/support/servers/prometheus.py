"""Runs a real Prometheus server."""

import json
import ssl

import httpx2 as httpx

from tests.support.servers.certificates import Certificates
from tests.support.servers.process import ServerProcess
from tests.support.servers.programs import prometheus_program


class PrometheusServer(ServerProcess):
    """A real Prometheus server. If `plane_url` is given, it scrapes the `invocation` service of that `fnplane up`.

    The constructor does not start it. `start()` or a `with` block does.

    With `tls`, clients must present a certificate that is signed by the certificate authority in `tls`.
    """

    METRICS_TOKEN = "what-prometheus-sends"

    def __init__(self, plane_url: str | None = None, *, tls: Certificates | None = None) -> None:
        super().__init__()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._plane_url = plane_url
        self._tls = tls

    def _command(self) -> list[str]:
        # With the control plane as the proxy, the target's name is sent as the Host header and needs no DNS lookup.
        job = {
            "job_name": "invocation",
            "authorization": {"credentials": self.METRICS_TOKEN},
            "proxy_url": self._plane_url,
            "static_configs": [{"targets": ["invocation.localhost"], "labels": {"environment": "test"}}],
        }
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job] if self._plane_url else []}
        (self.directory / "prometheus.yml").write_text(json.dumps(config))
        command = [str(prometheus_program()), f"--web.listen-address=127.0.0.1:{self.port}"]
        if tls := self._tls:
            files = {"cert_file": tls.cert_file, "key_file": tls.key_file, "client_ca_file": tls.ca_file}
            web = {"tls_server_config": files | {"client_auth_type": "RequireAndVerifyClientCert"}}
            (self.directory / "web.yml").write_text(json.dumps(web, default=str))
            command.append("--web.config.file=web.yml")
        return command

    def _ready(self) -> bool:
        verify: ssl.SSLContext | bool = False
        if self._tls:
            verify = self._tls.client_context()
            verify.load_cert_chain(self._tls.cert_file, self._tls.key_file)
        return httpx.get(f"{self.url}/-/ready", verify=verify, trust_env=False, timeout=30).is_success
