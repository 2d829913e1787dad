"""Builds and publishes Helm charts for the test cluster, and finds the Kubernetes namespace of a chart instance."""

import base64
from uuid import uuid4

from tests.support.kubernetes.rig import REGISTRY_USERS, until
from tests.support.plane import ok
from tests.support.reval.charts import chart_of, push_chart


def add_chart_credential(rig):
    secret = {"name": "charts", "value": base64.b64encode(f"dev:{REGISTRY_USERS['dev']}".encode()).decode()}
    body = {"registryHostname": rig.charts.host, "secret": secret, "artifactTypes": ["HELM"]}
    if rig.charts.host not in rig.plane.http.get("/v2/nvcf/registry-credentials").text:
        ok(rig.plane.http.post("/v2/nvcf/registry-credentials", json=body))


def publish_chart(rig, *objects):
    add_chart_credential(rig)
    return push_chart(rig.charts, chart_of(*objects), f"charts/{uuid4().hex}:1.0.0")


def register_chart_function(rig, *objects, **fields):
    """Publish a chart of these objects, and register it as a function. Calls go to the pods labelled `app: front`."""
    chart = publish_chart(rig, service("front"), *objects)
    definition = {"name": "chart", "inferenceUrl": "/inspect", "inferencePort": 80, "helmChartServiceName": "front"}
    function = rig.plane.register(definition | {"helmChart": chart} | fields)
    function.chart = chart
    return function


def service(name):
    spec = {"selector": {"app": name}, "ports": [{"port": 80, "targetPort": 8000}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def pod_template(name, image, gpus=0, metadata=(), **container):
    resources = {"limits": {"nvidia.com/gpu": gpus}} if gpus else {}
    main = {"name": "main", "image": image, "ports": [{"containerPort": 8000}], "resources": resources} | container
    meta = {"labels": {"app": name}} | dict(metadata)
    shm = {"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]}
    spec = {"containers": [shm | main], "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]}
    return {"metadata": meta, "spec": spec | {"terminationGracePeriodSeconds": 1}}


def workload(kind, name, pods, replicas=1, **spec):
    spec |= {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": pods}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def job(name, pods):
    pods["spec"]["restartPolicy"] = "Never"
    spec = {"backoffLimit": 0, "ttlSecondsAfterFinished": 0, "template": pods}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def chart_namespaces(rig, function=None):
    selector = f"function-version-id={function.version_id}" if function else "fnplane/chart"
    return [each["metadata"]["name"] for each in rig.cluster.get("namespaces", "--selector", selector)]


def until_nothing_is_left(rig):
    until(lambda: not chart_namespaces(rig))
    until(lambda: not rig.cluster.get("pods,secrets,networkpolicies", "--selector", "fnplane/chart"))
