"""The relay, which carries function calls over the message bus.

`protocol` defines the messages. `dispatcher` runs in each replica of the `invocation` service, where it queues calls
and sends them to workers. `worker` runs beside each function instance, and forwards the calls to that instance.
"""
