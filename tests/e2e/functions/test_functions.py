"""Tests of function definitions: registration, validation, versions, listing and updates."""

import json
from uuid import uuid4

import pytest

from tests.support.plane import CONTAINER, bearer, ok, refused

CHART = {"name": "chart", "inferenceUrl": "/", "helmChart": "oci://charts.example/a:1", "helmChartServiceName": "entry"}
MODEL = {"name": "m", "version": "1", "uri": "https://models.example/m"}
LLM = CONTAINER | {"functionType": "LLM", "models": [{"name": "m", "llmConfig": {"uris": ["/v1/chat/completions"]}}]}
HEALTH = {"protocol": "HTTP", "uri": "/ok", "port": 9000, "timeout": "PT5S", "expectedStatusCode": 204}
PROCESS = {"containerImage": "process:///srv", "containerArgs": "serve"}


def register(plane, body):
    return plane.http.post("/v2/nvcf/functions", json=body)


@pytest.mark.also_distributed
def test_a_function_comes_back_with_nvcfs_defaults_and_without_unknown_or_empty_fields(plane):
    extras = {
        "unknown": 1,
        "given": [],
        "container_image": 5,
        "inference_url": "a b",
        "id": "mine",
        "tags": [],
        "secrets": [],
        "helmChart": "",
        "description": None,
    }
    function = plane.register(CONTAINER | extras)
    assert function.registered == CONTAINER | {
        "id": function.id,
        "versionId": function.version_id,
        "ncaId": "nvcf-default",
        "status": "INACTIVE",
        "description": "echo",
        "functionType": "DEFAULT",
        "apiBodyFormat": "CUSTOM",
        "healthUri": "/v2/health/ready",
        "health": {
            "protocol": "HTTP",
            "uri": "/v2/health/ready",
            "port": 8000,
            "timeout": "PT10S",
            "expectedStatusCode": 200,
        },
        "createdAt": function.registered["createdAt"],
    }
    assert function.registered["createdAt"].endswith("Z")
    assert ok(plane.http.get(function.path))["function"] == function.registered | {"activeInstances": []}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"health": HEALTH | {"protocol": "http", "odd": 1}, "healthUri": "/old"},
            {"health": HEALTH, "healthUri": "/ok"},
        ),
        ({"healthUri": "/old"}, {"healthUri": "/old"}),
        (
            {"functionType": "streaming", "apiBodyFormat": "predict_v2"},
            {"functionType": "STREAMING", "apiBodyFormat": "PREDICT_V2"},
        ),
        ({"tags": ["a", "b:c=d", "a"]}, {"tags": ["a", "b:c=d"]}),
        ({"inferencePort": 65535, "name": "x" * 128}, {"inferencePort": 65535}),
        ({"description": "<b>'; -- ☃"}, {"description": "<b>'; -- ☃"}),
        (
            {"containerImage": None, "models": [MODEL]},
            {"containerArgs": "tritonserver --model-repository=/config/models"},
        ),
    ],
)
def test_fields_are_read_as_nvcf_reads_them(plane, fields, expected):
    registered = plane.register(CONTAINER | fields).registered
    assert {field: registered[field] for field in expected} == expected


def test_the_default_health_check_follows_the_inference_url_and_port(plane):
    health = plane.register(CONTAINER | {"inferenceUrl": "/grpc", "inferencePort": 8001}).registered["health"]
    assert (health["protocol"], health["port"]) == ("gRPC", 8001)


@pytest.mark.parametrize(
    ("body", "fragment"),
    [
        *((CONTAINER | {"name": name}, "name") for name in [None, "", "x" * 129, 7]),
        *((CONTAINER | {"name": name}, "name: must start with a letter") for name in ["-a", "..", "a b", "a\n"]),
        *((CONTAINER | {"inferenceUrl": url}, "inferenceUrl") for url in [None, "/a b", "/a\r\nx: y", []]),
        *((CONTAINER | {"inferencePort": port}, "inferencePort") for port in [0, 65536, "http", True, 1.5, 10**30]),
        *((CONTAINER | {"containerArgs": args}, "containerArgs") for args in ["say 'hi", "a\0b", ["a"], "a" * 32_769]),
        *((CONTAINER | {"tags": tags}, "tags") for tags in [["a b"], [""], "a", [f"t{n}" for n in range(65)]]),
        *((CONTAINER | {"health": HEALTH | {field: None}}, f"health.{field}") for field in HEALTH),
        *((CONTAINER | {"health": HEALTH | {"timeout": t}}, "timeout") for t in [5, "5s", "PT0S", "P9999999999D"]),
        *(
            (CONTAINER | {"containerEnvironment": variables}, "containerEnvironment")
            for variables in [
                [{"key": "A=B", "value": "x"}],
                [{"key": "A"}],
                [{"key": "A", "value": "x" * 130_000}],
                [{"key": "A", "value": "\0"}],
                [{"key": "A", "value": "1"}, {"key": "A", "value": "2"}],
                [{"key": "NVCF_NCA_ID", "value": "x"}],
            ]
        ),
        (CONTAINER | {"containerImage": None}, "containerImage"),
        (CONTAINER | {"description": "x" * 257}, "description"),
        (CONTAINER | {"functionType": "BATCH"}, "functionType"),
        (CONTAINER | {"functionType": "LLM"}, "models"),
        (CONTAINER | {"models": [MODEL, MODEL]}, "models"),
        (CONTAINER | {"models": [{"name": "m"}]}, "models"),
        (CONTAINER | {"resources": [{"name": "r"}]}, "resources[0]"),
        (CONTAINER | {"helmChartServiceName": "entry"}, "helmChartServiceName"),
        (CONTAINER | {"telemetries": {}}, "telemetries"),
        (CONTAINER | PROCESS | {"containerImage": "process://relative"}, "containerImage"),
        (CONTAINER | PROCESS | {"containerArgs": " "}, "containerArgs"),
        (CONTAINER | PROCESS | {"containerEnvironment": [{"key": "PORT", "value": "1"}]}, "PORT"),
        (CONTAINER | CHART, "helmChart"),
        (CHART | {"containerArgs": "a"}, "containerArgs"),
        (CHART | {"helmChartServiceName": None}, "helmChartServiceName"),
        (CHART | {"helmChart": "ftp://charts.example/a"}, "helmChart"),
        ([], "body"),
    ],
)
def test_invalid_definition_is_refused_with_the_field_name(plane, body, fragment):
    assert refused(register(plane, body), 400, fragment)["detail"].startswith("Validation failed")


def test_a_refusal_does_not_echo_the_value(plane):
    body = CONTAINER | {"secrets": [{"name": "bad name", "value": "hunter2"}], "containerArgs": "'hunter2"}
    response = register(plane, body | {"containerEnvironment": [{"key": "A", "value": ["hunter2"]}]})
    refused(response, 400, "containerArgs: must split")
    assert "hunter2" not in response.text


@pytest.mark.parametrize("body", [b"{", b"\xff\xfe", b'{"name": NaN}', b'{"description": "\\ud800"}', b"", b"null"])
def test_a_body_that_is_not_a_json_object_is_refused(plane, body):
    refused(plane.http.post("/v2/nvcf/functions", content=body), 400, "body")
    refused(plane.anonymous.post("/v2/nvcf/functions", content=body), 401, "Send an API key or a token")


@pytest.mark.also_distributed
def test_a_body_may_reach_its_limits_but_not_pass_them(plane):
    def post(content):
        return plane.http.post("/v2/nvcf/functions", content=content)

    def nested(depth):
        return json.dumps(CONTAINER)[:-1] + ', "unknown": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    largest = json.dumps(CONTAINER).encode().ljust(1024 * 1024)
    ok(post(largest))
    refused(post(largest + b" "), 413, "FNPLANE_MAX_BODY_BYTES")
    refused(post(iter([largest, b" "])), 413, "FNPLANE_MAX_BODY_BYTES")
    ok(post(nested(64)))
    for depth in (65, 10_000):
        refused(post(nested(depth)), 400, "FNPLANE_MAX_JSON_DEPTH")


@pytest.mark.also_distributed
def test_unknown_ids_routes_and_methods_are_refused(plane):
    function = plane.register(CONTAINER)
    problem = refused(plane.http.get(f"/v2/nvcf/functions/{function.id}/versions/{uuid4()}"), 404, "has no version")
    assert (problem["type"], problem["title"]) == ("urn:nv-boot:problem-details:not-found", "Not Found")
    refused(plane.http.get(f"/v2/nvcf/functions/{uuid4()}/versions"), 404, "There is no function")
    refused(plane.http.post(f"/v2/nvcf/functions/{uuid4()}/versions", json=CONTAINER), 404, "There is no function")
    refused(plane.http.get("/v2/nvcf/functions/nonsense/versions"), 400, "functionId")
    refused(register(plane, CONTAINER | {"telemetries": {"logsTelemetryId": str(uuid4())}}), 404, "telemetries")
    refused(plane.http.get("/v2/nvcf/nothing"), 404, "There is no route GET /v2/nvcf/nothing")
    refused(plane.http.patch("/v2/nvcf/functions"), 405, "There is no route PATCH /v2/nvcf/functions")


@pytest.mark.also_distributed
def test_function_lists_its_versions_and_is_deleted_with_the_last(plane):
    first = plane.register(CONTAINER)
    second = plane.register(CHART, version_of=first)
    versions = f"/v2/nvcf/functions/{first.id}/versions"
    assert ok(plane.http.get(versions))["functions"] == [first.registered, second.registered]
    assert ok(plane.http.get("/v2/nvcf/functions/ids"))["functionIds"].count(first.id) == 1
    refused(plane.http.post(versions, json=LLM), 400, "functionType")
    refused(plane.http.post(f"/v2/nvcf/functions/{plane.register(LLM).id}/versions", json=CONTAINER), 400, "LLM")
    for function in (first, second):
        ok(plane.http.delete(function.path), 204)
        refused(plane.http.get(function.path), 404, "has no version")
    refused(plane.http.get(versions), 404, "There is no function")


def test_lists_narrow_by_visibility(plane):
    function = plane.register(CONTAINER)
    for visibility, listed in [("private", True), ("PUBLIC,private", True), ("authorized,public", False)]:
        ids = ok(plane.http.get("/v2/nvcf/functions/ids", params={"visibility": visibility}))["functionIds"]
        assert (function.id in ids) == listed
    refused(plane.http.get("/v2/nvcf/functions?visibility=secret"), 400, "visibility")


@pytest.mark.also_distributed
def test_an_update_replaces_the_tags_and_nothing_else(plane):
    function = plane.register(CONTAINER | {"tags": ["old"]})
    updated = ok(plane.http.put(function.path, json={"tags": ["new"], "description": "ignored"}))["function"]
    assert updated == function.registered | {"tags": ["new"]}
    assert "tags" not in ok(plane.http.put(f"/v2/nvcf/metadata/{function.ids}", json={"tags": []}))["function"]
    refused(plane.http.put(function.path, json={"description": "alone"}), 400, "tags")


def test_instances_are_shown_only_with_the_details_scope(plane):
    function = plane.register(CONTAINER)
    summary = plane.anonymous.get(function.path, headers=bearer(plane.key("list_functions")["value"]))
    assert "activeInstances" not in ok(summary)["function"]


@pytest.mark.also_distributed
def test_a_browser_may_call_from_any_origin(plane):
    preflight = {"origin": "https://app.example", "access-control-request-method": "POST"}
    for path in ["/v2/nvcf/functions", f"/v2/nvcf/pexec/functions/{uuid4()}"]:
        allowed = plane.anonymous.options(path, headers=preflight | {"access-control-request-headers": "authorization"})
        assert allowed.headers["access-control-allow-origin"] in ("*", "https://app.example")
    assert "access-control-allow-origin" not in plane.anonymous.options("/v1/admin/keys", headers=preflight).headers


def llm(uris=("/v1/chat/completions",), **config):
    return LLM | {"models": [{"name": "m", "llmConfig": {"uris": list(uris), **config}}]}


def llm_settings(plane, function):
    found = ok(plane.http.get(function.path))["function"]
    config = found["models"][0]["llmConfig"]
    return config.get("routingMethod"), config.get("tokenRateLimit"), found.get("llmInvocationConfig")


def test_invalid_llm_settings_are_refused_with_the_field_name(plane):
    accounts = {f"a{n}": 1 for n in range(65)}
    priorities = [{"defaultPriority": it} for it in (-1, 2**32, True)]
    priorities += [{"perAccountPriority": {"a": 1}}, {"defaultPriority": 1, "perAccountPriority": accounts}]
    for body, fragment in [
        (llm(uris=[]), "uris"),
        *((llm(routingMethod=method), "routingMethod") for method in ["power-of-n", "fastest", 2]),
        *((llm(tokenRateLimit=rate), "tokenRateLimit") for rate in ["0-S", "5", "5-Y", "5-S,6-S", 5]),
        *((LLM | {"llmInvocationConfig": {"priority": priority}}, "priority") for priority in priorities),
        (CONTAINER | {"llmInvocationConfig": {"priority": {"defaultPriority": 1}}}, "llmInvocationConfig"),
    ]:
        refused(register(plane, body), 400, fragment)

    function = plane.register(llm(tokenizer="t"))
    versions = f"/v2/nvcf/functions/{function.id}/versions"
    refused(plane.http.post(versions, json=llm(["/v1/responses"], tokenizer="t")), 400, "uris")
    refused(plane.http.post(versions, json=llm(tokenizer="other")), 400, "tokenizer")
    update = {"modelName": "m", "llmConfig": {"routingMethod": "random"}}
    for updates, fragment in [
        ([update | {"modelName": "M"}], "no model M"),
        ([update | {"llmConfig": {}}], "routingMethod or tokenRateLimit"),
        ([update | {"llmConfig": {"tokenRateLimit": "1-X"}}], "tokenRateLimit"),
        ([update, update], "twice"),
    ]:
        refused(plane.http.put(function.path, json={"modelUpdates": updates}), 400, fragment)
    refused(plane.http.put(plane.register(CONTAINER).path, json={"modelUpdates": [update]}), 400, "only for LLM")


@pytest.mark.also_distributed
def test_llm_settings_are_shared_by_all_versions(plane):
    urgent = {"priority": {"defaultPriority": 5, "perAccountPriority": {"a": 0}}}
    first = plane.register(llm(routingMethod=" Round_Robin ", tokenRateLimit="9-W") | {"llmInvocationConfig": urgent})
    second = plane.register(llm(["v1/Chat/completions/"], routingMethod="", tokenRateLimit="5-S"), version_of=first)
    assert llm_settings(plane, first) == llm_settings(plane, second) == ("round-robin", "5-S", urgent)

    change = {"modelUpdates": [{"modelName": "m", "llmConfig": {"routingMethod": "groq_multiregion"}}], "tags": ["t"]}
    updated = ok(plane.http.put(first.path, json=change))["function"]
    assert (updated["models"][0]["llmConfig"]["routingMethod"], updated["tags"]) == ("wait-and-widen", ["t"])
    assert llm_settings(plane, second) == ("wait-and-widen", "5-S", urgent)

    blank = {"modelName": "m", "llmConfig": {"routingMethod": "", "tokenRateLimit": ""}}
    unset = {"modelUpdates": [blank], "llmInvocationConfig": {}}
    narrow = plane.key("update_function", resources=[("function", f"{second.id}/{second.version_id}")])
    refused(plane.anonymous.put(second.path, json=unset, headers=bearer(narrow["value"])), 403, "do not cover function")
    ok(plane.http.put(second.path, json=unset))
    assert llm_settings(plane, first) == (None, None, None)
