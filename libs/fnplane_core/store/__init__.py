"""The store: typed records, the tables that hold them, migrations, and the SQLite and Cassandra backends."""

from fnplane_core.store.keyspace import Keyspace, Migration, Schema
from fnplane_core.store.port import Store
from fnplane_core.store.record import BUCKETS, Record, bucket_of
from fnplane_core.store.table import Digest, Table

__all__ = ["BUCKETS", "Digest", "Keyspace", "Migration", "Record", "Schema", "Store", "Table", "bucket_of"]
