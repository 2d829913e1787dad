"""Helpers that add registry credentials to an account."""

import base64

from tests.e2e.plane import ok

CREDENTIALS = "/v2/nvcf/registry-credentials"


def login(text):
    return base64.b64encode(text.encode()).decode()


def try_add(plane, host, name="main", value="me:pass:word", kind="CONTAINER", **fields):
    body = {"registryHostname": host, "secret": {"name": name, "value": login(value)}, "artifactTypes": [kind]}
    return plane.http.post(CREDENTIALS, json=body | fields)


def add(*args, **options):
    """Add a registry credential, and return its id."""
    return ok(try_add(*args, **options))["registryCredential"]["registryCredentialId"]
