# One node that wants a password. The image's own file has no variable for that.
cluster_name: fnplane
partitioner: org.apache.cassandra.dht.Murmur3Partitioner
endpoint_snitch: SimpleSnitch
num_tokens: 1

# The node knows itself by loopback, since its container's address can change at each start.
listen_address: 127.0.0.1
seed_provider:
  - class_name: org.apache.cassandra.locator.SimpleSeedProvider
    parameters:
      - seeds: 127.0.0.1:7000
rpc_address: cassandra
start_native_transport: true

authenticator: PasswordAuthenticator
authorizer: CassandraAuthorizer

# With no second copy, a write must be on disk before it is acknowledged.
commitlog_sync: batch
