"""Checks that an image's registry is allowed, and recognises the pull errors that mean a registry outage."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

from fnplane_agent.instance import StartFailed
from fnplane_core.outbound import Barred, Outbound
from fnplane_core.workloads import registry_of

_LOOK_UP_SECONDS = 3


async def check_registry(image: str, outbound: Outbound) -> None:
    """Raise `StartFailed` if the egress policy does not allow the image's registry.

    The engine or the kubelet makes the connection, so the agent can only check beforehand. A host name that does not
    resolve here is allowed, because the engine may have a mirror or a proxy for it.
    """
    try:
        registry = urlsplit(f"//{registry_of(image)}")
        host, port = registry.hostname or "", registry.port or 443
        outbound.check(host, port)
        with suppress(OSError):
            async with asyncio.timeout(_LOOK_UP_SECONDS):
                await outbound.resolve(host, port)
    except ValueError:
        raise StartFailed(f"{image} is not the name of an image.") from None
    except Barred as error:
        raise StartFailed(f"The image's registry is not allowed: {error}") from None
