"""Obtains a worker's NATS credentials in the way that an agent does."""

from fnplane_core.bus import auth_callout
from fnplane_core.identity.clusters import sign_host_token
from fnplane_relay.protocol.subjects import WorkerAddress
from tests.support.plane import bearer, ok


def worker_credentials(plane, identity, function):
    """Return a `WorkerAddress` and a NATS token with which a test can act as a worker of `function`.

    The worker belongs to the function's first instance, and the address identifies it in bus subjects. `identity` holds
    the id and key of that instance's cluster.
    """
    instance = function.instances()[0]["instanceId"]
    path = f"/v1/agent/clusters/{identity.cluster_id}/instances/{instance}/assertions/bus"
    granted = plane.anonymous.post(path, headers=bearer(sign_host_token(identity.key, identity.cluster_id)))
    return WorkerAddress(function.version_id, instance, "boot"), auth_callout.WORKER + ok(granted)["token"]
