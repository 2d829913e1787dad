"""A gRPC function that returns each message sent to /example.Shouter/Shout in upper case.

The messages are plain bytes, so no code has to be generated from a .proto file.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2_grpc


def shout(messages, context):
    for message in messages:
        yield message.upper()


if __name__ == "__main__":
    shouter = grpc.method_handlers_generic_handler(
        "example.Shouter", {"Shout": grpc.stream_stream_rpc_method_handler(shout)}
    )
    server = grpc.server(ThreadPoolExecutor(16), [shouter])
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    server.add_insecure_port(f"{os.getenv('HOST', '127.0.0.1')}:{os.getenv('PORT', '8000')}")
    server.start()
    server.wait_for_termination()
