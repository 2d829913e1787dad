"""Shares functions with other accounts, and waits until every replica has noticed."""

from tests.support.plane import ok
from tests.support.waiting import until


def share(function, *accounts):
    """Share every version of a function with these accounts, replacing the function's earlier list of accounts."""
    parties = {"authorizedParties": [{"ncaId": account} for account in accounts]}
    return ok(function.plane.http.post(f"/v2/nvcf/authorizations/functions/{function.id}", json=parties))["function"]


def unshare(function):
    return ok(function.plane.http.delete(f"/v2/nvcf/authorizations/functions/{function.id}"))["function"]


def until_call_status(status, function, headers, **options):
    """Wait until four calls in a row return `status`, which shows that every replica returns it."""
    until(lambda: all(function.call(headers=headers, **options).status_code == status for _ in range(4)))
