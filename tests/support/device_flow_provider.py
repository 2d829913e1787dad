"""A fake identity provider that supports the device flow (RFC 8628) and accepts each refresh token only once."""

import json
import secrets
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl

from tests.support.identity_provider import DiscoveryHandler, IdentityProvider


class DeviceFlowProvider(IdentityProvider):
    """A fake identity provider for the OAuth device flow.

    It serves requests only inside a `with` block.

    A test can put OAuth error codes in `refusals`. Each poll of the token endpoint gets the next of these errors, and
    gets tokens once none is left.
    """

    def __init__(self, **claims):
        super().__init__()
        self.RequestHandlerClass = _DeviceFlowHandler
        self.claims = claims
        self.refusals, self.grants = [], []
        self.device_request = self.refresh_token = None
        self.expires_in = 600

    def grant(self, form):
        """Return the HTTP status and the JSON body for a request to the token endpoint."""
        if form["grant_type"] == "refresh_token":
            error = form["refresh_token"] != self.refresh_token and "invalid_grant"
        else:
            error = self.refusals.pop(0) if self.refusals else form["device_code"] != "device" and "invalid_grant"
        if error or form["client_id"] != "fnplane":
            return 400, {"error": error or "invalid_client"}
        self.grants.append(form["grant_type"].rpartition(":")[2])
        self.refresh_token = secrets.token_hex()
        tokens = {"access_token": self.token(**self.claims), "id_token": self.token(**self.claims, sub="ada-by-id")}
        return 200, tokens | {"refresh_token": self.refresh_token, "expires_in": self.expires_in}


class _DeviceFlowHandler(DiscoveryHandler, BaseHTTPRequestHandler):
    def do_GET(self):
        url = self.server.url
        if self.path != "/.well-known/openid-configuration":
            super().do_GET()
            return
        endpoints = {"token_endpoint": f"{url}/token", "device_authorization_endpoint": f"{url}/device"}
        self.respond(200, {"issuer": url, "jwks_uri": f"{url}/keys"} | endpoints)

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
        if self.path == "/token":
            self.respond(*self.server.grant(form))
            return
        self.server.device_request = form
        authorization = {"device_code": "device", "user_code": "WDJB-MJHT", "verification_uri": f"{self.server.url}/ok"}
        self.respond(200, authorization | {"expires_in": 600, "interval": 0.01})

    def respond(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())
