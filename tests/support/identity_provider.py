"""A fake external identity provider, which issues tokens that fnplane can be configured to trust."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from joserfc import jwt
from joserfc.jwk import KeySet, RSAKey


class IdentityProvider(ThreadingHTTPServer):
    """An HTTP server that publishes an OpenID discovery document and its keys, and signs tokens for tests.

    The constructor opens the port, so `url` and `token()` work at once. Requests are served only inside a `with` block.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), DiscoveryHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.keys = [RSAKey.generate_key(2048, auto_kid=True)]
        self.fetches = self.misses = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def token(self, key=None, **claims):
        key = key or self.keys[0]
        claims = {
            "iss": self.url,
            "aud": "fnplane",
            "sub": "ada",
            "exp": time.time() + 600,
            "scope": "list_functions",
        } | claims
        return jwt.encode({"alg": "RS256" if key.key_type == "RSA" else "ES256", "kid": key.kid}, claims, key)


class DiscoveryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        provider = self.server
        provider.fetches += self.path == "/keys"
        documents = {
            "/.well-known/openid-configuration": {"issuer": provider.url, "jwks_uri": f"{provider.url}/keys"},
            "/keys": KeySet(provider.keys).as_dict(private=False),
        }
        provider.misses += self.path not in documents
        self.send_response(200 if self.path in documents else 404)
        self.end_headers()
        self.wfile.write(json.dumps(documents.get(self.path)).encode())

    def log_message(self, *_):
        pass
