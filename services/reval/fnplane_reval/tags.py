"""Asks registries which digest an image's tag names."""

import asyncio

from fnplane_contracts.images import TagLookup, TagLookupResult
from fnplane_core.net.egress import EgressGuard
from fnplane_reval.errors import FetchError, HostUnavailable, NoSuchManifest
from fnplane_reval.fetcher import Fetcher, authorizations_for
from fnplane_reval.oci import OciReference, OciRepository
from fnplane_reval.settings import ImageSettings

_TIMEOUT_SECONDS = 5
_MAX_IN_FLIGHT = 256


class TagResolver:
    """Resolves tags, with limits on how many lookups are in progress and how long each may take.

    The time limit is short, because a deployment waits for the lookup and can go ahead without it.
    """

    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._egress_guard = EgressGuard(settings.allowed_hosts, ", on the control plane")
        self._slots = asyncio.Semaphore(_MAX_IN_FLIGHT)

    async def look_up(self, request: TagLookup) -> TagLookupResult:
        from fnplane_core.net.egress_http import guarded_client

        if not self._settings.resolve_image_tags:
            return TagLookupResult(reason="The control plane is set not to resolve tags.", is_disabled=True)
        try:
            reference = OciReference.of_image(request.image)
        except FetchError as error:
            return TagLookupResult(reason=str(error), is_missing=True)
        authorizations = authorizations_for(reference.host, request.image_registry_auth_config, "")
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS), self._slots, guarded_client(self._egress_guard) as http:
                fetcher = Fetcher(http, self._settings.plain_http_registries)
                repository = OciRepository(fetcher, reference, authorizations, "CONTAINER")
                return TagLookupResult(digest=await repository.digest_of(reference.version or "latest"))
        except HostUnavailable as error:
            return TagLookupResult(reason=str(error), is_outage=True)
        except FetchError as error:
            return TagLookupResult(reason=str(error), is_missing=isinstance(error, NoSuchManifest))
        except TimeoutError:
            return TagLookupResult(reason=f"{reference.host} did not answer in {_TIMEOUT_SECONDS} s.", is_outage=True)
