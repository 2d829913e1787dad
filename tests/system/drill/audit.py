"""Reads the final state of the stored data, the clusters and the logs after a fault-injection run."""

import re
from collections import Counter, defaultdict
from contextlib import suppress

import psutil

from tests.support.credentials import owner_headers
from tests.support.plane import ok, processes_in
from tests.support.tasks import TASKS
from tests.system.drill.history import InstanceCount
from tests.system.drill.parts import InstancePart

CLUSTERS_PATH = "/v1/accounts/nvcf-default/clusters"


def instances_in(directory, plane):
    found = []
    for process in processes_in(directory):
        # The process has just ended, or is a supervisor that has not yet started its function.
        with suppress(psutil.Error, KeyError):
            found.append(InstancePart(process, plane))
    return found


def functions(plane):
    return ok(plane.http.get("/v2/nvcf/functions"))["functions"]


def tasks(plane):
    return ok(plane.http.get(TASKS, params={"limit": 1000}))["tasks"]


def task_starts(directory):
    return path.read_text().split() if (path := directory / "tasks").exists() else []


def path_of(function):
    return "/v2/nvcf/functions/{id}/versions/{versionId}".format(**function)


def stored_values(plane, subjects):
    """Return the current state of the fault-injection test's functions, tasks and API keys, by name.

    A state is a short text such as "deployed tagged". The test records the expected text for each change that it makes,
    so that the two can be compared.

    A function is included only if the test's `Writers` class registered it, and a key only if its name is in
    `subjects`.
    """
    found = {
        it["name"]: " ".join(["idle" if it["status"] == "INACTIVE" else "deployed", *it.get("tags", ())])
        for it in functions(plane)
        if it["name"].startswith("function-")
    }
    found |= {task["name"]: "made" for task in tasks(plane)}
    keys = [subject for subject in subjects if subject.startswith("key-")]
    return found | {key: "made" for key in keys if ok(plane.http.get("/v1/keys", headers=owner_headers(key)))["keys"]}


def instance_counts(plane, directory):
    """Return an `InstanceCount` for each function that wants an instance or has a process, by function name.

    It holds how many instances are wanted, which ones the API lists, and which ones have a running process.
    """
    deployments = ok(plane.http.get("/v2/nvcf/deployments"))["deployments"]
    wanted = {it["functionVersionId"]: it["deploymentSpecifications"][0]["minInstances"] for it in deployments}
    processes = defaultdict(tuple)
    for instance in instances_in(directory, plane):
        processes[instance.function] += (instance.name,)
    counts = {name: InstanceCount(0, frozenset(), running) for name, running in processes.items()}
    for function in functions(plane):
        if count := wanted.get(function["versionId"]):
            listed = ok(plane.http.get(path_of(function)))["function"]["activeInstances"]
            ids = frozenset(it["instanceId"] for it in listed if it["instanceStatus"] == "RUNNING")
            counts[function["name"]] = InstanceCount(count, ids, processes[function["name"]])
    return counts


def claimed_slots(plane):
    """Return how many instances hold capacity on all clusters together.

    The test's clusters offer a GPU type named `CPU`, and each instance is allocated one unit of it.
    """
    return sum(cluster["gpuUsage"]["CPU"]["allocated"] for cluster in ok(plane.http.get(CLUSTERS_PATH)))


def cluster_losses(directory):
    """Return how many times the `icms` replicas have logged that each cluster is lost, by the cluster's name."""
    logs = directory.glob("logs/icms-*/*.log")
    return Counter(name for log in logs for name in re.findall(r"Cluster (\S+) is lost", log.read_text()))


def tracebacks(directory):
    return {
        f"{log} says: {line[:200]} ... {line[-300:]}"
        for log in directory.glob("logs/*/*.log")
        for line in log.read_text().splitlines()
        if "Traceback" in line
    }
