"""Tests of the container runtime that need no container engine: image names, resource limits, GPUs and mounts."""

from dataclasses import replace
from ipaddress import ip_network
from pathlib import Path
from types import SimpleNamespace

import pytest

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.runtimes.docker.container import container_address
from fnplane_agent.runtimes.docker.images import qualified_image_name
from fnplane_agent.runtimes.docker.nft_rules import ruleset_script
from fnplane_agent.runtimes.docker.spec import BindMount, ContainerSpec, ResourceLimits, volume_mounts
from fnplane_agent.runtimes.host.driver import host_driver
from fnplane_agent.settings import HostAgentSettings
from fnplane_contracts.cluster_options import Volume
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.workloads import Mount

GIB = 1 << 30
CONTAINER_SPEC = ContainerSpec(
    "name", {}, "id", [], {}, "network", [8000], [], ResourceLimits(1, GIB, 100, 0), ["GPU-a"], False, Path("log")
)


@pytest.mark.parametrize(
    ("image", "name"),
    [
        ("python", "docker.io/library/python"),
        ("0d49391aeb60", "docker.io/library/0d49391aeb60"),
        ("sha256:0d49391aeb60", "docker.io/library/sha256:0d49391aeb60"),
        ("vllm/vllm-openai:v0.11.0", "docker.io/vllm/vllm-openai:v0.11.0"),
        ("index.docker.io/python:3", "docker.io/library/python:3"),
        ("Registry.example:5000/a/b:RC1@sha256:0d49", "registry.example:5000/a/b:RC1@sha256:0d49"),
        ("[::1]:5000/a", "[::1]:5000/a"),
        ("localhost/echo", "localhost/echo"),
        ("registry.hub.docker.com/library/python:3", "docker.io/library/python:3"),
    ],
)
def test_an_image_is_named_in_full(image, name):
    assert qualified_image_name(image) == name


@pytest.mark.parametrize("image", ["localhost/../../containers/x", "../containers/x", "localhost/a?b", "a b", "a/"])
def test_image_name_that_could_alter_the_engine_api_path_is_refused(image):
    with pytest.raises(StartFailed, match="not the name of an image"):
        qualified_image_name(image)


@pytest.mark.parametrize(
    ("gpus", "limits"),
    [
        (1, ResourceLimits(12, 90 * GIB, 8192, 0)),
        (8, ResourceLimits(96, 720 * GIB, 65_536, 0)),
        (0, ResourceLimits(24, 180 * GIB, 16_384, 500)),
    ],
)
def test_resource_limits_are_proportional_to_gpus(gpus, limits):
    assert ResourceLimits.for_instance(96, 800 * GIB, gpus=gpus, total_gpus=8) == limits


@pytest.mark.parametrize(
    ("changes", "cdi", "requests", "visible"),
    [
        ({}, [], [{"DeviceIDs": ["GPU-a"], "Capabilities": [["gpu"]]}], "GPU-a"),
        ({}, ["nvidia.com/gpu=GPU-a"], [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=GPU-a"]}], "void"),
        ({"gpus": ["0", "1"], "gpus_are_fake": True}, ["nvidia.com/gpu=0", "nvidia.com/gpu=1"], [], "0,1"),
        ({"gpus": [], "environment": {"NVIDIA_VISIBLE_DEVICES": "all"}}, [], [], "void"),
    ],
)
def test_docker_is_asked_for_the_instances_gpus_and_no_others(changes, cdi, requests, visible):
    request = replace(CONTAINER_SPEC, **changes).for_docker(cdi)
    assert (request["HostConfig"]["DeviceRequests"], request["Env"]) == (
        requests,
        [f"NVIDIA_VISIBLE_DEVICES={visible}"],
    )


@pytest.mark.parametrize(
    ("gateway", "expected"), [("127.0.0.1", ("192.0.2.2", 8000)), ("192.0.2.1", ("127.0.0.1", 49_153))]
)
def test_the_published_port_is_used_only_if_this_machine_is_not_on_the_containers_network(gateway, expected):
    networks = {"ours": {"Gateway": gateway, "IPAddress": "192.0.2.2"}}
    settings = {"Networks": networks, "Ports": {"8000/tcp": [{"HostIp": "127.0.0.1", "HostPort": "49153"}]}}
    assert container_address({"NetworkSettings": settings}, 8000) == expected


def test_a_volume_is_mounted_only_for_its_accounts():
    declared = [Volume(name="weights", host_path="/srv/weights", accounts=["ours"])]
    mounts = [Mount(name="weights", mount_path="/models")]
    assert volume_mounts(declared, SimpleNamespace(account="ours", volumes=mounts)) == [
        BindMount(Path("/srv/weights"), "/models", writable=False)
    ]
    with pytest.raises(StartFailed, match="no volume weights that this account may mount"):
        volume_mounts(declared, SimpleNamespace(account="theirs", volumes=mounts))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"claim": "weights"}, "only Kubernetes has"),
        ({"hostPath": "/no/such/place"}, "there is no /no/such/place"),
        ({"hostPath": "/"}, "set DOCKER_HOST to unix://"),
    ],
)
async def test_an_agent_does_not_start_with_a_volume_or_an_engine_that_it_cannot_use(
    source, message, tmp_path, monkeypatch
):
    monkeypatch.setenv("DOCKER_HOST", "ssh://engine.example")
    settings = HostAgentSettings(volumes=[{"name": "weights", "accounts": ["*"]} | source], fake_gpus="H100=1")
    membership = SimpleNamespace(cluster_id=None, token=None)
    with pytest.raises(Misconfigured, match=message):
        await host_driver(settings, None, membership, tmp_path, {RuntimeKind.DOCKER}).__aenter__()


def test_metadata_range_is_opened_only_by_an_allowance_inside_it():
    rules = ruleset_script(
        "table", ["bridge"], [(ip_network(it), None) for it in ("0.0.0.0/0", "169.254.7.0/24")], [], 0
    )
    assert rules.index("169.254.7.0/24") < rules.index("169.254.0.0/16 goto refuse") < rules.index("0.0.0.0/0")
