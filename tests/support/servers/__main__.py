"""Installs the servers ahead of the tests, so that no download counts against a test's timeout."""

from tests.support.servers.chat_model import chat_example
from tests.support.servers.programs import (
    cassandra_class_path,
    install_debian_packages,
    nats_program,
    oasdiff_program,
    prometheus_program,
    vault_program,
)

cassandra_class_path()
chat_example()
nats_program()
install_debian_packages({"chromium": "chromium", "faketime": "faketime"})
oasdiff_program()
prometheus_program()
vault_program()
