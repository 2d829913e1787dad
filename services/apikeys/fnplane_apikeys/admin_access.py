"""Decides when a caller who has no token is treated as an admin.

A caller can exchange the bootstrap secret for an admin token. If the `open_admin` setting is on, a local caller who
sends no credential can get that token too, and can use the API key routes as an admin.
"""

import math
import os
import secrets
from dataclasses import dataclass

from fastapi import Request
from pydantic import SecretStr

from fnplane_contracts.accounts import ADMIN_CLIENT, DEFAULT_ACCOUNT
from fnplane_contracts.errors import Forbidden, Unauthenticated
from fnplane_contracts.hosts import host_name, is_forwarded, is_loopback
from fnplane_contracts.scopes import ALL_SCOPES
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import parse_bearer
from fnplane_core.server.loopback import peer_uid
from fnplane_core.service import Guard, get_component
from fnplane_core.service.auditing import AUDIT_OPTIONAL
from fnplane_core.service.guards import ScopeGuard

ADMIN = Principal(ADMIN_CLIENT, DEFAULT_ACCOUNT, ALL_SCOPES, math.inf)


def secret_matches(candidate: str, expected: SecretStr | None) -> bool:
    """Compare a secret in constant time. Return False if there is no expected secret."""
    return expected is not None and secrets.compare_digest(candidate.encode(), expected.get_secret_value().encode())


@dataclass(frozen=True)
class AdminAccess:
    """The settings that let a caller become an admin without a token."""

    bootstrap_secret: SecretStr | None
    open_admin: bool
    behind_gateway: bool
    """Whether requests arrive through a gateway. Under `fnplane up` they do not.

    This affects open admin mode, in which a local caller becomes an admin without a credential. Without a gateway, that
    mode admits only root and the Unix user who runs fnplane. Behind a gateway, the caller's Unix user cannot be
    checked.
    """

    def allows_open_admin(self, request: Request) -> bool:
        """Return whether to treat this request as an admin's although it has no credential.

        Return False if the `open_admin` setting is off, or if the request has an Authorization header. Raise
        `Forbidden` if the sender is not a trusted local caller.

        A connection from this machine does not prove that the caller is local. Another site's web page can make a
        browser send requests to localhost, and a proxy makes every remote caller look local. The `Host` and `Origin`
        headers are checked to detect these cases. If this service is not behind a gateway, two more rules apply. The
        request must have no proxy forwarding headers, and must come from root or the Unix user who runs fnplane.
        """
        headers = request.headers
        if not self.open_admin or "authorization" in headers:
            return False
        host = headers.get("host", "")
        if not is_loopback(host_name(host)):
            raise Forbidden("Open admin accepts only a local Host. Send the bootstrap secret or a token.")
        if "origin" in headers and headers["origin"].partition("://")[2] != host:
            raise Forbidden("Open admin refuses a foreign Origin. Send the bootstrap secret or a token.")
        if self.behind_gateway:
            return True
        if is_forwarded(headers):
            raise Forbidden("Open admin refuses forwarded requests. Send the bootstrap secret or a token.")
        if _local_uid(request) not in (0, os.geteuid()):
            raise Forbidden(
                "Open admin is only for the user who runs fnplane, and root. Send the bootstrap secret or a token."
            )
        return True


def _local_uid(request: Request) -> int | None:
    """Return the uid of the local process that sent a request, or None if no local process sent it."""
    client, server = request.scope.get("client"), request.scope.get("server")
    try:
        return peer_uid(client, server) if client and server else None
    except ValueError:  # An in-process request has a name in place of an IP address.
        return None
    except OSError as error:
        raise Forbidden(
            f"Open admin cannot learn which user is calling ({error.strerror}). Send the bootstrap secret or a token."
        ) from error


class BootstrapGuard(Guard):
    """Admits a caller who sends the bootstrap secret.

    If the `open_admin` setting is on, it also admits a local caller who sends no credential.
    """

    async def admit(self, request: Request) -> Principal:
        # Let the sign-in proceed even if it cannot be audited, or a full disk would lock out the admin who has to fix
        # it.
        request.scope[AUDIT_OPTIONAL] = True
        access = get_component(request, AdminAccess)
        if access.allows_open_admin(request):
            return ADMIN
        authorization = request.headers.get("authorization")
        if authorization and secret_matches(parse_bearer(authorization), access.bootstrap_secret):
            return ADMIN
        raise Unauthenticated("Send the bootstrap secret in the header 'Authorization: Bearer ...'.")


class TokenOrOpenAdminGuard(ScopeGuard):
    """Admits a token that has the required scope.

    If the `open_admin` setting is on, it also admits a local caller who sends no credential, as an admin.
    """

    async def admit(self, request: Request) -> Principal:
        if get_component(request, AdminAccess).allows_open_admin(request):
            return ADMIN
        return await super().admit(request)
