"""Tests that render the control plane, compute plane and observability stacks together with the real helmfile."""

import json
import os
import re
import shutil

import pytest
import yaml

from fnplane_operator.backend import effective_spec
from tests.support.helm.cli import CHARTS, HELM_VERSIONS, install_helm, of_kind, rendered_objects, run, template
from tests.support.helm.profiles import HANDOFF
from tests.support.servers.programs import conda_program

pytestmark = pytest.mark.real

HELMFILE_VERSION = "1.5.2"
FNPLANE_IMAGE = "registry.example.com/fnplane"


def _write_stand_in_chart(folder):
    (folder / "templates").mkdir(parents=True)
    (folder / "Chart.yaml").write_text(f"{{apiVersion: v2, name: {folder.name}, version: 1.0.0}}")
    manifest_template = (
        "{apiVersion: v1, kind: Addon, metadata: {name: {{ .Release.Name }} }, values: {{ toJson .Values }} }"
    )
    (folder / "templates/values.yaml").write_text(manifest_template)
    return str(folder)


@pytest.fixture
def helmfile(tmp_path):
    """A callable that runs helmfile in a temporary copy of helm/.

    The values files that registering a cluster would produce are created beside the copy. Local substitutes replace the
    add-on charts that helmfile would download.
    """
    folder = shutil.copytree(CHARTS, tmp_path / "helm")
    base = yaml.safe_load((folder / "environments/base.yaml").read_text())
    for name, addon in base["addons"].items():
        addon["chart"] = _write_stand_in_chart(folder / name.lower())
    (folder / "environments/base.yaml").write_text(json.dumps(base))
    for name in ("single", "gpu-a"):
        (tmp_path / f"{name}-register-values.yaml").write_text(yaml.safe_dump(HANDOFF))
    program = conda_program("helmfile", HELMFILE_VERSION)
    variables = {"PATH": f"{install_helm(HELM_VERSIONS[0]).parent}:{os.environ['PATH']}", "HOME": tmp_path}

    def helmfile(environment, *arguments, **changes):
        file = folder / "environments" / f"{environment}.yaml"
        file.write_text(json.dumps(yaml.safe_load(file.read_text()) | changes))
        options = ["--file", folder / "helmfile.yaml.gotmpl", "--environment", environment]
        return run(program, *options, *arguments, HELMFILE_UPGRADE_NOTICE_DISABLED=1, **variables)

    return helmfile


def images(result):
    assert result.returncode == 0, result.stderr
    return set(re.findall(r"\bimage\"?: *\"?([^\s\",}]+)", result.stdout))


def test_single_cluster_gets_all_three_stacks_and_pulls_only_the_listed_images(helmfile):
    result = helmfile("single", "template", mirror="mirror.lan", image={"repository": FNPLANE_IMAGE, "tag": "7"})
    listed = (CHARTS / "images.txt").read_text().split()
    assert images(result) == {f"{FNPLANE_IMAGE}:7", *(f"mirror.lan/{image}" for image in listed)}

    manifests = rendered_objects(result)
    collector = yaml.safe_load(of_kind(manifests, "ConfigMap")["nvcf-observability"]["data"]["collector.yaml"])
    jobs = {job["job_name"]: job for job in collector["receivers"]["prometheus"]["config"]["scrape_configs"]}
    scraped = set()
    for deployment in of_kind(manifests, "Deployment").values():
        pod = deployment["spec"]["template"]
        labels = {f"{key}={value}" for key, value in pod["metadata"]["labels"].items()}
        ports = [port["name"] for port in pod["spec"]["containers"][0].get("ports", ())]
        for job in jobs.values():
            (discovery,) = job["kubernetes_sd_configs"]
            if set(discovery["selectors"][0]["label"].split(",")) <= labels:
                assert deployment["metadata"]["namespace"] in discovery["namespaces"]["names"]
                assert job["relabel_configs"][0]["regex"] in ports
                scraped.add(pod["metadata"]["labels"]["app.kubernetes.io/name"])
    assert scraped == {"api", "apikeys", "autoscaler", "ess", "icms", "invocation", "reval", "tasks", "nvca-operator"}


def test_a_control_plane_is_installed_before_its_cluster_has_a_handoff_file(helmfile, tmp_path):
    (tmp_path / "single-register-values.yaml").unlink()
    assert "api" in of_kind(
        rendered_objects(helmfile("single", "--selector", "stack=control-plane", "template")), "Service"
    )
    assert "single-register-values.yaml" in helmfile("single", "--selector", "stack=compute-plane", "template").stderr


def test_a_control_cluster_has_no_compute_plane_and_keeps_the_images_that_it_names(helmfile, tmp_path):
    (tmp_path / "held.yaml").write_text("cassandra: {image: 'mirror.lan/cassandra:5.0.1'}")
    plane = {"enabled": True, "files": ["control-plane/examples/production.yaml", "../held.yaml"]}
    result = helmfile("control", "template", mirror="mirror.lan", controlPlane=plane)
    assert {image for image in images(result) if "cassandra" in image} == {"mirror.lan/cassandra:5.0.1"}
    manifests = rendered_objects(result)
    assert not of_kind(manifests, "NVCFBackend")
    assert "fnplane-compute-clusters" not in of_kind(manifests, "ConfigMap")
    assert of_kind(manifests, "StatefulSet")["cassandra"]["spec"]["replicas"] == 3


def test_kai_and_grove_come_first_and_are_switched_on_in_the_agent(helmfile):
    manifests = rendered_objects(helmfile("gpu-a", "--selector", "stack=compute-plane", "template"))
    order = [each["metadata"]["name"] for each in manifests if each["kind"] in ("Addon", "NVCFBackend")]
    assert order == ["kai-scheduler", "grove", "gpu-a"]
    assert of_kind(manifests, "Addon")["grove"]["values"]["config"]["topologyAwareScheduling"]["enabled"]
    spec = effective_spec(of_kind(manifests, "NVCFBackend")["gpu-a"]["spec"])
    assert (spec.pod_options.kai_scheduler, spec.cluster_config.attributes) == (True, ["AccountIsolation"])
    assert of_kind(manifests, "Topology")
    assert of_kind(manifests, "ClusterTopologyBinding")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kubeContext": ""}, "kubeContext: name the cluster"),
        ({"addons": {"groveOperator": {"enabled": True}}}, "addons.groveOperator: it needs addons.kaiScheduler"),
        ({"addons": {"kaiScheduler": {"enable": True}}}, "addons.kaiScheduler.enable: environments/base.yaml has no"),
    ],
)
def test_a_bad_environment_is_refused_by_name(helmfile, changes, message):
    assert message in helmfile("gpu-a", "template", **changes).stderr


def test_the_control_plane_takes_the_values_for_k3d():
    manifests = rendered_objects(
        template("control-plane", "nvcf", {}, "--values", CHARTS / "k3d" / "control-plane.yaml")
    )
    services = of_kind(manifests, "Service")
    open_ports = {
        name: it["spec"]["ports"][0]["port"]
        for name, it in services.items()
        if it["spec"].get("type") == "LoadBalancer"
    }
    assert open_ports == {"gateway": 8080, "grpc": 10081, "nats": 4222}
