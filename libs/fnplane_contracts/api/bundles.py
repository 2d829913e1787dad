"""The requests and responses of the routes that upload and list bundles, and that choose where a bundle runs."""

from datetime import datetime
from typing import Annotated
from uuid import UUID

from pydantic import Field

from fnplane_contracts.base import ApiModel
from fnplane_contracts.bundles import BundleReference, PythonVersion, Sha256
from fnplane_contracts.definitions import Image
from fnplane_contracts.enums import BundleRuntime
from fnplane_contracts.workloads import Placement


class UploadStatus(ApiModel):
    """What a bundle still lacks."""

    is_complete: bool
    """Whether every chunk is stored, so that a version or a task can name the bundle."""
    missing_chunks: list[Sha256]
    """The hashes of the chunks to upload."""


class BundleView(ApiModel):
    """One of an account's bundles."""

    digest: Sha256
    """The SHA-256 hash of the bundle's manifest."""
    files: int
    """The number of files."""
    size: int
    """The total size of the files, in bytes. Content that bundles share is stored only once."""
    is_complete: bool
    """Whether the upload has finished."""
    created_at: datetime
    """When the upload began."""
    version_ids: list[UUID]
    """The function versions that name the bundle."""
    task_ids: list[UUID]
    """The tasks that name the bundle."""


class BundleList(ApiModel):
    """An account's bundles, and the storage that they use."""

    bundles: list[BundleView]
    """The bundles, oldest first."""
    used_bytes: int
    """The bytes that count against the quota. An unfinished upload counts in full."""
    unused_bytes: int
    """The stored bytes that no version or task needs, which pruning frees."""
    limit_bytes: int
    """The account's storage quota."""


class Pruned(ApiModel):
    """What pruning removed."""

    digests: list[Sha256]
    """The bundles that were removed."""
    freed_bytes: int
    """The bytes that were freed."""


class RuntimeRequest(ApiModel):
    """What a user has said about where a bundle should run."""

    placement: Placement
    """The instance type, and the clusters that may run it."""
    runtime: BundleRuntime | None = None
    """`process` or `container`. If absent, the control plane chooses."""
    python: PythonVersion | None = None
    """The Python version, such as `3.12`."""
    base_image: Image | None = None
    """The image to run the bundle in. It implies the runtime `container`."""


class RuntimeChoice(ApiModel):
    """Where a bundle will run."""

    runtime: BundleRuntime
    """`process` or `container`."""
    container_image: Image
    """The value for the definition's `containerImage`: the base image, or `process://`."""
    python: PythonVersion | None = None
    """The Python version to resolve requirements for. Absent if it is the unknown version in a custom base image."""


class BundleHold(ApiModel):
    """A request to keep a bundle while a task that names it is being stored."""

    bundle: BundleReference
    """The bundle, as the task's definition names it."""
    secret_names: list[str]
    """The names of the task's secrets."""


class TaskBundles(ApiModel):
    """The bundles that an account's tasks name."""

    bundles: Annotated[dict[UUID, Sha256], Field(default_factory=dict)]
    """The digest of each task's bundle, by the task's id."""
