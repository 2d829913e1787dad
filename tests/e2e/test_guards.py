"""Walks every route of every service. A new route fails here until it has a guard, or is listed as public."""

import re
from uuid import uuid4

import pytest

from fnplane_core.service import router
from tests.e2e.plane import bearer, ok

PUBLIC = {"/info", "/health", "/ready", "/metrics", "/.well-known/jwks.json"}


@pytest.mark.parametrize("host", ["api", "api-keys", "sis", "ess", "invocation"])
def test_every_route_refuses_a_stranger_and_a_key_without_scopes(plane, host):
    host = {"host": f"{host}.example"}  # Not local, so not under open admin.
    powerless = bearer(plane.key()["value"])
    for template, operations in ok(plane.anonymous.get("/v3/openapi", headers=host))["paths"].items():
        path = re.sub(r"\{\w+\}", str(uuid4()), template)
        for method, operation in operations.items():
            assert ("security" not in operation) == (template in PUBLIC), template
            for headers in [host, host | powerless, host | bearer("nonsense")]:
                status = plane.anonymous.request(method, path, headers=headers, content=b"{").status_code
                assert status in ((200,) if template in PUBLIC else (401, 403)), (method, template)


def test_a_route_without_a_guard_cannot_be_declared():
    with pytest.raises(TypeError, match="must name one guard"):
        router().get("/open")(lambda: None)
