"""Tests of vanity hosts, which are custom host names for functions.

The tests that use the `hosts` fixture run twice: on `fnplane up`, and behind the gateway of a distributed control
plane.
"""

import json
from uuid import uuid4

import pytest
import yaml

from fnplane_core.files import write_atomically
from tests.support.commands import Up, error_line, fnplane
from tests.support.llms import (
    CHAT,
    COMPLETION_TEXT,
    HELLO,
    MODEL_SERVER,
    check_disconnect_cancels_call,
    last_request,
    llm,
)
from tests.support.plane import ok, refused
from tests.support.waiting import until

pytestmark = pytest.mark.slow

PATHS, OPENAI = {"host": "ai.example.com"}, {"host": "API.example.com:8080"}


class VanityHosts:
    def __init__(self, plane, file, daemons):
        self.plane, self.file, self.daemons = plane, file, daemons

    def write(self, text, expected_log):
        """Replace the file that configures the vanity hosts, and wait until every server has reloaded it.

        A server counts as having reloaded the file when it logs the text `expected_log` one more time.
        """
        before = [daemon.output.count(expected_log) for daemon in self.daemons]
        write_atomically(self.file, text)
        until(lambda: all(it.output.count(expected_log) > n for it, n in zip(self.daemons, before, strict=True)))

    def serve(self, paths=None, **sections):
        vanity = {"ai": PATHS | {"paths": {path[1:]: {"path": path} | it for path, it in (paths or {}).items()}}}
        models = {
            kind: {name: {"modelName": name} | it for name, it in named.items()} for kind, named in sections.items()
        }
        self.write(yaml.dump({"v2config": {"vanity": vanity, "openai": OPENAI | models}}), "Reloaded")

    def chat(self, model, **fields):
        return self.plane.http.post(CHAT, json={"model": model, "messages": HELLO} | fields, headers=OPENAI)


@pytest.fixture(scope="module", params=["up", pytest.param("distributed", marks=pytest.mark.real)])
def vanity_stack(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("vanity")
    (file := directory / "vanity.yaml").write_text("v2config: {}")
    if request.param == "up":
        with Up(directory, vanity_file=file) as up:
            yield VanityHosts(up.plane, file, [up])
            up.stop()
        return
    distributed = request.getfixturevalue("distributed")
    replicas = distributed.replicas["invocation"]

    def restart(vanity_file):
        for replica in replicas:
            replica.kill()
            replica.settings["vanity_file"] = vanity_file
            replica.start()
        distributed.until_ready(*replicas)

    restart(file)
    yield VanityHosts(distributed.plane, file, replicas)
    assert not any("Traceback" in replica.output for replica in replicas)
    restart("")


@pytest.fixture
def hosts(vanity_stack):
    yield vanity_stack
    vanity_stack.plane.clear()


def test_paths_route_to_functions_and_follow_reloads_of_the_file(hosts):
    plane, function = hosts.plane, hosts.plane.probe().deploy()
    target = {"functionID": function.id}
    hosts.serve(
        {
            "/same": target | {"customHeaders": {"X-Tier": "gold"}, "eol": "2999-01-01T00:00:00Z"},
            "/moved": target | {"functionVersionID": function.version_id, "outgoingPathOverride": "/inner"},
            "/job": target | {"usePexec": True},
            "/old": target | {"eol": "2020-01-01T00:00:00Z"},
            "/down": target | {"offlineMessage": "Back at <noon>."},
        }
    )
    response = plane.http.post(
        "/same?a=%20", headers=PATHS | {"function-id": str(uuid4()), "x-tier": "tin"}, content="x"
    )
    seen = ok(response)
    assert (seen["target"], seen["size"], response.headers["deprecation"]) == ("/same?a=%20", 1, "2999-01-01T00:00:00Z")
    assert [value for name, value in seen["headers"] if name in ("x-tier", "function-id")] == ["gold"]
    assert 200 < int(dict(seen["headers"])["nvcf-poll-seconds"]) <= 300
    assert ok(plane.http.post("/moved?b", headers=PATHS))["target"] == "/inner?b"
    assert refused(plane.http.post("/old", headers=PATHS), 410, "reached its end of life")["type"] == "about:blank"
    offline = plane.http.post("/down", headers=PATHS)
    assert (refused(offline, 503, "Back at")["detail"], offline.headers["retry-after"]) == ("Back at <noon>.", "10800")
    refused(plane.anonymous.post("/same", headers=PATHS), 401, "Send an API key or a token")
    refused(plane.http.get("/same", headers=PATHS), 404, "There is no route GET /same")
    refused(plane.http.post("/same"), 404, "There is no route POST /same")
    ok(plane.anonymous.get("/health", headers=PATHS))

    pending = plane.http.post("/job", headers=PATHS | {"nvcf-poll-seconds": "1", "x-probe": '{"do": "hold"}'})
    ok(pending, 202)
    function.touch("go")
    assert ok(plane.http.get(f"/v1/status/{pending.headers['nvcf-reqid']}", headers=PATHS)).isdigit()

    hosts.write("v2config:\n  vanity:\n    ai:\n      hots: ai.example.com\n", "line 4: v2config.vanity.ai.hots")
    ok(plane.http.post("/same", headers=PATHS))
    hosts.serve({"/new": target})
    ok(plane.http.post("/new", headers=PATHS))
    refused(plane.http.post("/same", headers=PATHS), 404, "There is no route POST /same")


def test_models_route_to_functions_and_their_shadows(hosts):
    plane = hosts.plane
    plain, shadow = (plane.probe(containerArgs=MODEL_SERVER).deploy() for _ in range(2))
    limited = llm(plane, config={"tokenRateLimit": "45-D"}).deploy()
    target, advice = {"functionID": plain.id}, {"tooManyRequestsMessage": "Ask for more."}
    hosts.serve(
        chatCompletions={
            "acme/big": target | advice | {"sessionTimeout": 30},
            "shadowed": target | {"shadowModelNames": ["next"]},
            "next": {"functionID": shadow.id},
            "limited": {"functionID": limited.id} | advice,
            "gone": target | {"eol": "2020-01-01T00:00:00Z"},
        },
        imageEdits={"painter": target},
    )
    listed = ok(plane.anonymous.get("/v1/models", headers=OPENAI))["data"]
    assert [model["id"] for model in listed] == ["acme/big", "limited", "next", "painter", "shadowed"]
    assert ok(plane.anonymous.get("/v1/models/acme/big", headers=OPENAI)) == listed[0]
    assert ok(hosts.chat("acme/big"))["model"] == "acme/big"
    assert int(last_request(plain)["by_name"]["nvcf-poll-seconds"]) <= 30
    form = {"files": {"image": ("model", b'name="model"\r\n\r\nother')}, "data": {"model": "painter"}}
    ok(plane.http.post("/v1/images/edits", headers=OPENAI, **form))
    assert last_request(plain)["target"] == "/v1/images/edits"
    refused(hosts.chat("gone"), 410, "reached its end of life")
    refused(hosts.chat("painter"), 404, "There is no such model")
    refused(hosts.chat(None), 400, "model")
    refused(hosts.chat("acme/big", padding="x" * 25 * 2**20), 400, "larger")
    busy = hosts.chat("acme/big", test={"status": 429, "body": json.dumps({"error": {"message": "Busy."}})})
    assert (busy.status_code, busy.json()) == (429, {"error": {"message": "Busy. Ask for more."}})

    response = ok(hosts.chat("limited"))
    assert (response["model"], response["choices"][0]["message"]["content"]) == ("limited", COMPLETION_TEXT)
    # The replica that keeps the bucket learns of the completion's tokens later. A refused call is charged nothing.
    until(lambda: hosts.chat("limited", max_tokens=999).headers["x-ratelimit-remaining-tokens"] == "5")
    assert ok(hosts.chat("limited"), 429)["message"] == "rate limit exceeded Ask for more."

    plain.touch("go")
    # The caller gets its response although the shadow has not responded.
    ok(hosts.chat("shadowed", test={"hold": "head"}))
    until(lambda: shadow.journal("began"))
    assert (last_request(shadow)["body"]["model"], last_request(shadow)["by_name"]["nvcf-shadow"]) == ("next", "true")
    assert "nvcf-shadow" not in last_request(plain)["by_name"]
    assert not shadow.journal("closed")


def test_only_admitted_calls_are_copied_to_the_shadow(hosts):
    shadow = hosts.plane.probe(containerArgs=MODEL_SERVER).deploy()
    limited = llm(hosts.plane, config={"tokenRateLimit": "1000-D"}).deploy()
    once = hosts.plane.probe(containerArgs=MODEL_SERVER, rateLimit={"rateLimit": "1-H", "syncCheck": True}).deploy()
    shadowed = {"limited": limited.id, "once": once.id, "absent": str(uuid4())}
    entries = {name: {"functionID": id, "shadowModelNames": ["next"]} for name, id in shadowed.items()}
    hosts.serve(chatCompletions=entries | {"next": {"functionID": shadow.id}})
    ok(hosts.chat("once", user="first"))
    ok(hosts.chat("once"), 429)
    ok(hosts.chat("limited", max_tokens=5000), 429)
    ok(hosts.chat("absent"), 404)
    ok(hosts.chat("limited", user="last"))
    until(lambda: len(shadow.journal("began")) >= 2)
    assert {entry["tag"] for entry in shadow.journal("began")} == {"first", "last"}


def test_vanity_entry_cannot_bypass_an_llm_functions_routing_and_limits(hosts):
    target = {"functionID": llm(hosts.plane, config={"tokenRateLimit": "1000-D"}).deploy().id}
    plain = {"functionID": hosts.plane.probe(containerArgs=MODEL_SERVER).deploy().id}
    overrides = {"usePexec": {"usePexec": True}, "outgoingPathOverride": {"outgoingPathOverride": "/other"}}
    entries = {name: target | it for name, it in overrides.items()} | {
        f"plain {name}": plain | it for name, it in overrides.items()
    }
    hosts.serve(chatCompletions=entries | {"same": target | {"outgoingPathOverride": CHAT}})
    for field in overrides:
        refused(hosts.chat(field), 400, field)
        ok(hosts.chat(f"plain {field}"))
    assert hosts.chat("same").headers["x-ratelimit-limit-tokens"] == "1000"


def test_a_caller_that_leaves_cancels_its_call(hosts):
    function = hosts.plane.probe(containerArgs=MODEL_SERVER).deploy()
    hosts.serve(chatCompletions={"m": {"functionID": function.id}})
    check_disconnect_cancels_call(function, CHAT, "m", OPENAI["host"])


def test_invalid_vanity_file_stops_start_up(tmp_path):
    (file := tmp_path / "vanity.yaml").write_text("v2config:\n  openai: [")
    assert "line 2" in error_line(fnplane("up", "--data-dir", tmp_path / "data", "--port", 0, vanity_file=file))
