"""Tests of `fnplane task run` with the current folder, and of downloading what the task writes there."""

import re
import shutil
import sys
import zipfile
from pathlib import Path
from uuid import uuid4

import httpx2 as httpx
import pytest

from fnplane_agent.bundles.working_dir import MAX_COPIED_FILE_BYTES
from fnplane_core.identity.keys import TASKS_SERVICE
from tests.support.bundles import BUNDLES, Bundle
from tests.support.cli_runner import admin, home, run, run_failing, run_json  # noqa: F401
from tests.support.plane import bearer, in_days, ok, refused
from tests.support.servers.package_index import PackageIndex
from tests.support.tasks import TASKS, Task
from tests.support.teams import Team
from tests.support.waiting import DEADLINE, until


@pytest.fixture(autouse=True)
def folder(admin, tmp_path, monkeypatch):  # noqa: F811
    (folder := tmp_path / "project").mkdir()
    (folder / "data.txt").write_text(f"submitted {uuid4()}")
    monkeypatch.chdir(folder)
    yield folder
    for task in ok(admin.http.get(TASKS, params={"limit": 1000}))["tasks"]:
        if task["name"] == "folder-job":
            ok(admin.http.delete(f"{TASKS}/{task['id']}"), 204)


def run_task(*arguments, **options):
    return run("task", "run", "folder-job", *arguments, **options)


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def test_the_user_is_told_how_to_get_the_files_and_gets_both_kinds():
    saves = 'echo model > model.pt; echo score > "$NVCT_RESULTS_DIR/model.pt"; exit 3'
    told = re.search(r"`fnplane (task download \w+)`", run_task("--", "sh", "-c", saves, code=1).stderr)
    assert told[0] in run_failing("task", "wait", "folder-job")
    assert not Path("model.pt").exists()
    prefix = f"folder-job-{told[1].split()[-1]}"
    rest, working_dir = f"{prefix}-the-rest.zip", f"{prefix}-working-dir.zip"
    assert run_json(*told[1].split())["files"] == [rest, working_dir]
    assert (contents(rest), contents(working_dir)) == ({"model.pt": "score\n"}, {"model.pt": "model\n"})

    Path(rest).unlink()
    assert "working-dir.zip exists" in run_failing("task", "download", "folder-job")
    assert not Path(rest).exists()
    assert run_json("task", "download", "folder-job", "-o", "a.zip")["files"] == ["a.zip", "a.working-dir.zip"]
    assert run_json("task", "download", "folder-job", "working-dir", "-o", "b.zip")["files"] == ["b.zip"]
    assert contents("b.zip") == {"model.pt": "model\n"}

    run_task("--", "sh", "-c", "echo again > model.pt")
    (second,) = run_json("task", "download", "folder-job")["files"]
    assert (contents(working_dir), contents(second)) == ({"model.pt": "model\n"}, {"model.pt": "again\n"})

    run_task("--", "true")
    until(lambda: not run_json("task", "status", "folder-job")["resultsPending"])
    assert "download" not in run("task", "wait", "folder-job").stderr


def test_a_queued_task_runs_the_folder_as_it_was_submitted(plane, folder, tmp_path, monkeypatch):
    gpus = {"gpu": "H100", "instanceType": "NCP.GPU.H100_4x"}
    blocker = Task.process(plane, "report(1); wait('go')", gpuSpecification=gpus)
    blocker.until("RUNNING")
    submitted = Path("data.txt").read_text()
    (cluster,) = (it["clusterName"] for it in run_json("cluster", "list") if "process" in it["runtimes"])
    run_task("--gpu", "H100=4", "--cluster", cluster, "--detach", "--", "cp", "data.txt", "seen.txt")
    Path("data.txt").write_text("edited")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(folder)
    run("prune", "--yes")
    queued = run_json("task", "status", "folder-job")
    assert (queued["status"], queued["gpuSpecification"]["clusters"]) == ("QUEUED", [cluster])

    blocker.touch("go")
    run("task", "wait", "folder-job")
    assert contents(run_json("task", "download", "folder-job")["file"]) == {"seen.txt": submitted}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("folder-job --gpu TPU", "On offer"),
        ("folder-job --gpu H100:3", "On offer"),
        ("folder-job --cluster nowhere", "clusters open to this account"),
        ("bad/name", "name"),
        ("folder-job --env NVCT_TASK_ID=1", "reserved"),
        ("folder-job --python 2.7", "--python"),
    ],
)
def test_a_wrong_option_is_refused_before_the_upload(plane, arguments, cause):
    def digests():
        return {bundle["digest"] for bundle in ok(plane.http.get(BUNDLES))["bundles"]}

    before = digests()
    assert cause in run("task", "run", *arguments.split(), "--", "true", code=1).stderr
    assert digests() <= before


def test_files_that_hold_secrets_are_not_uploaded(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    for name in ("plain", "tilde", "target"):
        Path(name).write_text(f"the {name} secret")
    Path("link").symlink_to("target")
    Path("task.json").write_text('{"description": "may hold secrets"}')
    secrets = ["--secret", "A=plain", "--secret", "B=~/project/tilde", "--secret", "C=link"]
    assert run_task(*secrets, "--file", "task.json", "--", "ls", "-A").stdout == "data.txt\n"


def test_task_can_save_over_a_large_file_and_the_next_task_gets_the_original():
    Path("model.pt").write_bytes(b"a" * (MAX_COPIED_FILE_BYTES + 1))
    for _ in range(2):
        assert run_task("--", "sh", "-c", "head -c 3 model.pt && echo new > model.pt").stdout == "aaa\n"


def test_key_with_only_a_policy_for_tasks_can_upload_but_not_prune(admin):  # noqa: F811
    def key(*scopes):
        policy = {"aud": TASKS_SERVICE, "resources": [{"type": "account-tasks", "id": "*"}], "scopes": scopes}
        body = {"description": "tasks", "expires_at": in_days(1), "authorizations": {"policies": [policy]}}
        body["audience_service_ids"] = [TASKS_SERVICE]
        value = ok(admin.http.post("/v1/keys", json=body, headers=team.owner))["value"]
        return httpx.Client(base_url=admin.url, headers=bearer(value), timeout=DEADLINE)

    team, bundle = Team(admin), Bundle({"main.py": b"1"})
    with key("launch_task") as launcher, key("list_tasks") as reader:
        bundle.upload(launcher).assert_stored(launcher)
        ok(launcher.post("/v2/nvcf/images/resolve", json={"image": "localhost/job:1"}))
        refused(launcher.delete("/v2/nvcf/bundles"), 403, "no policy for this service")
        refused(bundle.begin(reader), 403, "no policy for this service")
        refused(launcher.get(f"/v2/nvcf/accounts/nvcf-default/bundles/{bundle.digest}"), 403, "no policy")


def test_a_process_image_runs_in_place(folder):
    done = run_task("--image", f"process://{folder}", "--", "touch", "model.pt")
    assert (Path("model.pt").exists(), "The folder has" in done.stderr) == (True, False)
    assert "not an image" in run_task("--image", f"process://{folder}", "--ignore", "a", "--", "true", code=2).stderr


@pytest.mark.slow
def test_the_install_shows_its_progress_and_the_cause_of_a_failure():
    with PackageIndex() as index:
        index.add_wheel("trainer", "1.5")
        index.add_sdist("broken", on_build="raise SystemExit('a compiler is missing')")
        Path("requirements.txt").write_text(f"--index-url {index.url}\ntrainer\n")
        done = run_task("--", "python", "-c", "import trainer; print(trainer.VERSION)")
        assert done.stdout == "1.5\n"
        for text in (done.stderr, run("task", "status", "folder-job").stdout):
            assert re.search(r"Downloading.*Installing the Python.*Installed the Python", text, re.DOTALL), text
            assert "health check" not in text

        index.add_wheel("trainer", "2.0")
        assert run_task("--", "python", "-c", "import trainer; print(trainer.VERSION)").stdout == "1.5\n"

        Path("requirements.txt").write_text(f"--index-url {index.url}\nbroken\n")
        failed = run_task("--", sys.executable, "-V", code=1).stderr
        assert re.search(r"task's Python environment cannot be installed.*a compiler is missing", failed, re.DOTALL)


def test_the_api_joins_a_commands_continued_lines(plane, folder):
    script = "import sys; open('arguments', 'w').write(repr(sys.argv[1:]))"
    definition = {
        "name": "folder-job",
        "gpuSpecification": {"gpu": "CPU", "instanceType": "NCP.CPU_1x"},
        "containerImage": f"process://{folder}",
        "containerArgs": f'{sys.executable} -c "{script}" \\\n  a \\\n  "b c" &&',
    }
    run("task", "wait", ok(plane.http.post(TASKS, json=definition))["task"]["id"])
    assert (folder / "arguments").read_text() == "['a', 'b c', '&&']"
