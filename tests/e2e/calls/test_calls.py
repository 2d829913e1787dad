"""Tests of HTTP calls to functions: routing, authorization, and the headers that the caller and the function see."""

from pathlib import Path
from uuid import UUID, uuid4

import pytest

from tests.support.plane import bearer, ok, refused
from tests.support.waiting import until


@pytest.mark.also_distributed
def test_direct_call_is_routed_by_header_or_host_with_any_method_and_path(plane):
    function = plane.probe().deploy()
    for headers in [
        {"function-id": function.id},
        {"function-id": function.id, "function-version-id": function.version_id},
        {
            "function-id": function.id.upper(),
            "function-version-id": "malformed",
            "host": f"{uuid4()}.invocation.localhost",
        },
        {"host": f"{function.id}.invocation.localhost:8080"},
        {"host": f"{function.version_id}.{function.id}.invocation.example.com"},
    ]:
        for method, target in [
            ("GET", "/health"),
            ("OPTIONS", "/v2/nvcf/functions"),
            ("PATCH", "/a%2Fb%20c?x=%26&x=2"),
        ]:
            seen = ok(plane.http.request(method, target, headers=headers))
            assert (seen["method"], seen["target"]) == (method, target)


@pytest.mark.also_distributed
def test_the_function_sees_the_platforms_headers_and_no_forged_ones(plane):
    function = plane.probe().deploy()
    key = plane.key("invoke_function", owner="team@example.com")
    forged = {"NVCF-NCAID": "x", "nvcf_sub": "x", "NVCF-REQID": "x", "NVCF-ASSET-DIR": "x", "NVCF-FUNCTION-NAME": "x"}
    response = function.call(headers=forged | bearer(key["value"]) | {"nvcf-poll-seconds": "300", "x-mine": "kept"})
    seen = response.json()
    headers = dict(seen["headers"])
    assert len(headers) == len(seen["headers"])
    assert UUID(response.headers["nvcf-reqid"]).version == 4
    assert response.headers["nvcf-status"] == "fulfilled"
    assert (
        headers.items()
        >= {
            "x-mine": "kept",
            "content-type": "application/json",
            "nvcf-reqid": response.headers["nvcf-reqid"],
            "nvcf-sub": "team@example.com",
            "nvcf-ncaid": "nvcf-default",
            "nvcf-function-id": function.id,
            "nvcf-function-version-id": function.version_id,
            "nvcf-function-name": "probe",
            "nvcf-backend": "local",
            "nvcf-instancetype": "NCP.CPU_1x",
            "nvcf-max-response-size-bytes": "5242880",
            "nvcf-feature-disable-worker-compatibility": "true",
        }.items()
    )
    assert 200 < int(headers["nvcf-poll-seconds"]) <= 300
    assert headers.keys().isdisjoint({"authorization", "nvcf_sub", "nvcf-asset-dir"})
    assert seen["output_dir_exists"]
    until(lambda: not Path(headers["nvcf-large-output-dir"]).exists())


@pytest.mark.also_distributed
def test_calls_that_are_refused_never_reach_the_function(plane):
    function, undeployed = plane.probe().deploy(), plane.probe()
    other_functions_key = plane.key("invoke_function", resources=[("function", f"{undeployed.id}/*")])["value"]
    for send in [
        lambda headers: plane.anonymous.post("/inspect", headers={"function-id": function.id} | headers),
        lambda headers: plane.anonymous.post(function.pexec_path, headers=headers),
    ]:
        for headers, status, reason in [
            ({}, 401, "Send an API key or a token"),
            ({"authorization": "Basic YTpi"}, 401, "Send an API key or a token"),
            (bearer("nvapi-" + "a" * 64), 403, "The API key is unknown"),
            (bearer(plane.key("list_functions")["value"]), 403, "needs the scope invoke_function"),
            (bearer(other_functions_key), 403, "do not cover function"),
            *(
                (bearer(plane.token) | {"nvcf-poll-seconds": bad}, 400, "NVCF-POLL-SECONDS must be")
                for bad in ["3601", "-1", "1.5", "soon", "9" * 5000]
            ),
            (bearer(plane.token) | {"x-large": "x" * 70_000}, 431, "headers are larger than"),
        ]:
            response = send(headers)
            refused(response, status, reason)
            assert "nvcf-reqid" not in response.headers
    refused(undeployed.call(), 404, "does not exist or is not deployed")
    refused(
        function.call(headers={"function-version-id": undeployed.version_id}), 404, "does not exist or is not deployed"
    )
    refused(plane.http.post(f"/v2/nvcf/pexec/functions/{uuid4()}"), 404, "does not exist or is not deployed")
    refused(plane.http.post("/v2/nvcf/pexec/functions/nonsense"), 400, "functionId")
    assert function.journal("began") == []


def test_calls_spread_over_versions_unless_the_caller_or_its_key_names_one(plane):
    first = plane.probe().deploy()
    second = plane.probe(version_of=first).deploy()

    def version(**options):
        return dict(first.call(**options).json()["headers"])["nvcf-function-version-id"]

    assert {version() for _ in range(40)} == {first.version_id, second.version_id}
    key = plane.key("invoke_function", resources=[("function", f"{first.id}/{second.version_id}")])
    for headers in [{"function-version-id": second.version_id}, bearer(key["value"])]:
        assert {version(headers=headers) for _ in range(10)} == {second.version_id}


def test_pexec_posts_to_the_inference_url_without_the_callers_query(plane):
    function = plane.probe(inferenceUrl="inspect?fixed=1").deploy()
    for path in [function.pexec_path, f"/v2/nvcf/pexec/functions/{function.id}"]:
        response = plane.http.post(path + "?dropped=1", content=b"abc")
        seen = response.json()
        assert (seen["method"], seen["target"], seen["size"]) == ("POST", "/inspect?fixed=1", 3)
        assert "nvcf-feature-disable-worker-compatibility" not in dict(seen["headers"])
        assert response.headers["nvcf-status"] == "fulfilled"


@pytest.mark.parametrize(
    ("body", "detail"), [(b'{"error": "bad prompt"}', "bad prompt"), (b"<html>", "Inference error")]
)
def test_pexec_replaces_the_functions_error_unless_asked_to_pass_it(plane, body, detail):
    function = plane.probe(inferenceUrl="/raw").deploy()
    raw_response = b"HTTP/1.1 422 No\r\nx-private: 1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    response = plane.http.post(function.pexec_path, content=raw_response)
    problem = refused(response, 422, detail)
    assert (problem["detail"], problem["type"].split(":")[1]) == (detail, "inference-service")
    assert response.headers["nvcf-status"] == "errored"
    assert "x-private" not in response.headers
    for headers in [{"accept": "text/event-stream"}, {"nvcf-feature-disable-worker-compatibility": "true"}]:
        passed = plane.http.post(function.pexec_path, content=raw_response, headers=headers)
        assert (passed.status_code, passed.content, passed.headers["x-private"]) == (422, body, "1")


@pytest.mark.also_distributed
def test_an_instance_never_has_more_calls_than_its_limit(plane):
    function = plane.probe().deploy(minInstances=2, maxInstances=2, maxRequestConcurrency=3)
    held = [function.call_soon("/hold") for _ in range(10)]
    until(lambda: len(function.journal("began")) == 6)
    quick = [function.call_soon("/work?seconds=0.01") for _ in range(60)]
    function.touch("go")
    assert {call.result().status_code for call in held + quick} == {200}
    began = function.journal("began")
    assert len(began) == len({entry["id"] for entry in began}) == 70
    assert max(entry["at_once"] for entry in began) == 3


@pytest.mark.also_distributed
def test_call_that_exceeds_its_poll_seconds_is_dequeued_or_aborted(plane):
    function = plane.probe().deploy()
    first = function.call_soon("/hold?tag=first&gate=release")
    until(lambda: function.journal("began"))
    queued = function.call("/hold?tag=queued", headers={"nvcf-poll-seconds": "0"})
    refused(queued, 504, "did not run")
    assert queued.headers["nvcf-status"] == "errored"
    function.touch("release")
    ok(first.result())
    refused(function.call("/hold?tag=running", headers={"nvcf-poll-seconds": "2"}), 504, "did not start responding")
    until(lambda: function.journal("closed"))
    ok(function.call("/inspect?tag=next"))
    assert [entry["tag"] for entry in function.journal("began")] == ["first", "running", "next"]


@pytest.mark.parametrize(("graceful", "queued_status"), [(True, 200), (False, 404)])
@pytest.mark.also_distributed
def test_undeploying_finishes_running_calls_and_if_graceful_queued_ones(plane, graceful, queued_status):
    function = plane.probe().deploy(maxInstances=2)
    first, second = function.call_soon("/hold"), function.call_soon("/hold")
    until(lambda: len(function.journal("began")) == 2)
    queued = function.call_soon()
    function.until_queued(1)
    assert function.undeploy(graceful=graceful)["status"] == "INACTIVE"
    until(lambda: function.call(headers={"nvcf-poll-seconds": "0"}).status_code == 404)
    if graceful:
        refused(function.try_deploy(), 400, "still draining")
    else:
        queued.result()
    function.touch("go")
    assert [call.result().status_code for call in (first, second, queued)] == [200, 200, queued_status]
    until(lambda: not function.pids() and plane.http.get(function.deployment_path).status_code == 404)
