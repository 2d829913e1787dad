"""Tests of gRPC calls from a real gRPC client, through the control plane, to a real gRPC server."""

import os
import queue
import signal
from uuid import uuid4

import pytest
from grpc import StatusCode
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.support.grpc_helpers import (
    EXAMPLES,
    GrpcClient,
    grpc_function,
    grpc_urls_of,
    rpc_error,
    script_function,
    settled_count,
)
from tests.support.summaries import until_summary
from tests.support.waiting import DEADLINE, until

MIB = 1 << 20


@pytest.fixture
def frontend(request, plane):
    return grpc_urls_of(request)[0]


@pytest.fixture
def function(plane):
    return grpc_function(plane).deploy()


@pytest.fixture
def caller(frontend, function):
    with GrpcClient(frontend, function) as caller:
        yield caller


@pytest.mark.also_distributed
def test_all_four_kinds_of_call_work_with_their_metadata_status_and_reflection(caller, function):
    binary = bytes(range(256))
    for body in (b"", b"hello", os.urandom(5 * MIB)):
        call = caller.unary("Mirror", body, blob_bin=binary)
        assert call.result() == body
        assert {("first", "1"), ("blob-bin", binary)} < set(call.initial_metadata())
        assert list(call.trailing_metadata()) == [("last", "1"), ("last", "2"), ("blob-bin", binary)]

    assert list(caller.stream("Flood", b"3")) == [bytes(MIB)] * 3
    assert caller.channel.stream_unary("/probe.Probe/Total")(iter([b"ab", b"", b"cde"]), **caller.options()) == b"5"

    outgoing = queue.Queue()
    incoming = caller.channel.stream_stream("/probe.Probe/Shout")(iter(outgoing.get, None), **caller.options())
    for word in (b"one", b"two"):
        outgoing.put(word)
        assert next(incoming) == word.upper()
    outgoing.put(None)
    assert list(incoming) == []

    error = rpc_error(caller.unary("Refuse").result)
    assert (error.code(), error.details()) == (StatusCode.FAILED_PRECONDITION, "100% wrong: née")
    assert ("why-bin", b"\x00\xff") in error.trailing_metadata()
    assert rpc_error(caller.unary("Absent").result).code() is StatusCode.UNIMPLEMENTED

    request = reflection_pb2.ServerReflectionRequest(list_services="")
    stub = reflection_pb2_grpc.ServerReflectionStub(caller.channel)
    (response,) = stub.ServerReflectionInfo(iter([request]), **caller.options())
    assert "grpc.health.v1.Health" in [service.name for service in response.list_services_response.service]

    seen = caller.inspect(timeout=50, mine="kept", nvcf_sub="forged")
    metadata = {name: value for name, value in seen["metadata"] if name != "user-agent"}
    address = {"x-forwarded-for": "127.0.0.1", "x-forwarded-proto": "http"}
    assert metadata == address | {"function-id": function.id, "mine": "kept", "nvcf-reqid": seen["session_id"]}
    assert 0 < seen["seconds"] < 51


def test_each_refusal_has_its_status(plane, caller):
    caller.inspect()
    other_functions_key = plane.key("invoke_function", resources=[("function", f"{uuid4()}/*")])["value"]
    for metadata, code in [
        ({"authorization": None}, StatusCode.UNAUTHENTICATED),
        ({"authorization": f"Bearer {plane.key('list_functions')['value']}"}, StatusCode.PERMISSION_DENIED),
        ({"authorization": f"Bearer {other_functions_key}"}, StatusCode.PERMISSION_DENIED),
        ({"function_id": None}, StatusCode.INVALID_ARGUMENT),
        ({"function_version_id": "latest"}, StatusCode.INVALID_ARGUMENT),
        ({"function_id": str(uuid4())}, StatusCode.NOT_FOUND),
        ({"function_version_id": str(uuid4())}, StatusCode.NOT_FOUND),
        ({"nvcf_reqid": str(uuid4())}, StatusCode.NOT_FOUND),
        ({"nvcf_reqid": "*.>"}, StatusCode.NOT_FOUND),
    ]:
        assert rpc_error(caller.unary("Inspect", b"refused", **metadata).result).code() is code, metadata
    assert caller.inspect(function_version_id="")
    assert "refused" not in [entry["tag"] for entry in caller.function.journal("began")]


@pytest.mark.slow
def test_calls_share_their_connections_slot_beyond_the_functions_own_limit_on_streams(caller, function):
    held = [caller.stream("Hold") for _ in range(10)]
    assert [next(call) for call in held] == [b"held"] * 10
    assert len({dict(call.initial_metadata())["nvcf-reqid"] for call in held}) == 1
    function.touch("go")
    assert [list(call) for call in held] == [[b"released"]] * 10


@pytest.mark.slow
@pytest.mark.also_distributed
def test_disconnect_or_deadline_cancels_the_call(frontend, function):
    def tags(event):
        return {entry["tag"] for entry in function.journal(event)}

    def runs_out_of_time(caller):
        """Make a call that exceeds its deadline, and return whether it reached the function before that."""
        assert rpc_error(lambda: list(caller.stream("Hold", b"slow", timeout=2))).code() is StatusCode.DEADLINE_EXCEEDED
        return "slow" in tags("began")

    with GrpcClient(frontend, function) as first, GrpcClient(frontend, function) as second:
        midway, before_headers = first.stream("Hold", b"midway"), first.stream("Hold", b"silent")
        until(lambda: len(function.journal("began")) == 2)
        queued = second.unary("Inspect", b"queued")
        function.until_queued(1)
        queued.cancel()
        function.until_queued(0)
        assert rpc_error(second.unary("Inspect", b"late", timeout=0.3).result).code() is StatusCode.DEADLINE_EXCEEDED
        function.until_queued(0)

        next(midway)
        midway.cancel()
        before_headers.cancel()
        until(lambda: len(function.journal("closed")) == 2)
        until(lambda: runs_out_of_time(first))
        until(lambda: "slow" in tags("closed"))

        dropped = first.stream("Hold", b"dropped")
        next(dropped)
        first.channel.close()
        until(lambda: "dropped" in tags("closed"))
        assert second.inspect(b"next", timeout=20)
    assert tags("began") == {"midway", "silent", "slow", "dropped", "next"}


@pytest.mark.slow
@pytest.mark.also_distributed
def test_slow_reader_applies_backpressure_to_its_own_stream_only(caller, function):
    unread = caller.stream("Flood", b"200", timeout=3 * DEADLINE)
    assert settled_count(lambda: len(function.journal("sent"))) < 40
    assert caller.inspect()
    assert sum(map(len, unread)) == 200 * MIB

    function.touch("deaf")
    sent = []
    messages = (sent.append(1) or bytes(MIB) for _ in range(200))
    upload = caller.channel.stream_unary("/probe.Probe/Total").future(messages, **caller.options(3 * DEADLINE))
    assert settled_count(lambda: len(sent)) < 40
    assert caller.inspect()
    (function.directory / "deaf").unlink()
    assert int(upload.result()) == 200 * MIB


@pytest.mark.slow
@pytest.mark.also_distributed
def test_call_fails_when_its_instance_dies_and_the_connection_moves_to_the_replacement(caller):
    before, held = caller.inspect(), caller.stream("Hold")
    next(held)
    os.kill(before["pid"], signal.SIGKILL)
    assert rpc_error(lambda: list(held)).code() is StatusCode.UNAVAILABLE
    caller.function.until_status("ACTIVE")
    until(lambda: caller.function.pids() - {before["pid"]} and not caller.unary("Inspect").exception())
    after = caller.inspect()
    assert after["pid"] != before["pid"]
    assert after["session_id"] != before["session_id"]


@pytest.mark.slow
def test_call_finishes_after_the_function_sends_goaway(caller):
    assert list(caller.stream("Leave")) == [b"before", b"after"]


@pytest.mark.slow
@pytest.mark.also_distributed
def test_revoking_a_key_does_not_affect_another_key_on_the_same_connection(plane, caller):
    key = plane.key("invoke_function")
    authorization = f"Bearer {key['value']}"
    revoked, held = caller.stream("Hold", authorization=authorization), caller.stream("Hold")
    next(revoked), next(held)
    plane.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]).raise_for_status()
    assert rpc_error(lambda: next(revoked)).code() is StatusCode.PERMISSION_DENIED
    assert caller.unary("Inspect", authorization=authorization).exception().code() is StatusCode.PERMISSION_DENIED
    assert caller.inspect()["session_id"] == dict(held.initial_metadata())["nvcf-reqid"]
    caller.function.touch("go")
    assert list(held) == [b"released"]


@pytest.mark.slow
def test_a_function_takes_calls_only_once_its_health_service_says_serving(plane):
    function = grpc_function(plane, files=["sick"]).deploy(becomes="DEPLOYING")
    until(function.pids)
    starting = until_summary(function, "STARTING", "REFUSED", "answered NOT_SERVING, not SERVING")
    assert "the gRPC health check at 127.0.0.1:" in starting["message"]
    (function.directory / "sick").unlink()
    function.until_status("ACTIVE")


@pytest.mark.slow
def test_failed_grpc_health_check_is_reported_with_its_cause(plane):
    def startup_error_of(function):
        """Deploy a function that must fail its health check, and return the deployment's error.

        Retry with a longer startup timeout if the function was not yet listening when the timeout ran out.
        """
        for timeout in ("PT6S", "PT20S", "PT45S"):
            health_error = function.deploy("ERROR", startupTimeout=timeout).health_error()
            if "nothing listens" not in health_error and "not answered yet" not in health_error:
                break
            function.undeploy()
        return health_error

    functions = [grpc_function(plane, files=["no-health"]), plane.probe(inferenceUrl="/grpc")]
    without, not_grpc = plane.threads.map(startup_error_of, functions)
    assert "answered UNIMPLEMENTED, not SERVING" in without
    assert "does not speak HTTP/2" in not_grpc


@pytest.mark.slow
def test_grpc_example_returns_messages_in_upper_case(plane, frontend):
    with GrpcClient(
        frontend, script_function(plane, EXAMPLES / "grpc/server.py", inferenceUrl="/grpc").deploy()
    ) as caller:
        shout = caller.channel.stream_stream("/example.Shouter/Shout")
        assert list(shout(iter([b"one", b"two"]), **caller.options())) == [b"ONE", b"TWO"]
