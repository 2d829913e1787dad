"""The Helm chart's first job, which creates namespaces, passwords and certificates.

It validates all of its input before it writes anything.
"""

import json
from urllib.parse import quote

from fnplane import catalog
from fnplane.credentials import WITH_KEYS, Credentials
from fnplane.stack import program, trust
from fnplane.stack.backup_login import BACKUP, add_backup_store
from fnplane.stack.objects import MANAGER, TLS_TYPE, manifest, read_secret, write_secret
from fnplane.stack.plan import AUTHORITY, HOME, ISSUER_TRUST, TRUST, Plan, PrepareSettings
from fnplane_core.clock import utc_now
from fnplane_core.errors import Misconfigured
from fnplane_core.kubernetes.client import Kubernetes, connect
from fnplane_core.kubernetes.objects import Namespace
from fnplane_core.settings import load

_VAULT_LOGINS = (("role_id", "secret_id"), ("token",))
_PULL = "kubernetes.io/dockerconfigjson"
_ROUTE_TLS = {
    "cert_file": "/config/member.crt",
    "key_file": "/config/member.key",
    "ca_file": "/config/members-ca.crt",
    "timeout": 5,
}


async def prepare(kubernetes: Kubernetes, plan: Plan) -> None:
    now = utc_now()
    trusted = await trust.decide(kubernetes, plan.tls, now)
    credentials = await _credentials(kubernetes, plan)
    pull_secrets = {
        name: await _given(kubernetes, plan, "global.imagePullSecrets", name, (".dockerconfigjson",))
        for name in plan.pull_secrets
    }
    issuer_namespace = plan.tls.issuer_namespace
    if issuer_namespace and not await kubernetes.get(Namespace, issuer_namespace):
        raise Misconfigured(f"tls.certManager.namespace: there is no namespace {issuer_namespace}.")
    for name in ("tls.crt", "tls.key"):  # OpenBao holds the CA's key only while it signs for cert-manager.
        credentials.files["openbao"].pop(name, None)
    if authority := trusted.authority:
        credentials.files["openbao"] |= authority.files if issuer_namespace else {}
        for server, names in plan.tls.servers.items():
            held = credentials.files[server]
            held |= trust.member_files(held, names, authority, now) | {"members-ca.crt": trusted.members_ca}

    namespaces = sorted(set(plan.holders.values()))
    for namespace in namespaces:
        if not await kubernetes.get(Namespace, namespace):
            await kubernetes.apply(manifest("Namespace", namespace))
        for name, files in pull_secrets.items() if namespace != plan.namespace else ():
            await write_secret(kubernetes, name, namespace, files, _PULL)
    if trusted.authority:
        await write_secret(kubernetes, AUTHORITY, HOME, trusted.authority.files, TLS_TYPE)
    trust_files = trusted.files
    for namespace in plan.trusting:
        await kubernetes.apply(manifest("ConfigMap", TRUST, namespace, data=trust_files))
    if issuer_namespace:
        await write_secret(kubernetes, ISSUER_TRUST, issuer_namespace, {"ca.crt": trusted.members_ca})
    if trusted.server:
        for namespace in plan.tls.namespaces:
            await write_secret(kubernetes, plan.tls.secret, namespace, trusted.server.files, TLS_TYPE)
    for holder, namespace in plan.holders.items():
        await write_secret(kubernetes, f"fnplane-{holder}", namespace, credentials.files[holder])
    print(f"The namespaces {', '.join(namespaces)} have their secrets.")


async def _credentials(kubernetes: Kubernetes, plan: Plan) -> Credentials:
    """Return each holder's secret files: those that exist in the cluster, plus any that are missing."""
    credentials = Credentials()
    for holder, namespace in plan.holders.items():
        credentials.files[holder] = await read_secret(kubernetes, f"fnplane-{holder}", namespace)
    credentials.add_for_services()

    if plan.cassandra_secret:
        value = "cassandra.existing.secretName"
        login = await _given(kubernetes, plan, value, plan.cassandra_secret, ("username", "password"))
        user, password = (quote(login[part], safe="") for part in ("username", "password"))
        for service in (*catalog.STORING, BACKUP):
            credentials.files[service]["fnplane_store"] = f"cassandra://{user}:{password}@{plan.cassandra_hosts}"
    else:
        credentials.add_for_cassandra(plan.cassandra_hosts)
        add_backup_store(credentials, plan.cassandra_hosts)

    login = {}
    if plan.openbao_secret:
        login = await _given(kubernetes, plan, "openbao.existing.secretName", plan.openbao_secret, *_VAULT_LOGINS)
    for service in (*WITH_KEYS, BACKUP):
        others = {name: it for name, it in credentials.files[service].items() if not name.startswith("fnplane_vault_")}
        credentials.files[service] = others | {f"fnplane_vault_{name}": it for name, it in login.items()}

    # NATS does not expand variables inside a URL, so each route includes the password.
    password = credentials.kept("nats", "route.password")
    routes = [f"nats://route:{password}@{host}" for host in plan.nats_routes]
    cluster: dict[str, object] = {"authorization": {"user": "route", "password": password}, "routes": routes}
    if "nats" in plan.tls.servers:  # Kept in the Secret: a ConfigMap could reach a pod before the certificate does.
        cluster["tls"] = _ROUTE_TLS
    credentials.files["nats"]["routes.conf"] = "".join(f"{key}: {json.dumps(it)}\n" for key, it in cluster.items())
    return credentials


async def _given(kubernetes: Kubernetes, plan: Plan, value: str, name: str, *forms: tuple[str, ...]) -> dict[str, str]:
    """Read a Secret that the admin supplies, which must hold all the keys of one of `key_sets`."""
    files = await read_secret(kubernetes, name, plan.namespace)
    for keys in forms:
        if all(files.get(key, "").strip() for key in keys):
            return {key: files[key].rstrip("\r\n") for key in keys}
    wanted = ", or ".join(" and ".join(keys) for keys in forms)
    raise Misconfigured(f"{value}: the Secret {plan.namespace}/{name} must exist, and hold {wanted}.")


async def main() -> None:
    plan = load(PrepareSettings).plan
    async with connect(MANAGER) as kubernetes:
        await prepare(kubernetes, plan)


if __name__ == "__main__":
    program.run(main)
