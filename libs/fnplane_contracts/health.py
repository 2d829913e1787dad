"""The responses of the `/info`, `/health` and `/ready` routes."""

from fnplane_contracts.base import ApiModel


class ServiceInfo(ApiModel):
    """The name and version of a service."""

    service: str
    """The service's name."""
    version: str
    """The fnplane version that the service runs."""
    commit: str
    """The commit that the service was built from, or `unknown`."""


class ServiceHealth(ApiModel):
    """The response of a successful health or readiness check."""

    status: str
    """A word that means healthy, such as `UP`. The word differs between services."""
