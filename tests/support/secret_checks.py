"""Helpers for a function's secrets, and a check of secret variables that the tests of every runtime share."""

import threading
from contextlib import contextmanager

from tests.support.plane import ok
from tests.support.waiting import DEADLINE, until

AWKWARD = 'it\'s $(HOME) $HOME "☃"\nsecond line='


def secret_list(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def as_variables(**values):
    """Return the registration fields for secrets that are environment variables too."""
    return {"secrets": secret_list(**values), "secretEnvironment": list(values)}


def set_secrets(function, **values):
    """Set secrets of the whole function that a version belongs to, and return the response."""
    return function.plane.http.put(f"/v2/nvcf/secrets/functions/{function.id}", json={"secrets": secret_list(**values)})


@contextmanager
def steady_reports(function):
    """Call a function continuously from two threads, and yield the list of its responses' JSON. No call may fail."""
    reports, done = [], threading.Event()

    def call():
        while not done.wait(0.02):
            reports.append(ok(function.call(timeout=4 * DEADLINE)))

    callers = [function.plane.threads.submit(call) for _ in range(2)]
    try:
        yield reports
    finally:
        done.set()
        for caller in callers:
            caller.result()


def until_replaced(function, old_instances, count=1):
    """Wait until the function has `count` instances, which are all running and not among `old_instances`."""
    old = {it["instanceId"] for it in old_instances}

    def are_new(instances):
        return [it["instanceStatus"] == "RUNNING" and it["instanceId"] not in old for it in instances] == [True] * count

    until(lambda: are_new(function.instances()), within=4 * DEADLINE)


def check_secret_variables(register, while_running=lambda function: None, **specification):
    """Check that secrets arrive as variables, and that neither rotating one nor adding a first one fails a call.

    `register` takes registration fields, and returns a version whose calls report its `environment` and `secrets`.
    """
    fields = as_variables(TOKEN="old-value", AWKWARD=AWKWARD, LIMITS={"a": [1, None]})
    function = register(**fields | {"secrets": fields["secrets"] + secret_list(ONLY_FILE="in-the-file")})
    seen = ok(function.deploy(**specification).call())
    variables = [seen["environment"].get(name) for name in ("TOKEN", "AWKWARD", "LIMITS", "ONLY_FILE")]
    assert variables == ["old-value", AWKWARD, '{"a":[1,null]}', None]
    assert seen["secrets"] == {it["name"]: it["value"] for it in fields["secrets"]} | {"ONLY_FILE": "in-the-file"}
    while_running(function)

    with steady_reports(function) as reports:
        old = function.instances()
        ok(set_secrets(function, TOKEN="new-value"), 204)
        until_replaced(function, old)
        until(lambda: reports and reports[-1]["environment"]["TOKEN"] == "new-value")
    assert not function.events("Failed")
    function.undeploy()

    bare = register().deploy(**specification)
    with steady_reports(bare) as reports:
        ok(set_secrets(bare, FIRST="first-value"), 204)
        until(lambda: reports and reports[-1]["secrets"] == {"FIRST": "first-value"}, within=4 * DEADLINE)
    assert not bare.events("Failed")
