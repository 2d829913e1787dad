"""Tests of folders that a team deploys to the `docker` runtime, where they run in a base image."""

import json
from contextlib import contextmanager
from copy import copy

import httpx2 as httpx
import pytest
import yaml

from tests.support.cli_runner import home, run  # noqa: F401
from tests.support.containers.engine import DockerEngine
from tests.support.containers.images import ContainerImage, layer
from tests.support.containers.python_image import IMAGE_PACKAGES, PYTHON_VERSION, python_image
from tests.support.containers.rig import CONTROL_PLANE_ADDRESS, DENIED_ADDRESS, OPEN_PORT
from tests.support.live_files import matching
from tests.support.plane import Function, ok
from tests.support.servers.package_index import PackageIndex
from tests.support.teams import Team
from tests.support.waiting import DEADLINE, throughout, until

pytestmark = pytest.mark.real

on_one_engine = pytest.mark.parametrize("shared_rig", [DockerEngine], ids=["docker"], indirect=True)

TOKEN = "t0ken-of-the-index"
SERVER = """\
import http.server, os, subprocess, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        script = self.rfile.read(int(self.headers.get("content-length", 0)))
        output = subprocess.run("sh", input=script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
        self.send_response(200)
        self.send_header("content-length", len(output))
        self.end_headers()
        self.wfile.write(output)

    do_POST = do_GET

http.server.ThreadingHTTPServer((os.environ["HOST"], int(sys.argv[1])), Handler).serve_forever()
"""
# This build writes what it can see into the wheel that it builds.
OBSERVING_BUILD = f"""\
import glob, json, os, socket, zipfile

seen = {{
    "variables": dict(os.environ),
    "secrets": json.load(open("/var/secrets/secrets.json")),
    "is_in_image": os.path.exists("/bin/busybox"),
    "writable": [path for path in ("/app", "/var/fnplane/bundle", "/var/fnplane/tools") if os.access(path, os.W_OK)],
    "reaches": [socket.socket().connect_ex(({DENIED_ADDRESS!r}, {OPEN_PORT} + more)) == 0 for more in (0, 1)],
}}
with zipfile.ZipFile(*glob.glob("*.whl"), "a") as wheel:
    wheel.writestr("observer.py", f"print({{json.dumps(seen)!r}})")
"""


class Project:
    """A folder with a server that runs the shell script in each call's body, and the team that deploys it."""

    def __init__(self, rig, directory, http):
        self.directory, self.team = directory, Team(rig.plane)
        self.plane = copy(rig.plane)
        self.plane.http = http
        http.headers.update(self.team.headers)
        directory.mkdir()
        self.write({"main.py": SERVER})

    def write(self, files):
        for name, content in files.items():
            (self.directory / name).parent.mkdir(exist_ok=True)
            (self.directory / name).write_text(content)

    def run(self, *arguments, code=0):
        variables = {"FNPLANE_SERVER": self.plane.url, "FNPLANE_TOKEN": self.team.key["value"]}
        return run(*arguments, code=code, env=variables | {"TOKEN": TOKEN, "OTHER": "another-secret"}).output

    def deploy(self, code=0, **fields):
        """Run `fnplane deploy` with these fields in fnplane.yaml, and return what it prints."""
        description = {"name": "shell", "command": "python main.py $PORT", "minInstances": 1} | fields
        self.write({"fnplane.yaml": yaml.safe_dump(description)})
        return self.run("deploy", self.directory, code=code)

    def newest_version(self):
        versions = ok(self.team.get("/v2/nvcf/functions"))["functions"]
        return Function(self.plane, max(versions, key=lambda it: it["createdAt"]), None)

    def shell(self, script):
        response = self.newest_version().call("/", content=script)
        assert response.status_code == 200, response.text
        return response.text.strip()


@pytest.fixture(scope="module", autouse=True)
def default_image(shared_rig):
    return shared_rig.public.push(python_image(), f"library/python:{PYTHON_VERSION}")


@pytest.fixture
def new_project(rig, tmp_path):
    """A function that returns a project of a new team."""
    clients = []

    def new():
        clients.append(httpx.Client(base_url=rig.plane.url, timeout=DEADLINE, trust_env=False))
        return Project(rig, tmp_path / f"project-{len(clients)}", clients[-1])

    yield new
    for client in clients:
        client.close()


@pytest.fixture
def index(rig):
    with PackageIndex((CONTROL_PLANE_ADDRESS, 0), login=("ci", TOKEN)) as index:
        index.add_wheel("greeter", scripts={"greet": "greeter:main"}, files={"greeter.py": "def main(): print('hi')"})
        yield index


def requirements(index, *names):
    return {"requirements.txt": "\n".join([f"--index-url {index.url_with('ci:${TOKEN}')}", *names])}


@contextmanager
def restarted_agent(agent_host, *wrapper, **settings):
    """Within the block, run the agent under the command `wrapper`, and with more settings."""
    agent = agent_host.agent
    original = agent.command, agent.settings
    try:
        agent.stop()
        agent.command, agent.settings = [*wrapper, *agent.command], agent.settings | settings
        agent_host.start_agent()
        yield
    finally:
        agent.stop()
        agent.command, agent.settings = original
        agent_host.start_agent()


def test_a_folder_is_installed_in_a_sandbox_once_per_account_and_never_changed(rig, new_project, index, monkeypatch):
    project, other_project = new_project(), new_project()
    index.add_sdist("observer", on_build=OBSERVING_BUILD)
    project.write(requirements(index, "greeter", "observer") | {"note": "uploaded", "model/weights": "w" * (11 << 20)})
    fields = {"gpu": "H100", "port": 9000, "secrets": ["TOKEN", "OTHER"], "env": {"COLOUR": "red"}}
    with (
        PackageIndex((DENIED_ADDRESS, OPEN_PORT)),
        PackageIndex((DENIED_ADDRESS, OPEN_PORT + 1)),
    ):
        assert "Installed the Python environment" in project.deploy(**fields)
    assert project.shell("greet; echo $PWD $PORT $COLOUR") == "hi\n/app 9000 red"
    assert json.loads(project.shell("cat /var/secrets/secrets.json")).keys() == {"TOKEN", "OTHER"}
    seen = json.loads(project.shell("python -m observer"))
    variables = seen.pop("variables")
    assert seen == {"secrets": {"TOKEN": TOKEN}, "is_in_image": True, "writable": [], "reaches": [True, False]}
    assert (variables["NVIDIA_VISIBLE_DEVICES"], variables.keys() & {"COLOUR", "NVCF_BACKEND"}) == ("void", set())

    assert project.shell("echo changed > note; cat note") == "changed"
    for path in ("model/weights", "/var/fnplane/bundle/note", "$VIRTUAL_ENV/new"):
        assert "Read-only" in project.shell(f"chmod +w {path}; echo changed >> {path}")
    assert project.shell("rm model/weights; echo mine > model/weights; cat model/weights") == "mine"

    downloads = len(index.downloads())
    project.write({"main.py": f"{SERVER}# A change\n"})
    assert "Installing" not in project.deploy(**fields)
    assert project.shell("greet; cat note; echo; wc -c < model/weights").split() == ["hi", "uploaded", str(11 << 20)]
    assert len(index.downloads()) == downloads

    monkeypatch.chdir(project.directory)
    (token_file := project.directory.with_name("token")).write_text(TOKEN)
    script = "cat note > $NVCT_RESULTS_DIR/copy && greet && echo \"$VIRTUAL_ENV, port '$PORT'\""
    output = project.run("task", "run", "job", "--secret", f"TOKEN={token_file}", "--", "sh", "-c", script)
    assert f"hi\n{project.shell('echo $VIRTUAL_ENV')}, port ''\n" in output
    assert len(index.downloads()) > downloads  # Tasks share no environment with functions.

    other_project.write(requirements(index, "greeter"))
    assert "Installed the Python environment" in other_project.deploy(secrets=["TOKEN"])
    assert other_project.shell("greet; find /var/fnplane -name 'observer*' -o -name weights") == "hi"


def test_a_failed_install_shows_its_cause_and_no_secret(rig, new_project, index):
    project = new_project()
    index.add_sdist(
        "broken", on_build="raise SystemExit('No compiler for ' + open('/var/secrets/secrets.json').read())"
    )
    project.write(requirements(index, "broken"))
    output = project.deploy(code=1, secrets=["TOKEN"])
    assert all(it in output for it in ("cannot be installed", "Failed to", 'No compiler for {"TOKEN": "***"}')), output
    assert TOKEN not in output + json.dumps(project.newest_version().events())

    without_shell = ContainerImage([layer(lambda files: files.write("/etc/passwd", "root:x:0:0::/:/bin/sh\n"))])
    without_glibc = ContainerImage([layer(lambda files: files.base())])
    for image, cause in ((without_shell, "has no /bin/sh"), (without_glibc, "cannot run uv")):
        name = rig.public.push(image, "acme/unfit:1")
        assert cause in project.deploy(code=1, secrets=["TOKEN"], baseImage=name)


@on_one_engine
def test_an_install_outlasts_the_startup_timeout_and_ends_with_its_agent_or_its_instance(rig, new_project, index):
    project, agent_host = new_project(), rig.agent_host
    with PackageIndex((CONTROL_PLANE_ADDRESS, 0)) as gate:
        build = f"import os, time\nwhile os.system('wget -qO- {gate.origin}/files/'+os.uname()[1]): time.sleep(0.1)"
        index.add_sdist("slow", on_build=build)
        project.write(requirements(index, "slow"))

        def next_installer(*known):
            """Wait until a build has asked the gate, and return its host name, which is its container's id."""
            return until(lambda: {it.path.removeprefix("/files/") for it in gate.asked} - set(known)).pop()

        # The server listens where the agent cannot reach it, so the instance fails once its time has run out.
        fields = {"secrets": ["TOKEN"], "startupTimeout": "2s", "env": {"HOST": "127.0.0.1"}}
        deploying = rig.plane.threads.submit(project.deploy, code=1, **fields)
        first = next_installer()
        agent_host.agent.kill()
        agent_host.start_agent()
        second = next_installer(first)
        assert agent_host.engine.containers() == [second]
        function = project.newest_version()
        throughout(3, lambda: not function.events("Failed"))
        gate.add_file(second, b"")
        assert "must listen on 0.0.0.0" in deploying.result(2 * DEADLINE)
        assert function.events("Installed")

        index.add_sdist("slow", "2.0", on_build=build)
        project.write(requirements(index, "slow==2.0"))
        deploying = rig.plane.threads.submit(project.deploy, code=1, **fields)
        next_installer(first, second)
        project.newest_version().undeploy()
        deploying.result(DEADLINE)
        until(lambda: not rig.leftovers())


@on_one_engine
def test_a_rebuilt_image_gets_its_own_environment_and_an_unprivileged_agent_removes_both(rig, new_project, index):
    def build_image(version):
        packages = layer(lambda files: files.write(f"{IMAGE_PACKAGES}/preinstalled.py", f"print({version})"))
        return rig.agent_host.engine.load(python_image(packages, user="999", entrypoint=["false"]), "localhost/base:1")

    def cached(pattern):
        return matching(rig.agent_host.data_dir / "bundles", pattern)

    project = new_project()
    project.write(requirements(index, "greeter") | {"model/weights": "w" * (11 << 20)})
    without_override = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"]
    private_umask = ["sh", "-c", 'umask 077; exec "$@"', "sh"]
    with restarted_agent(rig.agent_host, *without_override, *private_umask, model_idle_timeout="PT1S"):
        for version in (1, 2):
            project.write({"version": str(version)})
            assert "Installed" in project.deploy(secrets=["TOKEN"], baseImage=build_image(version))
            script = "mkdir -m 700 own; touch own/file; id -u; greet; python -m preinstalled; head -c 1 model/weights"
            assert project.shell(script).split() == ["999", "hi", str(version), "w"]
        rig.agent_host.agent.stop()
        rig.agent_host.start_agent()
        until(lambda: len(cached("*/python/*/*/bin/greet")) == 1)
        throughout(2, lambda: project.shell("greet") == "hi")

        # The agent does not see this container exit, and must still remove the files that it has no right to.
        assert project.shell("mkdir -p -m 700 own; touch own/file; ls own") == "file"
        rig.agent_host.agent.kill()
        rig.agent_host.engine.docker("rm", "--force", *rig.agent_host.engine.containers())
        rig.agent_host.start_agent()
        rig.plane.clear()
        until(lambda: not rig.leftovers() and not [*cached("*/python/*"), *cached("*/trash/*")])
