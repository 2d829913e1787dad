"""The request and response of the route that resolves an image's tag to a digest."""

from fnplane_contracts.base import ApiModel
from fnplane_contracts.definitions import Image


class ImageRequest(ApiModel):
    """An image to resolve."""

    image: Image
    """The image's name, as in `containerImage`."""


class ResolvedImage(ApiModel):
    """An image's name, pinned to a digest if that was possible."""

    image: str
    """The name as it was given, followed by `@` and the digest if its tag was resolved."""
    reason: str | None = None
    """Why the tag could not be resolved. Absent if it was, or if the name has no tag to resolve."""
    is_outage: bool | None = None
    """True if the registry was unreachable, overloaded or failing, so that asking again later may succeed."""
