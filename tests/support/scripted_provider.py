"""A fake identity provider whose responses a test dictates, to check how its clients handle each of them."""

import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl

from tests.support.identity_provider import IdentityProvider

CONFIGURATION = "/.well-known/openid-configuration"


class ScriptedProvider(IdentityProvider):
    """A fake identity provider whose response to each URL path is set by the test.

    It serves requests only inside a `with` block.

    `responses` maps a path to a status and a body, which is text or a JSON document. `requests` maps a path to the form
    and the `Authorization` header of the last request to it.
    """

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _ScriptedHandler
        self.configuration = {
            "issuer": self.url,
            "authorization_endpoint": f"{self.url}/ask?tenant=lab",
            "device_authorization_endpoint": f"{self.url}/device",
            "token_endpoint": f"{self.url}/token",
        }
        device = {"device_code": "d", "user_code": "u", "verification_uri": self.url, "expires_in": 60, "interval": 0}
        self.responses = {
            CONFIGURATION: (200, self.configuration),
            "/device": (200, device),
            "/token": (200, {"access_token": "granted"}),
        }
        self.requests = {}


class _ScriptedHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"] or 0)).decode()))
        self.server.requests[self.path] = form, self.headers["authorization"]
        status, body = self.server.responses[self.path]
        self.send_response(status)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        self.do_POST()

    def log_message(self, *_):
        pass
