"""Resolves an image's tag for a client that is about to register a version or launch a task."""

from dataclasses import dataclass

from fnplane_contracts.api.images import ResolvedImage
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.errors import Invalid
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.service.image_resolver import ImageResolver


@dataclass(frozen=True)
class ImageService:
    """Resolves tags to digests, and refuses an image that no cluster could run."""

    resolver: ImageResolver
    icms: IcmsClient

    async def resolve(self, account: str, image: str) -> ResolvedImage:
        result = await self.resolver.resolve(account, image)
        if result.is_missing and not await self._may_be_preloaded(account):
            raise Invalid(f"The image {image} does not exist. {result.reason}")
        if result.digest:
            return ResolvedImage(image=f"{image}@{result.digest}")
        return ResolvedImage(image=image, reason=result.reason, is_outage=result.is_outage or None)

    async def _may_be_preloaded(self, account: str) -> bool:
        """Return whether the account has a cluster that can run an image which its registry lacks.

        A Kubernetes node can run an image that was loaded onto it. The Docker runtime pulls at every start.
        """
        return any(RuntimeKind.KUBERNETES in cluster.runtimes for cluster in await self.icms.clusters_open_to(account))
