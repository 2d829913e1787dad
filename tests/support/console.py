"""An HTTP client that calls the console's server in the way that the console's JavaScript does."""

import httpx2 as httpx

from tests.support.plane import ok
from tests.support.waiting import DEADLINE

PROOF_HEADER = "fnplane-console"
FUNCTIONS = "/ui/api/v2/nvcf/functions"


class ConsoleClient(httpx.Client):
    """An HTTP client that acts as the console's page does in a browser.

    It keeps cookies. It also keeps the secret header that a sign-in returns, and sends it with every later request.
    """

    def __init__(self, url):
        headers, hooks = {PROOF_HEADER: "none", "origin": url}, {"response": [self._keep_proof]}
        super().__init__(
            base_url=url, headers=headers, event_hooks=hooks, timeout=DEADLINE, trust_env=False, verify=False
        )

    def _keep_proof(self, response):
        if PROOF_HEADER in response.headers:
            self.headers[PROOF_HEADER] = response.headers[PROOF_HEADER]

    def sign_in(self, credential=None):
        response = self.post("/ui/session", json={"credential": credential})
        ok(response, 204)
        return response

    def caller(self):
        """Return the signed-in user as the server describes it, or None if nobody is signed in."""
        return ok(self.get("/ui/session")).get("caller")

    def copy_headers(self):
        """Return the headers, cookies included, that a request would carry now, so that a test can replay them."""
        return dict(self.build_request("GET", FUNCTIONS).headers)
