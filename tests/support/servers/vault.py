"""Runs a real Vault with file storage and a KV version 2 engine at `secret`."""

import json
from typing import Any

import httpx2 as httpx

from tests.support.servers.certificates import Certificates
from tests.support.servers.process import ServerProcess
from tests.support.servers.programs import vault_program
from tests.support.waiting import until


class VaultServer(ServerProcess):
    """A Vault server. After `start` it is unsealed, and `token` is its root token."""

    def __init__(self, *, tls: Certificates | None = None) -> None:
        super().__init__()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.token = ""
        self._tls = tls
        self._unseal_key = ""

    def start(self) -> None:
        super().start()
        if self.token:
            self.unseal()
            return
        keys = self.call("PUT", "sys/init", secret_shares=1, secret_threshold=1)
        self.token, self._unseal_key = keys["root_token"], keys["keys"][0]
        self.unseal()
        self.call("POST", "sys/mounts/secret", type="kv", options={"version": "2"})
        until(lambda: self._send("GET", "secret/config").is_success)

    def seal(self) -> None:
        self.call("PUT", "sys/seal")

    def unseal(self) -> None:
        self.call("PUT", "sys/unseal", key=self._unseal_key)
        until(lambda: self._send("GET", "sys/health").is_success)

    def call(self, method: str, path: str, /, **body: Any) -> dict[str, Any]:
        """Call Vault's HTTP API with the root token, and return the JSON response. `path` is the part after `/v1/`."""
        response = self._send(method, path, body)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else {}

    def _send(self, method: str, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        return httpx.request(
            method,
            f"{self.url}/v1/{path}",
            json=body or None,
            headers={"X-Vault-Token": self.token},
            verify=self._tls.client_context() if self._tls else False,
            timeout=30,
            trust_env=False,
        )

    def _command(self) -> list[str]:
        listener: dict[str, Any] = {"address": f"127.0.0.1:{self.port}", "tls_disable": not self._tls}
        if self._tls:
            listener |= {"tls_cert_file": str(self._tls.cert_file), "tls_key_file": str(self._tls.key_file)}
        settings = {
            "storage": {"file": {"path": "data"}},
            "listener": {"tcp": listener},
            "api_addr": self.url,
            "disable_mlock": True,
        }
        (self.directory / "vault.json").write_text(json.dumps(settings))
        return [str(vault_program()), "server", "-config=vault.json"]
