"""Tests of batch tasks that run as processes."""

import json
import sys
from uuid import uuid4

import pytest

from fnplane_core.identity.keys import TASKS_SERVICE
from tests.support.commands import Up
from tests.support.fake_agent import FakeCluster
from tests.support.plane import bearer, in_days, ok, processes_in, refused
from tests.support.tasks import EXAMPLE, ON_CPU, TASKS, Task, check_example_task
from tests.support.waiting import throughout, until

L40S = {"gpu": "L40S", "instanceType": "NCP.GPU.L40S_1x"}
IMAGE = {"name": "job", "gpuSpecification": ON_CPU, "containerImage": "registry.example/job"}


@pytest.mark.also_distributed
def test_a_real_job_reports_progress_writes_results_and_completes(plane):
    definition = {
        "containerImage": f"process://{EXAMPLE.parent}",
        "containerArgs": f"{sys.executable} job.py",
        "containerEnvironment": [{"key": "EPOCH_SECONDS", "value": "0.2"}],
    }
    task = Task(plane, definition | {"maxQueuedDuration": "P3D"})
    assert (task.created["status"], task.created["maxQueuedDuration"]) == ("QUEUED", "PT72H")
    check_example_task(task)
    link = task.results()[-1]["downloadUrl"]
    ok(plane.http.delete(task.path), 204)
    refused(plane.http.get(link), 404, "There is no task")
    until(lambda: not task.leftover_dirs_in(plane.directory))


def test_exit_code_decides_the_status_and_a_failure_includes_the_last_log_lines(plane):
    quiet = Task.process(plane, "print(json.dumps(dict(os.environ)), file=open('environment', 'w'))")
    failing = Task.process(plane, "report(100); print('no space left'); sys.exit(3)")
    assert quiet.until("COMPLETED")["resultHandlingStrategy"] == "UPLOAD"
    assert (quiet.results(), len(quiet.events())) == ([], 2)
    seen = json.loads((quiet.directory / "environment").read_text())
    assert (seen["NVCT_TASK_ID"], seen["NVCT_TASK_NAME"], seen["NVCT_NCA_ID"]) == (quiet.id, "job", "nvcf-default")
    assert failing.error() == "The task exited with code 3. Last log lines:\nno space left"
    assert failing.events()[-1].startswith("Changing status from 'RUNNING' to 'ERRORED' with error 'The task exited")


def test_a_broken_progress_file_fails_the_task_with_the_reason(plane):
    cases = {
        "write('{')": "it is not JSON",
        "report(50); wait('told'); report(40)": "fallen from 50 to 40",
    }
    tasks = [Task.process(plane, f"mark(results / 'a'); {program}; wait('never')") for program in cases]
    until(tasks[1].results)
    tasks[1].touch("told")
    for task, reason in zip(tasks, cases.values(), strict=True):
        assert reason in task.error()
        assert task.files() == {"a": b"x"}


def test_result_name_that_is_not_a_results_subdirectory_uploads_no_files(plane):
    programs = {
        "../..": "pass",
        "epoch 1": "pass",
        "absent": "pass",
        "link": "(results / 'link').symlink_to(os.getcwd()); mark('private')",
    }
    tasks = {name: Task.process(plane, f"{program}; report(1, name={name!r})") for name, program in programs.items()}
    for name, task in tasks.items():
        task.until("COMPLETED")
        assert ([result["name"] for result in task.results()], task.files()) == ([name], {})


def test_whatever_is_written_after_a_report_is_uploaded_too(plane):
    """Check that files which a task writes after its last progress report are uploaded too.

    A task gets SIGTERM if it is still running 5 s after reporting 100%. This task ignores the signal, so that it can
    write its files even on a slow machine.
    """
    program = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
(results / "out").mkdir(); (results / "out" / "a").write_text("a")
report(100, name="out", metadata={"loss": float("nan")}); wait("told")
(results / "out" / "b").write_text("b"); (results / "model").write_text("m")"""
    task = Task.process(plane, program)
    until(task.results)
    task.touch("told")
    task.until("COMPLETED")
    until(lambda: not task.get()["resultsPending"])
    named, rest = task.results()
    assert (named["metadata"], task.download(named)) == ({"loss": None, "percentComplete": 100}, {"a": b"a"})
    assert task.download(rest) == {"out/b": b"b", "model": b"m"}


@pytest.mark.also_distributed
def test_cancelled_task_gets_its_grace_period_and_later_progress_is_ignored(plane):
    program = """
signal.signal(signal.SIGTERM, lambda *_: (report(100, name="late"), mark("told")))
report(10, name="first", metadata={"step": 1})
wait("go")"""
    task, stubborn = Task.process(plane, program), Task.process(plane, program, terminationGracePeriodDuration="PT1S")
    (instance,) = task.until("RUNNING")["instances"]
    assert instance["taskId"] == task.id
    assert ok(plane.http.post(f"{task.path}/cancel"))["task"]["status"] == "CANCELED"
    stubborn.until("RUNNING")
    stubborn.cancel()
    stubborn.until_no_instances()
    assert processes_in(stubborn.directory) == []
    until(lambda: task.marks("told"))
    assert processes_in(task.directory)
    task.touch("go")
    task.until_no_instances()
    assert (task.marks("told"), processes_in(task.directory)) == (1, [])
    assert (task.get()["status"], task.get()["percentComplete"]) == ("CANCELED", 10)
    assert [(it["name"], it["metadata"]) for it in task.results()] == [("first", {"step": 1, "percentComplete": 10})]
    refused(plane.http.post(f"{task.path}/cancel"), 400, "already ended")


@pytest.mark.also_distributed
def test_tasks_queue_for_busy_gpus_and_end_at_their_queue_or_runtime_limit(plane):
    first = Task.process(plane, "wait('go')", gpuSpecification=L40S)
    first.until("LAUNCHED")
    second = Task.process(plane, "pass", gpuSpecification=L40S)
    impatient = Task.process(plane, "pass", gpuSpecification=L40S, maxQueuedDuration="PT1S")
    endless = Task.process(plane, "report(1); wait('never')", maxRuntimeDuration="PT1S")
    assert "maxQueuedDuration" in impatient.until("EXCEEDED_MAX_QUEUED_DURATION")["healthInfo"]["error"]
    assert "needs 1 L40S" in until(lambda: second.get().get("healthInfo"))["error"]
    assert second.get()["status"] == "QUEUED"
    first.touch("go")
    assert "healthInfo" not in second.until("COMPLETED")
    endless.until("EXCEEDED_MAX_RUNTIME_DURATION")
    endless.until_no_instances()


@pytest.mark.also_distributed
def test_secrets_reach_a_task_and_are_updated_while_it_runs(plane):
    program = """
read = lambda: json.load(open(os.environ["SECRETS_PATH"]))
report(1, metadata=read())
while "B" not in read(): time.sleep(0.02)
report(2, metadata=read())"""
    task = Task.process(plane, program, secrets=[{"name": "A", "value": "one"}])
    task.until("RUNNING")
    path, more = f"/v1/nvct/secrets/tasks/{task.id}", {"secrets": [{"name": "B", "value": "two"}]}
    ok(plane.http.put(path, json=more), 204)
    assert task.until("COMPLETED")["secrets"] == ["A", "B"]
    assert task.results()[-1]["metadata"] == {"A": "one", "B": "two", "percentComplete": 2}
    refused(plane.http.put(path, json=more), 400, "already ended")


@pytest.mark.also_distributed
def test_lists_come_in_order_and_in_pages_and_keys_reach_what_they_cover(plane):
    tasks = [Task(plane, IMAGE) for _ in range(3)]
    ok(plane.http.post(f"{tasks[1].path}/cancel"))
    page = ok(plane.http.get(TASKS, params={"limit": 2}))
    rest = ok(plane.http.get(TASKS, params={"limit": 2, "cursor": page["cursor"]}))
    assert [it["id"] for it in page["tasks"] + rest["tasks"]] == [task.id for task in reversed(tasks)]
    assert "cursor" not in rest
    assert [it["id"] for it in ok(plane.http.get(TASKS, params={"status": "CANCELED", "limit": 1}))["tasks"]] == [
        tasks[1].id
    ]
    refused(plane.http.get(TASKS, params={"cursor": "?"}), 400, "cursor")
    (summary,) = ok(plane.http.post(f"{TASKS}/bulk", json={"taskIds": [tasks[0].id]}))["tasks"]
    assert summary == {"id": tasks[0].id, "name": "job", "status": "QUEUED"}
    refused(plane.http.post(f"{TASKS}/bulk", json={"taskIds": [tasks[0].id, str(uuid4())]}), 404, "There is no task")

    def key(kind, id):
        policy = {"aud": TASKS_SERVICE, "resources": [{"type": kind, "id": id}]}
        policy["scopes"] = ["launch_task", "list_tasks", "task_details"]
        body = {"description": "a test", "expires_at": in_days(1), "authorizations": {"policies": [policy]}}
        headers = {"Key-Issuer-Id": TASKS_SERVICE, "Key-Owner-Id": str(uuid4())}
        return bearer(ok(plane.http.post("/v1/keys", json=body, headers=headers))["value"]) | {
            "host": "tasks.localhost"
        }

    narrow, wide = key("task", tasks[0].id), key("account-tasks", "*")
    assert [it["id"] for it in ok(plane.http.get(TASKS, headers=narrow))["tasks"]] == [tasks[0].id]
    refused(plane.http.get(tasks[2].path, headers=narrow), 403, "do not cover task")
    refused(plane.http.post(TASKS, json=IMAGE, headers=narrow), 403, "do not cover new tasks")
    ok(plane.http.delete(f"{TASKS}/{ok(plane.http.post(TASKS, json=IMAGE, headers=wide))['task']['id']}"), 204)
    process = IMAGE | {"containerImage": "process:///", "containerArgs": "true"}
    refused(plane.http.post(TASKS, json=process, headers=wide), 403, "run_process")
    refused(
        plane.http.get(TASKS, headers=bearer(plane.key("list_tasks")["value"])), 403, "has no policy for this service"
    )


def test_a_bad_task_is_refused_by_field(plane):
    for change, fragment in [
        ({"gpuSpecification": ON_CPU | {"gpu": "TPU"}}, "On offer"),
        ({"gpuSpecification": ON_CPU | {"configuration": {"a": 1}}}, "configuration"),
        ({"helmChart": "oci://a/b"}, "helmChart"),
        ({"containerEnvironment": [{"key": "NVCT_TASK_ID", "value": "x"}]}, "reserved"),
        ({"maxRuntimeDuration": "PT1M", "terminationGracePeriodDuration": "PT2M"}, "terminationGracePeriodDuration"),
        ({"maxQueuedDuration": "PT0S"}, "maxQueuedDuration"),
        ({"resultsLocation": "a/b", "resultHandlingStrategy": "NONE"}, "UPLOAD"),
    ]:
        refused(plane.http.post(TASKS, json=IMAGE | change), 400, fragment)


def fake_running_task(plane, cluster):
    """Start a task on a cluster whose agent is simulated by the test.

    Return three things: the task, its entry in the agent's list of instances, and a callable that sends a report as the
    task's worker would.
    """
    task = Task(plane, IMAGE | {"gpuSpecification": {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x"}})
    (assignment,) = until(lambda: cluster.assignments("PENDING"))
    grant = ok(cluster.ask("POST", f"/instances/{assignment['instanceId']}/assertions/task"))
    cluster.report(assignment, "RUNNING")

    def send_report(**report):
        return ok(plane.anonymous.post("/v1/nvct/worker/news", json=report, headers=bearer(grant["token"])))

    return task, assignment, send_report


@pytest.mark.also_distributed
def test_progress_that_comes_after_the_end_changes_nothing(plane):
    cluster = FakeCluster(plane)
    task, assignment, send_report = fake_running_task(plane, cluster)
    for _ in range(2):
        assert not send_report(progress={"percent": 30, "name": "a"})["isFinal"]
    cluster.report(assignment, "ENDED")
    assert "not started again" in task.error()
    before = task.get(), task.events(), task.results()
    for report in ({"progress": {"percent": 100, "name": "b"}}, {"lingers": True}, {"problem": "late"}):
        assert send_report(**report)["isFinal"]
    assert (task.get(), task.events(), task.results()) == before
    assert (len(task.results()), cluster.assignments()) == (1, [])


@pytest.mark.also_distributed
def test_results_that_several_pods_report_at_once_are_all_kept(plane):
    cluster = FakeCluster(plane)
    task, assignment, send_report = fake_running_task(plane, cluster)
    task.cancel()
    archives = [str(uuid4()) for _ in range(8)]
    rests = [{"percent": 0, "name": "the-rest", "isRest": True, "archive": id} for id in archives]
    assert [it["recorded"] for it in plane.threads.map(lambda rest: send_report(progress=rest), rests)] == archives
    assert sorted(result["resultId"] for result in task.results()) == sorted(archives)

    send_report(hasUnstoredFiles=True)
    cluster.report(assignment, "ENDED")
    until(lambda: not task.get()["resultsPending"])
    assert "ended before all of its files had been stored" in task.get()["resultsError"]


@pytest.mark.also_distributed
def test_a_task_whose_cluster_is_drained_fails_and_is_placed_nowhere_else(plane):
    cluster = FakeCluster(plane)
    task, assignment, _ = fake_running_task(plane, cluster)
    other = FakeCluster(plane, gpu=cluster.gpu)
    cluster.offer(status="CORDON_AND_DRAIN")
    assert task.error() == f"The task was stopped, as cluster {cluster.name} is being drained."
    cluster.report(assignment, "ENDED")
    task.until_no_instances()
    assert other.assignments() == []


@pytest.mark.also_distributed
def test_racing_launches_fill_the_quota_exactly(plane):
    account = f"team-{uuid4().hex[:8]}"
    ok(plane.http.post(f"/v2/nvcf/accounts/{account}", json={"name": account, "maxTasksAllowed": 3}))
    cluster, path = FakeCluster(plane, authorizedNCAIds=[account]), f"/v1/nvct/accounts/{account}/tasks"
    body = IMAGE | {"gpuSpecification": {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x"}}
    responses = list(plane.threads.map(lambda _: plane.http.post(path, json=body), range(12)))
    assert sorted(response.status_code for response in responses) == [200] * 3 + [400] * 9
    refused(plane.http.post(path, json=body), 400, "number of tasks allowed: 3")
    for task in ok(plane.http.get(path))["tasks"]:
        ok(plane.http.delete(f"{path}/{task['id']}"), 204)
    ok(plane.http.delete(f"{path}/{ok(plane.http.post(path, json=body))['task']['id']}"), 204)


@pytest.mark.slow
def test_task_survives_a_stop_and_a_kill_of_the_control_plane_and_runs_once(tmp_path):
    program = """
mark("runs"); (results / "early").mkdir(); mark(results / "early" / "b"); report(10, name="early"); wait("go")
(results / "model").mkdir(); (results / "model" / "a").write_text("weights"); (results / "log").write_text("done")
report(60, name="model")"""
    with Up(tmp_path) as up:
        task = Task.process(up.plane, program)
        lost = Task.process(up.plane, "mark('runs'); wait('never')")
        lingering = Task.process(up.plane, "report(100); wait('never')")
        task.until("RUNNING")
        until(lambda: lost.marks("runs"))
        up.stop()
        up.start()
        lingering.until("COMPLETED")
        lingering.until_no_instances()
        up.kill()
        task.touch("go")
        for process in processes_in(lost.directory):
            process.kill()
        until(lambda: not processes_in(task.directory))
        up.start()

        task.until("COMPLETED")
        _, model, rest = task.results()
        assert (task.download(model), task.download(rest)) == ({"a": b"weights"}, {"log": b"done"})
        assert "killed by signal 9" in lost.error()
        throughout(1, lambda: (task.marks("runs"), lost.marks("runs")) == (1, 1))
        up.stop()


def test_progress_metadata_may_have_more_items_than_a_management_request(plane):
    task = Task.process(plane, 'report(100, name="out", metadata={"labels": [0] * 21_000})')
    task.until("COMPLETED")
    assert until(task.results)[0]["metadata"]["labels"] == [0] * 21_000
