"""Checks of assets, telemetry and logs that are shared by the Docker, Podman and Kubernetes tests."""

import json
import shlex
from itertools import pairwise
from pathlib import PurePosixPath

from tests.support import logs
from tests.support.logs import follow_logs, log_lines, read_logs
from tests.support.otlp import add_telemetry, telemetry_refs
from tests.support.plane import ok
from tests.support.tasks import Task, python_arguments
from tests.support.waiting import until

ASSETS_DIR = PurePosixPath("/var/inf/inputAssets")


def check_assets(function):
    """Check that a call can read its asset (an uploaded input file), and that the instance's copy is then removed.

    `function` must run the test image that `stand_in_image` builds.
    """
    plane = function.plane
    asset = ok(plane.http.post("/v2/nvcf/assets", json={"contentType": "text/plain", "description": "a note"}))
    ok(plane.anonymous.put(asset["uploadUrl"], content=b"the content"))

    def call(**options):
        headers = {"nvcf-input-asset-references": asset["assetId"], "x-options": json.dumps(options)}
        return ok(function.pexec(headers=headers))

    request_headers = call(do="inspect")["headers"]
    assert request_headers["nvcf-asset-dir"] == str(ASSETS_DIR / request_headers["nvcf-reqid"])
    assert request_headers["nvcf-function-asset-ids"] == asset["assetId"]
    assert call(do="shell", command=f"cat {ASSETS_DIR}/$(basename $PWD)/{asset['assetId']}")["output"] == "the content"
    until(lambda: ok(function.call("/shell", params={"command": f"ls {ASSETS_DIR}"})) == {"code": 0, "output": ""})


def check_exports(rig, sink, restart_agent, gpu):
    """Check that functions and tasks export logs, metrics and traces, with secrets masked, only to allowed hosts.

    `sink` is the fake OTLP collector. The caller must configure the agent to allow connections to the port of `sink`.
    The next higher port must not be allowed, because the check uses it as a forbidden destination.

    The check restarts the agent. It also calls `rig.plane.clear()`, which deletes the test's earlier functions and
    tasks.
    """
    telemetry = add_telemetry(rig.plane, sink.url)
    denied_telemetry = add_telemetry(rig.plane, f"{sink.url.rpartition(':')[0]}:{sink.server_port + 1}")
    function = rig.function(telemetries=telemetry_refs(telemetry), secrets=[{"name": "A", "value": "hush-old"}]).deploy(
        **gpu
    )

    def print_in_function(words):
        ok(function.call("/say", params={"words": words}))

    inspected = ok(function.call(headers={"host": "invocation.test"}))
    assert inspected["headers"]["host"] == f"{function.id}.invocation.test"
    (span,) = until(sink.spans)
    assert inspected["headers"]["traceparent"] == f"00-{span.trace_id.hex()}-{span.span_id.hex()}-01"
    until(lambda: sink.response_count(function) == 1)
    response = function.call("/read", params={"path": "/var/secrets/accounts-secrets.json"})
    assert inspected["environment"]["PYTHONUNBUFFERED"] == "1"
    assert inspected["environment"]["FORWARDED_ALLOW_IPS"] == "*"
    assert json.loads(ok(response)) == {telemetry["name"]: "t0ken"}

    print_in_function("twice\ntwice")
    until(lambda: sink.lines() == ["loading the model", "twice", "twice"])
    rotation = {"secrets": [{"name": "A", "value": "hush-new"}]}
    ok(rig.plane.http.put(f"/v2/nvcf/secrets/{function.ids}", json=rotation), 204)
    # On Kubernetes, this may have to wait for the kubelet's periodic sync.
    until(lambda: ok(function.call())["secrets"] == {"A": "hush-new"}, within=120)
    restart_agent()
    until(lambda: function.call().status_code == 200)
    print_in_function("später")
    print_in_function(f"{'.' * 16_380}hush-old hush-new t0ken")
    function.call("/crash")
    until(lambda: "out of cheese" in sink.lines())
    expected_log = "loading the modeltwicetwicespäter*** *** ***out of cheese"
    assert "".join(sink.lines()).replace(".", "").startswith(expected_log)
    assert "...*** *** ***\nout of cheese" in until(lambda: function.events("Failed"))[0]["message"]
    assert "".join(log_lines(logs.read_logs(rig.plane, function))).replace(".", "").startswith(expected_log)
    assert not function.events("TelemetryFailed")
    rig.plane.clear()

    denied_function = rig.function(telemetries=telemetry_refs(denied_telemetry, "metrics")).deploy(**gpu)
    assert "FNPLANE_ALLOWED_HOSTS" in until(lambda: denied_function.events("TelemetryFailed"))[0]["message"]
    denied_image = rig.function(containerImage=f"127.0.0.1:{sink.server_port}/acme/model:1").deploy("ERROR", **gpu)
    assert f"FNPLANE_ALLOWED_HOSTS=127.0.0.1:{sink.server_port} " in denied_image.health_error()
    rig.plane.clear()

    failing = {"containerImage": rig.image, "containerEnvironment": [{"key": "EXIT_AT_BOOT", "value": "3"}]}
    task = Task(rig.plane, failing | {"gpuSpecification": gpu, "telemetries": telemetry_refs(telemetry)})
    task.error()
    assert sorted(sink.lines(task)) == ["loading the model", "weights are missing"]
    assert [span.status.code for span in sink.spans(task)] == [2]
    ok(rig.plane.http.delete(task.path), 204)


FLOOD_LINES = 60_000


def check_function_log(rig, gpu):
    """Check that streaming a function's log live gives the same entries as reading the log afterwards.

    The function's instance crashes and is replaced during the check.
    """
    function = rig.function()
    with follow_logs(rig.plane, function) as follower:
        function.deploy(**gpu)
        ok(function.call("/say", params={"words": f"twice\ntwice\n{'x' * 40_000}"}))
        function.call("/crash")
        until(lambda: log_lines(follower.entries).count("loading the model") == 2, within=120)
    *first_instance_entries, second_instance_entry = entries = read_logs(rig.plane, function)
    assert entries == follower.entries
    assert "".join(log_lines(first_instance_entries)) == f"loading the modeltwicetwice{'x' * 40_000}out of cheese"
    assert second_instance_entry["instanceId"] not in {entry["instanceId"] for entry in first_instance_entries}


def start_log_flood(rig, image, gpu):
    """Start a task that prints `FLOOD_LINES` numbered lines as fast as it can."""
    arguments = shlex.join(python_arguments(f"for number in range({FLOOD_LINES}): print(number)"))
    return Task(rig.plane, {"containerImage": image, "containerArgs": arguments, "gpuSpecification": gpu})


def check_log_flood(rig, task, *, keeps_the_end=True):
    """Check the log of a task that printed lines faster than they could be stored, as `start_log_flood`'s task does.

    The lines must be in order, with a notice wherever some were dropped. The last line must be present too, unless
    `keeps_the_end` is False. Pass False for containerd: when a container exits, containerd drops any output that it has
    not read yet, even in the middle of a line.
    """
    task.until("COMPLETED")
    if keeps_the_end:
        until(lambda: log_lines(read_logs(rig.plane, task, tail=1)) == [str(FLOOD_LINES - 1)])
    entries = read_logs(rig.plane, task, tail=10_000)[: None if keeps_the_end else -1]
    assert int(entries[-1]["line"]) > FLOOD_LINES / 2
    for before, after in pairwise(entries):
        assert "dropped" in before | after or int(after["line"]) == int(before["line"]) + 1
