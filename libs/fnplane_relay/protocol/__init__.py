"""The code that dispatchers and workers share in order to relay calls over the bus.

It covers message formats (frames), bus subjects, flow control, load reports, tracing and HTTP clients.
"""
