"""The FastAPI dependency that provides the cluster service."""

from typing import Annotated

from fnplane_core.service import provided
from fnplane_icms.clusters.service import ClusterService

ClusterServiceDep = Annotated[ClusterService, provided(ClusterService)]
