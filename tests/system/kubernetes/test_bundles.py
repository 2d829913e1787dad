"""Tests of folders that a team deploys to Kubernetes, and of the nodes' caches of them."""

import json
import os
import shutil
import time
from contextlib import chdir
from copy import copy
from zipfile import ZipFile

import httpx2 as httpx
import pytest
import yaml

from fnplane_kube.node_caches import INDEX
from tests.support.bundles import Bundle
from tests.support.cli_runner import home, run  # noqa: F401
from tests.support.containers.python_image import python_image
from tests.support.folders import PROBE
from tests.support.kubernetes.rig import H100, TELEMETRY_PORT, until
from tests.support.plane import Function, ok
from tests.support.second_machine import PLANE_ADDRESS
from tests.support.servers.package_index import PackageIndex
from tests.support.waiting import DEADLINE

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

TOKEN = "t0ken-of-the-index"
WEIGHTS = "w" * (11 << 20)  # It is large enough to be linked, and not copied.
# This build writes what it can see into the wheel that it builds.
OBSERVING_BUILD = """\
import glob, json, os, zipfile

seen = {
    "variables": dict(os.environ),
    "secrets": json.load(open("/var/secrets/secrets.json")),
    "has_token": os.path.exists("/var/run/fnplane"),
    "writable": [path for path in ("/app", "/var/fnplane/bundle", "/var/fnplane/tools") if os.access(path, os.W_OK)],
}
with zipfile.ZipFile(*glob.glob("*.whl"), "a") as wheel:
    wheel.writestr("observer.py", f"SEEN = {seen!r}")
"""


class Project:
    """A folder whose function evaluates the expressions that it is sent, and a new team that deploys it."""

    def __init__(self, rig, directory, http):
        self.rig, self.directory, self.team = rig, directory, rig.new_team()
        self.plane = copy(rig.plane)
        self.plane.http = http
        http.headers.update(self.team.headers)
        directory.mkdir()
        shutil.copy(PROBE, directory / "main.py")

    def write(self, name, text):
        (self.directory / name).write_text(text)

    def require(self, index, *packages):
        self.write("requirements.txt", "\n".join([f"--index-url {index.url_with('ci:${TOKEN}')}", *packages]))

    def run(self, *arguments, code=0):
        variables = {"FNPLANE_SERVER": self.plane.url, "FNPLANE_TOKEN": self.team.key["value"]}
        variables |= {"FNPLANE_CA_FILE": str(self.rig.up.certificates.ca_file), "TOKEN": TOKEN, "OTHER": "other-secret"}
        with chdir(self.directory):
            return run(*arguments, code=code, env=variables).output

    def describe(self, **fields):
        description = {"name": "probe", "command": "python main.py", "gpu": "H100", "minInstances": 1}
        self.write("fnplane.yaml", yaml.safe_dump(description | {"drainTimeout": "1s"} | fields))

    @property
    def function(self):
        """The newest version."""
        versions = ok(self.team.get("/v2/nvcf/functions"))["functions"]
        return Function(self.plane, max(versions, key=lambda it: it["createdAt"]), None)

    def evaluate(self, expression):
        response = self.function.call("/", json={"eval": expression})
        assert response.status_code == 200, response.text
        return response.json()["value"]


@pytest.fixture
def project(rig, tmp_path):
    assert rig.base_image
    with httpx.Client(base_url=rig.plane.url, timeout=DEADLINE, trust_env=False, verify=rig.trust) as http:
        yield Project(rig, tmp_path / "project", http)


@pytest.fixture
def index(rig):
    # The telemetry port is the only spare port that pods may reach.
    with PackageIndex((PLANE_ADDRESS, TELEMETRY_PORT), login=("ci", TOKEN)) as index:
        index.add_wheel("greeter")
        yield index


@pytest.fixture
def non_root(rig):
    """A base image whose user is not root."""
    return rig.push_image(python_image(user="999"), "library/python:non-root")


def test_a_slow_install_is_not_timed_out_and_its_failure_is_explained(rig, project, index):
    # The build waits for a file on the index, and then fails with the index's password in its output.
    wait = f"""\
import json, sys, time, urllib.request
while True:
    try:
        urllib.request.urlopen("http://{PLANE_ADDRESS}:{TELEMETRY_PORT}/files/go")
        break
    except OSError:
        time.sleep(0.2)
sys.exit("no compiler for " + json.load(open("/var/secrets/secrets.json"))["TOKEN"])
"""
    index.add_sdist("broken", on_build=wait)
    project.require(index, "broken")
    project.describe(secrets=["TOKEN"], startupTimeout="5s")
    deploying = rig.plane.threads.submit(_in_host, rig.home, project.run, "deploy", code=1)
    # The build pauses for 0.2 seconds between requests, so 35 of them take longer than the timeout.
    until(lambda: deploying.done() or sum(it.path == "/files/go" for it in index.asked) > 35)
    assert not deploying.done(), deploying.result()
    index.login = None
    index.add_file("go", b"")

    output = deploying.result()
    assert "The function's Python environment cannot be installed." in output
    assert "no compiler for" in output
    assert TOKEN not in output + json.dumps(project.function.events())
    assert "exited" not in output


def _in_host(host, work, *arguments, **options):
    with host.entered():
        return work(*arguments, **options)


def test_a_task_runs_without_the_cache_where_host_paths_are_refused(rig, project, index, non_root):
    project.require(index, "greeter")
    project.write("weights", WEIGHTS)
    report = "print(os.getuid(), greeter.VERSION, os.path.getsize('weights'), file=open('report', 'w'))"
    project.write("job.py", f"import greeter, os\n{report}")
    (token := project.directory.with_name("token")).write_text(TOKEN)
    options = ["--gpu", "H100", "--base-image", non_root, "--secret", f"TOKEN={token}"]
    label = "pod-security.kubernetes.io/enforce"
    rig.cluster.kubectl("label", "namespace", "nvcf-backend", f"{label}=baseline")
    try:
        output = project.run("task", "run", "job", *options, "--", "python", "job.py")
    finally:
        rig.cluster.kubectl("label", "namespace", "nvcf-backend", f"{label}-")
    assert "NotCached" in output
    project.run("task", "download", "job")
    with ZipFile(*project.directory.glob("job-*-working-dir.zip")) as written:
        assert written.namelist() == ["report"]
        assert written.read("report").decode() == f"999 1.0 {len(WEIGHTS)}\n"


def test_a_bundle_that_does_not_fit_is_refused_and_its_node_is_swept_at_once(rig, project):
    def deploy(client, plane, note):
        bundle = Bundle({"note": note}).upload(client)
        definition = {"name": "f", "inferenceUrl": "/"} | bundle.program("python3 -S /dev/null", rig.image)
        function = plane.register(definition)
        ok(function.try_deploy(**H100, drainTimeout="PT1S"))
        return function, bundle.digest

    unused, old = deploy(rig.plane.http, rig.plane, "unused")
    until(lambda: rig.cached_bundles(f"trees/{old}/note"))
    unused.undeploy()
    until(lambda: not rig.cluster.get("pods"))
    try:
        rig.set_disk_reserve(0.999)
        (stamp,) = rig.cached_bundles(f"used/trees+{old}")
        os.utime(stamp, (time.time() - 120,) * 2)  # No routine sweep would evict it yet.
        earlier = set(rig.cached_bundles("used"))
        refused, _ = deploy(project.team, project.plane, "too large")
        until(lambda: not rig.cached_bundles(f"trees/{old}"))
        until(lambda: "does not fit on the disk" in json.dumps(refused.events()))
        (of_new_account,) = set(rig.cached_bundles("used")) - earlier
        assert of_new_account.parent.stat().st_mode & 0o777 == 0o700
    finally:
        project.team.clear()
        rig.set_disk_reserve(0)


def test_a_folder_is_fetched_and_installed_once_never_changed_and_evicted_when_idle(rig, project, index, non_root):
    index.add_sdist("observer", on_build=OBSERVING_BUILD)
    project.require(index, "greeter", "observer")
    project.write("weights", WEIGHTS)
    project.write("note", "uploaded")
    command = "python main.py $PORT '$(PORT) $$'"
    project.describe(command=command, port=9000, baseImage=non_root, secrets=["TOKEN", "OTHER"], env={"COLOUR": "red"})
    assert "Runtime: container" in project.run("deploy")
    until(lambda: project.function.events("Installed"))
    assert project.function.events("Downloaded")

    seen = project.evaluate("__import__('observer').SEEN")
    assert (seen["secrets"], seen["has_token"], seen["writable"]) == ({"TOKEN": TOKEN}, False, [])
    assert seen["variables"]["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert "COLOUR" not in seen["variables"]
    started = project.evaluate("[os.getcwd(), os.environ['COLOUR'], *__import__('sys').argv]")
    assert started == ["/app", "red", "main.py", "9000", "$(PORT) $$"]

    assert project.evaluate("open('note', 'w').write('changed')") == 7
    for path in ("'weights'", "__import__('greeter').__file__"):
        assert project.evaluate(f"os.chmod({path}, 0o666)") == "OSError"  # The file system is read-only.

    index.asked.clear()
    earlier = set(rig.cached_bundles("trees/*"))
    project.write("main.py", PROBE.read_text().replace('"one"', '"two"'))
    project.run("deploy")
    state = "[GREETING, open('note').read(), os.path.getsize('weights'), __import__('greeter').VERSION]"
    assert project.evaluate(state) == ["two", "uploaded", len(WEIGHTS), "1.0"]
    assert not index.asked
    assert not project.function.events("Installing")
    assert project.function.events("Downloading")[0]["message"] == "Downloading 1 of the bundle's files."

    (in_use,) = set(rig.cached_bundles("trees/*")) - earlier
    try:  # The agent restarts, and so must find the node in its record.
        rig.override({"agentConfig": {"workload": {"bundleCache": {"idleTimeout": "PT2S"}}}}, until_healthy=False)
        until(lambda: rig.cached_bundles("trees/*") == [in_use] and not rig.cached_bundles("python/*/work"))
        assert project.evaluate("[len(open('weights').read()), len(__import__('observer').SEEN)]") == [len(WEIGHTS), 4]

        project.team.clear()
        until(lambda: not rig.cluster.get("configmap", INDEX).get("data"))
        assert not rig.cached_bundles("*/*")
    finally:
        rig.override({})


def test_a_folder_gets_its_secrets_as_variables(rig, project):
    project.describe(secrets=["OTHER"])
    project.run("deploy")
    assert project.evaluate("__import__('os').getenv('OTHER')") == "other-secret"
    assert "other-secret" not in json.dumps(rig.pods(project.function))
