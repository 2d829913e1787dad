"""Checks that an image's registry is allowed, and recognises the pull errors that mean a registry outage."""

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
"""Matches the message of a pull that failed because the registry was down or throttling.

Engines and kubelets give every failed pull the same status, so only the text tells an outage from a denial.
"""

_DNS_TIMEOUT_SECONDS = 3


async def check_registry(image: str, egress_guard: EgressGuard) -> None:
    """Raise `StartFailed` if the egress policy does not allow the image's registry.

    The engine or the kubelet makes the connection, so the agent can only check beforehand. A host name that does not
    resolve here is allowed, because the engine may have a mirror or a proxy for it.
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
