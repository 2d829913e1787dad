"""Resolves an image's tag to a digest for `api` and `tasks`, using the account's registry credentials."""

from dataclasses import dataclass

from fnplane_contracts.chart_validation import RegistryAuthConfig
from fnplane_contracts.errors import DomainError, Retryable
from fnplane_contracts.images import TagLookup, TagLookupResult, is_resolvable
from fnplane_contracts.workloads import pull_secrets_path, registry_of
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.reval import RevalClient


@dataclass(frozen=True)
class ImageResolver:
    """Resolves tags by asking `reval`, the service that makes the control plane's requests to registries."""

    reval: RevalClient
    ess: EssClient

    async def resolve(self, account: str, image: str) -> TagLookupResult:
        """Return the digest that the image's tag names now. The result is empty if there is no tag to resolve.

        A failure is returned instead of raised, because a cluster may still be able to pull the image.
        """
        if not is_resolvable(image):
            return TagLookupResult()
        registry = registry_of(image)
        try:
            credentials = await self.ess.read_values(pull_secrets_path(account, registry))
            auth = RegistryAuthConfig.of({registry: credentials})
            return await self.reval.look_up_tag(TagLookup(image=image, image_registry_auth_config=auth))
        except DomainError as error:
            return TagLookupResult(reason=str(error), is_outage=isinstance(error, Retryable))
