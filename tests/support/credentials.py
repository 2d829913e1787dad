"""Helpers that create short-lived API keys and delegated tokens."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

from fnplane_core.identity.keys import FUNCTIONS_SERVICE
from tests.support.plane import bearer, in_days, ok, policy

TOKENS = "/v2/nvcf/tokens"
CLIENT = {"clientId": "a browser"}


def delegate(plane, path, headers=None, **fields):
    """Request a delegated token for the functions that `path` names, and return the response."""
    return plane.http.post(f"{TOKENS}/{path}", json=CLIENT | fields, headers=headers)


NEW_KEY = {"description": "a test", "expires_at": in_days(1), "authorizations": policy("list_functions")}


def owner_headers(id=None, issuer=FUNCTIONS_SERVICE):
    """Return the headers that name an API key's issuer and owner. The owner is random by default."""
    return {"Key-Issuer-Id": issuer, "Key-Owner-Id": id or str(uuid4())}


def list_functions(plane, credential):
    return plane.anonymous.get("/v2/nvcf/functions", headers=bearer(credential))


def short_lived_key(plane, scope, seconds):
    """Create an API key that expires after `seconds`, and return its JSON, or None if it has already expired.

    The JSON gets an extra entry, `headers`. It holds the `Key-Issuer-Id` and `Key-Owner-Id` headers for later requests
    that manage the key.
    """
    expiry, headers = datetime.now(UTC) + timedelta(seconds=seconds), owner_headers()
    body = NEW_KEY | {"expires_at": expiry.isoformat(), "authorizations": policy(scope)}
    response = plane.http.post("/v1/keys", json=body, headers=headers)
    return ok(response) | {"headers": headers} if datetime.now(UTC) < expiry else None
