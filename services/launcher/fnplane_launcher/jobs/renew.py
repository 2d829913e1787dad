"""Renews the certificates that the control plane's own CA has signed. A CronJob runs this every day."""

from fnplane_contracts.errors import Misconfigured
from fnplane_core.clock import utc_now
from fnplane_core.settings import load
from fnplane_kube.client import KubernetesClient, connect
from fnplane_kube.objects import Secret
from fnplane_launcher.jobs import certificates, entrypoint
from fnplane_launcher.jobs.kubernetes import FIELD_MANAGER, TLS_SECRET_TYPE, read_secret, write_secret
from fnplane_launcher.jobs.settings import CA_SECRET, MAIN_NAMESPACE, InstallPlan, PrepareSettings


async def renew(kubernetes: KubernetesClient, plan: InstallPlan) -> None:
    """Renew each certificate that the control plane's own CA issued, if it is due for renewal.

    These are the certificates of the servers that fnplane's Helm chart installs, such as Cassandra. In the TLS mode
    `selfSigned`, they also include the certificate that the control plane presents to callers.
    """
    now, tls = utc_now(), plan.tls
    if not (ca := await certificates.read_ca(kubernetes, now)):
        raise Misconfigured(f"The Secret {MAIN_NAMESPACE}/{CA_SECRET} is gone. Restore it.")
    for server, names in tls.servers.items():
        name, namespace = f"fnplane-{server}", plan.holders[server]
        files = await read_secret(kubernetes, name, namespace)
        wanted = certificates.member_files(files, names, ca, now)
        if not wanted.items() <= files.items() and (secret := await kubernetes.get(Secret, name, namespace)):
            await kubernetes.patch(secret, {"stringData": wanted})  # Patch, to keep the passwords in the Secret.
            print(f"Renewed the certificate of {server}.")
    if tls.mode == "selfSigned":
        public = await certificates.public_certificate(kubernetes, tls, ca, now)
        for namespace in tls.namespaces:
            await write_secret(kubernetes, tls.secret, namespace, public.files, TLS_SECRET_TYPE)


async def main() -> None:
    plan = load(PrepareSettings).plan
    async with connect(FIELD_MANAGER) as kubernetes:
        await renew(kubernetes, plan)


if __name__ == "__main__":
    entrypoint.run(main)
