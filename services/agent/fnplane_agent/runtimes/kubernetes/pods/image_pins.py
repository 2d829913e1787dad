"""Keeps the pods of a deployment on one image, if the deployment names that image by a tag.

Only the kubelet knows what a tag means on a node, and it says so once the container exists. A pod that is created with
a tag therefore takes no calls until the agent has compared its image with the deployment's pin.
"""

import re

from fnplane_contracts.images import FoundImage, ImagePin, ImageSource, by_digest, qualified_name, repository_of

_IMAGE_ID = re.compile(r"([a-z-]+://)?((?P<repository>[^@]+)@)?(?P<digest>sha256:[0-9a-f]{64})")
_NOT_FOUND = re.compile("not found|manifest unknown", re.IGNORECASE)


def image_to_run(image: str, pin: ImagePin | None) -> str:
    """Return the image name to put in a new pod.

    Unless the registry is known to have the pinned digest, only the tag is sure to find the image on every node. The
    tag is then used for as long as it names that image.
    """
    if pin is None or not (pin.source is ImageSource.REGISTRY or pin.has_tag_moved):
        return image
    return pin.digest if pin.source is ImageSource.HOST else by_digest(image, pin.digest)


def is_missing(pin: ImagePin, pull_error: str) -> bool:
    """Return whether a pod's failure to pull an image shows that its node cannot get the pinned one."""
    return pin.digest in pull_error and (pin.source is ImageSource.HOST or bool(_NOT_FOUND.search(pull_error)))


def found_image(image: str, image_id: str) -> FoundImage | None:
    """Return the image that a container got for the name `image`, given the `imageID` in the container's status."""
    if (match := _IMAGE_ID.fullmatch(image_id)) is None:
        return None
    if match["repository"] is None:
        return FoundImage(digest=match["digest"], source=ImageSource.HOST)
    is_own = qualified_name(match["repository"]) == qualified_name(repository_of(image))
    return FoundImage(digest=match["digest"], source=ImageSource.REGISTRY if is_own else ImageSource.OTHER_REPOSITORY)
