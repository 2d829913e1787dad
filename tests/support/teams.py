"""Creates accounts other than the default one, and manages them as an admin."""

from uuid import uuid4

from fnplane_contracts.scopes import KEY_SCOPES
from fnplane_core.identity.keys import FUNCTIONS_SERVICE, TASKS_SERVICE
from tests.support.plane import CONTAINER, bearer, in_days, ok

ACCOUNTS = "/v2/nvcf/accounts"


class Team:
    """A new account, with an API key that has every scope that a key can have.

    `ask` sends a request with that key. `path` is the prefix of the admin routes for the account. With `made=False`,
    only the key is created, and the account is not.
    """

    def __init__(self, plane, id=None, *, made=True, **fields):
        self.plane, self.id = plane, id or f"team-{uuid4().hex[:8]}"
        self.path = f"{ACCOUNTS}/{self.id}"
        if made:
            self.created = ok(plane.http.post(self.path, json={"name": "a-team"} | fields))["account"]
        covered = {FUNCTIONS_SERVICE: ("account-functions", "authorized-functions"), TASKS_SERVICE: ("account-tasks",)}
        policies = [
            {"aud": service, "resources": [{"type": kind, "id": "*"} for kind in kinds], "scopes": sorted(KEY_SCOPES)}
            for service, kinds in covered.items()
        ]
        body = {"description": "all", "expires_at": in_days(1), "authorizations": {"policies": policies}}
        body["audience_service_ids"] = [FUNCTIONS_SERVICE, TASKS_SERVICE]
        self.owner = {"Key-Issuer-Id": FUNCTIONS_SERVICE, "Key-Owner-Id": "ci", "Key-Owner-Account": self.id}
        self.key = ok(plane.http.post("/v1/keys", json=body, headers=self.owner))

    def ask(self, method, path, body=None, **headers):
        return self.plane.anonymous.request(method, path, json=body, headers=bearer(self.key["value"]) | headers)

    def try_register(self, function_id=None):
        return self.ask("POST", "/v2/nvcf/functions" + (f"/{function_id}/versions" if function_id else ""), CONTAINER)

    def register(self):
        """Register a function, and return `functions/<id>/versions/<id>`, the part of its path after `/v2/nvcf/`."""
        return ids_of(ok(self.try_register())["function"])

    def details(self):
        return ok(self.plane.http.get(self.path))["account"]

    def limit(self, **limits):
        return ok(self.plane.http.patch(self.path, json=limits))["account"]

    def audit(self, **params):
        return ok(self.plane.http.get(f"{self.path}/audit", params=params))


def ids_of(function):
    return f"functions/{function['id']}/versions/{function['versionId']}"
