"""Checks of assets, telemetry and logs that must pass for any container, in an engine or in a pod."""

import json

from tests.e2e import logs
from tests.e2e.logs import texts
from tests.e2e.otlp import add_telemetry, using
from tests.e2e.plane import ok
from tests.e2e.tasks import Task
from tests.waiting import until


def check_exports(rig, sink, restart_agent, gpu):
    """Check that functions and tasks export masked logs, metrics and traces, and only to allowed hosts.

    The agent must allow the sink's port, and must not allow the next port.
    """
    telemetry = add_telemetry(rig.plane, sink.url)
    barred = add_telemetry(rig.plane, f"{sink.url.rpartition(':')[0]}:{sink.server_port + 1}")
    function = rig.function(telemetries=using(telemetry), secrets=[{"name": "A", "value": "hush-old"}]).deploy(**gpu)

    def say(words):
        ok(function.call("/say", params={"words": words}))

    seen = ok(function.call())
    (span,) = until(sink.spans)
    assert seen["headers"]["traceparent"] == f"00-{span.trace_id.hex()}-{span.span_id.hex()}-01"
    until(lambda: sink.calls_counted(function) == 1)
    read = function.call("/read", params={"path": "/var/secrets/accounts-secrets.json"})
    assert seen["environment"]["PYTHONUNBUFFERED"] == "1"
    assert json.loads(ok(read)) == {telemetry["name"]: "t0ken"}

    say("twice\ntwice")
    until(lambda: sink.lines() == ["loading the model", "twice", "twice"])
    rotation = {"secrets": [{"name": "A", "value": "hush-new"}]}
    ok(rig.plane.http.put(f"/v2/nvcf/secrets/{function.ids}", json=rotation), 204)
    until(lambda: ok(function.call())["secrets"] == {"A": "hush-new"})
    restart_agent()
    until(lambda: function.call().status_code == 200)
    say("später")
    say(f"{'.' * 16_380}hush-old hush-new t0ken")
    function.call("/crash")
    until(lambda: "out of cheese" in sink.lines())
    said = "loading the modeltwicetwicespäter*** *** ***out of cheese"
    assert "".join(sink.lines()).replace(".", "").startswith(said)
    assert "...*** *** ***\nout of cheese" in until(lambda: function.events("Failed"))[0]["message"]
    assert "".join(texts(logs.read(rig.plane, function))).replace(".", "").startswith(said)
    assert not function.events("TelemetryFailed")
    rig.plane.clear()

    refusing = rig.function(telemetries=using(barred, "metrics")).deploy(**gpu)
    assert "FNPLANE_ALLOWED_HOSTS" in until(lambda: refusing.events("TelemetryFailed"))[0]["message"]
    stray = rig.function(containerImage=f"127.0.0.1:{sink.server_port}/acme/model:1").deploy("ERROR", **gpu)
    assert f"FNPLANE_ALLOWED_HOSTS=127.0.0.1:{sink.server_port} " in stray.trouble()
    rig.plane.clear()

    failing = {"containerImage": rig.image, "containerEnvironment": [{"key": "EXIT_AT_BOOT", "value": "3"}]}
    task = Task(rig.plane, failing | {"gpuSpecification": gpu, "telemetries": using(telemetry)})
    task.error()
    assert sorted(sink.lines(task)) == ["loading the model", "weights are missing"]
    assert [span.status.code for span in sink.spans(task)] == [2]
    ok(rig.plane.http.delete(task.path), 204)
