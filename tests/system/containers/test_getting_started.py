"""Runs the FastAPI guide and the templates of `fnplane init` with a team's key, on a Docker host with fake GPUs."""

import re
import struct
from contextlib import ExitStack, closing

import pytest

from tests.support.commands import fnplane
from tests.support.containers.agent_host import AgentHost
from tests.support.containers.python_image import PYTHON_VERSION, python_image
from tests.support.containers.registry import Registry
from tests.support.containers.rig import CONTROL_PLANE_ADDRESS, PlaintextUp
from tests.support.manual import Terminal, code_blocks
from tests.support.model_folder import model_wheels
from tests.support.network import NamespaceHost
from tests.support.servers.package_index import PackageIndex

pytestmark = pytest.mark.real

GUIDE = "docs/how-to/fastapi.md"
ANSWER = re.compile(r'\{"spam".*?\}')


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """The control plane's address, the key of a team that may use its Docker host, and a package index's URL."""
    directory, image, wheel_directory = tmp_path_factory.mktemp("team"), python_image(), model_wheels()
    with ExitStack() as stack:
        host, up = stack.enter_context(closing(NamespaceHost())), PlaintextUp(directory)
        registry = Registry(CONTROL_PLANE_ADDRESS)
        up.settings |= {"base_image": f"{registry.host}/library/python:{{python}}", "base_python": PYTHON_VERSION}
        up.settings |= {
            "resolve_image_tags": True,
            "plain_http_registries": registry.host,
            "allowed_hosts": registry.host,
        }
        agent_host = stack.enter_context(AgentHost(host, directory, registries=[registry.host]))
        for part in (host.entered(), registry, up):
            stack.enter_context(part)
        index = stack.enter_context(PackageIndex((CONTROL_PLANE_ADDRESS, 0)))
        index.add_directory(wheel_directory)
        registry.push(image, f"library/python:{PYTHON_VERSION}")
        agent_host.join(up, "--allow-plaintext", fake_gpus="L40S=2", allowed_hosts=registry.host)
        for command in (
            "account create vision",
            "cluster open box vision",
            "key create ci --account vision --can deploy",
        ):
            ran = fnplane(*command.split(), data_dir=up.data_dir)
            assert ran.returncode == 0, ran.stderr
        yield up.plane.url, ran.stdout, index
        agent_host.agent.stop()
        up.stop()


@pytest.fixture
def terminal(team, tmp_path):
    """The terminal of a member of the team, who has logged in as the guide says."""
    url, key, index = team
    terminal = Terminal(tmp_path / "home", plane="", UV_DEFAULT_INDEX=index.url)
    terminal.run(code_blocks(GUIDE)[0].replace("https://plane.example.com", url), input=key)
    return terminal


def npy_file(*numbers):
    """Return the bytes of a one-dimensional array in NumPy's file format."""
    header = str({"descr": "<f8", "fortran_order": False, "shape": (len(numbers),)}).encode() + b"\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + struct.pack(f"<{len(numbers)}d", *numbers)


def test_the_fastapi_guide_deploys_changes_and_rolls_back_an_app(team, terminal):
    (app := terminal.home / "app").mkdir()
    (app / "requirements.txt").write_text("fastapi\nuvicorn\nnumpy\n")
    (app / "weights.npy").write_bytes(npy_file(0.5, 0.5, 0.5))
    (app / "main.py").write_text(*code_blocks(GUIDE, "python"))
    (app / "fnplane.yaml").write_text(*code_blocks(GUIDE, "yaml"))
    _, deploy, change, roll_back = code_blocks(GUIDE)
    index = team[2]

    def run(step):
        printed = terminal.run(step, app)
        assert ANSWER.findall(printed) == ANSWER.findall(step) != []
        return printed

    assert "Runtime: container" in run(deploy)
    assert "L40S" in terminal.run("fnplane status spam")
    assert index.downloads("numpy")
    index.asked.clear()
    assert f"Uploaded {(app / 'main.py').stat().st_size} bytes" in run(change)
    run(roll_back)
    assert index.asked == []


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("default", '{"greeting": "Hello, world!"}'),
        ("fastapi", '{"words":5}'),
        ("litserve", '{"words":5,"batch_size":1}'),
        ("task", "estimate.zip"),
    ],
)
def test_a_template_runs_unchanged_in_a_container(terminal, template, expected):
    steps = terminal.run(f"fnplane init my-{template} --template {template}").partition("Next:\n")[2]
    printed = terminal.run(steps)
    assert "Runtime: container" in printed
    assert expected in printed.splitlines()[-1]
