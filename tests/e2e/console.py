"""The console's server, as its own script talks to it."""

import httpx

from tests.e2e.plane import ok
from tests.waiting import DEADLINE

MARK = "fnplane-console"
FUNCTIONS = "/ui/api/v2/nvcf/functions"


class Page(httpx.Client):
    """Keeps cookies as a browser does, and the session's proof as the script does."""

    def __init__(self, url):
        headers, hooks = {MARK: "none", "origin": url}, {"response": [self._keep_proof]}
        super().__init__(
            base_url=url, headers=headers, event_hooks=hooks, timeout=DEADLINE, trust_env=False, verify=False
        )

    def _keep_proof(self, response):
        if MARK in response.headers:
            self.headers[MARK] = response.headers[MARK]

    def sign_in(self, credential=None):
        answer = self.post("/ui/session", json={"credential": credential})
        ok(answer, 204)
        return answer

    def caller(self):
        return ok(self.get("/ui/session")).get("caller")

    def copy_headers(self):
        """All that it would send now, for a replay."""
        return dict(self.build_request("GET", FUNCTIONS).headers)
