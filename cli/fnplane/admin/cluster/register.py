"""Implements `fnplane cluster register`, which tells the control plane how to authenticate a cluster.

For a cluster that is a single host, the command generates a new key pair. For a Kubernetes cluster, it registers the
public keys that verify that cluster's service account tokens.
"""

import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx2 as httpx
from pydantic import Field, SecretStr, model_validator

from fnplane.admin.cluster.handoff import HandoffEndpoints, HandoffFile
from fnplane.admin.cluster.kubectl import Kubectl
from fnplane.client import local
from fnplane_contracts import local_paths
from fnplane_contracts.accounts import DEFAULT_ACCOUNT, AccountId
from fnplane_contracts.clusters import ClusterName, Label
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.errors import Misconfigured, NotFound
from fnplane_contracts.hosts import is_exposed, is_loopback
from fnplane_core.clients import registration
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clients.credentials import fixed_credential
from fnplane_core.clients.icms import IcmsAgentClient, IcmsClient
from fnplane_core.clients.settings import ClientSettings, Origins
from fnplane_core.identity.clusters import ClusterKeys
from fnplane_core.settings import load


class RegisterSettings(ClientSettings):
    """The settings of `fnplane cluster register`."""

    name: ClusterName
    """The cluster's name, a lower-case DNS label."""
    server: Origins | None = None
    """The control plane's URL. The default is the current login, or the local `fnplane up`."""
    agent_server: Origins | None = None
    """The URL at which the cluster reaches the control plane. The default is `FNPLANE_SERVER`."""
    data_dir: Path = Field(default_factory=lambda: local_paths.default_data_dir(os.environ))
    """The data directory of a local `fnplane up`. The control plane's URL and bootstrap secret are read from it."""
    token: SecretStr | None = None
    """The token with which to register the cluster."""
    bootstrap_secret: SecretStr | None = None
    """The control plane's admin password, which is exchanged for an admin token if no token is given."""
    account: AccountId = DEFAULT_ACCOUNT
    """The account that owns the cluster."""
    open_to: registration.OpenTo = None
    """Other accounts that may use the cluster, comma-separated, or `*` for all.

    If unset, the cluster's existing list stays.
    """
    region: Label = "default"
    """A new cluster's region, by which deployments can select it."""
    runtime: RuntimeKind | None = None
    """How the cluster runs instances. The default is `kubernetes` if a kube context is given, or else `process`."""
    context: str | None = None
    """The kube context of a Kubernetes cluster. The default is the current one."""
    output: Path | None = None
    """The handoff file to write for a Kubernetes cluster. The default is `NAME-register-values.yaml`."""
    replace_key: bool = False
    """Replace an existing cluster's authentication key and, without `--keep-workers`, its instances."""
    keep_workers: bool = False
    """Keep instances running when replacing the cluster's key. Unsafe if that key leaked."""

    @property
    def is_kubernetes(self) -> bool:
        return self.runtime == RuntimeKind.KUBERNETES or (self.runtime is None and self.context is not None)

    @property
    def registration_options(self) -> registration.RegistrationOptions:
        return registration.RegistrationOptions(
            self.region, "ON-PREM", self.replace_key, self.open_to, self.keep_workers
        )

    @model_validator(mode="after")
    def _check_option_combinations(self) -> Self:
        if not self.is_kubernetes and (self.context or self.output):
            raise ValueError("--context and --output are for --runtime kubernetes.")
        if self.keep_workers and not self.replace_key:
            raise ValueError("--keep-workers goes with --replace-key.")
        return self


async def register(options: Mapping[str, Any]) -> None:
    """Register a cluster, and print the command that starts or installs its agent."""
    settings = load(RegisterSettings, **options)
    local_server = local.running_url(settings.data_dir)
    server = settings.server or local_server or "http://localhost:8080"
    agent_server = settings.agent_server or server
    settings.require_tls("--server", server)
    settings.require_tls("--agent-server", agent_server)
    async with settings.http_client({"apikeys": server, "icms": server}) as http:
        # Send the data directory's bootstrap secret only to the control plane that wrote it.
        local_secret = (
            local.read_if_allowed(settings.data_dir / local_paths.BOOTSTRAP_SECRET_FILE)
            if server == local_server
            else None
        )
        icms = IcmsClient(http, fixed_credential(await _admin_token(settings, http, local_secret)))
        if settings.is_kubernetes:
            await _register_kubernetes(settings, icms, agent_server)
        else:
            await _register_host(settings, http, icms, agent_server)


async def _register_host(settings: RegisterSettings, http: httpx.AsyncClient, icms: IcmsClient, server: str) -> None:
    identity = await registration.register_host(icms, settings.account, settings.name, settings.registration_options)
    try:
        bus = await IcmsAgentClient(http, identity.token).bus_url(identity.cluster_id)
    except NotFound as error:
        bus = server
        print(f"Its agent cannot start yet. {error}", file=sys.stderr)
    runtime = settings.runtime or RuntimeKind.PROCESS
    command = ["fnplane", "agent", "--runtime", runtime, "--server", server]
    command += ["--ca-file", str(settings.ca_file.absolute())] if settings.ca_file else []
    command += ["--allow-plaintext"] if is_exposed(server) or is_exposed(bus) else []
    command += ["--allow-process"] if runtime == RuntimeKind.PROCESS and not is_loopback(httpx.URL(server).host) else []
    print(f"Registered cluster {settings.name} as {identity.cluster_id}.", file=sys.stderr)
    print("Run this on its host. It holds the cluster's private key, which is not kept anywhere else.", file=sys.stderr)
    print(f"FNPLANE_CLUSTER_KEY={identity.encode()} {shlex.join(command)}")


async def _register_kubernetes(settings: RegisterSettings, icms: IcmsClient, server: str) -> None:
    if is_loopback(httpx.URL(server).host):
        raise Misconfigured(
            f"A pod cannot reach {server}. Give an address of the control plane that pods can reach as --agent-server."
        )
    kubectl = Kubectl.select_and_print(settings.context)
    issuer = kubectl.run_json("get", "--raw", "/.well-known/openid-configuration")["issuer"]
    keys = ClusterKeys(jwks=kubectl.run("get", "--raw", "/openid/v1/jwks"), oidc_issuer=issuer)
    with suppress(Misconfigured):  # The user may not have permission to read Services.
        if kubectl.find("service", "api", "--namespace=sis"):
            print(
                "Warning: this cluster hosts a control plane. If the GPUs are in another, register again with "
                "that one's --context and --replace-key.",
                file=sys.stderr,
            )
    cluster = await registration.register_cluster(
        icms, settings.account, settings.name, keys, settings.registration_options
    )
    file = settings.output or Path(f"{settings.name}-register-values.yaml")
    HandoffFile(
        cluster_id=cluster.cluster_id,
        cluster_group_id=cluster.cluster_group_id,
        nca_id=settings.account,
        region=cluster.region,
        cluster_name=settings.name,
        self_managed=HandoffEndpoints(
            icms_service_url=server,
            ca_bundle=settings.ca_file.read_text(encoding="utf-8") if settings.ca_file else None,
            allow_plaintext=settings.allow_plaintext or None,
        ),
    ).write(file)
    print(f"Registered cluster {settings.name} as {cluster.cluster_id}, with the keys of {issuer}.", file=sys.stderr)
    print(f"Wrote {file}. Install the agent with your image of fnplane:", file=sys.stderr)
    print(shlex.join(["fnplane", "cluster", "install", str(file), "--context", kubectl.name, "--image", "IMAGE:TAG"]))


async def _admin_token(settings: RegisterSettings, http: httpx.AsyncClient, local_secret: str | None) -> str:
    if settings.token:
        return settings.token.get_secret_value()
    secret = settings.bootstrap_secret.get_secret_value() if settings.bootstrap_secret else local_secret
    return await ApiKeysClient(http, fixed_credential(secret) if secret else None).admin_token()
