"""Accounts that call other accounts' functions, and helpers that share functions with them."""

from uuid import uuid4

from tests.support.plane import bearer, ok
from tests.support.waiting import until

ALL_FUNCTIONS = (("account-functions", "*"), ("authorized-functions", "*"))
CALLER_SCOPES = ("invoke_function", "list_functions_details", "queue_details")


class Tenant:
    """A new account with an API key that, by default, can call and view the functions available to the account."""

    def __init__(self, plane, *scopes):
        self.plane = plane
        self.id = f"team-{uuid4().hex[:8]}"
        ok(plane.http.post(f"/v2/nvcf/accounts/{self.id}", json={"name": self.id}))
        self.headers = self.key(*(scopes or CALLER_SCOPES))

    def key(self, *scopes, resources=ALL_FUNCTIONS):
        return bearer(self.plane.key(*scopes, account=self.id, resources=resources)["value"])

    def send(self, method, path, headers=None, **options):
        return self.plane.http.request(method, path, headers=self.headers | (headers or {}), **options)

    def get(self, path, **options):
        return self.send("GET", path, **options)


def share(function, *accounts):
    """Share every version of a function with these accounts."""
    parties = {"authorizedParties": [{"ncaId": account} for account in accounts]}
    return ok(function.plane.http.post(f"/v2/nvcf/authorizations/functions/{function.id}", json=parties))["function"]


def unshare(function):
    return ok(function.plane.http.delete(f"/v2/nvcf/authorizations/functions/{function.id}"))["function"]


def until_call_status(status, function, headers, **options):
    """Wait until four calls in a row return `status`, which shows that every replica returns it."""
    until(lambda: all(function.call(headers=headers, **options).status_code == status for _ in range(4)))
