"""Test functions and clients for the tests of gRPC and WebSocket calls."""

import json
import shlex
import socket
import sys
import threading
from pathlib import Path

import grpc
import httpx2 as httpx
import pytest
from websockets.sync.client import connect

from tests.support.waiting import DEADLINE, until

EXAMPLES = Path(__file__).parents[2] / "examples"


def grpc_url(daemon):
    """Return the URL of a running fnplane process's gRPC and WebSocket port, read from its output."""
    port = daemon.until_output_matches(r"gRPC and WebSocket are at \S+:(\d+)")[1]
    return httpx.URL(f"http://127.0.0.1:{port}")


def grpc_urls_of(request):
    """Return the URL of the gRPC port of each invocation replica behind the test's `plane` fixture."""
    kind = request.getfixturevalue("plane_kind")
    running = request.getfixturevalue(kind)
    return [grpc_url(daemon) for daemon in ([running] if kind == "embedded" else running.replicas["invocation"])]


def script_function(plane, script, **fields):
    """Register a function that runs a Python script, given as an absolute path or as a file name in `probes/`."""
    return plane.probe(
        containerArgs=shlex.join([sys.executable, str(Path(__file__).parent / "probes" / script)]), **fields
    )


def grpc_function(plane, **fields):
    return script_function(plane, "grpc_probe.py", inferenceUrl="/grpc", **fields)


def websocket_function(plane, **fields):
    return script_function(plane, "websocket_probe.py", **fields)


def call_headers(function):
    """Return the headers that select a function and authenticate as the admin."""
    return {"authorization": f"Bearer {function.plane.token}", "function-id": function.id}


def http2_reads(frontend, client):
    """Connect the HTTP/2 state machine `client` (from the `h2` library) to the server at the URL `frontend`.

    This is a generator, so it connects only when the first item is requested. After each read from the socket, yield
    the list of HTTP/2 events that arrived. Fail if the server disconnects.
    """
    with socket.create_connection((frontend.host, frontend.port), timeout=DEADLINE) as connection:
        while True:
            connection.sendall(client.data_to_send())
            data = connection.recv(65536)
            assert data, "The server closed the connection."
            yield client.receive_data(data)


def connect_websocket(frontend, headers=None, target="/chat", **options):
    options |= {"max_size": None, "proxy": None, "open_timeout": DEADLINE}
    return connect(f"ws://127.0.0.1:{frontend.port}{target}", additional_headers=headers, **options)


def rpc_error(call):
    """Run `call`, assert that it raises a gRPC error, and return the error."""
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value


def settled_count(count):
    """Call `count` repeatedly until its result is positive and has stopped changing, and return that result."""
    samples = []
    until(lambda: samples.append(count()) or (len(samples) > 20 and samples[-20] == samples[-1] > 0))
    return samples[-1]


class GrpcClient:
    """A client that calls the gRPC test function over a connection that no other client shares.

    The constructor creates the channel, and a `with` block only closes it. The keyword arguments of its calls, except
    `timeout`, are sent as gRPC metadata, with hyphens in place of underscores. A value of None omits that key.
    """

    def __init__(self, frontend, function, credentials=None):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        options.append(("grpc.enable_http_proxy", 0))
        address = f"{frontend.host}:{frontend.port}"
        self.function = function
        self.channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def options(self, timeout=DEADLINE, **metadata):
        merged = call_headers(self.function) | {name.replace("_", "-"): value for name, value in metadata.items()}
        return {"timeout": timeout, "metadata": [item for item in merged.items() if item[1] is not None]}

    def unary(self, method, message=b"", **metadata):
        return self.channel.unary_unary(f"/probe.Probe/{method}").future(message, **self.options(**metadata))

    def stream(self, method, message=b"", **metadata):
        return self.channel.unary_stream(f"/probe.Probe/{method}")(message, **self.options(**metadata))

    def open_idle_stream(self, stack, message):
        """Open a bidirectional stream that sends one message and then stays idle until `stack` closes."""
        done = threading.Event()
        stack.callback(done.set)

        def messages():
            yield message
            done.wait()

        return self.channel.stream_stream("/probe.Probe/Shout")(messages(), **self.options())

    def inspect(self, tag=b"", **metadata):
        """Call the gRPC method `Inspect`, and return its description of the request that the function received.

        The result also has `session_id`, the id of the sticky session that ties this client to one instance.
        """
        call = self.unary("Inspect", tag, **metadata)
        return json.loads(call.result()) | {"session_id": dict(call.initial_metadata())["nvcf-reqid"]}
