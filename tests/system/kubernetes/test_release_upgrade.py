"""Upgrades an install of release 0.1.0 with `helm upgrade`, rolls it back, and upgrades it again.

The test takes minutes and a cluster of its own, so it runs only if FNPLANE_TEST_RELEASE names a checkout of that
release.
"""

import os
from pathlib import Path

import pytest

from tests.support.kubernetes import images
from tests.support.kubernetes.rig import until
from tests.support.kubernetes.stack import HelmStack
from tests.support.plane import CONTAINER, bearer, ok

RELEASE, OLD_IMAGE = os.getenv("FNPLANE_TEST_RELEASE"), "localhost/fnplane:0.1.0"
SERVERS = ("cassandra", "openbao")

pytestmark = [
    pytest.mark.real,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(not RELEASE, reason="FNPLANE_TEST_RELEASE names no checkout of 0.1.0"),
]


@pytest.fixture
def stack(tmp_path):
    with HelmStack(tmp_path, [(images.fnplane(Path(RELEASE)), [OLD_IMAGE])]) as stack:
        stack.bring_up(source=Path(RELEASE), image=OLD_IMAGE)
        yield stack


def test_an_install_of_the_last_release_moves_to_tls_and_back_and_loses_nothing(stack):
    def register():
        return stack.plane.register(CONTAINER | {"secrets": [{"name": "TOKEN", "value": "hunter2"}]})

    def check(*, plain):
        assert [stack.accepts_plaintext(server) for server in SERVERS] == [plain, plain]
        call = {"json": [1], "headers": bearer(key)}
        until(lambda: stack.plane.anonymous.post(f"/v2/nvcf/pexec/{stack.echo}", **call).content == b"[1]")
        until(lambda: stack.plane.http.post("/v1/sys/keys/rotate").is_success)  # Rotation reads and writes the vault.
        functions.append(register())
        for function in functions:
            assert ok(stack.plane.http.get(function.path))["function"]["secrets"] == ["TOKEN"]

    key, functions = stack.plane.key("invoke_function")["value"], [register()]
    check(plain=True)

    stack.assert_success(stack.install())
    check(plain=False)
    assert all(map(stack.certificate_of, SERVERS))

    stack.assert_success(stack.attempt("helm", "rollback", "fnplane", "--namespace", "nvcf"))
    stack.cluster.kubectl("delete", "pod", "openbao-0", "--namespace", "vault-system")
    for workload in stack.get_all("deployments,statefulsets"):
        name, namespace = workload["metadata"]["name"], workload["metadata"]["namespace"]
        if name not in ("nats", "openbao"):  # These have no rollout to wait for.
            rollout = ("rollout", "status", f"{workload['kind']}/{name}", "--namespace", namespace, "--timeout", "10m")
            stack.assert_success(stack.attempt("kubectl", *rollout))
    check(plain=True)

    stack.assert_success(stack.install())
    check(plain=False)
