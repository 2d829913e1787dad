"""Tests of what the observability chart renders, and which values it rejects.

tests/system/kubernetes/test_metrics.py runs the chart's queries.
"""

from pathlib import Path

import pytest
import yaml

from tests.support.helm.cli import CHARTS, of_kind, rendered_objects, run
from tests.support.helm.profiles import EXISTING, OBSERVABILITY, render_observability, render_with_both_helms
from tests.support.servers.programs import promtool_program

pytestmark = pytest.mark.real

CONTROL, COMPUTE = {"fnplane-control"}, {"fnplane-operator", "fnplane-agent", "fnplane-workers", "dcgm"}


def promtool(*arguments):
    result = run(promtool_program(), *arguments)
    assert result.returncode == 0, result.stdout + result.stderr


def config_map_yaml(manifests, name, file):
    return yaml.safe_load(of_kind(manifests, "ConfigMap")[name]["data"][file])


def test_the_disabled_profile_renders_nothing():
    assert not render_with_both_helms(
        render_observability, OBSERVABILITY["disabled"] | {"prometheusOperator": {"enabled": True}}
    )


@pytest.mark.parametrize(
    ("profile", "planes", "jobs"),
    [
        ("control", {"control"}, CONTROL),
        ("compute", {"compute"}, COMPUTE),
        ("all", {"control", "compute"}, CONTROL | COMPUTE),
    ],
)
def test_a_profile_has_the_shared_parts_and_what_its_planes_need(profile, planes, jobs, tmp_path):
    manifests = rendered_objects(
        render_observability(OBSERVABILITY[profile], "--api-versions", "monitoring.coreos.com/v1/PodMonitor")
    )
    assert set(of_kind(manifests, "Deployment") | of_kind(manifests, "StatefulSet")) == {
        "nvcf-observability",
        "vmalert",
        "vmsingle",
    }
    scraping = config_map_yaml(manifests, "nvcf-observability", "collector.yaml")["receivers"]["prometheus"]["config"]
    assert {job["job_name"] for job in scraping["scrape_configs"]} == set(of_kind(manifests, "PodMonitor")) == jobs
    rules = config_map_yaml(manifests, "vmalert", "rules.yaml")
    assert rules == of_kind(manifests, "PrometheusRule")["fnplane"]["spec"]
    assert {group["name"].removeprefix("fnplane-") for group in rules["groups"]} == planes
    assert {name.split("-")[1] for name in of_kind(manifests, "ConfigMap") if name.startswith("fnplane-")} == planes

    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    promtool("check", "rules", tmp_path / "rules.yaml")


def test_only_monitoring_the_autoscaler_and_the_named_readers_reach_the_series():
    def admitted(name):
        (rule,) = policies[name]["spec"]["ingress"]
        return [
            [label for it in peer.values() for label in it.get("matchLabels", {}).values()] for peer in rule["from"]
        ]

    policies = of_kind(rendered_objects(render_observability({"readers": ["grafana"]})), "NetworkPolicy")
    assert admitted("vmsingle") == [[], ["nvcf", "fnplane", "autoscaler"], ["grafana"]]
    assert admitted("vmalert") == [[], ["grafana"]]


def test_each_alert_fires_for_its_fault_and_not_otherwise():
    cases = Path(__file__).with_name("alerts.yaml")
    promtool("test", "rules", cases)
    files = (CHARTS / "observability" / "rules").iterdir()
    defined = {rule["alert"] for file in files for rule in yaml.safe_load(file.read_text())["groups"][0]["rules"]}
    checks = [check for case in yaml.safe_load(cases.read_text())["tests"] for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == defined


@pytest.mark.parametrize(("auth_mode", "workloads"), [("token", 1), ("mtls", 2)])
def test_existing_backend_gets_its_credential_files_mounted(auth_mode, workloads):
    manifests = rendered_objects(render_observability(OBSERVABILITY[auth_mode]))
    assert not of_kind(manifests, "StatefulSet")
    assert len(of_kind(manifests, "Deployment")) == workloads
    config = config_map_yaml(manifests, "nvcf-observability", "collector.yaml")
    assert config["exporters"]["prometheus_remote_write"]["http"]["endpoint"] == EXISTING["remoteWriteEndpoint"]
    for name, deployment in of_kind(manifests, "Deployment").items():
        pod = deployment["spec"]["template"]["spec"]
        _, *secrets = pod["volumes"][0]["projected"]["sources"]
        mounted = [f"/etc/fnplane/{item['path']}" for source in secrets for item in source["secret"]["items"]]
        settings = str(pod["containers"][0]["args"] if name == "vmalert" else config)
        assert mounted
        assert all(file in settings for file in mounted)


def test_no_workloads_are_rendered_without_a_backend():
    manifests = rendered_objects(render_observability(OBSERVABILITY["operator"]))
    assert {each["kind"] for each in manifests} == {"PodMonitor", "PrometheusRule", "ConfigMap"}
    labels = of_kind(manifests, "PodMonitor")["fnplane-agent"]["metadata"]["labels"]
    assert labels == {"release": "ours", "nvcf.nvidia.com/observability-target": "true"}


@pytest.mark.parametrize(
    ("profile", "setting", "message"),
    [
        ("all", "observability.profile=both", "/observability/profile"),
        ("all", "victoriaMetrics.retension=1y", "retension"),
        ("all", "victoriaMetrics.storageSize=16GB", "/victoriaMetrics/storageSize"),
        ("all", "collector.resources.requests.memory=2Gi", "collector.resources: requests.memory is more"),
        ("all", "labels.pod=a", "labels.pod"),
        ("all", "metricsBackend.mode=existing", "metricsBackend.remoteWriteEndpoint"),
        ("all", "metricsBackend.promqlEndpoint=https://a", "metricsBackend.promqlEndpoint: it is only for"),
        ("token", "metricsBackend.authentication.secretName=", "authentication.secretName"),
        ("token", "metricsBackend.remoteWriteEndpoint=http://a", "the token would cross the network in clear"),
        ("token", "metricsBackend.remoteWriteEndpoint=https://user:password@a", "/metricsBackend/remoteWriteEndpoint"),
        ("token", "alerts.alertmanagerURL=http://a", "alerts.alertmanagerURL"),
        ("mtls", "metricsBackend.promqlEndpoint=http://a", "promqlEndpoint: `mtls` needs an https address"),
        ("operator", "prometheusOperator.enabled=false", "nothing else would collect"),
    ],
)
def test_a_bad_value_fails_the_render_by_name(profile, setting, message):
    refused = render_observability(OBSERVABILITY[profile], "--set", setting)
    assert refused.returncode
    assert message in refused.stderr
