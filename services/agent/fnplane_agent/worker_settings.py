"""The settings that the agent shares with the sidecars in an instance's pod."""

from datetime import timedelta

from pydantic import PositiveInt

from fnplane_contracts.artifacts import MAX_MODEL_BYTES
from fnplane_contracts.base import Duration
from fnplane_core.net.egress import AllowedHosts, EgressGuard
from fnplane_core.settings import Settings
from fnplane_relay.worker import Upstream


class WorkerSettings(Settings):
    """The settings of a worker, which runs inside the agent or in a sidecar container."""

    unhealthy_timeout: Duration = timedelta(minutes=30)
    """How long an instance that was once healthy may fail its health check before it is ended."""
    abandoned_call_timeout: Duration = timedelta(minutes=5)
    """How long a call that timed out or lost its caller keeps its slot, while its function works on.

    An instance that finishes no call in that time is replaced. A shorter `FNPLANE_UNHEALTHY_TIMEOUT` takes precedence.
    """
    progress_timeout: Duration = timedelta(minutes=5)
    """A task below 100% fails if its progress file's `lastUpdatedAt` stays unchanged for this long."""
    max_result_bytes: PositiveInt = Upstream.max_result_bytes
    """The maximum bytes in a `pexec` or `exec` result, including output files. A larger result gets a 502.

    A result above 5 MiB is held on disk.
    """
    max_model_bytes: PositiveInt = MAX_MODEL_BYTES
    """The maximum size in bytes of one model or resource on a host. Kubernetes uses `maxModelBytes` instead."""
    allowed_hosts: AllowedHosts = ()
    """The comma-separated hosts, `host:port` pairs and networks to unblock for tenants.

    They are exempt from the container firewall, and from the ban on private addresses in tenants' URLs.
    """

    @property
    def egress_guard(self) -> EgressGuard:
        """The check that blocks requests to private hosts through URLs that users supply, such as a model's URL.

        Hosts that the `allowed_hosts` setting lists are exempt.
        """
        return EgressGuard(
            self.allowed_hosts, " for the cluster's agent, or agentConfig.allowedHosts in an NVCFBackend"
        )
