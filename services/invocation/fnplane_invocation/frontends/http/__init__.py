"""The HTTP frontend, which serves function calls over plain HTTP.

It serves direct calls, which are proxied to the function as they are, and NVCF's `pexec` and `exec` APIs. The other
frontends also run their handlers through it, to share its metrics and error handling.
"""
