"""The options that a Kubernetes cluster's administrator sets for instances' pods and for the model cache."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from fnplane_core.artifacts import IDLE_TIMEOUT, MAX_BYTES, IdleTimeout
from fnplane_core.cluster_options import Option

AccessMode = Literal["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany"]

_SHARED_FILE_SYSTEMS = (
    "cephfs.csi.ceph.com",
    "csi.weka.io",
    "efs.csi.aws.com",
    "file.csi.azure.com",
    "filestore.csi.storage.gke.io",
    "fss.csi.oraclecloud.com",
    "nfs.csi.k8s.io",
    "rook-ceph.cephfs.csi.ceph.com",
)


class ModelCacheOptions(Option):
    """The options of model downloads, and of the volume that caches them."""

    enabled: bool = False
    """Whether to cache downloaded models on a shared volume."""
    storage_classes: Annotated[list[Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*$")]], Field(min_length=1)] = [  # noqa: RUF012
        "nvcf-sc"
    ]
    """The storage classes to use for the cache, in order of preference."""
    catalog: dict[str, list[AccessMode]] = Field(default_factory=dict)
    """The access modes that each provisioner's volumes support. It extends and overrides the built-in catalog."""
    size: Annotated[str, Field(pattern=r"^[1-9]\d*[MGTP]i?$")] = "1Ti"
    """The size of the cache's volume, as a Kubernetes quantity."""
    idle_timeout: IdleTimeout = IDLE_TIMEOUT
    """How long an unused model stays in the cache, as an ISO 8601 duration."""
    max_model_bytes: PositiveInt = MAX_BYTES
    """The maximum size of one model, in bytes. It also applies when the cache is off."""

    def can_share(self, provisioner: str) -> bool:
        """Return whether a provisioner's volumes support `ReadWriteMany`."""
        if provisioner in self.catalog:
            return "ReadWriteMany" in self.catalog[provisioner]
        return provisioner in _SHARED_FILE_SYSTEMS
