"""The vault for distributed installations, on a KV version 2 engine in OpenBao.

It uses only the API that OpenBao shares with HashiCorp Vault.
"""

import asyncio
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from hvac.adapters import RawAdapter

from fnplane_contracts.errors import Misconfigured, Unavailable
from fnplane_core.loops import repeat
from fnplane_core.vault.interface import VaultEntry

_CALL_MARGIN_SECONDS = 2  # Added to a request's timeout, for any login and for the wait for a thread.
_RELOGIN_SECONDS = 2


@dataclass(frozen=True)
class TokenAuth:
    """Authenticates to OpenBao with a fixed token.

    fnplane renews the token, but cannot obtain a new one when it reaches its maximum lifetime. So use one of OpenBao's
    periodic tokens, which can be renewed indefinitely.
    """

    token: str = field(repr=False)


@dataclass(frozen=True)
class AppRoleAuth:
    """Authenticates with an AppRole's role id and secret id."""

    role_id: str
    secret_id: str = field(repr=False)
    mount: str = "approle"


@dataclass(frozen=True)
class KubernetesAuth:
    """Authenticates with the pod's Kubernetes service account token."""

    role: str
    token_file: Path = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
    mount: str = "kubernetes"


VaultAuth = TokenAuth | AppRoleAuth | KubernetesAuth


@dataclass(frozen=True)
class _Lease:
    token: str = field(repr=False)
    seconds: int
    """The lifetime of the OpenBao login token, in seconds, or 0 if it never expires."""
    renewable: bool
    granted_at: float = field(default_factory=time.monotonic)

    @property
    def renew_at(self) -> float:
        return self.granted_at + self.seconds / 2 if self.seconds else math.inf


class _VaultResponse(NamedTuple):
    status: int
    body: dict[str, Any]

    @property
    def errors(self) -> str:
        return " ".join(" ".join(map(str, self.body.get("errors") or [])).split()).rstrip(".")

    def require(self, section: str, action: str) -> dict[str, Any]:
        """Return one top-level field of a successful response's JSON body, such as `data`.

        If the request failed, raise `Unavailable`. `action` describes the request in the error's message.
        """
        if self.status == 200 and isinstance(content := self.body.get(section), dict):
            return content
        if self.status == 503 and "sealed" in self.errors:
            raise Unavailable("The vault is sealed.")
        raise Unavailable(f"The vault refused {action}: {self.errors or f'HTTP status {self.status}'}.")


class OpenBaoVault:
    """A `Vault` in OpenBao. It must be created inside a running event loop.

    `timeout` is how many seconds a request waits for OpenBao.

    The vault logs in at once, in the background, so that its token is renewed even while the vault is unused.
    """

    def __init__(
        self,
        url: str,
        auth: VaultAuth,
        *,
        timeout: int,
        mount: str = "secret",
        prefix: str = "fnplane",
        ca_file: Path | None = None,
        namespace: str | None = None,
    ) -> None:
        _check_settings(url, auth, ca_file)
        self._auth = auth
        self._timeout = timeout
        self._mount = mount.strip("/")
        self._prefix = prefix.strip("/")
        # Use the raw adapter, as hvac's Client reads a token, an address and certificates from the environment.
        self._http = RawAdapter(
            url,
            verify=str(ca_file) if ca_file else True,  # type: ignore[arg-type]  # The type stubs omit paths.
            timeout=timeout,
            namespace=namespace,
            ignore_exceptions=True,
        )
        self._threads = ThreadPoolExecutor(4, "vault")
        self._lease: _Lease | None = None
        self._logging_in = asyncio.Lock()
        self._denied_at = -math.inf
        self._renewing = asyncio.get_running_loop().create_task(repeat("The vault login", self._renew, every=1))

    async def read(self, name: str) -> VaultEntry | None:
        response = await self._call("GET", self._path("data", name))
        if response.status == 404 and response.body.get("data"):
            raise Unavailable(f"The vault's entry {name} has been deleted; undelete it, or restore it from a backup.")
        if await self._is_absent(response):
            return None
        match response.require("data", f"to read {name}"):
            case {"data": {"value": str(value)}, "metadata": {"version": int(version)}}:
                return VaultEntry(value, version)
        raise Unavailable(f"The vault's entry {name} was not written by fnplane.")

    async def write(self, name: str, value: str, *, if_version: int) -> bool:
        body = {"data": {"value": value}, "options": {"cas": if_version}}
        response = await self._call("POST", self._path("data", name), body)
        if response.status == 400 and "check-and-set parameter did not match" in response.errors:
            return False
        if response.status in (204, 404):
            await self._require_engine()
        response.require("data", f"to write {name}")
        return True

    async def names(self) -> list[str]:
        return sorted(await self._names_under(""))

    async def close(self) -> None:
        self._renewing.cancel()
        await asyncio.wait([self._renewing])
        await asyncio.to_thread(self._threads.shutdown)
        self._http.close()

    def _path(self, section: str, name: str) -> str:
        return quote(f"{self._mount}/{section}/{self._prefix}/{name}")

    async def _names_under(self, folder: str) -> list[str]:
        response = await self._call("GET", self._path("metadata", folder) + "?list=true")
        if await self._is_absent(response):
            return []
        names: list[str] = []
        for key in response.require("data", "to list its entries")["keys"]:
            names += await self._names_under(folder + key) if key.endswith("/") else [folder + key]
        return names

    async def _is_absent(self, response: _VaultResponse) -> bool:
        """Return whether a response means that the requested vault entry does not exist.

        Not every 404 means that. OpenBao also responds with 404 if, for example, its key-value engine is not mounted.
        Mistaking such a 404 for a missing entry would be harmful: a service that believes its cryptographic key to be
        missing generates a new one.
        """
        if response.status != 404:
            return False
        await self._require_engine()
        return response.body.get("errors") == []

    async def _require_engine(self) -> None:
        """Raise `Unavailable` unless a KV version 2 engine is mounted at the configured path."""
        # Unlike sys/mounts, this path is open to any token that has a permission within the mount.
        response = await self._call("GET", f"sys/internal/ui/mounts/{quote(self._mount)}")
        if response.status not in (400, 403, 404):
            match response.require("data", f"to describe {self._mount}/"):
                case {"type": "kv", "options": {"version": "2"}}:
                    return
        raise Unavailable(f"The vault has no KV version 2 engine at {self._mount}/.")

    async def _call(self, method: str, path: str, body: object = None) -> _VaultResponse:
        """Send an authenticated request to OpenBao, and return the response, whatever its status.

        Status 403 can mean that the token was revoked, so this method then logs in again and retries once. Such logins
        happen at most once every `_RELOGIN_SECONDS`. If it is too soon for another, the 403 is returned.
        """
        try:
            async with asyncio.timeout(self._timeout + _CALL_MARGIN_SECONDS):
                lease = self._lease or await self._replace_lease(None)
                response = await self._send(method, path, body, lease.token)
                if response.status != 403:
                    return response
                # A revoked token and a missing permission both give 403. Limit logins, or the latter would create a
                # token on every call.
                if lease is self._lease and not self._logging_in.locked():
                    if time.monotonic() - self._denied_at < _RELOGIN_SECONDS:
                        return response
                    self._denied_at = time.monotonic()
                return await self._send(method, path, body, (await self._replace_lease(lease)).token)
        except TimeoutError as error:
            raise Unavailable("The vault cannot be reached: timed out.") from error

    async def _renew(self) -> None:
        """Log in if there is no OpenBao token yet, or renew the token if half of its lifetime has passed.

        If the token is not renewable, or OpenBao refuses the renewal, log in again. Do the same if the renewal grants a
        shorter lifetime than before, which means that the token is near its maximum lifetime.
        """
        lease = self._lease
        if lease and time.monotonic() < lease.renew_at:
            return
        if lease and lease.renewable:
            response = await self._send("POST", "auth/token/renew-self", {}, lease.token)
            # A shorter lease than before means that the token is near its maximum lifetime.
            if response.status == 200 and response.require("auth", "a renewal")["lease_duration"] >= lease.seconds:
                if self._lease is lease:
                    self._lease = replace(lease, granted_at=time.monotonic())
                return
        await self._replace_lease(lease)

    async def _replace_lease(self, stale: _Lease | None) -> _Lease:
        """Log in to OpenBao, and return the new lease (a token with its lifetime).

        `stale` is the lease that the caller found unusable. If a concurrent call has already replaced that lease,
        return the replacement without logging in.
        """
        async with self._logging_in:
            if self._lease is None or self._lease is stale:
                self._lease = await self._log_in()
            return self._lease

    async def _log_in(self) -> _Lease:
        match auth := self._auth:
            case TokenAuth():
                token = auth.token.strip()
                granted = (await self._send("GET", "auth/token/lookup-self", None, token)).require("data", "the token")
                return _Lease(token, granted["ttl"], granted.get("renewable", False))
            case AppRoleAuth():
                body = {"role_id": auth.role_id, "secret_id": auth.secret_id}
            case KubernetesAuth():
                try:  # Read the file each time, as the kubelet rotates the token.
                    body = {"role": auth.role, "jwt": auth.token_file.read_text().strip()}
                except OSError as error:
                    raise Unavailable(f"The token file {auth.token_file} cannot be read: {error.strerror}.") from error
        granted = (await self._send("POST", f"auth/{quote(auth.mount)}/login", body)).require("auth", "the login")
        return _Lease(granted["client_token"], granted["lease_duration"], granted["renewable"])

    async def _send(self, method: str, path: str, body: object, token: str = "") -> _VaultResponse:
        def send() -> _VaultResponse:
            headers = {"X-Vault-Token": token} if token else {}
            response = self._http.request(method, f"/v1/{path}", headers, json=body)
            with suppress(ValueError):
                if isinstance(content := response.json(), dict):
                    return _VaultResponse(response.status_code, content)
            return _VaultResponse(response.status_code, {})

        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, send)
        except OSError as error:
            raise Unavailable(f"The vault cannot be reached: {_root_cause(error)}.") from error


def _check_settings(url: str, auth: VaultAuth, ca_file: Path | None) -> None:
    if not _is_plain_url(url):
        raise Misconfigured("The vault's URL must look like https://HOST[:PORT].")
    if isinstance(auth, TokenAuth) and not re.fullmatch(r"[!-~]+", auth.token.strip()):
        raise Misconfigured("The vault's token is empty, or has characters that no token has.")
    if ca_file and not Path(ca_file).is_file():
        raise Misconfigured(f"The vault's CA file {ca_file} does not exist.")


def _is_plain_url(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and "@" not in url
    return False


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(getattr(error, "strerror", None) or error).rstrip(".")
