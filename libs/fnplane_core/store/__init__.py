"""The store: typed records, the tables that hold them, migrations, and the SQLite and Cassandra backends."""

from fnplane_core.store.interface import Store
from fnplane_core.store.keyspace import Keyspace, Migration, Schema
from fnplane_core.store.record import BUCKETS, Record, bucket_of
from fnplane_core.store.table import CachedProjection, Table

__all__ = ["BUCKETS", "CachedProjection", "Keyspace", "Migration", "Record", "Schema", "Store", "Table", "bucket_of"]
