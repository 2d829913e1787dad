"""Table-driven tests of the Kubernetes runtime's logic, such as which GPUs a node offers and why a pod failed.

They need no cluster. tests/system/kubernetes tests the runtime on a real one.
"""

import signal
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta
from uuid import uuid4

import psutil
import pytest

from fnplane_agent.bundles.layout import BundlePaths
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.runtimes.kubernetes.pods import pod_status
from fnplane_agent.runtimes.kubernetes.settings import KubernetesSettings
from fnplane_agent.runtimes.kubernetes.sidecars.contract import SidecarConfig
from fnplane_agent.runtimes.kubernetes.specs.manifests import instance_pod
from fnplane_agent.runtimes.kubernetes.specs.network import base_policies
from fnplane_agent.runtimes.kubernetes.specs.plan import PREFERRED_AFFINITY, bundle_cache_dir, plan_class
from fnplane_contracts.agents import Assignment
from fnplane_kube.node_caches import Eviction, Sweeper
from fnplane_kube.objects import ConfigMap, Event, Namespace, Pod, ResourceSlice
from fnplane_kube.options import NetworkOptions
from tests.support.kubernetes.objects import H100, NOW, catalog_of, meta, node
from tests.support.waiting import until


def offered(catalog):
    return {
        gpu.name: (gpu.capacity, [kind.gpu_count for kind in gpu.instance_types], shape.node_devices[0].resource)
        for gpu in catalog.gpus({})
        for shape in [catalog.shapes[gpu.instance_types[0].name]]
    }


MIXED = {"mig-1g.10gb.product": f"{H100}-MIG-1g.10gb"}
NO_CAPACITY = {"H100": (0, [1], "nvidia.com/gpu")}
OVERRIDE = {"nvca.nvcf.nvidia.io/gpu.product": "GH200"}


@pytest.mark.parametrize(
    ("candidate", "attributes", "expected"),
    [
        (node(resources={"gpu": 6}), [], {"H100": (6, [1, 2, 4, 6], "nvidia.com/gpu")}),
        (node(labels=OVERRIDE, resources={"gpu": 1}), [], {"GH200": (1, [1], "nvidia.com/gpu")}),
        (
            node(product="NVIDIA-H200-MIG-7g.141gb", resources={"gpu": 2}),
            [],
            {"H200-MIG-7g-141gb": (2, [1, 2], "nvidia.com/gpu")},
        ),
        (
            node(labels=MIXED, resources={"gpu": 1, "mig-1g.10gb": 3}),
            [],
            {"H100": (1, [1], "nvidia.com/gpu"), "H100-MIG-1g-10gb": (3, [1, 2, 3], "nvidia.com/mig-1g.10gb")},
        ),
        (node(product=f"{H100}-SHARED"), [], {"H100-SHARED": (8, [1], "nvidia.com/gpu")}),
        (node(resources={"gpu": 0, "gpu.shared": 8}), [], {"H100-SHARED": (8, [1], "nvidia.com/gpu.shared")}),
        (node(resources={"gpu.shared": 8}), ["TimeSlicingGPUEnabled"], {"H100": (8, [1], "nvidia.com/gpu.shared")}),
        (node(resources={"pgpu": 1}), ["PassthroughGPUEnabled"], {"H100": (1, [1], "nvidia.com/pgpu")}),
        (node(resources={"pgpu": 1}), ["KataRuntimeIsolation"], {}),
        (node(product=None, cpu="3900m"), [], {"CPU": (3, [1, 2, 3], None)}),
        (node(resources={"gpu": 0}), [], {}),
        (node(resources={"gpu": 0}, labels={"gpu.count": "1"}), [], NO_CAPACITY),
        (node(resources={"gpu": 1}, ready="Unknown"), [], NO_CAPACITY),
        (node(resources={"gpu": 1}, unschedulable=True), [], NO_CAPACITY),
        (
            node(resources={"gpu": 1}, taints=[{"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"}]),
            [],
            NO_CAPACITY,
        ),
        (node(taints=[{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}]), [], {}),
        (
            node(resources={"gpu": 1}, taints=[{"key": "nvidia.com/gpu", "value": "yes", "effect": "NoSchedule"}]),
            [],
            {"H100": (1, [1], "nvidia.com/gpu")},
        ),
    ],
)
def test_node_offers_the_expected_gpus(candidate, attributes, expected):
    assert offered(catalog_of(candidate, attributes=attributes)) == expected


def test_under_mps_each_replica_has_its_part_of_the_memory():
    mps = node(product=f"{H100}-SHARED", labels={"gpu.sharing-strategy": "mps", "gpu.replicas": "4"})
    assert catalog_of(mps).shapes["NCP.GPU.H100-SHARED_1x"].type.gpu_memory == "20Gi"


def test_resource_share_fits_the_smallest_node_with_enough_gpus():
    shapes = catalog_of(node("big", cpu="160"), node("small", resources={"gpu": 2}, cpu="10")).shapes
    assert [shapes[f"NCP.GPU.H100_{count}x"].resources["cpu"] for count in (1, 2, 4)] == ["4400m", "8900m", "71900m"]
    assert [name for name, shape in shapes.items() if shape.type.default] == ["NCP.GPU.H100_1x"]


def test_a_node_too_small_for_shares_still_offers_its_gpus():
    assert "cpu" not in catalog_of(node(resources={"gpu": 128}, cpu="4")).shapes["NCP.GPU.H100_1x"].resources
    assert catalog_of(node(), enforceShares=False).shapes["NCP.GPU.H100_1x"].resources == {}


def test_only_labelled_nodes_count_once_any_node_has_the_schedule_label():
    chosen = catalog_of(node("a"), node("b", labels={"nvca.nvcf.nvidia.io/schedule": "true"}))
    assert chosen.usable_nodes == {"b"}
    assert ("nvca.nvcf.nvidia.io/schedule", "true") in chosen.shapes["NCP.GPU.H100_1x"].selectors[0]


def test_instances_on_a_cordoned_node_take_no_room_from_the_others():
    (gpu,) = catalog_of(node("a"), node("b", unschedulable=True), attributes=["HostIsolation"]).gpus({"H100": [4]})
    assert (gpu.capacity, gpu.max_instances) == (12, 2)


def test_only_the_latest_slices_of_a_pool_count():
    def slice_of(generation, *devices):
        spec = {"nodeName": "n", "pool": {"name": "n", "generation": generation}, "devices": devices}
        return ResourceSlice.model_validate({"metadata": meta(), "spec": spec})

    def device(kind, **more):
        attributes = {"type": kind, "productName": "NVIDIA A30"} | ({"profile": "1g.6gb"} if kind == "mig" else {})
        return {"attributes": {name: {"string": value} for name, value in attributes.items()}} | more

    slices = [
        slice_of(1, device("gpu")),
        slice_of(2, device("gpu"), device("mig"), device("mig", consumesCounters=[1])),
    ]
    assert offered(catalog_of(node(product=None), slices=slices)) == {
        "A30": (1, [1], "gpu.nvidia.com"),
        "A30-MIG-1g-6gb": (1, [1], "mig.nvidia.com"),
    }


def container(name, **state):
    return {"name": name, "state": state}


UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "0/3 nodes"}
PULL_UNAVAILABLE = container("task", waiting={"reason": "ErrImagePull", "message": "HEAD: 503 Service Unavailable"})
SIDECAR_EXITED = container("utils", terminated={"exitCode": 3, "message": "It was never healthy."})
NO_SHELL = {"reason": "StartError", "exitCode": 128, "message": 'exec: "/bin/sh": stat /bin/sh: no such file'}
FETCHED_AFTER_AN_HOUR = container("fnplane-bundle", terminated={"finishedAt": NOW + timedelta(hours=1)})


def installer(**state):
    return {"initContainerStatuses": [FETCHED_AFTER_AN_HOUR, container("fnplane-install", **state)]}


@pytest.mark.parametrize(
    ("status", "seconds", "cause"),
    [
        ({"conditions": [UNSCHEDULABLE]}, 9, None),
        ({"conditions": [UNSCHEDULABLE]}, 10, "No node takes the pod: 0/3 nodes"),
        ({"containerStatuses": [container("inference", waiting={"reason": "ContainerCreating"})]}, 3600, None),
        ({"initContainerStatuses": [container("secrets", terminated={"exitCode": 0})]}, 0, None),
        ({"containerStatuses": [container("inference", terminated={"exitCode": 0})]}, 0, "function exited with code 0"),
        ({"containerStatuses": [SIDECAR_EXITED]}, 0, "It was never healthy."),
        (
            {"containerStatuses": [SIDECAR_EXITED, container("inference", terminated={"exitCode": 3})]},
            0,
            "function exited",
        ),
        ({"containerStatuses": [container("utils", waiting={"reason": "ErrImagePull"})]}, 0, "worker's image"),
        ({"containerStatuses": [PULL_UNAVAILABLE]}, 59, None),
        ({"containerStatuses": [PULL_UNAVAILABLE]}, 60, "503 Service Unavailable"),
        (installer(running={}), 9000, None),
        (installer(terminated={"exitCode": 0}), 9000, None),
        (installer(terminated={"exitCode": 2}), 9000, "Python environment cannot be installed."),
        (installer(terminated={"exitCode": 86}), 9000, "base image cannot run uv"),
        (installer(terminated={"exitCode": 137, "reason": "OOMKilled"}), 9000, "installer ran out of memory"),
        (installer(terminated=NO_SHELL), 9000, "base image has no /bin/sh"),
        (installer(**PULL_UNAVAILABLE["state"]), 3659, None),
        (installer(**PULL_UNAVAILABLE["state"]), 3660, "503 Service Unavailable"),
        ({"phase": "Failed", "reason": "Evicted", "message": "The disk is full."}, 0, "(Evicted): The disk is full."),
    ],
)
def test_pod_status_maps_to_its_failure_cause(status, seconds, cause):
    pod = Pod.model_validate({"metadata": meta(), "status": status})
    failed = pod_status.find_failure(pod, None, NOW + timedelta(seconds=seconds), timedelta(seconds=10))
    assert cause in failed.cause if cause else failed is None


def test_persistent_mount_failure_fails_the_pod_unless_it_clears():
    def event(reason, seconds):
        fields = {"reason": reason, "message": "no such directory", "lastTimestamp": NOW + timedelta(seconds=seconds)}
        return Event.model_validate({"metadata": meta(), "involvedObject": {}} | fields)

    pod, later = Pod.model_validate({"metadata": meta()}), NOW + timedelta(seconds=90)
    blocker = pod_status.update_blocker(
        pod_status.update_blocker(None, event("FailedMount", 0)), event("FailedMount", 60)
    )
    assert "no such directory" in pod_status.find_failure(pod, blocker, later, timedelta(0)).cause
    assert pod_status.update_blocker(blocker, event("Pulling", 70)) is None


def test_closing_every_network_leaves_no_rule_that_allows_all():
    closed = base_policies(NetworkOptions(cluster_network_cidrs=["0.0.0.0/0", "::/0"]), [])
    (rule,) = (rule for policy in closed.values() for rule in policy.get("egress", ()))
    # Only DNS is left. A rule with no peers, or with the block 0.0.0.0/0, would allow everything.
    assert rule["to"] == [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}}}]
    assert {port["port"] for port in rule["ports"]} == {53}


LOGIN = {"host": "packages.example", "username": "ci", "password": "${TOKEN}"}


def bundle_plan(environment=(), attributes=(), options=(), memory="1000Gi", **fields):
    """Return the plan of a function, or of a task if `fields` has `task`. `environment` may be None."""
    host = node()
    host.status.allocatable["memory"] = memory
    shape, id = catalog_of(host).shapes["NCP.GPU.H100_1x"], uuid4()
    bundle = {
        "digest": "d" * 64,
        "environment": None if environment is None else {"python": "3.12", **dict(environment)},
    }
    launch = {"account": "team", "functionId": id, "versionId": id, "functionName": "f", "drainTimeout": "PT1S"}
    launch |= {"image": "python:3.12", "args": "serve $PORT '$(HOME)'", "bundle": bundle}
    launch |= {"environment": {"COLOUR": "red", "PORT": "1"}, "secretsPath": "secrets"}
    if "task" not in fields:
        launch |= {"port": 8000, "health": {"uri": "/", "port": 8000, "timeout": "PT1S", "expectedStatus": 200}}
    hardware = {"gpu": "H100", "gpuCount": 1, "instanceType": shape.type.name}
    assignment = Assignment.model_validate(
        {"instanceId": "i", "state": "PENDING", "launch": launch | fields} | hardware
    )
    settings = KubernetesSettings(cluster_id=uuid4(), cluster_token_file="t", worker_image="w", pods=dict(options))
    cache_dir = bundle_cache_dir(assignment.launch, set(attributes), settings.pods.bundle_cache)
    return plan_class(assignment.launch)(assignment, ClusterLocation(), shape, set(attributes), settings, {}, cache_dir)


def pod_of(plan):
    manifest = instance_pod(plan, Namespace.model_validate({"metadata": meta()}), [])
    return Pod.model_validate({"metadata": meta() | {"annotations": manifest["metadata"]["annotations"]}, "spec": {}})


def spec_and_containers(plan):
    spec = instance_pod(plan, Namespace.model_validate({"metadata": meta()}), [])["spec"]
    return spec, {it["name"]: it for it in (*spec["initContainers"], *spec["containers"])}


def writable_paths(container_spec):
    return {it["mountPath"] for it in container_spec["volumeMounts"] if not it.get("readOnly")}


def test_a_bundles_command_replaces_the_entry_point_and_is_not_expanded():
    _, containers = spec_and_containers(bundle_plan(environment=None))
    assert list(containers) == ["secrets", "fnplane-bundle", "inference", "utils"]
    main = containers["inference"]
    assert (main["command"][4:], main["args"], main["workingDir"]) == (["serve", "8000", "$$(HOME)"], [], "/app")
    assert [it["value"] for it in main["env"] if it["name"] == "PORT"] == ["8000"]
    assert main["imagePullPolicy"] == "Always"


@pytest.mark.parametrize("logins", [[], [LOGIN]])
def test_the_installer_gets_the_instances_image_and_share_but_no_gpu_token_or_variables(logins):
    _, containers = spec_and_containers(bundle_plan({"logins": logins}))
    assert list(containers) == ["secrets", "fnplane-bundle", "fnplane-install", "inference", "utils"]
    install, main = containers["fnplane-install"], containers["inference"]
    assert (install["image"], install["imagePullPolicy"]) == ("python:3.12", "Always")
    assert install["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": []}
    assert install["resources"]["requests"] | {"nvidia.com/gpu": "1"} == main["resources"]["requests"]
    assert "nvidia.com/gpu" not in install["resources"]["limits"]
    variables = {it["name"]: it["value"] for it in install["env"]}
    assert (variables["NVIDIA_VISIBLE_DEVICES"], variables.get("COLOUR")) == ("void", None)
    volumes = {it["name"] for it in install["volumeMounts"]}
    assert volumes == {"workdir", "fnplane-tools", "fnplane-bundle", *["fnplane-logins"] * len(logins)}
    assert writable_paths(install) == {"/var/fnplane/python"}
    assert writable_paths(main) == {"/app", "/dev/shm", "/var/inf"}


def test_a_small_instances_installer_may_use_more_memory_than_it_requests():
    resources = spec_and_containers(bundle_plan(memory="8Gi"))[1]["fnplane-install"]["resources"]
    assert (resources["requests"]["memory"], resources["limits"]["memory"]) == ("793Mi", "4Gi")


def test_a_pod_mounts_only_its_accounts_part_of_the_nodes_cache():
    paths = set()
    for fields in ({}, {"account": "other"}, {"accountGeneration": 1}):
        spec, containers = spec_and_containers(bundle_plan(**fields))
        (path,) = (it["hostPath"]["path"] for it in spec["volumes"] if "hostPath" in it)
        paths.add(path)
        for name in ("fnplane-install", "inference"):
            mounted = [it["subPath"] for it in containers[name]["volumeMounts"] if it["name"] == "fnplane-bundle"]
            assert [it.rpartition("/")[0] for it in mounted] == ["trees", "python"]
    assert [path.rpartition("/")[0] for path in paths] == ["/var/lib/fnplane/bundles"] * 3


def test_tasks_and_isolated_versions_are_installed_apart_from_other_functions():
    def directories(**fields):
        """Return the directory that the installer may write to, in a pod and then on a Docker host."""
        plan = bundle_plan(**fields)
        mounts = spec_and_containers(plan)[1]["fnplane-install"]["volumeMounts"]
        (writable,) = (it["subPath"] for it in mounts if not it.get("readOnly"))
        seen_by_fetcher = SidecarConfig.from_annotation(pod_of(plan)).assignment.launch
        assert BundlePaths.of(seen_by_fetcher).python.match(writable)
        return writable, BundlePaths.of(plan.launch).for_image("sha256:1").python

    groups = [{}, {"task": {}}, *({"isolatesPackages": True, "functionId": uuid4()} for _ in range(2))]
    assert [directories(**it) for it in groups] == [directories(**it) for it in groups]
    assert len({path for it in groups for path in directories(**it)}) == 2 * len(groups)


@pytest.mark.parametrize(
    "cluster", [{"attributes": ["KataRuntimeIsolation"]}, {"options": {"bundleCache": {"enabled": False}}}]
)
def test_without_the_cache_a_pod_has_no_host_path_and_no_sub_path(cluster):
    spec, containers = spec_and_containers(bundle_plan(**cluster))
    assert not any("hostPath" in it for it in spec["volumes"])
    assert not any("subPath" in mount for it in containers.values() for mount in it["volumeMounts"])
    assert writable_paths(containers["fnplane-install"]) == {"/var/fnplane/python"}


@pytest.mark.parametrize(
    ("cache", "expected"), [({}, ["0.15"]), ({"diskReserve": 0}, ["0.0"]), ({"enabled": False}, [])]
)
def test_a_download_to_the_nodes_cache_stays_clear_of_the_kubelets_eviction_threshold(cache, expected):
    fetcher = spec_and_containers(bundle_plan(options={"bundleCache": cache}))[1]["fnplane-bundle"]
    assert [it["value"] for it in fetcher["env"] if it["name"] == "FNPLANE_DISK_RESERVE"] == expected


@pytest.mark.parametrize(("is_urgent", "priority"), [(True, "system-node-critical"), (False, None)])
def test_only_an_urgent_sweeper_has_the_priority_that_a_node_under_disk_pressure_admits(is_urgent, priority):
    sweeper = Sweeper(None, ConfigMap.model_validate({"metadata": meta()}), "w", [], timedelta())
    pod = sweeper._pod("sweeper", "node", "/var/cache", Eviction(set(), NOW, timedelta(), is_urgent))
    assert pod["spec"].get("priorityClassName") == priority


def test_only_a_tasks_sidecar_mounts_the_working_directory():
    working_dir = {"name": "workdir", "mountPath": "/app"}
    assert working_dir in spec_and_containers(bundle_plan(task={}))[1]["utils"]["volumeMounts"]
    assert working_dir not in spec_and_containers(bundle_plan())[1]["utils"]["volumeMounts"]


def test_a_pod_prefers_the_nodes_that_ran_its_function():
    terms = replace(bundle_plan(), preferred_nodes=["a", "b"]).affinity["nodeAffinity"][PREFERRED_AFFINITY]
    assert [term["preference"]["matchFields"][0]["values"] for term in terms] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("handler", "code"), [("signal.SIG_DFL", 128 + signal.SIGTERM), ("lambda *_: sys.exit(7)", 7)], ids=["none", "own"]
)
def test_a_bundles_command_runs_under_an_init_that_forwards_sigterm_and_its_exit_code(handler, code):
    _, containers = spec_and_containers(bundle_plan(environment=None))
    init = [word.replace("$$", "$") for word in containers["inference"]["command"][:4]]
    program = f"import signal, sys, time; signal.signal(signal.SIGTERM, {handler}); print(flush=True); time.sleep(600)"
    with subprocess.Popen([*init, sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        process.terminate()
        assert process.wait() == code
    assert subprocess.run([*init, "sh", "-c", "exit 3"]).returncode == 3
