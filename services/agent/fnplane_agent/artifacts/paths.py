"""The paths at which an instance finds its models and resources."""

from pathlib import PurePath, PurePosixPath

from fnplane_contracts.artifacts import ArtifactKind
from fnplane_contracts.launches import Launch

CONTAINER_MOUNT_ROOT = PurePosixPath("/config")


def directory_variables(launch: Launch, parent: PurePath = CONTAINER_MOUNT_ROOT) -> dict[str, str]:
    """Return an `NVCF_<KIND>_DIR` environment variable for each kind of artifact that the launch has."""
    kinds = {artifact.kind for artifact in launch.artifacts}
    return {f"NVCF_{kind.upper()}_DIR": str(parent / kind) for kind in ArtifactKind if kind in kinds}
