"""The chart's first step: namespaces, passwords and certificates. All is checked before anything is written."""

import json
from urllib.parse import quote

from fnplane import catalog
from fnplane.credentials import WITH_KEYS, Credentials
from fnplane.stack import program, trust
from fnplane.stack.objects import MANAGER, manifest, read_secret, write_secret
from fnplane.stack.plan import AUTHORITY, HOME, TRUST, Plan, PrepareSettings
from fnplane_core.clock import utc_now
from fnplane_core.errors import Misconfigured
from fnplane_core.kubernetes.client import Kubernetes, connect
from fnplane_core.kubernetes.objects import Namespace
from fnplane_core.settings import load

_VAULT_LOGINS = (("role_id", "secret_id"), ("token",))
_TLS, _PULL = "kubernetes.io/tls", "kubernetes.io/dockerconfigjson"


async def prepare(kubernetes: Kubernetes, plan: Plan) -> None:
    trusted = await trust.decide(kubernetes, plan.tls, utc_now())
    credentials = await _credentials(kubernetes, plan)
    pull_secrets = {
        name: await _given(kubernetes, plan, "global.imagePullSecrets", name, (".dockerconfigjson",))
        for name in plan.pull_secrets
    }
    if "openbao" in plan.holders:
        issues = trusted.authority if plan.tls.mode == "certManager" else None
        credentials.files["openbao"] = issues.files if issues else {}

    namespaces = sorted(set(plan.holders.values()))
    for namespace in namespaces:
        if not await kubernetes.get(Namespace, namespace):
            await kubernetes.apply(manifest("Namespace", namespace))
        for name, files in pull_secrets.items() if namespace != plan.namespace else ():
            await write_secret(kubernetes, name, namespace, files, _PULL)
    if trusted.authority:
        await write_secret(kubernetes, AUTHORITY, HOME, trusted.authority.files, _TLS)
    trust_files = trusted.files
    for namespace in plan.trusting:
        await kubernetes.apply(manifest("ConfigMap", TRUST, namespace, data=trust_files))
    if trusted.server:
        for namespace in plan.tls.namespaces:
            await write_secret(kubernetes, plan.tls.secret, namespace, trusted.server.files, _TLS)
    for holder, namespace in plan.holders.items():
        await write_secret(kubernetes, f"fnplane-{holder}", namespace, credentials.files[holder])
    print(f"The namespaces {', '.join(namespaces)} have their secrets.")


async def _credentials(kubernetes: Kubernetes, plan: Plan) -> Credentials:
    credentials = Credentials()
    for holder, namespace in plan.holders.items():
        credentials.files[holder] = await read_secret(kubernetes, f"fnplane-{holder}", namespace)
    credentials.add_for_services()

    if plan.cassandra_secret:
        value = "cassandra.existing.secretName"
        login = await _given(kubernetes, plan, value, plan.cassandra_secret, ("username", "password"))
        user, password = (quote(login[part], safe="") for part in ("username", "password"))
        for service in catalog.STORING:
            credentials.files[service]["fnplane_store"] = f"cassandra://{user}:{password}@{plan.cassandra_hosts}"
    else:
        credentials.add_for_cassandra(plan.cassandra_hosts)

    login = {}
    if plan.openbao_secret:
        login = await _given(kubernetes, plan, "openbao.existing.secretName", plan.openbao_secret, *_VAULT_LOGINS)
    for service in WITH_KEYS:
        others = {name: it for name, it in credentials.files[service].items() if not name.startswith("fnplane_vault_")}
        credentials.files[service] = others | {f"fnplane_vault_{name}": it for name, it in login.items()}

    # NATS expands no variable within a URL, so the routes are written out with their password.
    password = credentials.kept("nats", "route.password")
    routes = [f"nats://route:{password}@{host}" for host in plan.nats_routes]
    authorization = {"user": "route", "password": password}
    credentials.files["nats"]["routes.conf"] = (
        f"authorization: {json.dumps(authorization)}\nroutes: {json.dumps(routes)}\n"
    )
    return credentials


async def _given(kubernetes: Kubernetes, plan: Plan, value: str, name: str, *forms: tuple[str, ...]) -> dict[str, str]:
    """A Secret of the operator's, which must have the keys of one of the forms."""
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
