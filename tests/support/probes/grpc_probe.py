"""A gRPC function for tests. Each of its methods has one behavior, such as holding a stream open or failing.

Its messages are raw bytes. Like the HTTP test function in `probe.py`, it logs events to a file named `journal` in its
working directory.
"""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from probe import note


def inspect(request, context):
    note("began", tag=request.decode())
    metadata = [
        [name, value if isinstance(value, str) else value.hex()] for name, value in context.invocation_metadata()
    ]
    return json.dumps({"pid": os.getpid(), "metadata": metadata, "seconds": context.time_remaining()}).encode()


def mirror(request, context):
    binary = [item for item in context.invocation_metadata() if item.key.endswith("-bin")]
    context.send_initial_metadata([("first", "1"), *binary])
    context.set_trailing_metadata([("last", "1"), ("last", "2"), *binary])
    return request


def refuse(request, context):
    context.set_trailing_metadata([("why-bin", b"\x00\xff")])
    context.abort(grpc.StatusCode.FAILED_PRECONDITION, "100% wrong: née")


def hold(request, context):
    """Send a first message, hold the stream open until a file named `go` exists, and then send a last message.

    If the request is the bytes `silent`, the first message is not sent.
    """
    note("began", tag=request.decode())
    if request != b"silent":
        yield b"held"
    while context.is_active() and not Path("go").exists():
        time.sleep(0.01)
    if not context.is_active():
        note("closed", tag=request.decode())
    yield b"released"


def flood(request, context):
    for _ in range(int(request)):
        note("sent")
        yield bytes(1 << 20)


def total(requests, context):
    """Return the total size of the request messages, in bytes.

    If a file named `deaf` exists, wait until it is removed before reading any message.
    """
    while Path("deaf").exists():
        time.sleep(0.01)
    return b"%d" % sum(map(len, requests))


def leave(request, context):
    """Begin a graceful shutdown of the server in the middle of this call, and then finish the call.

    The shutdown sends an HTTP/2 GOAWAY frame, and the server accepts no further calls.
    """
    yield b"before"
    server.stop(grace=60)
    time.sleep(0.2)
    yield b"after"


class Health(health_pb2_grpc.HealthServicer):
    def Check(self, request, context):  # noqa: N802
        return health_pb2.HealthCheckResponse(status="NOT_SERVING" if Path("sick").exists() else "SERVING")


METHODS = {
    "Inspect": grpc.unary_unary_rpc_method_handler(inspect),
    "Mirror": grpc.unary_unary_rpc_method_handler(mirror),
    "Refuse": grpc.unary_unary_rpc_method_handler(refuse),
    "Hold": grpc.unary_stream_rpc_method_handler(hold),
    "Flood": grpc.unary_stream_rpc_method_handler(flood),
    "Leave": grpc.unary_stream_rpc_method_handler(leave),
    "Total": grpc.stream_unary_rpc_method_handler(total),
    "Shout": grpc.stream_stream_rpc_method_handler(lambda requests, _: (request.upper() for request in requests)),
}

if __name__ == "__main__":
    options = [("grpc.max_receive_message_length", -1), ("grpc.max_concurrent_streams", 4)]
    server = grpc.server(ThreadPoolExecutor(32), options=options)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("probe.Probe", METHODS)])
    if not Path("no-health").exists():
        health_pb2_grpc.add_HealthServicer_to_server(Health(), server)
    reflection.enable_server_reflection(["grpc.health.v1.Health", reflection.SERVICE_NAME], server)
    server.add_insecure_port(f"127.0.0.1:{os.environ['PORT']}")
    server.start()
    signal.pause()
