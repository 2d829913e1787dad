"""The `invocation` service, which receives function calls over HTTP, WebSocket and gRPC.

It relays each call to a worker, which is the component that runs beside a function instance and passes calls to it.
"""
