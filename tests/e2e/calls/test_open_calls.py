"""Tests of calls that are still open when their caller loses authorization, or when the platform stops."""

import json
import time
from collections import Counter
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import httpx2 as httpx
import pytest
from grpc import StatusCode
from websockets.exceptions import ConnectionClosed, InvalidStatus

from fnplane_invocation.pipeline.revocations import CHECK_INTERVAL_SECONDS
from tests.support.commands import Up
from tests.support.credentials import delegate
from tests.support.grpc_helpers import (
    GrpcClient,
    call_headers,
    connect_websocket,
    grpc_function,
    grpc_url,
    grpc_urls_of,
    rpc_error,
    websocket_function,
)
from tests.support.identity_provider import IdentityProvider
from tests.support.llms import CHAT, HELLO, llm
from tests.support.machine_faults import SteppedClock
from tests.support.plane import bearer, deploy_all, ok, policy, refused
from tests.support.sharing import share, unshare, until_call_status
from tests.support.teams import ALL_FUNCTIONS, CALLER_SCOPES, Team
from tests.support.waiting import DEADLINE, throughout, until


def open_websocket(stack, frontend, function, credential, **options):
    ws = stack.enter_context(connect_websocket(frontend, credential | {"function-id": function.id}, **options))
    ws.recv(DEADLINE)
    return ws


def open_with_short_lived_key(stack, frontend, function):
    """Open a WebSocket with an API key that expires within seconds.

    On a busy machine, the key may expire before the WebSocket opens. In that case, retry with a key that lasts longer.
    """
    for seconds in (4, 12, 36):
        expiry = datetime.now(UTC) + timedelta(seconds=seconds)
        try:
            key = function.plane.key("invoke_function", expires_at=expiry.isoformat())
            return open_websocket(stack, frontend, function, bearer(key["value"]))
        except (AssertionError, InvalidStatus, ConnectionClosed):
            if datetime.now(UTC) < expiry:
                raise
    raise AssertionError("Every key expired before it had opened a WebSocket.")


def close_code(ws):
    """Read a WebSocket until it closes, and return the code of the close frame received, or None if there was none."""
    with pytest.raises(ConnectionClosed) as closed:
        for _ in iter(lambda: ws.recv(DEADLINE), None):
            pass
    return closed.value.rcvd and closed.value.rcvd.code


def echoes(ws):
    ws.send("still here")
    return ws.recv(DEADLINE) == "still here"


def codes_seen_by(function, count):
    until(lambda: len(function.journal("closed")) >= count)
    return [entry["code"] for entry in function.journal("closed")]


def delegated_token(plane, function, credential):
    return bearer(ok(delegate(plane, f"functions/{function.id}", credential))["access_token"])


def revoke(plane, key):
    ok(plane.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]), 204)


@pytest.mark.also_distributed
def test_revoking_a_key_ends_every_kind_of_open_call(request, plane):
    chat, rpc, plain, model = websocket_function(plane), grpc_function(plane), plane.probe(), llm(plane)
    deploy_all(chat, maxRequestConcurrency=8), deploy_all(rpc, plain, model)
    key, frontends = plane.key("invoke_function"), [httpx.URL(plane.url), *grpc_urls_of(request)]
    key_headers = bearer(key["value"])
    with ExitStack() as stack:
        sockets = [
            open_websocket(stack, frontend, chat, it)
            for frontend in frontends
            for it in (key_headers, delegated_token(plane, chat, key_headers))
        ]
        other_keys_socket = open_websocket(stack, frontends[0], chat, bearer(plane.key("invoke_function")["value"]))
        held = stack.enter_context(GrpcClient(frontends[1], rpc)).stream("Hold", **key_headers)
        next(held)
        events = plain.call("/events", headers=key_headers, stream=True)
        stack.callback(events.close)
        body = {"model": model.model, "messages": HELLO, "stream": True, "test": {"hold": "stream"}}
        response = stack.enter_context(plane.http.stream("POST", CHAT, json=body, headers=key_headers))

        revoke(plane, key)
        assert [close_code(ws) for ws in sockets] == [1008] * len(sockets)
        assert codes_seen_by(chat, len(sockets)) == [1008] * len(sockets)
        assert rpc_error(lambda: list(held)).code() is StatusCode.PERMISSION_DENIED
        # This needs the only slot, which the revoked session held. That session's connection is still open.
        with GrpcClient(frontends[-1], rpc) as other:
            other.inspect(timeout=20)
        with pytest.raises(httpx.RemoteProtocolError):
            events.read()
        lines = []
        with pytest.raises(httpx.RemoteProtocolError):
            lines.extend(filter(None, response.iter_lines()))
        assert json.loads(lines[-1].removeprefix("data:"))["error"]["type"] == "permission_error"
        until(lambda: all(function.journal("closed") for function in (rpc, plain, model)))
        assert echoes(other_keys_socket)


@pytest.mark.also_distributed
def test_revoking_a_key_ends_its_queued_call(plane):
    function, key = plane.probe().deploy(), plane.key("invoke_function")
    with closing(function.call("/events", stream=True)):
        queued = function.call_soon("/inspect?tag=queued", headers=bearer(key["value"]))
        function.until_queued(1)
        revoke(plane, key)
        refused(queued.result(), 403, "revoked")


# Another replica may learn of the revocation a moment later, and give the slot to its own queued call before then.
def test_a_revoked_keys_queued_call_does_not_get_the_slot_that_its_running_call_frees(plane):
    function, key = plane.probe().deploy(), plane.key("invoke_function")
    running = function.call_soon("/hold?tag=running", headers=bearer(key["value"]))
    until(lambda: function.journal("began"))
    throughout(CHECK_INTERVAL_SECONDS, lambda: not running.done())
    queued = function.call_soon("/inspect?tag=queued", headers=bearer(key["value"]))
    function.until_queued(1)
    revoke(plane, key)
    for call in (running, queued):
        refused(call.result(), 403, "revoked")
    assert [call["tag"] for call in function.journal("began")] == ["running"]


@pytest.mark.also_distributed
def test_suspending_narrowing_and_unsharing_end_what_they_no_longer_allow(plane):
    chat, team, frontend = (
        websocket_function(plane).deploy(maxRequestConcurrency=8),
        Team(plane, scopes=CALLER_SCOPES),
        httpx.URL(plane.url),
    )
    share(chat, team.id)
    keys = suspended, narrowed, unscoped, widened = [plane.key("invoke_function") for _ in range(4)]
    tokens = [delegated_token(plane, chat, bearer(key["value"])) for key in keys]
    with ExitStack() as stack:
        until_call_status(200, chat, team.headers, method="GET")
        *ending, surviving = [open_websocket(stack, frontend, chat, it) for it in (team.headers, *tokens)]
        unshare(chat)
        status = f"/v1/admin/users/{suspended['owner_id']}/status"
        ok(plane.http.put(status, json={"status": "SUSPENDED"}))
        for key, allowed in (
            (narrowed, policy("invoke_function", resources=[("authorized-functions", "*")])),
            (unscoped, policy("list_functions")),
            (widened, policy("invoke_function", "list_functions", resources=ALL_FUNCTIONS)),
        ):
            path = f"/v1/keys/{key['id']}/authorizations"
            ok(plane.http.put(path, json={"authorizations": allowed}, headers=key["headers"]))
        assert [close_code(ws) for ws in ending] == [1008] * 4
        assert echoes(surviving)
    for token in tokens[:3]:
        until_call_status(403, chat, token, method="GET")
    ok(plane.http.put(status, json={"status": "ACTIVE"}))
    until_call_status(200, chat, tokens[0], method="GET")


@pytest.mark.real
def test_key_expiry_ends_a_call_but_token_expiry_and_a_clock_jump_do_not(tmp_path):
    clock = SteppedClock(tmp_path / "clock")
    with Up(tmp_path, **clock.environment) as up, ExitStack() as stack:
        plane, frontend = up.plane, httpx.URL(up.plane.url)
        chat = websocket_function(plane).deploy(maxRequestConcurrency=4)
        for_a_day = bearer(plane.key("invoke_function")["value"])
        surviving = [
            open_websocket(stack, frontend, chat, it)
            for it in (for_a_day, delegated_token(plane, chat, for_a_day), call_headers(chat))
        ]
        assert close_code(open_with_short_lived_key(stack, frontend, chat)) == 1008

        clock.set(30 * 3600)
        until(lambda: chat.call(method="GET", headers=for_a_day).status_code == 403)
        throughout(2, lambda: all(map(echoes, surviving)))


@pytest.mark.slow
def test_external_tokens_calls_and_delegated_tokens_end_when_its_account_or_client_is_removed(tmp_path):
    with IdentityProvider() as provider, ExitStack() as stack:
        issuers = [
            {"issuer": provider.url, "audience": "fnplane", "clients": True},
            {"issuer": "urn:lab", "audience": "fnplane", "jwks_url": f"{provider.url}/keys", "account": "lab"},
        ]
        plane = stack.enter_context(Up(tmp_path, trusted_issuers=json.dumps(issuers))).plane
        chat, frontend = websocket_function(plane).deploy(maxRequestConcurrency=4), httpx.URL(plane.url)
        share(chat, "*")
        ok(plane.http.post("/v2/nvcf/accounts/lab", json={"name": "first-lab"}))
        ok(plane.http.post("/v2/nvcf/accounts/shop", json={"name": "shop", "adminClientId": "till"}))
        common_claims = {"scope": "invoke_function", "iat": int(time.time())}
        external = [
            bearer(provider.token(**common_claims, **claims)) for claims in ({"iss": "urn:lab"}, {"sub": "till"})
        ]
        tokens = [delegated_token(plane, chat, it) for it in external]
        sockets = [open_websocket(stack, frontend, chat, it) for it in (*external, *tokens)]

        assert plane.http.delete("/v2/nvcf/accounts/lab").is_success
        ok(plane.http.post("/v2/nvcf/accounts/lab", json={"name": "second-lab"}))
        assert plane.http.patch(
            "/v2/nvcf/accounts/shop/clients/disassociate", json={"adminClientId": "till"}
        ).is_success
        assert [close_code(ws) for ws in sockets] == [1008] * 4
        for token, reason in zip(tokens, ("which has been deleted", "The token's client has"), strict=True):
            refused(chat.call(method="GET", headers=token), 403, reason)


@pytest.mark.real
def test_an_outage_of_apikeys_ends_no_call_and_the_stop_of_a_replica_or_gateway_closes_with_1012(distributed):
    plane, gateway = distributed.plane, distributed.replicas["gateway"][0]
    replicas, apikeys = distributed.replicas["invocation"], distributed.replicas["apikeys"]
    chat = websocket_function(plane).deploy(maxRequestConcurrency=4)
    key = bearer(plane.key("invoke_function")["value"])
    try:
        with ExitStack() as stack:
            # The gateway alternates between the replicas, so each replica gets one of these.
            sockets = [open_websocket(stack, httpx.URL(plane.url), chat, key) for _ in range(2)]
            direct = [open_websocket(stack, grpc_url(replica), chat, key) for replica in replicas]
            for daemon in apikeys:
                daemon.kill()
            throughout(2, lambda: all(map(echoes, sockets + direct)))
            for daemon in (replicas[0], gateway):
                daemon.process.terminate()
            assert [close_code(ws) for ws in (*sockets, direct[0])] == [1012] * 3
            assert codes_seen_by(chat, 3) == [1012] * 3
            for daemon in (replicas[0], gateway):
                daemon.until_stopped()
            assert echoes(direct[1])
    finally:
        for daemon in (*apikeys, replicas[0], gateway):
            daemon.kill()
            daemon.start()
        distributed.until_ready()
        plane.clear()


def test_a_stop_closes_websockets_between_frames_and_ends_idle_grpc_streams(tmp_path):
    with Up(tmp_path) as up, ExitStack() as stack:
        chat, rpc = deploy_all(websocket_function(up.plane), grpc_function(up.plane), maxRequestConcurrency=5)
        frontends, admin = (httpx.URL(up.plane.url), grpc_url(up)), call_headers(chat)
        caller = stack.enter_context(GrpcClient(frontends[1], rpc))
        idle = caller.open_idle_stream(stack, b"hello")
        assert next(idle) == b"HELLO"
        busy = caller.stream("Hold")
        next(busy)
        sockets = [
            open_websocket(stack, frontend, chat, admin, compression=None) for frontend in frontends for _ in range(2)
        ]
        flooded, half_sent = sockets[1:3]
        flooded.send("flood")
        flooded.recv(DEADLINE)
        stalled = open_websocket(stack, frontends[0], chat, admin, compression=None)
        for ws in (half_sent, stalled):  # The second client never finishes its frame, so it is disconnected.
            ws.socket.sendall(b"\x81\xfe\1\0\0\0\0\0ha")
        # The client's reply to the close frame must wait until the rest of its message is sent.
        with half_sent.protocol_mutex:
            up.process.terminate()
            assert close_code(sockets[0]) == 1012
            half_sent.socket.sendall(b"f" * 254)
        assert [close_code(ws) for ws in (*sockets, stalled)] == [1012] * 5
        assert Counter(codes_seen_by(chat, 5)) == {1012: 4, None: 1}
        assert rpc_error(lambda: next(idle)).code() is StatusCode.UNAVAILABLE
        rpc.touch("go")
        assert list(busy) == [b"released"]
        up.until_stopped()


@pytest.mark.slow
def test_an_instance_that_is_stopped_closes_its_websockets_with_1012(request, plane):
    chat = websocket_function(plane).deploy(maxRequestConcurrency=2, drainTimeout="PT1S")
    with ExitStack() as stack:
        sockets = [
            open_websocket(stack, frontend, chat, call_headers(chat))
            for frontend in (httpx.URL(plane.url), *grpc_urls_of(request))
        ]
        chat.undeploy()
        assert [close_code(ws) for ws in sockets] == [1012, 1012]
