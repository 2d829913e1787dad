"""Tests of the container runtime's rules that need no engine."""

from dataclasses import replace
from ipaddress import ip_network
from pathlib import Path
from types import SimpleNamespace

import pytest

from fnplane_agent.docker.blueprint import Bind, Blueprint, Share, volume_binds
from fnplane_agent.docker.container import address
from fnplane_agent.docker.images import full_name
from fnplane_agent.docker.rules import ruleset
from fnplane_agent.instance import StartFailed
from fnplane_agent.machine import machine
from fnplane_agent.settings import MachineSettings
from fnplane_core.cluster_options import Volume
from fnplane_core.errors import Misconfigured
from fnplane_core.workloads import Mount, RuntimeKind

GIB = 1 << 30
BLUEPRINT = Blueprint(
    "name", {}, "id", [], {}, "network", [8000], [], Share(1, GIB, 100, 0), ["GPU-a"], False, Path("log")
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
    assert full_name(image) == name


@pytest.mark.parametrize("image", ["localhost/../../containers/x", "../containers/x", "localhost/a?b", "a b", "a/"])
def test_a_name_that_could_be_another_of_the_engines_routes_is_refused(image):
    with pytest.raises(StartFailed, match="not the name of an image"):
        full_name(image)


@pytest.mark.parametrize(
    ("gpus", "limits"),
    [
        (1, Share(12, 90 * GIB, 8192, 0)),
        (8, Share(96, 720 * GIB, 65_536, 0)),
        (0, Share(24, 180 * GIB, 16_384, 500)),
    ],
)
def test_a_share_of_the_machine_goes_with_the_gpus(gpus, limits):
    assert Share.of(96, 800 * GIB, gpus=gpus, out_of=8) == limits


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
    asked = replace(BLUEPRINT, **changes).for_docker(cdi)
    assert (asked["HostConfig"]["DeviceRequests"], asked["Env"]) == (requests, [f"NVIDIA_VISIBLE_DEVICES={visible}"])


@pytest.mark.parametrize(
    ("gateway", "expected"), [("127.0.0.1", ("192.0.2.2", 8000)), ("192.0.2.1", ("127.0.0.1", 49_153))]
)
def test_the_published_port_is_used_only_if_this_machine_is_not_on_the_containers_network(gateway, expected):
    networks = {"ours": {"Gateway": gateway, "IPAddress": "192.0.2.2"}}
    settings = {"Networks": networks, "Ports": {"8000/tcp": [{"HostIp": "127.0.0.1", "HostPort": "49153"}]}}
    assert address({"NetworkSettings": settings}, 8000) == expected


def test_a_volume_is_mounted_only_for_its_accounts():
    declared = [Volume(name="weights", host_path="/srv/weights", accounts=["ours"])]
    mounts = [Mount(name="weights", mount_path="/models")]
    assert volume_binds(declared, SimpleNamespace(account="ours", volumes=mounts)) == [
        Bind(Path("/srv/weights"), "/models", writable=False)
    ]
    with pytest.raises(StartFailed, match="no volume weights that this account may mount"):
        volume_binds(declared, SimpleNamespace(account="theirs", volumes=mounts))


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
    settings = MachineSettings(volumes=[{"name": "weights", "accounts": ["*"]} | source], fake_gpus="H100=1")
    membership = SimpleNamespace(cluster_id=None, token=None)
    with pytest.raises(Misconfigured, match=message):
        await machine(settings, None, membership, tmp_path, {RuntimeKind.DOCKER}).__aenter__()


def test_only_an_allowance_within_its_range_opens_a_metadata_address():
    rules = ruleset("table", ["bridge"], [(ip_network(it), None) for it in ("0.0.0.0/0", "169.254.7.0/24")], [], 0)
    assert rules.index("169.254.7.0/24") < rules.index("169.254.0.0/16 goto refuse") < rules.index("0.0.0.0/0")
