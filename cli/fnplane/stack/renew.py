"""Renews the certificates that the control plane's own CA has signed. A CronJob runs this every day."""

from fnplane.stack import program, trust
from fnplane.stack.objects import MANAGER, TLS_TYPE, read_secret, write_secret
from fnplane.stack.plan import AUTHORITY, HOME, Plan, PrepareSettings
from fnplane_core.clock import utc_now
from fnplane_core.errors import Misconfigured
from fnplane_core.kubernetes.client import Kubernetes, connect
from fnplane_core.kubernetes.objects import Secret
from fnplane_core.settings import load


async def renew(kubernetes: Kubernetes, plan: Plan) -> None:
    now, tls = utc_now(), plan.tls
    if not (authority := await trust.read_authority(kubernetes, now)):
        raise Misconfigured(f"The Secret {HOME}/{AUTHORITY} is gone. Restore it.")
    for server, names in tls.servers.items():
        name, namespace = f"fnplane-{server}", plan.holders[server]
        files = await read_secret(kubernetes, name, namespace)
        wanted = trust.member_files(files, names, authority, now)
        if not wanted.items() <= files.items() and (secret := await kubernetes.get(Secret, name, namespace)):
            await kubernetes.patch(secret, {"stringData": wanted})  # Patch, to keep the passwords in the Secret.
            print(f"Renewed the certificate of {server}.")
    if tls.mode == "selfSigned":
        public = await trust.public_certificate(kubernetes, tls, authority, now)
        for namespace in tls.namespaces:
            await write_secret(kubernetes, tls.secret, namespace, public.files, TLS_TYPE)


async def main() -> None:
    plan = load(PrepareSettings).plan
    async with connect(MANAGER) as kubernetes:
        await renew(kubernetes, plan)


if __name__ == "__main__":
    program.run(main)
