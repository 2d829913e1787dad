"""Install the servers ahead of the tests, so that no download counts against a test's time limit."""

from tests.servers.programs import cassandra_class_path, nats_program, prometheus_program, vault_program

cassandra_class_path()
nats_program()
prometheus_program()
vault_program()
