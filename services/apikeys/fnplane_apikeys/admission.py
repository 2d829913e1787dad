"""Who counts as an admin without a token: the holder of the bootstrap secret and, under open admin, a local user."""

import math
import os
import secrets
from dataclasses import dataclass

from fastapi import Request
from pydantic import SecretStr

from fnplane_core.errors import Forbidden, Unauthenticated
from fnplane_core.hosts import host_name, is_forwarded, is_loopback
from fnplane_core.identity import ADMIN_CLIENT, DEFAULT_ACCOUNT, Principal
from fnplane_core.identity.authenticator import bearer_of
from fnplane_core.identity.scopes import EVERY_SCOPE
from fnplane_core.service import Guard, part
from fnplane_core.service.auditing import ONLY_SIGNS_IN
from fnplane_core.service.guards import ScopeGuard
from fnplane_core.service.loopback import user_at

ADMIN = Principal(ADMIN_CLIENT, DEFAULT_ACCOUNT, EVERY_SCOPE, math.inf)


def same_secret(given: str, known: SecretStr | None) -> bool:
    return known is not None and secrets.compare_digest(given.encode(), known.get_secret_value().encode())


@dataclass(frozen=True)
class Admission:
    bootstrap_secret: SecretStr | None
    open_admin: bool
    behind_gateway: bool
    """False in `up`, where callers connect directly, and open admin is only for the user who runs it and for root."""

    def lets_in_without_credential(self, request: Request) -> bool:
        """Say whether open admin applies to a request. Raises `Forbidden` if it would, but not for this sender.

        A web page can send requests to localhost, and a proxy makes anyone look local. Their headers give both away.
        """
        headers = request.headers
        if not self.open_admin or "authorization" in headers:
            return False
        host = headers.get("host", "")
        if not is_loopback(host_name(host)):
            raise Forbidden("Open admin answers only to a local Host. Send the bootstrap secret or a token.")
        if "origin" in headers and headers["origin"].partition("://")[2] != host:
            raise Forbidden("Open admin refuses a foreign Origin. Send the bootstrap secret or a token.")
        if self.behind_gateway:
            return True
        if is_forwarded(headers):
            raise Forbidden("Open admin refuses forwarded requests. Send the bootstrap secret or a token.")
        if _user_of(request) not in (0, os.geteuid()):
            raise Forbidden(
                "Open admin is only for the user who runs fnplane, and root. Send the bootstrap secret or a token."
            )
        return True


def _user_of(request: Request) -> int | None:
    """Return the uid of the local process that sent a request, or None if there is none."""
    client, server = request.scope.get("client"), request.scope.get("server")
    try:
        return user_at(client, server) if client and server else None
    except ValueError:  # A request from within this process has a name in place of an address.
        return None
    except OSError as error:
        raise Forbidden(
            f"Open admin cannot learn which user is calling ({error.strerror}). Send the bootstrap secret or a token."
        ) from error


class BootstrapGuard(Guard):
    async def admit(self, request: Request) -> Principal:
        request.scope[ONLY_SIGNS_IN] = True  # Or a full disk would shut out the admin who has to look into it.
        admission = part(request, Admission)
        if admission.lets_in_without_credential(request):
            return ADMIN
        authorization = request.headers.get("authorization")
        if authorization and same_secret(bearer_of(authorization), admission.bootstrap_secret):
            return ADMIN
        raise Unauthenticated("Send the bootstrap secret in the header 'Authorization: Bearer ...'.")


class TokenOrOpenAdmin(ScopeGuard):
    async def admit(self, request: Request) -> Principal:
        if part(request, Admission).lets_in_without_credential(request):
            return ADMIN
        return await super().admit(request)
