"""The HTTP frontend, which serves function calls over plain HTTP.

It serves two kinds of call: direct calls, which are proxied to the function unchanged, and calls through NVCF's `pexec`
and `exec` APIs. This package also has the code that records a request's metrics and turns its errors into responses.
The other frontends (gRPC, LLM and vanity) reuse that code.
"""
