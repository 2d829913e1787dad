"""Who counts as an admin without a token: the holder of the bootstrap secret and, under open admin, any local user."""

import math
import secrets
from dataclasses import dataclass

from fastapi import Request
from pydantic import SecretStr
from starlette.datastructures import Headers

from fnplane_core.errors import Forbidden, Unauthenticated
from fnplane_core.hosts import host_name, is_forwarded, is_loopback
from fnplane_core.identity import ADMIN_CLIENT, DEFAULT_ACCOUNT, Principal
from fnplane_core.identity.authenticator import bearer_of
from fnplane_core.identity.scopes import EVERY_SCOPE
from fnplane_core.service import Guard, part
from fnplane_core.service.guards import ScopeGuard

ADMIN = Principal(ADMIN_CLIENT, DEFAULT_ACCOUNT, EVERY_SCOPE, math.inf)


def same_secret(given: str, known: SecretStr | None) -> bool:
    return known is not None and secrets.compare_digest(given.encode(), known.get_secret_value().encode())


@dataclass(frozen=True)
class Admission:
    bootstrap_secret: SecretStr | None
    open_admin: bool
    behind_gateway: bool
    """Whether forwarding headers are expected. In `up` they mean that someone has put a proxy in front."""

    def lets_in_without_credential(self, headers: Headers) -> bool:
        """A web page can send requests to localhost, and a proxy makes anyone look local. Both give themselves away."""
        if not self.open_admin or "authorization" in headers:
            return False
        host = headers.get("host", "")
        if not is_loopback(host_name(host)):
            raise Forbidden("Open admin answers only to a local Host. Send the bootstrap secret or a token.")
        if "origin" in headers and headers["origin"].partition("://")[2] != host:
            raise Forbidden("Open admin refuses a foreign Origin. Send the bootstrap secret or a token.")
        if not self.behind_gateway and is_forwarded(headers):
            raise Forbidden("Open admin refuses forwarded requests. Send the bootstrap secret or a token.")
        return True


class BootstrapGuard(Guard):
    async def admit(self, request: Request) -> Principal:
        admission = part(request, Admission)
        if admission.lets_in_without_credential(request.headers):
            return ADMIN
        authorization = request.headers.get("authorization")
        if authorization and same_secret(bearer_of(authorization), admission.bootstrap_secret):
            return ADMIN
        raise Unauthenticated("Send the bootstrap secret in the header 'Authorization: Bearer ...'.")


class TokenOrOpenAdmin(ScopeGuard):
    async def admit(self, request: Request) -> Principal:
        if part(request, Admission).lets_in_without_credential(request.headers):
            return ADMIN
        return await super().admit(request)
