"""What the operator of a Kubernetes cluster decides about downloads of models, and their cache."""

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
    enabled: bool = False
    storage_classes: Annotated[list[Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*$")]], Field(min_length=1)] = [  # noqa: RUF012
        "nvcf-sc"
    ]
    """In order of preference."""
    catalog: dict[str, list[AccessMode]] = Field(default_factory=dict)
    """What the volumes of each provisioner can do. It adds to the built-in catalog, and outranks it."""
    size: Annotated[str, Field(pattern=r"^[1-9]\d*[MGTP]i?$")] = "1Ti"
    idle_timeout: IdleTimeout = IDLE_TIMEOUT
    max_model_bytes: PositiveInt = MAX_BYTES
    """It holds without a cache too."""

    def can_share(self, provisioner: str) -> bool:
        if provisioner in self.catalog:
            return "ReadWriteMany" in self.catalog[provisioner]
        return provisioner in _SHARED_FILE_SYSTEMS
