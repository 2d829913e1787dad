"""Rejects image registries at addresses that users may not reach, and recognises registry outages in pull errors."""

import asyncio
import re
from contextlib import suppress
from urllib.parse import urlsplit

from fnplane_agent.instances.base import StartFailed
from fnplane_contracts.workloads import registry_of
from fnplane_core.net.egress import EgressDenied, EgressGuard

REGISTRY_OUTAGE = re.compile(
    r"dial tcp|timeout|deadline exceeded|toomanyrequests|qps exceeded|(status:?|code|:) (429|50\d)\b", re.IGNORECASE
)
"""Matches the error message of an image pull that failed because the registry was down or rate limiting.

Container engines and kubelets give every failed pull the same status. Only the message distinguishes an outage from a
denial of access.
"""

_DNS_TIMEOUT_SECONDS = 3


async def check_registry(image: str, egress_guard: EgressGuard) -> None:
    """Raise `StartFailed` if the image's registry is at an address that users may not reach, such as a private one.

    The container engine or the kubelet pulls the image, so the agent cannot check the connection itself. It checks the
    registry's host beforehand instead. A host name that the agent cannot resolve is allowed, because the pull may go
    through a mirror or a proxy.
    """
    try:
        registry = urlsplit(f"//{registry_of(image)}")
        host, port = registry.hostname or "", registry.port or 443
        egress_guard.check(host, port)
        with suppress(OSError):
            async with asyncio.timeout(_DNS_TIMEOUT_SECONDS):
                await egress_guard.resolve(host, port)
    except ValueError:
        raise StartFailed(f"{image} is not the name of an image.") from None
    except EgressDenied as error:
        raise StartFailed(f"The image's registry is not allowed: {error}") from None
