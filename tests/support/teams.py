"""Creates accounts other than the default one, and manages them as an admin."""

from uuid import uuid4

from fnplane_contracts.scopes import KEY_SCOPES
from fnplane_core.identity.keys import FUNCTIONS_SERVICE, TASKS_SERVICE
from tests.support.plane import CONTAINER, bearer, in_days, ok

ACCOUNTS = "/v2/nvcf/accounts"
ALL_FUNCTIONS = (("account-functions", "*"), ("authorized-functions", "*"))
CALLER_SCOPES = ("invoke_function", "list_functions_details", "queue_details")


class Team:
    """A new account for a test, with an API key that has `scopes`, or by default every scope that a key can have.

    The constructor creates the account and the key. `headers` authenticate with that key, and the methods `send`, `get`
    and `ask` use them. `path` is the URL prefix of the routes through which an admin acts for the account. With
    `made=False`, the key is created but the account is not.
    """

    def __init__(self, plane, id=None, *, made=True, scopes=KEY_SCOPES, **fields):
        self.plane, self.id = plane, id or f"team-{uuid4().hex[:8]}"
        self.path = f"{ACCOUNTS}/{self.id}"
        plane.teams.append(self)
        if made:
            self.created = ok(plane.http.post(self.path, json={"name": "a-team"} | fields))["account"]
        covered = {FUNCTIONS_SERVICE: ("account-functions", "authorized-functions"), TASKS_SERVICE: ("account-tasks",)}
        policies = [
            {"aud": service, "resources": [{"type": kind, "id": "*"} for kind in kinds], "scopes": sorted(scopes)}
            for service, kinds in covered.items()
        ]
        body = {"description": "all", "expires_at": in_days(1), "authorizations": {"policies": policies}}
        body["audience_service_ids"] = [FUNCTIONS_SERVICE, TASKS_SERVICE]
        self.owner = {"Key-Issuer-Id": FUNCTIONS_SERVICE, "Key-Owner-Id": "ci", "Key-Owner-Account": self.id}
        self.key = ok(plane.http.post("/v1/keys", json=body, headers=self.owner))
        self.headers = bearer(self.key["value"])

    def another_key(self, *scopes, resources=ALL_FUNCTIONS):
        """Create one more API key in the account, and return the request headers that hold it."""
        return bearer(self.plane.key(*scopes, account=self.id, resources=resources)["value"])

    def send(self, method, path, headers=None, **options):
        return self.plane.anonymous.request(method, path, headers=self.headers | (headers or {}), **options)

    request = send  # With this name, a team can stand in for an HTTP client.

    def get(self, path, **options):
        return self.send("GET", path, **options)

    def ask(self, method, path, body=None, **headers):
        """Send a request with the account's key and a JSON body, and return the response.

        The keyword arguments are extra request headers.
        """
        return self.send(method, path, headers, json=body)

    def try_register(self, function_id=None):
        return self.ask("POST", "/v2/nvcf/functions" + (f"/{function_id}/versions" if function_id else ""), CONTAINER)

    def register(self):
        """Register a function, and return `functions/<id>/versions/<id>`, the part of its path after `/v2/nvcf/`."""
        return ids_of(ok(self.try_register())["function"])

    def clear(self):
        """Delete the account's functions and tasks, which a shared control plane would otherwise keep trying to place.

        The account itself may already be deleted.
        """
        http, tasks_path = self.plane.http, f"/v1/nvct/accounts/{self.id}/tasks"
        for task in http.get(tasks_path).json().get("tasks", ()):
            http.delete(f"{tasks_path}/{task['id']}")
        for function in http.get(f"{self.path}/functions").json().get("functions", ()):
            http.delete(f"{self.path}/{ids_of(function)}")

    def details(self):
        return ok(self.plane.http.get(self.path))["account"]

    def limit(self, **limits):
        return ok(self.plane.http.patch(self.path, json=limits))["account"]

    def audit(self, **params):
        return ok(self.plane.http.get(f"{self.path}/audit", params=params))


def ids_of(function):
    return f"functions/{function['id']}/versions/{function['versionId']}"
