"""Tests of the settings that `fnplane serve` refuses, and of the `migrate` and `generate-secrets` commands."""

import pytest

from fnplane_launcher import catalog
from tests.support.commands import error_line, fnplane

pytestmark = pytest.mark.slow

BACKENDS = {"store": "sqlite:///:memory:", "bus": "nats://127.0.0.1:1", "vault": "file:///dev/null"}
PEERS = {f"{service}_url": "http://127.0.0.1:1" for service in catalog.SERVICES}


@pytest.mark.parametrize(
    ("service", "settings", "fragment"),
    [
        ("everything", {}, "SERVICE"),
        ("api", {}, "FNPLANE_CLIENT_SECRET"),
        ("apikeys", {"bootstrap_secret": "x" * 20}, "FNPLANE_CLIENT_SECRETS"),
        ("api", {"store": ""}, "--store"),
        ("api", {"store": "postgres://user:hunter2@localhost"}, "--store"),
        ("api", {"store": "cassandra://user:hunter2@db.example"}, "--allow-plaintext"),
        ("autoscaler", {"bus": ""}, "--bus"),
        ("ess", {"vault": "http://127.0.0.1:1"}, "VAULT_TOKEN"),
        ("gateway", {"api_url": "localhost"}, "FNPLANE_API_URL"),
        ("gateway", {"tls_cert": "missing.pem", "tls_key": "missing.pem"}, "--tls-cert"),
    ],
)
def test_missing_or_invalid_setting_is_refused_with_its_name(service, settings, fragment):
    line = error_line(fnplane("serve", service, "--port", 0, log_level="error", **BACKENDS | PEERS | settings))
    assert fragment in line
    assert "hunter2" not in line


def test_migrating_is_safe_to_repeat(tmp_path):
    store = f"sqlite:///{tmp_path}/store.db"
    version = catalog.schema_of("api").version
    assert fnplane("migrate", "api", "--store", store).stdout == f"api: the store has schema {version}\n"
    assert [line.partition(":")[0] for line in fnplane("migrate", store=store).stdout.splitlines()] == list(
        catalog.STATEFUL_SERVICES
    )
    assert "SERVICE" in error_line(fnplane("migrate", "autoscaler", store=store))
    assert "--data-dir" in error_line(fnplane("migrate"))


def test_generated_secrets_are_private_and_are_kept(tmp_path):
    def generate():
        assert fnplane("generate-secrets", tmp_path).returncode == 0
        return {path: path.read_text() for path in tmp_path.glob("*/*")}

    files = generate()
    assert generate() == files
    assert len(set(files.values())) == len(files)
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
