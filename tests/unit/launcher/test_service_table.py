"""Tests that the Helm chart and the Compose file agree with the launcher's list of control plane services."""

from pathlib import Path

import pytest
import yaml

from fnplane_contracts.services import ALL_SERVICES, CORE_SERVICES, service_for_path
from fnplane_launcher.control_plane.serve import ServeSettings

ROOT = Path(__file__).parents[3]


def test_the_helm_chart_lists_the_same_services():
    chart = yaml.safe_load((ROOT / "helm/control-plane/services.yaml").read_bytes())
    assert {
        name: (entry["namespace"], entry["names"][0], entry.get("port", 8080), tuple(entry["uses"]))
        for name, entry in chart.items()
    } == {name: (it.namespace, it.dns_name, it.port, it.backends) for name, it in ALL_SERVICES.items()}


def test_compose_runs_every_service_and_gives_it_the_urls_of_its_peers():
    containers = yaml.safe_load((ROOT / "docker-compose.yaml").read_bytes())["services"]
    for name, service in ALL_SERVICES.items():
        assert containers[name]["command"][:2] == ["serve", name]
        for peer in (*service.peers, *service.optional_peers):
            assert containers[name]["environment"][f"FNPLANE_{peer.upper()}_URL"] == f"http://{peer}:8080"


def test_every_peer_is_a_core_service_with_a_url_setting():
    for peer in {peer for it in ALL_SERVICES.values() for peer in (*it.peers, *it.optional_peers)}:
        assert ServeSettings.model_fields[f"{peer}_url"].default == CORE_SERVICES[peer].cluster_url


@pytest.mark.parametrize(
    ("path", "service"),
    [
        ("/v2/nvcf/pexec/status/1", "invocation"),
        ("/v2/nvcf/exec/functions/1", "invocation"),
        ("/v2/nvcf/functions", "api"),
        ("/v2/nvcf/pexec", "api"),
        ("/ui", "ui"),
        ("/uint", None),
        ("/v1/chat/completions", None),
    ],
)
def test_a_path_belongs_to_one_service(path, service):
    assert service_for_path(path) == service
