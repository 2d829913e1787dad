"""Tests that render the control plane, compute plane and observability stacks together with the real helmfile."""

import json
import os
import re
import shutil

import pytest
import yaml

from fnplane_operator.backend import effective
from tests.helm.profiles import HANDOFF
from tests.helm.stacks import CHARTS, objects, of_kind, run, template
from tests.kubernetes.helm import HELMS, helm_of
from tests.servers.programs import conda_program

pytestmark = pytest.mark.real

VERSION = "1.5.2"
OURS = "registry.example.com/fnplane"


def _stand_in(folder):
    (folder / "templates").mkdir(parents=True)
    (folder / "Chart.yaml").write_text(f"{{apiVersion: v2, name: {folder.name}, version: 1.0.0}}")
    shown = "{apiVersion: v1, kind: Addon, metadata: {name: {{ .Release.Name }} }, values: {{ toJson .Values }} }"
    (folder / "templates/values.yaml").write_text(shown)
    return str(folder)


@pytest.fixture
def helmfile(tmp_path):
    """A function that runs helmfile in a copy of helm/, beside its environments' handoff files.

    Local stand-ins replace the add-on charts that helmfile would pull.
    """
    folder = shutil.copytree(CHARTS, tmp_path / "helm")
    base = yaml.safe_load((folder / "environments/base.yaml").read_text())
    for name, addon in base["addons"].items():
        addon["chart"] = _stand_in(folder / name.lower())
    (folder / "environments/base.yaml").write_text(json.dumps(base))
    for name in ("single", "gpu-a"):
        (tmp_path / f"{name}-register-values.yaml").write_text(yaml.safe_dump(HANDOFF))
    program = conda_program("helmfile", VERSION)
    variables = {"PATH": f"{helm_of(HELMS[0]).parent}:{os.environ['PATH']}", "HOME": tmp_path}

    def helmfile(environment, *arguments, **changes):
        file = folder / "environments" / f"{environment}.yaml"
        file.write_text(json.dumps(yaml.safe_load(file.read_text()) | changes))
        options = ["--file", folder / "helmfile.yaml.gotmpl", "--environment", environment]
        return run(program, *options, *arguments, HELMFILE_UPGRADE_NOTICE_DISABLED=1, **variables)

    return helmfile


def images(done):
    assert done.returncode == 0, done.stderr
    return set(re.findall(r"\bimage\"?: *\"?([^\s\",}]+)", done.stdout))


def test_one_cluster_gets_all_three_and_pulls_only_the_listed_images(helmfile):
    done = helmfile("single", "template", mirror="mirror.lan", image={"repository": OURS, "tag": "7"})
    listed = (CHARTS / "images.txt").read_text().split()
    assert images(done) == {f"{OURS}:7", *(f"mirror.lan/{image}" for image in listed)}

    found = objects(done)
    collector = yaml.safe_load(of_kind(found, "ConfigMap")["nvcf-observability"]["data"]["collector.yaml"])
    jobs = {job["job_name"]: job for job in collector["receivers"]["prometheus"]["config"]["scrape_configs"]}
    scraped = set()
    for deployment in of_kind(found, "Deployment").values():
        pod = deployment["spec"]["template"]
        labels = {f"{key}={value}" for key, value in pod["metadata"]["labels"].items()}
        ports = [port["name"] for port in pod["spec"]["containers"][0].get("ports", ())]
        for job in jobs.values():
            (finding,) = job["kubernetes_sd_configs"]
            if set(finding["selectors"][0]["label"].split(",")) <= labels:
                assert deployment["metadata"]["namespace"] in finding["namespaces"]["names"]
                assert job["relabel_configs"][0]["regex"] in ports
                scraped.add(pod["metadata"]["labels"]["app.kubernetes.io/name"])
    assert scraped == {"api", "apikeys", "autoscaler", "ess", "icms", "invocation", "reval", "tasks", "nvca-operator"}


def test_a_control_plane_is_installed_before_its_cluster_has_a_handoff_file(helmfile, tmp_path):
    (tmp_path / "single-register-values.yaml").unlink()
    assert "api" in of_kind(objects(helmfile("single", "--selector", "stack=control-plane", "template")), "Service")
    assert "single-register-values.yaml" in helmfile("single", "--selector", "stack=compute-plane", "template").stderr


def test_a_control_cluster_has_no_compute_plane_and_keeps_the_images_that_it_names(helmfile, tmp_path):
    (tmp_path / "held.yaml").write_text("cassandra: {image: 'mirror.lan/cassandra:5.0.1'}")
    plane = {"enabled": True, "files": ["control-plane/examples/production.yaml", "../held.yaml"]}
    done = helmfile("control", "template", mirror="mirror.lan", controlPlane=plane)
    assert {image for image in images(done) if "cassandra" in image} == {"mirror.lan/cassandra:5.0.1"}
    found = objects(done)
    assert not of_kind(found, "NVCFBackend")
    assert "fnplane-compute-clusters" not in of_kind(found, "ConfigMap")
    assert of_kind(found, "StatefulSet")["cassandra"]["spec"]["replicas"] == 3


def test_kai_and_grove_come_first_and_are_switched_on_in_the_agent(helmfile):
    found = objects(helmfile("gpu-a", "--selector", "stack=compute-plane", "template"))
    order = [each["metadata"]["name"] for each in found if each["kind"] in ("Addon", "NVCFBackend")]
    assert order == ["kai-scheduler", "grove", "gpu-a"]
    assert of_kind(found, "Addon")["grove"]["values"]["config"]["topologyAwareScheduling"]["enabled"]
    spec = effective(of_kind(found, "NVCFBackend")["gpu-a"]["spec"])
    assert (spec.pods.kai_scheduler, spec.cluster_config.attributes) == (True, ["AccountIsolation"])
    assert of_kind(found, "Topology")
    assert of_kind(found, "ClusterTopologyBinding")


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
    found = objects(template("control-plane", "nvcf", {}, "--values", CHARTS / "k3d" / "control-plane.yaml"))
    services = of_kind(found, "Service")
    open_ports = {
        name: it["spec"]["ports"][0]["port"]
        for name, it in services.items()
        if it["spec"].get("type") == "LoadBalancer"
    }
    assert open_ports == {"gateway": 8080, "grpc": 10081, "nats": 4222}
