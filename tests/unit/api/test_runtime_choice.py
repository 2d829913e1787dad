"""Tests of the choice between running a bundle as a process and in a container."""

import pytest

from fnplane_api.bundles.runtime_choice import BaseImageSettings, RuntimeChooser
from fnplane_contracts.api.bundles import RuntimeRequest
from fnplane_contracts.clusters import ClusterView
from fnplane_contracts.errors import Forbidden, Invalid
from fnplane_contracts.workloads import Gpu

ADMIN, TEAM = True, False


def cluster(name, *runtimes, python="3.11", gpu="L40S", region="eu"):
    offered = Gpu.model_validate({"name": gpu, "capacity": 1, "instanceTypes": [{"name": f"{gpu}_1x", "gpuCount": 1}]})
    fields = {"cluster_name": name, "cluster_group_name": name, "attributes": [], "custom_attributes": []}
    return ClusterView.model_construct(**fields, runtimes=runtimes, bundle_python=python, gpus=[offered], region=region)


HOST, DOCKER, BOTH = cluster("host", "process"), cluster("docker", "docker"), cluster("both", "process", "docker")
KUBERNETES = cluster("kubernetes", "kubernetes", region="us")
OLD = cluster("old", "process", "docker", python=None)
PROCESS, CONTAINER = ("process", "process://", "3.11"), ("container", "python:3.12", "3.12")


def choose(clusters, may_run_process, asked, **settings):
    placement = {"gpu": "L40S", "instanceType": "L40S_1x"} | asked.get("placement", {})
    request = RuntimeRequest.model_validate(asked | {"placement": placement})
    choice = RuntimeChooser(BaseImageSettings(**settings)).choose(request, clusters, may_run_process=may_run_process)
    return choice.runtime, choice.container_image, choice.python


@pytest.mark.parametrize(
    ("clusters", "caller", "asked", "expected"),
    [
        ([HOST], ADMIN, {}, PROCESS),
        ([HOST, DOCKER], ADMIN, {}, PROCESS),
        ([HOST, DOCKER], TEAM, {}, CONTAINER),
        ([BOTH], TEAM, {}, CONTAINER),
        ([KUBERNETES], ADMIN, {}, CONTAINER),
        ([OLD, DOCKER], ADMIN, {}, CONTAINER),
        ([cluster("other", "process", gpu="H100"), DOCKER], ADMIN, {}, CONTAINER),
        ([HOST, DOCKER], ADMIN, {"placement": {"clusters": ["docker"]}}, CONTAINER),
        ([HOST, KUBERNETES], ADMIN, {"placement": {"regions": ["US"]}}, CONTAINER),
        ([HOST, cluster("older", "process", python="3.9")], ADMIN, {}, ("process", "process://", "3.9")),
        ([BOTH], ADMIN, {"python": "3.13"}, ("process", "process://", "3.13")),
        ([BOTH], ADMIN, {"runtime": "process"}, PROCESS),
        ([BOTH], ADMIN, {"runtime": "container"}, CONTAINER),
        ([BOTH], TEAM, {"python": "3.10"}, ("container", "python:3.10", "3.10")),
        ([BOTH], ADMIN, {"baseImage": "acme/cuda:12"}, ("container", "acme/cuda:12", None)),
    ],
)
def test_the_choice(clusters, caller, asked, expected):
    assert choose(clusters, caller, asked) == expected


@pytest.mark.parametrize(
    ("clusters", "caller", "asked", "error", "reason"),
    [
        ([], ADMIN, {}, Invalid, "No cluster is registered"),
        ([OLD], ADMIN, {}, Invalid, "agent of old is too old"),
        ([HOST], TEAM, {}, Forbidden, "a process needs the scope run_process"),
        ([BOTH], TEAM, {"runtime": "process"}, Forbidden, "has no sandbox"),
        ([DOCKER], ADMIN, {"runtime": "process"}, Invalid, "No cluster that fits runs processes"),
        ([HOST], ADMIN, {"runtime": "container"}, Invalid, "No cluster that fits runs containers"),
        ([HOST], ADMIN, {"baseImage": "acme/cuda"}, Invalid, "No cluster that fits runs containers"),
        ([BOTH], ADMIN, {"runtime": "process", "baseImage": "acme/cuda"}, Invalid, "only for the runtime container"),
        ([BOTH], TEAM, {"baseImage": "process://"}, Invalid, "must be a container image"),
    ],
)
def test_a_bundle_that_could_not_run_is_refused(clusters, caller, asked, error, reason):
    with pytest.raises(error, match=reason):
        choose(clusters, caller, asked)


def test_the_operator_sets_the_default_image():
    mirror = {"base_image": "mirror.example/python:{python}-slim", "base_python": "3.13"}
    assert choose([DOCKER], TEAM, {}, **mirror) == ("container", "mirror.example/python:3.13-slim", "3.13")
    assert choose([DOCKER], TEAM, {}, base_image="acme/cuda") == ("container", "acme/cuda", None)
