"""Container image names, and the messages that pin an image's tag to a digest."""

import re
from typing import Annotated
from uuid import UUID

from pydantic import Field

from fnplane_contracts.base import ApiModel, ExtensibleModel, Text
from fnplane_contracts.chart_validation import RegistryAuthConfig
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.workloads import PROCESS_SCHEME, canonical_registry, registry_of

LOCAL_REGISTRY = "localhost"
"""The registry in the names of images that exist only on the host that runs them."""

_DIGEST = r"^sha256:[0-9a-f]{64}$"
Digest = Annotated[str, Field(pattern=_DIGEST)]


def qualified_name(image: str) -> str:
    """Return an image's name with its registry, applying Docker's default registry and `library` namespace."""
    registry, (first, slash, rest) = registry_of(image), image.partition("/")
    path = rest if slash and canonical_registry(first) == registry else image
    return f"{registry}/library/{path}" if registry == "docker.io" and "/" not in path else f"{registry}/{path}"


def repository_of(image: str) -> str:
    """Return an image's name without its tag and digest."""
    name = image.partition("@")[0]
    repository, colon, tag = name.rpartition(":")
    return repository if colon and "/" not in tag else name


def is_mutable(image: str) -> bool:
    """Return whether `image` names a container image by a tag alone, so that it may mean another image later."""
    return bool(image) and not (image.startswith(PROCESS_SCHEME) or "@" in image or re.match(_DIGEST, image))


def is_resolvable(image: str) -> bool:
    """Return whether `image` names a container image by a tag that a registry could resolve to a digest."""
    return is_mutable(image) and registry_of(image) != LOCAL_REGISTRY


def by_digest(image: str, digest: str | None) -> str:
    """Return the name that pulls `digest`, or else the digest in `image`. Without either, return `image` itself.

    The tag is dropped. It has no effect beside a digest, and some versions of Podman and CRI-O refuse the two together.
    """
    digest = digest or image.partition("@")[2]
    return f"{repository_of(image)}@{digest}" if digest and not image.startswith(PROCESS_SCHEME) else image


class TagLookup(ApiModel):
    """A request to ask a registry which digest an image's tag names."""

    image: Annotated[Text, Field(min_length=1, max_length=4096)]
    """The image's name. Without a tag, it means `latest`."""
    image_registry_auth_config: RegistryAuthConfig = RegistryAuthConfig()
    """The credentials to try."""


class TagLookupResult(ApiModel):
    """The digest that an image's tag names, or why it is not known."""

    digest: Digest | None = None
    """The digest of the image's manifest or, if the image is for several platforms, of its manifest list."""
    reason: str | None = None
    """Why the digest is not known."""
    is_missing: bool = False
    """Whether the registry answered that it has no such image."""
    is_outage: bool = False
    """Whether the registry was unreachable, overloaded or failing, so that asking again later may succeed."""
    is_disabled: bool = False
    """Whether the control plane is set not to ask registries, because its clusters may get other images."""


class ImageSource(CaseInsensitiveEnum):
    """What kind of digest identifies an image, which decides where the image can be found again."""

    REGISTRY = "REGISTRY"  # The digest of a manifest in the image's own repository.
    OTHER_REPOSITORY = "OTHER_REPOSITORY"  # The digest of a manifest that a node knows from another repository.
    HOST = "HOST"  # The container engine's id of an image that was built or loaded on its host.


class FoundImage(ExtensibleModel):
    """What an instance found when it pulled its image."""

    digest: Digest
    """The image's digest."""
    source: ImageSource = ImageSource.REGISTRY
    """What kind of digest it is."""
    is_missing: bool = False
    """Whether the instance asked for this digest, and neither its node nor the registry has it."""


class ImagePin(ExtensibleModel):
    """The image that a deployment's instances must run, whatever its tag names later."""

    digest: Digest
    """The image's digest."""
    source: ImageSource = ImageSource.REGISTRY
    """What kind of digest it is."""
    cluster_id: UUID | None = None
    """The cluster on which the pin applies. If absent, it applies on all."""
    has_tag_moved: bool = False
    """Whether an instance has since got another image for the tag."""
    fallback_digest: Digest | None = None
    """The digest that the registry has since given for the tag. It replaces `digest` if that cannot be pulled."""


class ImagePinResponse(ApiModel):
    """The image that an instance must run."""

    pin: ImagePin | None = None
    """The pin of the instance's deployment. Absent if no instance has reported an image yet."""
