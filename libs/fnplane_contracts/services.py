"""The table of the control plane's services.

For each service, the table lists the backends that it uses (such as the database), the other services that it calls,
and the requests that it handles. A test checks that the Helm chart's `services.yaml` and the Compose file match the
table.

This module imports only the standard library, because the `fnplane` command loads it at every start.
"""

import re
from typing import Literal, NamedTuple

from fnplane_contracts.scopes import Scope

Backend = Literal["store", "bus", "vault", "blobs"]

SIGN_IN_PATH = "/.fnplane/sign-in"
"""The path, on a function's own host, at which a browser signs in."""
FUNCTION_ORIGIN_PATH = "/v2/nvcf/pexec/function-origin"
NAMED_CALL_PREFIX = "/f/"
"""The start of the path of a call that names its function, as in `/f/NAME/path`.

It goes to `invocation` on every service's host name. It is not one of that service's `paths`, because those are
reserved on vanity hosts too.
"""


class Service(NamedTuple):
    """The facts about one service that the launcher, the gateway and the other services need."""

    namespace: str
    """The Kubernetes namespace that NVCF uses for the service."""
    dns_name: str
    """The name of the Kubernetes Service in front of this service."""
    port: int = 8080
    """The port of the Kubernetes Service in front of this service."""
    backends: tuple[Backend, ...] = ()
    peers: tuple[str, ...] = ()
    """The other services that this service must be able to call."""
    optional_peers: tuple[str, ...] = ()
    """The other services that this service needs only for certain features.

    Those features include external identity providers' tokens, the audit log, usage reports, Helm charts, bundles and
    the deletion of accounts. If the URL of one of these services is unusable, only the requests that need that service
    fail.
    """
    scopes: tuple[Scope, ...] = ()
    """The scopes of the token that this service uses to call other services."""
    subdomains: tuple[str, ...] = ()
    """The subdomains whose requests go to this service, such as `tasks` for `tasks.localhost`.

    They are used when all services share one port.
    """
    paths: str | None = None
    """A regular expression that matches the start of the URL paths that go to this service.

    It is used when a request's host name is not the subdomain of any service.
    """

    @property
    def cluster_url(self) -> str:
        """The service's URL inside a Kubernetes cluster."""
        return f"http://{self.dns_name}.{self.namespace}.svc.cluster.local:{self.port}"


CORE_SERVICES = {
    "ess": Service(
        namespace="ess",
        dns_name="ess-api",
        backends=("store", "vault"),
        peers=("apikeys", "icms"),
        subdomains=("ess",),
        paths=r"/v1/sys/",
    ),
    "apikeys": Service(
        namespace="api-keys",
        dns_name="api-keys",
        backends=("store", "bus", "vault"),
        optional_peers=("api",),
        subdomains=("api-keys",),
        paths=r"/v1/(admin|service-admin|keys|introspect|namespaces|services|oauth)\b|/\.well-known/",
    ),
    "icms": Service(
        namespace="sis",
        dns_name="api",
        backends=("store", "bus"),
        peers=("apikeys",),
        optional_peers=("api",),
        scopes=(Scope.NOTARY_SIGN, Scope.READ_ACCOUNTS, Scope.READ_BUNDLES),
        subdomains=("sis",),
        paths=r"/v1/(accounts|si|nvca|agent)/",
    ),
    "reval": Service(
        namespace="nvcf",
        dns_name="reval",
        peers=("apikeys",),
        subdomains=("reval",),
        paths=r"/v1/(validate|render|resolve)$",
    ),
    "api": Service(
        namespace="nvcf",
        dns_name="api",
        backends=("store", "bus", "blobs"),
        peers=("apikeys", "icms", "ess"),
        optional_peers=("tasks", "reval", "invocation"),
        scopes=(
            Scope.CHECK_KEYS,
            Scope.REVOKE_KEYS,
            Scope.NOTARY_SIGN,
            Scope.READ_WORKLOADS,
            Scope.WRITE_WORKLOADS,
            Scope.ADMINISTER_SECRETS,
            Scope.VALIDATE_CHARTS,
            Scope.COLLECT_AUDIT,
            Scope.COLLECT_USAGE,
            Scope.COUNT_TASKS,
        ),
        paths=r"/v2/nvcf/(?!(pexec|exec)/)|/internal/|/(v3/openapi|info|metrics|health|ready)$",
    ),
    "tasks": Service(
        namespace="nvcf",
        dns_name="nvct-api",
        backends=("store", "bus", "blobs"),
        peers=("apikeys", "api", "icms", "ess"),
        optional_peers=("reval",),
        scopes=(
            Scope.CHECK_KEYS,
            Scope.READ_ACCOUNTS,
            Scope.HOLD_TELEMETRIES,
            Scope.HOLD_BUNDLES,
            Scope.READ_WORKLOADS,
            Scope.WRITE_WORKLOADS,
            Scope.ADMINISTER_SECRETS,
            Scope.VALIDATE_CHARTS,
        ),
        subdomains=("tasks",),
        paths=r"/v1/nvct/",
    ),
    "autoscaler": Service(
        namespace="nvcf",
        dns_name="function-autoscaler",
        backends=("bus",),
        peers=("apikeys", "icms"),
        scopes=(Scope.READ_WORKLOADS, Scope.SCALE_WORKLOADS),
    ),
    "invocation": Service(
        namespace="nvcf",
        dns_name="invocation",
        backends=("store", "bus", "blobs"),
        peers=("apikeys", "api", "icms"),
        scopes=(Scope.CHECK_KEYS, Scope.READ_ROUTES, Scope.READ_ACCOUNTS),
        subdomains=("invocation", "llm", "vanity"),
        paths=r"/v2/nvcf/(pexec|exec)/",
    ),
}
"""The services that every control plane runs, in the order in which `fnplane up` starts them."""

ALL_SERVICES = CORE_SERVICES | {
    "ui": Service(namespace="nvcf-ui", dns_name="nvcf-ui", port=8300, paths=r"/ui(/|$)"),
    "gateway": Service(
        namespace="nvcf",
        dns_name="gateway",
        peers=tuple(name for name, service in CORE_SERVICES.items() if service.paths),
    ),
}
"""Everything that `fnplane serve` can run: the core services, the console and the gateway."""

SERVICE_SCOPES = {name: frozenset(service.scopes) for name, service in ALL_SERVICES.items() if service.scopes}
"""The scopes of each service that calls other services with a token of its own."""
SERVICE_BY_SUBDOMAIN = {label: name for name, service in ALL_SERVICES.items() for label in service.subdomains}
_PATHS = re.compile("|".join(f"(?P<{name}>{service.paths})" for name, service in ALL_SERVICES.items() if service.paths))


def services_using(backend: Backend) -> tuple[str, ...]:
    return tuple(name for name, service in ALL_SERVICES.items() if backend in service.backends)


def service_for_path(path: str) -> str | None:
    """Return the name of the service that handles a URL path, or None if no service reserves the path.

    A path that no service reserves is free for the `invocation` service to treat as a call to a function.
    """
    match = _PATHS.match(path)
    return match.lastgroup if match else None
