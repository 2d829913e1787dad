"""A fake identity provider at which a browser signs in with the OAuth authorization code flow."""

import hashlib
import json
import secrets
import time
from base64 import b64encode, urlsafe_b64encode
from html import escape
from urllib.parse import parse_qsl, urlsplit

from tests.support.identity_provider import DiscoveryHandler, IdentityProvider

CLIENT_ID, CLIENT_SECRET = "fnplane", "a-client-secret"


class CodeFlowProvider(IdentityProvider):
    """A fake identity provider that issues opaque access tokens, and ID tokens that hold `claims`.

    It serves requests only inside a `with` block. Each authorization code can be redeemed only once.
    """

    def __init__(self, **claims):
        super().__init__()
        self.RequestHandlerClass = _CodeFlowHandler
        self.claims, self.lifetime = claims, 600
        self.codes, self.refresh_tokens = {}, set()

    def grant(self, form):
        """Return the tokens for a request to the token endpoint. Raise `KeyError` if the grant is invalid."""
        claims = self.claims
        if form["grant_type"] == "refresh_token":
            if form["refresh_token"] not in self.refresh_tokens:
                raise KeyError
        else:
            challenge = urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode().rstrip("=")
            auth_request = self.codes.pop(form["code"])
            if (auth_request["code_challenge"], auth_request["redirect_uri"]) != (challenge, form["redirect_uri"]):
                raise KeyError
            claims = {"nonce": auth_request["nonce"]} | claims
        self.refresh_tokens.add(refresh_token := secrets.token_urlsafe())
        self.expires = time.time() + self.lifetime
        id_token = self.token(exp=self.expires, **claims)
        return {"access_token": secrets.token_urlsafe(), "id_token": id_token, "refresh_token": refresh_token}


class _CodeFlowHandler(DiscoveryHandler):
    def do_GET(self):  # noqa: N802
        provider, url = self.server, urlsplit(self.path)
        if url.path == "/.well-known/openid-configuration":
            paths = {"issuer": "", "jwks_uri": "/keys", "authorization_endpoint": "/ask", "token_endpoint": "/token"}
            self.reply(json.dumps({name: provider.url + path for name, path in paths.items()}))
        elif url.path == "/ask":
            provider.codes[code := secrets.token_urlsafe()] = auth_request = dict(parse_qsl(url.query))
            redirect = escape(f"{auth_request['redirect_uri']}?state={auth_request['state']}&")
            links = f'<a href="{redirect}code={code}">Allow</a> <a href="{redirect}error=access_denied">Deny</a>'
            self.reply(links, kind="text/html")
        elif url.path in ("/blank", "/ui/blank"):
            self.reply("<p>Another site</p>", kind="text/html")
        else:
            super().do_GET()

    def do_POST(self):  # noqa: N802
        form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
        if self.headers["authorization"] != "Basic " + b64encode(f"{CLIENT_ID}:{CLIENT_SECRET}".encode()).decode():
            self.reply('{"error": "invalid_client"}', 401)
            return
        try:
            self.reply(json.dumps(self.server.grant(form)))
        except KeyError:
            self.reply('{"error": "invalid_grant"}', 400)

    def reply(self, text, status=200, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())
