"""The HTTP route that resolves an image's tag to a digest."""

from typing import Annotated

from fnplane_api.images.service import ImageService
from fnplane_api.launch_guard import CanLaunch
from fnplane_contracts.api.images import ImageRequest, ResolvedImage
from fnplane_core.service import provided, router

routes = router("/v2/nvcf/images")


@routes.post("/resolve")
async def resolve_image(
    body: ImageRequest,
    caller: CanLaunch,
    images: Annotated[ImageService, provided(ImageService)],
) -> ResolvedImage:
    """Resolve an image's tag to the digest that it names now, with the account's registry credentials.

    If the registry cannot be asked or refuses to answer, the name is returned unchanged with a `reason`, because a
    cluster may still be able to pull it. The request fails with 400 only if the registry has no such image, and none of
    the account's clusters could run an image without pulling it.
    """
    return await images.resolve(caller.account, body.image)
