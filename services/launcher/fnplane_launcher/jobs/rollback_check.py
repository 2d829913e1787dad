"""A Helm hook that rejects a rollback if it would scale down the chart's Cassandra or OpenBao."""

from fnplane_contracts.base import ApiModel
from fnplane_contracts.errors import Misconfigured
from fnplane_core.settings import Settings, load
from fnplane_kube.client import connect
from fnplane_kube.objects import Object
from fnplane_launcher.jobs import entrypoint
from fnplane_launcher.jobs.kubernetes import FIELD_MANAGER


class StatefulSetSpec(ApiModel):
    replicas: int


class StatefulSet(Object):
    """A Kubernetes StatefulSet, with only the fields needed to check whether a rollback would scale it down."""

    api_version = "apps/v1"

    spec: StatefulSetSpec


class BundledServer(ApiModel):
    """The StatefulSet of a server that the Helm chart installs, such as Cassandra or OpenBao."""

    name: str
    namespace: str
    members: int
    """The number of pods that a bundled server, such as Cassandra, would have after a Helm rollback."""


class RollbackSettings(Settings):
    """The settings of the rollback check, which the Helm chart sets."""

    servers: list[BundledServer]
    """The StatefulSets, such as Cassandra's and OpenBao's, that a Helm rollback must not scale down."""


async def main() -> None:
    async with connect(FIELD_MANAGER) as kubernetes:
        for server in load(RollbackSettings).servers:
            running = await kubernetes.get(StatefulSet, server.name, server.namespace)
            if running and running.spec.replicas > server.members:
                raise Misconfigured(
                    f"{server.name} has {running.spec.replicas} members, and that revision has {server.members}. "
                    "Nothing was changed. Helm now has a pending rollback: end it by rolling back to the revision "
                    "that is running, and then upgrade to the earlier image instead."
                )


if __name__ == "__main__":
    entrypoint.run(main)
