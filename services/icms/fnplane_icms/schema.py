from fnplane_core.store import Migration, Schema
from fnplane_icms.clusters.store import Cluster, ClusterName, Ledger
from fnplane_icms.fleet.store import Instance, InstanceEvent, Workload

SCHEMA = Schema("icms", (Migration(1, adds=(Cluster, ClusterName, Ledger, Workload, Instance, InstanceEvent)),))
