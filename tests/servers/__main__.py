"""Installs the servers ahead of the tests, so that no download counts against a test's timeout."""

from tests.containers.packages import need
from tests.servers.models import chat_example
from tests.servers.programs import (
    cassandra_class_path,
    nats_program,
    oasdiff_program,
    prometheus_program,
    vault_program,
)

cassandra_class_path()
chat_example()
nats_program()
need({"chromium": "chromium", "faketime": "faketime"})
oasdiff_program()
prometheus_program()
vault_program()
