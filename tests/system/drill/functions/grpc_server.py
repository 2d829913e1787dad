"""The program of the drill's gRPC function. Its messages are raw bytes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import journal
from grpc_health.v1 import health, health_pb2_grpc


def stream(request, context):
    id, metadata, cancelled = request.decode(), dict(context.invocation_metadata()), threading.Event()
    context.add_callback(cancelled.set)
    first, last = journal.halves(request)
    with journal.running(id, metadata["x-door"], lambda: not context.is_active()):
        yield first
        cancelled.wait(float(metadata["x-seconds"]))
    yield last


METHODS = {
    "Stream": grpc.unary_stream_rpc_method_handler(stream),
    "Unary": grpc.unary_unary_rpc_method_handler(lambda request, context: b"".join(stream(request, context))),
}

server = grpc.server(ThreadPoolExecutor(32))
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("drill.Drill", METHODS)])
health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
server.add_insecure_port(f"127.0.0.1:{os.environ['PORT']}")
server.start()
server.wait_for_termination()
