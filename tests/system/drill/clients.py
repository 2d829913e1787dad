"""Sends one call of each kind as its usual client would, and reduces the outcome to a status and a text.

A call has status 200 only if that client would take the answer as whole.
"""

import json
import random
import socket
import time
from contextlib import suppress

import grpc

from tests.support.plane import bearer
from tests.system.drill.history import CONNECTION_BROKEN, NO_RESPONSE, REPORTED_ERROR, Call, Kind
from tests.system.drill.requests import CONNECT_SECONDS, TIMEOUT_SECONDS, send_request
from tests.system.drill.workloads import GRPC, HTTP, LLM, MODEL

_POLLING_SECONDS = 300  # Longer than the store's outage, which lasts until three Cassandra nodes have started.
_RETRY_SECONDS = 0.5
_CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


class Clients:
    """Calls the drill's functions, whose ids are in `function_ids` by name, with a new API key."""

    def __init__(self, site, function_ids):
        self._site = site
        self._ids = function_ids
        self._credential = bearer(site.plane.key("invoke_function")["value"])

    def send(self, kind, id, seconds):
        """Send a call that keeps the function busy for `seconds`, and return its record once it has an outcome."""
        headers = self._credential | {"x-call": id, "x-seconds": str(seconds)}
        match kind:
            case Kind.DIRECT | Kind.STREAMED:
                return self._direct(kind, id, headers)
            case Kind.PEXEC | Kind.POLLED:
                return self._pexec(kind, id, headers)
            case Kind.LLM | Kind.LLM_STREAMED:
                return self._chat(kind, id, headers)
            case Kind.GRPC | Kind.GRPC_STREAMED:
                return self._grpc(kind, id, headers)

    def fetch_result(self, frontend, request_id):
        """Ask one `invocation` replica for the result of a call that got 202."""
        headers = self._credential | {"nvcf-poll-seconds": "1"}
        return send_request([frontend], "GET", f"/v2/nvcf/pexec/status/{request_id}", headers)

    def _direct(self, kind, id, headers):
        headers |= {"function-id": self._ids[HTTP.name]} | ({"x-stream": "1"} if kind is Kind.STREAMED else {})
        return _call(kind, id, self._site.request("POST", "/", headers=headers))

    def _pexec(self, kind, id, headers):
        """Send a `pexec` call, and poll for its result if it gets 202.

        A call that asks for an early 202 is turned away if it finds no free slot in time. It is then sent again under
        the same id, so a false claim that it did not run shows as a second run. A poll that gets no answer, a 502 or a
        503 is repeated too.
        """
        path, began = f"/v2/nvcf/pexec/functions/{self._ids[HTTP.name]}", time.monotonic()
        headers |= {"x-stream": "1"} | ({"nvcf-poll-seconds": "1"} if kind is Kind.POLLED else {})
        reply = self._site.request("POST", path, headers=headers)
        while kind is Kind.POLLED and reply.status == 504 and "did not run" in reply.text:
            if time.monotonic() - began > TIMEOUT_SECONDS:
                break
            reply = self._site.request("POST", path, headers=headers)
        if reply.status != 202:
            return _call(kind, id, reply._replace(began=began))
        request_id, headers = reply.headers["nvcf-reqid"], self._credential | {"nvcf-poll-seconds": "5"}
        while time.monotonic() - began < _POLLING_SECONDS:
            reply = self._site.request("GET", f"/v2/nvcf/pexec/status/{request_id}", headers=headers)
            if reply.status in (CONNECTION_BROKEN, 502, 503) and reply.headers.get("nvcf-status") != "errored":
                time.sleep(_RETRY_SECONDS)
            elif reply.status != 202:
                return _call(kind, id, reply._replace(began=began), request_id)
        return _call(kind, id, reply._replace(began=began, status=NO_RESPONSE), request_id)

    def _chat(self, kind, id, headers):
        body = {
            "model": f"{self._ids[LLM.name]}/{MODEL}",
            "messages": [{"role": "user", "content": id}],
            "stream": kind is Kind.LLM_STREAMED,
        }
        reply = self._site.request("POST", "/v1/chat/completions", body, headers)
        if reply.status == 200:
            status, text = read_completion(reply.text, streamed=body["stream"])
            reply = reply._replace(status=status, text=text)
        return _call(kind, id, reply)

    def _grpc(self, kind, id, headers):
        """Call a replica's gRPC port on a new connection. With no gateway there, this acts as the load balancer."""
        began = time.monotonic()
        frontends = sorted(self._site.parts["invocation"], key=lambda it: (not it.is_in_rotation, random.random()))
        if (frontend := next(filter(_accepts_grpc, frontends), None)) is None:
            return Call(id, began, time.monotonic(), "", CONNECTION_BROKEN, "No replica accepted a connection.", kind)
        metadata = headers | {"function-id": self._ids[GRPC.name], "x-door": frontend.name}
        options = {"metadata": list(metadata.items()), "timeout": TIMEOUT_SECONDS}
        with grpc.insecure_channel("{}:{}".format(*frontend.grpc_address), _CHANNEL_OPTIONS) as channel:
            try:
                if kind is Kind.GRPC:
                    messages = [channel.unary_unary("/drill.Drill/Unary")(id.encode(), **options)]
                else:
                    messages = list(channel.unary_stream("/drill.Drill/Stream")(id.encode(), **options))
                status, text = 200, b"".join(messages).decode()
            except grpc.RpcError as error:
                status = NO_RESPONSE if time.monotonic() - began >= TIMEOUT_SECONDS else REPORTED_ERROR
                text = f"{error.code().name}: {error.details()}"
        return Call(id, began, time.monotonic(), frontend.name, status, text, kind)


def read_completion(body, *, streamed):
    """Return the status and text of a chat completion whose HTTP response had status 200 and a complete body.

    As in OpenAI's SDKs, a stream has failed only if one of its events is an error. A body that cannot be parsed is
    returned as the answer, which is then wrong.
    """
    with suppress(ValueError, LookupError, TypeError):
        if not streamed:
            return 200, json.loads(body)["choices"][0]["message"]["content"]
        lines = [line.removeprefix("data: ") for line in body.splitlines() if line.startswith("data: ")]
        events = [json.loads(line) for line in lines if line != "[DONE]"]
        if errors := [event["error"] for event in events if "error" in event]:
            return REPORTED_ERROR, str(errors[0])
        return 200, "".join(it["delta"].get("content") or "" for event in events for it in event["choices"])
    return 200, body


def _accepts_grpc(frontend):
    with suppress(OSError), socket.create_connection(frontend.grpc_address, CONNECT_SECONDS):
        return True
    return False


def _call(kind, id, reply, request_id=None):
    return Call(id, reply.began, reply.ended, reply.via, reply.status, reply.text, kind, request_id)
