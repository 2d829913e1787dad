# A single node with password authentication, which the image cannot enable through an environment variable.
cluster_name: fnplane
partitioner: org.apache.cassandra.dht.Murmur3Partitioner
endpoint_snitch: SimpleSnitch
num_tokens: 1

# The node identifies itself by the loopback address, because its container's address can change at each start.
listen_address: 127.0.0.1
seed_provider:
  - class_name: org.apache.cassandra.locator.SimpleSeedProvider
    parameters:
      - seeds: 127.0.0.1:7000
rpc_address: cassandra
start_native_transport: true

authenticator: PasswordAuthenticator
authorizer: CassandraAuthorizer

# There is no second replica, so a write must be on disk before it is acknowledged.
commitlog_sync: batch
