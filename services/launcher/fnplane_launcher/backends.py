"""Opens the store (database), the message bus and the vault (key storage) that the settings select.

The client library for each kind of backend is imported only if that kind is used.
"""

from contextlib import AsyncExitStack
from functools import cached_property
from pathlib import Path
from typing import Annotated

import httpx2 as httpx
from pydantic import AliasChoices, Field, SecretStr

from fnplane_contracts.errors import Misconfigured
from fnplane_core.bus import Bus
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.clients.settings import ClientSettings
from fnplane_core.service import Wiring
from fnplane_core.store import Store
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault import Vault
from fnplane_core.vault.keyfile import FileVault

SERVICE_TIMEOUT = 3
"""How many seconds a service waits for Cassandra or OpenBao.

It is short, so that callers soon get a 503. It exceeds Cassandra's own write timeout, so that Cassandra usually gives
the reason.
"""
COMMAND_TIMEOUT = 30
"""How many seconds a command such as `backup` waits. It is long, because one failed request fails the whole command."""

_SQLITE_PREFIX, _FILE_PREFIX = "sqlite:///", "file://"


class BackendSettings(ClientSettings):
    """The settings that select the store, the bus and the vault, with their credentials."""

    store: SecretStr | None = None
    """The database: `sqlite:///FILE` or `cassandra://[USER:PASSWORD@]HOST[:PORT][,HOST...]`.

    `up` defaults to an embedded SQLite.
    """
    store_tls: bool = False
    """Connect to Cassandra with TLS."""
    store_datacenter: str | None = None
    """The Cassandra datacenter to use. The default is the first Cassandra node's datacenter."""
    store_keyspace_prefix: str = "fnplane_"
    """The prefix of each service's Cassandra keyspace."""
    store_replication: dict[str, str | int] | None = None
    """The replication of new Cassandra keyspaces, as JSON such as `{"class": "NetworkTopologyStrategy", "dc1": 3}`.

    The default is three copies, or one per node on smaller clusters.
    """

    bus: SecretStr | None = None
    """The NATS server: `nats://HOST[:PORT]` or `tls://HOST[:PORT]`.

    `up` defaults to an in-process bus. The value `spawn` makes `up` run NATS, reachable from other machines.
    """
    bus_user: str | None = None
    """The NATS user name. The default is the service's name."""
    bus_password: SecretStr | None = None
    """The NATS password."""

    vault: str | None = None
    """The vault: `https://HOST[:PORT]` for OpenBao or Vault, or `file:///FILE`. `up` defaults to a local file."""
    vault_mount: str = "secret"
    """The mount path of the vault's key-value secrets engine."""
    vault_prefix: str = "fnplane"
    """The path, under the vault's mount, where fnplane keeps its entries."""
    vault_namespace: str | None = None
    """The OpenBao or Vault namespace."""
    vault_token: Annotated[
        SecretStr | None, Field(validation_alias=AliasChoices("fnplane_vault_token", "vault_token"))
    ] = None
    """The token for token authentication to the vault. It is also read from `VAULT_TOKEN`."""
    vault_role_id: str | None = None
    """The role id for AppRole authentication to the vault."""
    vault_secret_id: SecretStr | None = None
    """The secret id for AppRole authentication to the vault."""
    vault_kubernetes_role: str | None = None
    """The role for Kubernetes authentication to the vault."""
    vault_kubernetes_token_file: Path | None = None
    """The service account token file for Kubernetes authentication to the vault. The default is the pod's."""
    vault_login_mount: str | None = None
    """The mount path of the vault's authentication method. Default: the method's name, `approle` or `kubernetes`."""


class Backends(AsyncExitStack):
    """A process's store (database), message bus and vault. Each is opened on first use and closed on exit.

    If the settings do not configure one of them and a data directory is given, an embedded version is used. That runs
    inside this process, and keeps any files in the data directory.

    `timeout` is how many seconds a request waits for Cassandra or OpenBao.
    """

    def __init__(
        self, settings: BackendSettings, name: str, data_dir: Path | None = None, *, timeout: int = SERVICE_TIMEOUT
    ) -> None:
        super().__init__()
        self._settings = settings
        self._name = name
        self._data_dir = data_dir
        self._timeout = timeout

    def wiring(self, http: httpx.AsyncClient) -> Wiring:
        """Return the `Wiring` through which a service gets its store, bus, vault and HTTP client.

        No backend is opened until the service first asks for it.
        """
        return Wiring(lambda: self.store, lambda: self.bus, lambda: self.vault, http)

    @cached_property
    def store(self) -> Store:
        store = self._open_store()
        self.push_async_callback(store.close)
        return store

    @cached_property
    def bus(self) -> Bus:
        bus = self._open_bus()
        self.push_async_callback(bus.close)
        return bus

    def use_bus(self, bus: Bus) -> None:
        """Use `bus` instead of the one that the settings select, and close it on exit."""
        self.bus = bus
        self.push_async_callback(bus.close)

    @cached_property
    def vault(self) -> Vault:
        vault = self._open_vault()
        self.push_async_callback(vault.close)
        return vault

    def _open_store(self) -> Store:
        settings = self._settings
        if settings.store is None:
            return SqliteStore(self._require_data_dir("--store") / "store.db")
        url = settings.store.get_secret_value()
        if url.startswith(_SQLITE_PREFIX):
            return SqliteStore(Path(url.removeprefix(_SQLITE_PREFIX)))
        if not url.startswith("cassandra://"):
            raise Misconfigured("--store must be sqlite:///FILE or cassandra://[USER:PASSWORD@]HOST[:PORT][,HOST...].")
        if not settings.store_tls:
            settings.require_tls("--store (FNPLANE_STORE_TLS)", _host_urls(url))
        from fnplane_core.store.cassandra import CassandraStore

        return CassandraStore(
            url,
            timeout=self._timeout,
            keyspace_prefix=settings.store_keyspace_prefix,
            replication=settings.store_replication,
            datacenter=settings.store_datacenter,
            tls=settings.trust if settings.store_tls else None,
        )

    def _open_bus(self) -> Bus:
        settings = self._settings
        if settings.bus is None:
            self._require_data_dir("--bus")
            return MemoryBus()
        url = settings.bus.get_secret_value()
        if not url.startswith(("nats://", "tls://")):
            raise Misconfigured("--bus must be nats://HOST[:PORT] or tls://HOST[:PORT], or for `up`, spawn.")
        settings.require_tls("--bus", url)
        from fnplane_core.bus.nats import NatsBus

        password = settings.bus_password.get_secret_value() if settings.bus_password else None
        user = settings.bus_user or (self._name if password else None)
        tls = settings.trust if url.startswith("tls:") else None
        return NatsBus(url, name=f"fnplane-{self._name}", user=user, password=password, tls=tls)

    def _open_vault(self) -> Vault:
        settings = self._settings
        if settings.vault is None:
            return FileVault(self._require_data_dir("--vault") / "keys.json")
        if settings.vault.startswith(_FILE_PREFIX):
            return FileVault(Path(settings.vault.removeprefix(_FILE_PREFIX)))
        if not settings.vault.startswith(("http://", "https://")):
            raise Misconfigured("--vault must be https://HOST[:PORT] or file:///FILE.")
        settings.require_tls("--vault", settings.vault)
        from fnplane_core.vault import openbao

        mount = {"mount": settings.vault_login_mount} if settings.vault_login_mount else {}
        auth: openbao.VaultAuth
        if settings.vault_role_id and settings.vault_secret_id:
            auth = openbao.AppRoleAuth(settings.vault_role_id, settings.vault_secret_id.get_secret_value(), **mount)
        elif settings.vault_kubernetes_role:
            token_file = settings.vault_kubernetes_token_file or openbao.KubernetesAuth.token_file
            auth = openbao.KubernetesAuth(settings.vault_kubernetes_role, token_file, **mount)
        elif settings.vault_token:
            auth = openbao.TokenAuth(settings.vault_token.get_secret_value())
        else:
            raise Misconfigured(
                "--vault needs credentials: VAULT_TOKEN, FNPLANE_VAULT_ROLE_ID with FNPLANE_VAULT_SECRET_ID, "
                "or FNPLANE_VAULT_KUBERNETES_ROLE."
            )
        return openbao.OpenBaoVault(
            settings.vault,
            auth,
            timeout=self._timeout,
            mount=settings.vault_mount,
            prefix=settings.vault_prefix,
            ca_file=settings.ca_file,
            namespace=settings.vault_namespace,
        )

    def _require_data_dir(self, option: str) -> Path:
        """Return the data directory in which an embedded backend keeps its files.

        If this process has no data directory, raise `Misconfigured`, telling the user to configure the backend with
        `option`, such as `--store`.
        """
        if self._data_dir is None:
            raise Misconfigured(f"{self._name} needs {option} (FNPLANE_{option.lstrip('-').upper()}).")
        return self._data_dir


def _host_urls(url: str) -> str:
    """Convert a URL with several hosts to one URL for each host, comma-separated and without credentials."""
    scheme, _, rest = url.partition("://")
    return ",".join(f"{scheme}://{host}" for host in rest.rpartition("@")[2].split(","))
