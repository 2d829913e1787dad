"""Tests of `fnplane deploy` with an uploaded folder that runs as a process, and of `--watch` and `fnplane prune`."""

import os
import re
import shutil
import signal
import time
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from fnplane.bundling.folder import Folder
from fnplane.bundling.upload import LocalBundle
from fnplane.client import Invalid
from fnplane_contracts.bundles import CHUNK_BYTES
from tests.support.bundles import Bundle
from tests.support.cli_runner import (
    admin,  # noqa: F401 (A fixture.)
    home,  # noqa: F401 (A fixture.)
    run,
    run_json,
)
from tests.support.commands import Daemon, Up
from tests.support.folders import UserFolder
from tests.support.machine_faults import SmallDisk
from tests.support.plane import ok
from tests.support.servers.package_index import PackageIndex, source_tree
from tests.support.teams import Team
from tests.support.waiting import DEADLINE, until

pytestmark = pytest.mark.slow

WEIGHTS_BYTES = 11 * 2**20
FIRST_BYTE = "open('weights', 'rb').read(1).decode()"


@pytest.fixture
def folder(admin, tmp_path):  # noqa: F811
    with closing(UserFolder(admin, tmp_path)) as folder:
        yield folder


@pytest.fixture
def index():
    with PackageIndex(login=("ci", "s3cret/p@ss word")) as index:
        yield index


def require(folder, index, *packages):
    folder.describe(secrets=["INDEX_TOKEN"])
    folder.write("requirements.txt", "\n".join([f"--index-url {index.url_with('ci:${INDEX_TOKEN}')}", *packages]))
    os.environ["INDEX_TOKEN"] = index.login[1]


@pytest.fixture(autouse=True)
def _restores_the_token(monkeypatch):
    monkeypatch.setenv("INDEX_TOKEN", "")


@pytest.mark.also_distributed
def test_what_an_instance_writes_never_changes_the_bundle(folder):
    folder.write("weights", b"w" * WEIGHTS_BYTES)
    folder.write("notes.txt", "uploaded")
    folder.write(".env", "TOKEN=private")
    folder.write("data/rows.csv", "1")
    folder.describe(ignore="data")
    deployed = folder.deploy()
    assert deployed["runtime"] == "process"
    assert "Runtime: process." in deployed["output"]
    assert re.search(r"Left out: data.*\.env", deployed["output"])
    assert folder.evaluate("sorted(os.listdir())") == ["main.py", "notes.txt", "weights"]

    assert folder.evaluate("open('notes.txt', 'w').write('changed')") == 7
    assert folder.evaluate("open('weights', 'r+b').write(b'x')") in ("OSError", "PermissionError")
    assert folder.evaluate("os.replace('notes.txt', 'weights')") is None
    assert folder.evaluate(FIRST_BYTE) == "c"

    shutil.rmtree(folder.directory)
    folder.replace_instance()
    assert folder.evaluate(f"[{FIRST_BYTE}, open('notes.txt').read()]") == ["w", "uploaded"]


def test_only_a_change_of_uploaded_files_makes_a_version_and_only_that_change_is_sent(folder):
    folder.write("weights", os.urandom(WEIGHTS_BYTES))
    assert "Uploaded 11.0 MiB" in folder.deploy()["output"]
    for path in (".git/HEAD", "__pycache__/main.pyc", "deploy.log"):
        folder.write(path, "1")
    (folder.directory / "main.py").touch()
    folder.describe(maxInstances=2)
    assert folder.deploy()["changes"] == ["maxInstances"]
    assert len(folder.versions()) == 1

    folder.edit('"one"', '"two"')
    assert folder.deploy("--dry-run")["changes"] == ["code"]
    changed = folder.deploy()
    assert re.search(r"Uploaded \d+ bytes", changed["output"])
    assert "Downloading 1 of the bundle's files" in changed["output"]
    assert folder.evaluate("GREETING") == "two"


def test_requirements_are_resolved_once_and_installed_once(folder, index):
    script = "def main():\n    import runpy; runpy.run_path('main.py', run_name='__main__')\nVERSION = 1\n"
    index.add_wheel("serving", "1", files={"serving.py": script}, scripts={"serve": "serving:main"})
    require(folder, index, "serving")
    folder.describe(command="serve")
    output = folder.deploy()["output"]
    assert "Resolving requirements.txt" in output
    assert "Installed the Python environment" in output
    assert folder.evaluate("__import__('serving').VERSION") == 1
    assert folder.evaluate("__import__('pydantic')") == "ModuleNotFoundError"  # The agent's packages are hidden.
    assert index.login[1] not in str(folder.versions()[0].raw)

    newer = {"serving.py": script.replace("= 1", "= 2")}
    index.add_wheel("serving", "2", files=newer, scripts={"serve": "serving:main"})
    index.asked.clear()
    folder.edit('"one"', '"two"')
    assert "Install" not in folder.deploy()["output"]
    assert folder.evaluate("[GREETING, __import__('serving').VERSION]") == ["two", 1]
    assert not index.asked

    assert "requirements" in folder.deploy("--upgrade")["changes"]
    assert folder.evaluate("__import__('serving').VERSION") == 2
    run("rollback", folder.name)
    assert folder.evaluate("__import__('serving').VERSION") == 1


def test_package_in_the_folder_is_installed_from_each_version(folder):
    folder.write("requirements.txt", "--no-index\n-e ./helper")
    for number in (1, 2):
        for path, text in source_tree("helper", files={"helper_module.py": f"N = {number}"}).items():
            folder.write(f"helper/{path}", text)
        folder.deploy()
        assert folder.evaluate("__import__('helper_module').N") == number


def test_install_does_not_count_against_the_startup_timeout(folder, index):
    index.add_sdist("slow", on_build="import time; time.sleep(7)")
    require(folder, index, "slow")
    folder.describe(startupTimeout="6s")
    assert "Failed" not in folder.deploy()["output"]


def test_failed_install_prints_the_installers_message_without_the_secret(folder, index):
    folder.deploy()
    index.add_sdist(
        "broken", on_build="import os; raise SystemExit('No compiler. ' + open(os.environ['NETRC']).read())"
    )
    require(folder, index, "absent")
    assert "absent was not found" in " ".join(folder.fails_to_deploy().split())
    assert len(folder.versions()) == 1

    require(folder, index, "broken")
    output = folder.fails_to_deploy()
    assert "Python environment cannot be installed" in output
    assert "No compiler. machine 127.0.0.1 login ci password" in output
    assert "s3cret" not in output
    assert folder.evaluate("GREETING") == "one"


def test_requirements_none_installs_nothing(folder):
    folder.write("requirements.txt", "--no-index\nabsent")
    folder.describe(requirements="none")
    folder.deploy()
    assert "environment" not in folder.versions()[0].raw["bundle"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"command": ".venv/bin/python main.py"}, "Write `python` in its place"),
        ({"runtime": "container"}, "No cluster that fits runs containers"),
        ({"baseImage": "team/base:1"}, "No cluster that fits runs containers"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "CUDA_VISIBLE_DEVICES"),
        ({"clusters": "elsewhere"}, "clusters"),
        ({"requirements": "missing.txt"}, "missing.txt"),
    ],
)
def test_mistake_is_refused_before_anything_is_uploaded(folder, fields, message):
    folder.write(".venv/pyvenv.cfg", "")
    folder.write(".venv/bin/python", "")
    folder.write("unique", folder.name)
    folder.describe(**fields)
    before = {bundle.digest for bundle in folder.api.storage().bundles}
    assert message in folder.fails_to_deploy()
    assert {bundle.digest for bundle in folder.api.storage().bundles} <= before
    assert folder.name not in [function.name for function in folder.api.functions()]


def test_team_key_cannot_run_a_folder_as_a_process(folder):
    key = folder.plane.key("register_function", "deploy_function", "list_functions_details")["value"]
    assert "run_process" in folder.fails_to_deploy(code=4, env={"FNPLANE_TOKEN": key})


def test_interrupted_upload_is_resumed_and_a_changed_file_is_noticed(folder):
    folder.write("weights", os.urandom(3 * CHUNK_BYTES))
    scanned = Folder.scan(folder.directory, skip=[folder.directory / "fnplane.yaml"])
    bundle = LocalBundle(scanned, scanned.manifest(), None)
    weights = bundle.manifest.file("weights")
    folder.api.begin_upload(bundle.digest, bundle.encoded_manifest)
    for number in (0, 2):
        folder.api.upload_chunk(bundle.digest, weights.chunks[number], scanned.read_chunk(weights, number))
    folder.api.upload_chunk(
        bundle.digest,
        *next((it.chunks[0], scanned.read_chunk(it, 0)) for it in bundle.manifest.files if it.path == "main.py"),
    )

    content = (folder.directory / "weights").read_bytes()
    folder.write("weights", bytes(len(content)))
    with pytest.raises(Invalid, match="weights"):
        bundle.upload(folder.api, lambda _: nullcontext(lambda _: None))
    folder.write("weights", content)
    assert "Uploaded 8.0 MiB" in folder.deploy()["output"]


def test_watch_redeploys_on_each_save_follows_the_logs_and_survives_mistakes(folder, tmp_path):
    plane = folder.plane
    watch = Daemon(tmp_path, "deploy", folder.directory, "--watch", server=plane.url, token=plane.token).start()
    try:
        watch.until_output_matches("Greeting is one")
        folder.write("fnplane.yaml", "name: [")
        watch.until_output_matches("is not YAML")
        folder.edit('GREETING = "one"', 'GREETING = "never"; __import__("time").sleep(3600)')
        folder.describe()
        until(lambda: len(versions := folder.versions()) > 1 and folder.api.describe(versions[-1]).instances)
        folder.edit('GREETING = "never"; __import__("time").sleep(3600)', 'GREETING = "1"')
        watch.until_output_matches("Its files changed while it was starting")
        for number in (1, 2):
            watch.until_output_matches(rf"(?s)(takes all calls.*){{{number + 1}}}")
            folder.edit(f'GREETING = "{number}"', f'GREETING = "{number + 1}"')
        watch.until_output_matches("Greeting is 3")
        until(lambda: len(folder.versions()) == 3 and watch.output.count("takes all calls") == 4)
        watch.process.send_signal(signal.SIGINT)
        assert watch.process.wait(DEADLINE) == 130
    finally:
        watch.kill()
    assert "Traceback" not in watch.output
    assert folder.evaluate("GREETING") == "3"


def test_prune_frees_unfinished_uploads_and_with_keep_old_versions(plane, monkeypatch, home):  # noqa: F811
    team = Team(plane)
    monkeypatch.setenv("FNPLANE_SERVER", plane.url)
    monkeypatch.setenv("FNPLANE_TOKEN", team.key["value"])
    bundles, function = [Bundle({"weights": bytes([number]) * 2**20}) for number in range(4)], None
    for bundle in bundles:
        bundle.upload(team)
    for bundle in bundles[:3]:
        path = f"/v2/nvcf/functions/{function['id']}/versions" if function else "/v2/nvcf/functions"
        function = ok(team.ask("POST", path, {"name": "old", "inferenceUrl": "/"} | bundle.program()))["function"]

    shown = run("prune", "--dry-run").stdout
    assert "Uploads use 4.0 MiB of 500.0 GiB." in shown
    assert bundles[3].digest[:8] in shown
    assert "Pruning would free 1.0 MiB." in shown
    assert run("prune", code=None).exit_code != 0  # It asks first.
    assert "Freed 1.0 MiB." in run("prune", "--yes").stdout
    assert "Nothing is unused." in run("prune").stdout

    pruned = run_json("prune", "--keep", 1, "--yes")
    assert pruned["bundles"] == [bundles[0].digest, bundles[1].digest]
    assert pruned["freedBytes"] // 2**20 == 2
    bundles[2].assert_stored(team)


def test_process_listens_only_on_loopback_even_if_its_command_names_every_address(folder):
    folder.describe(command="python main.py 0.0.0.0 --bind=0.0.0.0:$PORT ${HOST} 10.0.0.0 0.0.0.0/0 '$HOSTNAME'")
    folder.deploy()
    *arguments, port = folder.evaluate("[*__import__('sys').argv[1:], os.environ['PORT']]")
    assert arguments == ["127.0.0.1", f"--bind=127.0.0.1:{port}", "127.0.0.1", "10.0.0.0", "0.0.0.0/0", "$HOSTNAME"]


def test_env_file_gives_variables_and_stays_on_this_machine(folder):
    folder.write("keys.txt", "API_KEY='a b'\n")
    folder.describe(envFile="keys.txt", command="python main.py \\\n  --fast\n")
    folder.deploy()
    seen = folder.evaluate("[os.getenv('API_KEY'), os.listdir(), __import__('sys').argv[1:]]")
    assert seen == ["a b", ["main.py"], ["--fast"]]


def test_prune_keeps_the_version_that_a_rollback_needs(folder):
    folder.deploy()
    folder.edit('"one"', '"two"')
    folder.deploy()
    folder.edit('"two"', "1 / 0")
    folder.fails_to_deploy()
    assert {it.id for it in folder.versions()}.isdisjoint(run_json("prune", "--keep", 1, "--dry-run")["versions"])


def test_credential_of_an_index_goes_with_an_instance_that_is_stopped_while_installing(folder, index, tmp_path):
    found = tmp_path / "netrc-path"
    build = f"import os, time; open('{found}~', 'w').write(os.environ['NETRC']); os.rename('{found}~', '{found}')"
    index.add_sdist("stuck", on_build=f"{build}; time.sleep(3600)")
    require(folder, index, "stuck")
    plane = folder.plane
    deploying = Daemon(tmp_path, "deploy", folder.directory, server=plane.url, token=plane.token).start()
    try:
        until(found.exists)
    finally:
        deploying.kill()
    netrc = Path(found.read_text())
    assert "password" in netrc.read_text()
    folder.api.delete(folder.versions()[0])
    until(lambda: not netrc.exists())


@pytest.mark.real
def test_host_evicts_an_idle_bundle_to_make_room_for_a_new_one(tmp_path, home, monkeypatch):  # noqa: F811
    with SmallDisk(tmp_path / "data" / "bundles") as disk, Up(tmp_path) as up:
        monkeypatch.setenv("FNPLANE_SERVER", up.plane.url)
        monkeypatch.setenv("FNPLANE_TOKEN", up.plane.token)
        size = shutil.disk_usage(disk.path).free * 6 // 10
        with closing(UserFolder(up.plane, tmp_path)) as folder:
            folder.write("weights", b"a" * size)
            folder.deploy()
            folder.write("weights", b"b" * size)
            assert "the disk has room for" in folder.fails_to_deploy()
            assert folder.evaluate(FIRST_BYTE) == "a"

            folder.api.undeploy(folder.versions()[0], graceful=False)
            until(lambda: not any((up.data_dir / "instances").iterdir()))
            for stamp in disk.path.glob("*/used/*"):
                os.utime(stamp, (time.time() - 60,) * 2)
            folder.deploy()
            assert folder.evaluate(FIRST_BYTE) == "b"


def test_process_never_reuses_the_pins_of_a_container_which_any_key_could_have_forged(folder, index):
    index.add_wheel("serving")
    require(folder, index, "serving")
    folder.deploy()
    (genuine,) = folder.versions()
    forged = {name: genuine.raw[name] for name in ("name", "inferenceUrl", "containerArgs", "bundle")}
    forged |= {"containerImage": "team/base:1", "secrets": [{"name": "INDEX_TOKEN", "value": "x"}]}
    folder.api.register(forged, version_of=genuine.function_id)
    folder.api.delete(genuine)
    assert "Resolving requirements.txt" in folder.deploy()["output"]
