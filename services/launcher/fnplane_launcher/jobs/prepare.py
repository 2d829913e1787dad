"""The Helm chart's first job, which creates namespaces, passwords and certificates.

It validates all of its input before it writes anything.
"""

import json
from urllib.parse import quote

from fnplane_contracts.errors import Misconfigured
from fnplane_core.clock import utc_now
from fnplane_core.settings import load
from fnplane_kube.client import KubernetesClient, connect
from fnplane_kube.objects import Namespace
from fnplane_launcher import catalog
from fnplane_launcher.control_plane.service_secrets import (
    BACKUP_HOLDER,
    VAULT_SERVICES,
    ServiceSecrets,
    add_backup_store,
)
from fnplane_launcher.jobs import certificates, entrypoint
from fnplane_launcher.jobs.kubernetes import FIELD_MANAGER, TLS_SECRET_TYPE, manifest, read_secret, write_secret
from fnplane_launcher.jobs.settings import (
    CA_SECRET,
    ISSUER_TRUST_SECRET,
    MAIN_NAMESPACE,
    TRUST_CONFIG_MAP,
    InstallPlan,
    PrepareSettings,
)

_VAULT_CREDENTIAL_KEYS = (("role_id", "secret_id"), ("token",))
_PULL_SECRET_TYPE = "kubernetes.io/dockerconfigjson"
_ROUTE_TLS = {
    "cert_file": "/config/member.crt",
    "key_file": "/config/member.key",
    "ca_file": "/config/members-ca.crt",
    "timeout": 5,
}


async def prepare(kubernetes: KubernetesClient, plan: InstallPlan) -> None:
    """Create or update the namespaces, Secrets and CA certificate ConfigMaps that a Helm installation needs.

    `plan` lists them, and comes from the Helm chart.
    """
    now = utc_now()
    certificate_set = await certificates.resolve_certificates(kubernetes, plan.tls, now)
    credentials = await _build_secrets(kubernetes, plan)
    pull_secrets = {
        name: await _read_supplied_secret(kubernetes, plan, "global.imagePullSecrets", name, (".dockerconfigjson",))
        for name in plan.pull_secrets
    }
    issuer_namespace = plan.tls.issuer_namespace
    if issuer_namespace and not await kubernetes.get(Namespace, issuer_namespace):
        raise Misconfigured(f"tls.certManager.namespace: there is no namespace {issuer_namespace}.")
    for name in ("tls.crt", "tls.key"):  # OpenBao holds the CA's key only while it signs for cert-manager.
        credentials.files["openbao"].pop(name, None)
    if ca := certificate_set.ca:
        credentials.files["openbao"] |= ca.files if issuer_namespace else {}
        for server, names in plan.tls.servers.items():
            server_files = credentials.files[server]
            server_files |= certificates.member_files(server_files, names, ca, now) | {
                "members-ca.crt": certificate_set.members_ca
            }

    namespaces = sorted(set(plan.holders.values()))
    for namespace in namespaces:
        if not await kubernetes.get(Namespace, namespace):
            await kubernetes.apply(manifest("Namespace", namespace))
        for name, files in pull_secrets.items() if namespace != plan.namespace else ():
            await write_secret(kubernetes, name, namespace, files, _PULL_SECRET_TYPE)
    if certificate_set.ca:
        await write_secret(kubernetes, CA_SECRET, MAIN_NAMESPACE, certificate_set.ca.files, TLS_SECRET_TYPE)
    trust_files = certificate_set.files
    for namespace in plan.trusting:
        await kubernetes.apply(manifest("ConfigMap", TRUST_CONFIG_MAP, namespace, data=trust_files))
    if issuer_namespace:
        await write_secret(kubernetes, ISSUER_TRUST_SECRET, issuer_namespace, {"ca.crt": certificate_set.members_ca})
    if certificate_set.server:
        for namespace in plan.tls.namespaces:
            await write_secret(kubernetes, plan.tls.secret, namespace, certificate_set.server.files, TLS_SECRET_TYPE)
    for holder, namespace in plan.holders.items():
        await write_secret(kubernetes, f"fnplane-{holder}", namespace, credentials.files[holder])
    print(f"The namespaces {', '.join(namespaces)} have their secrets.")


async def _build_secrets(kubernetes: KubernetesClient, plan: InstallPlan) -> ServiceSecrets:
    """Return the secret files of every service and server in the installation.

    Secrets that already exist in Kubernetes are kept, and missing ones are generated.
    """
    credentials = ServiceSecrets()
    for holder, namespace in plan.holders.items():
        credentials.files[holder] = await read_secret(kubernetes, f"fnplane-{holder}", namespace)
    credentials.add_for_services()

    if plan.cassandra_secret:
        helm_value = "cassandra.existing.secretName"
        supplied = await _read_supplied_secret(
            kubernetes, plan, helm_value, plan.cassandra_secret, ("username", "password")
        )
        user, password = (quote(supplied[part], safe="") for part in ("username", "password"))
        for service in (*catalog.STATEFUL_SERVICES, BACKUP_HOLDER):
            credentials.files[service]["fnplane_store"] = f"cassandra://{user}:{password}@{plan.cassandra_hosts}"
    else:
        credentials.add_for_cassandra(plan.cassandra_hosts)
        add_backup_store(credentials, plan.cassandra_hosts)

    supplied = {}
    if plan.openbao_secret:
        supplied = await _read_supplied_secret(
            kubernetes, plan, "openbao.existing.secretName", plan.openbao_secret, *_VAULT_CREDENTIAL_KEYS
        )
    for service in (*VAULT_SERVICES, BACKUP_HOLDER):
        others = {
            name: content
            for name, content in credentials.files[service].items()
            if not name.startswith("fnplane_vault_")
        }
        credentials.files[service] = others | {f"fnplane_vault_{name}": content for name, content in supplied.items()}

    # NATS does not expand variables inside a URL, so each route includes the password.
    password = credentials.get_or_create("nats", "route.password")
    routes = [f"nats://route:{password}@{host}" for host in plan.nats_routes]
    cluster: dict[str, object] = {"authorization": {"user": "route", "password": password}, "routes": routes}
    if "nats" in plan.tls.servers:  # Kept in the Secret: a ConfigMap could reach a pod before the certificate does.
        cluster["tls"] = _ROUTE_TLS
    credentials.files["nats"]["routes.conf"] = "".join(
        f"{key}: {json.dumps(content)}\n" for key, content in cluster.items()
    )
    return credentials


async def _read_supplied_secret(
    kubernetes: KubernetesClient, plan: InstallPlan, helm_value: str, name: str, *key_sets: tuple[str, ...]
) -> dict[str, str]:
    """Read a Kubernetes Secret that the admin has created, and return the values that fnplane needs from it.

    Each item of `key_sets` is one acceptable set of keys. Raise `Misconfigured` unless the Secret holds every key of at
    least one set.
    """
    files = await read_secret(kubernetes, name, plan.namespace)
    for keys in key_sets:
        if all(files.get(key, "").strip() for key in keys):
            return {key: files[key].rstrip("\r\n") for key in keys}
    wanted = ", or ".join(" and ".join(keys) for keys in key_sets)
    raise Misconfigured(f"{helm_value}: the Secret {plan.namespace}/{name} must exist, and hold {wanted}.")


async def main() -> None:
    plan = load(PrepareSettings).plan
    async with connect(FIELD_MANAGER) as kubernetes:
        await prepare(kubernetes, plan)


if __name__ == "__main__":
    entrypoint.run(main)
