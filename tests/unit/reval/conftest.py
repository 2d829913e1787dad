"""Fixtures for testing `reval`, the service that validates and renders Helm charts.

They start control planes that have `helm` on their PATH, and servers that host charts.
"""

import pytest

from tests.support.commands import Up
from tests.support.containers.registry import Registry
from tests.support.reval.charts import helm_settings
from tests.support.reval.harness import HttpsSite, RevalClient
from tests.support.servers import make_certificates


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def site(certificates):
    with HttpsSite(certificates) as site:
        yield site


@pytest.fixture(scope="session")
def mirror(certificates):
    with HttpsSite(certificates) as site:
        yield site


@pytest.fixture(scope="session")
def denied_site(certificates):
    """An HTTPS server on loopback that is not among the control plane's allowed hosts."""
    with HttpsSite(certificates) as site:
        yield site


@pytest.fixture(scope="session")
def registry():
    with Registry(logins={"dev": "open sesame"}) as registry:
        yield registry


def _run_reval(directory, certificates, site, mirror, registry, **settings):
    hosts = {"allowed_hosts": f"{site.host},{mirror.host},{registry.host}", "SSL_CERT_FILE": certificates.ca_file}
    with Up(directory, **hosts, **helm_settings(registry), **settings) as up:
        yield RevalClient(up, site)
        assert "Traceback" not in up.output, up.output


@pytest.fixture(scope="session")
def reval(tmp_path_factory, certificates, site, mirror, registry):
    yield from _run_reval(tmp_path_factory.mktemp("reval"), certificates, site, mirror, registry)


@pytest.fixture(scope="session")
def strict_reval(tmp_path_factory, certificates, site, mirror, registry):
    """A client of a control plane that enforces every optional chart rule and sanitizes charts' metadata."""
    settings = {"extra_chart_rules": "all", "sanitize_chart_metadata": True, "preserved_chart_labels": "team"}
    yield from _run_reval(tmp_path_factory.mktemp("strict"), certificates, site, mirror, registry, **settings)


@pytest.fixture
def short_timeout_reval(tmp_path, certificates, site, mirror, registry):
    yield from _run_reval(tmp_path, certificates, site, mirror, registry, max_chart_render_seconds=5)
