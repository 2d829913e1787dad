"""Tests which versions agents are told to install apart from the account's other functions."""

from fnplane_contracts.bundles import LOCK_FILE, sha256_of
from tests.support.bundles import Bundle
from tests.support.fake_agent import FakeCluster
from tests.support.plane import CONTAINER, Function, bearer, ok
from tests.support.waiting import until


def test_packages_that_a_restricted_key_chose_stay_isolated_until_they_are_replaced(plane):
    cluster, first = FakeCluster(plane), plane.register(CONTAINER)
    cluster.offer(bundlePython="3.12")
    restricted = bearer(plane.key("register_function", resources=[("function", f"{first.id}/*")])["value"])
    unrestricted = bearer(plane.key("register_function")["value"])

    def is_isolated(key, pins):
        bundle = Bundle({LOCK_FILE: pins}).upload(plane.http)
        definition = CONTAINER | bundle.program(python="3.12", lock=sha256_of(pins))
        response = plane.anonymous.post(f"/v2/nvcf/functions/{first.id}/versions", json=definition, headers=key)
        version = Function(plane, ok(response)["function"], None)
        ok(version.try_deploy(gpu=cluster.gpu, instanceType=f"T.{cluster.gpu}_1x"))
        (assignment,) = until(
            lambda: [it for it in cluster.assignments() if it["launch"]["versionId"] == version.version_id]
        )
        return assignment["launch"]["isolatesPackages"]

    assert is_isolated(restricted, b"# Chosen with the restricted key")
    assert is_isolated(unrestricted, b"# Chosen with the restricted key")
    assert not is_isolated(unrestricted, b"# Resolved again")
