"""Tests of OpenBao-specific behaviour that the vault's contract tests do not cover. Vault stands in for OpenBao."""

import asyncio
import json
import threading
import time
from contextlib import AsyncExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey

from fnplane_contracts.errors import Misconfigured, Unavailable
from fnplane_core.vault import VaultEntry, read_or_create
from fnplane_core.vault.openbao import AppRoleAuth, KubernetesAuth, OpenBaoVault, TokenAuth
from fnplane_launcher.backends import SERVICE_TIMEOUT
from tests.support.servers import VaultServer, make_certificates
from tests.support.waiting import DEADLINE, eventually

pytestmark = pytest.mark.real

MAX_FAILURE_SECONDS = 15


@pytest.fixture
async def connect(vault_server, prefix):
    async with AsyncExitStack() as vaults:

        def connect(login=None, *, server=vault_server, **options):
            options = {"prefix": prefix, "timeout": DEADLINE} | options
            vault = OpenBaoVault(server.url, login or TokenAuth(server.token), **options)
            vaults.push_async_callback(vault.close)
            return vault

        yield connect


@pytest.fixture
def policy(vault_server, prefix):
    """The name of a new Vault policy that lets a token create, read, update and list this test's entries.

    fnplane must work with only this policy and Vault's `default` policy.
    """
    rules = f"""
        path "secret/data/{prefix}/*" {{ capabilities = ["create", "read", "update"] }}
        path "secret/metadata/{prefix}/*" {{ capabilities = ["list"] }}
    """
    vault_server.call("PUT", f"sys/policies/acl/{prefix}", policy=rules)
    return prefix


@pytest.fixture
def approle(vault_server, prefix, policy):
    def approle(**options):
        role = f"auth/{prefix}/role/fnplane"
        vault_server.call("POST", f"sys/auth/{prefix}", type="approle")
        vault_server.call("POST", role, token_policies=[policy], **options)
        role_id = vault_server.call("GET", f"{role}/role-id")["data"]["role_id"]
        return AppRoleAuth(role_id, vault_server.call("POST", f"{role}/secret-id")["data"]["secret_id"], prefix)

    return approle


@pytest.fixture
def logins(vault_server, prefix):
    """A callable that returns the lease ids of the unexpired tokens from this test's Vault login method.

    Each login adds one id, so a test can tell whether the client has logged in again.
    """

    def logins():
        path = f"sys/leases/lookup/auth/{prefix}/login?list=true"
        return set(vault_server.call("GET", path)["data"]["keys"])

    return logins


@pytest.fixture
def kubernetes():
    """A fake Kubernetes API server that only reviews tokens. It accepts those in its `accepted` set."""

    class TokenReview(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            user = {"username": "system:serviceaccount:fnplane:ess", "uid": "1"}
            status = {"authenticated": review["spec"]["token"] in server.accepted, "user": user, "audiences": ["vault"]}
            self.send_response(201)
            self.end_headers()
            self.wfile.write(json.dumps(review | {"status": status}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), TokenReview) as server:
        server.accepted = set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


async def assert_works(vault):
    assert await vault.read("a/absent") is None
    assert (await read_or_create(vault, "a/key", lambda: "value")) == VaultEntry("value", 1)
    assert await vault.names() == ["a/key"]


async def assert_unavailable(vault, reason):
    started = time.monotonic()
    calls = [vault.names(), vault.write("a/other", "x", if_version=7), *(vault.read("a/key") for _ in range(30))]
    for failure in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(failure, Unavailable)
        assert reason in str(failure)
    assert time.monotonic() - started < MAX_FAILURE_SECONDS


def test_a_login_does_not_print_its_secret():
    assert "hunter2" not in repr(TokenAuth("hunter2")) + repr(AppRoleAuth("role", "hunter2"))


@pytest.mark.parametrize(
    ("url", "token"),
    [("localhost:8200", "x"), ("https://me:hunter2@localhost", "x"), ("http://localhost", "hunter2\nx")],
)
async def test_a_bad_setting_is_refused_without_its_secret(url, token):
    with pytest.raises(Misconfigured) as refusal:
        OpenBaoVault(url, TokenAuth(token), timeout=DEADLINE)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("fault", "repair", "reason"),
    [("seal", "unseal", "is sealed"), ("stop", "start", "Connection refused"), ("pause", "resume", "timed out")],
)
async def test_outage_is_explained_and_the_client_recovers(connect, vault_server, fault, repair, reason):
    timeout = SERVICE_TIMEOUT if fault == "pause" else DEADLINE  # Nothing else ends a call to a frozen server.
    vault = connect(timeout=timeout)
    await assert_works(vault)
    getattr(vault_server, fault)()
    try:
        late = connect(timeout=timeout)
        await asyncio.gather(assert_unavailable(vault, reason), assert_unavailable(late, reason))
    finally:
        getattr(vault_server, repair)()
    assert await vault.read("a/key") == await late.read("a/key") == VaultEntry("value", 1)


async def test_a_missing_or_unversioned_engine_is_not_an_empty_vault(connect, vault_server, prefix):
    vault = connect(mount=prefix)
    await assert_unavailable(vault, "no KV version 2 engine")
    vault_server.call("POST", f"sys/mounts/{prefix}", type="kv")
    await assert_unavailable(vault, "no KV version 2 engine")


async def test_deleted_or_foreign_entry_is_an_error_rather_than_absent(connect, vault_server, prefix):
    vault = connect()
    await assert_works(vault)
    vault_server.call("DELETE", f"secret/data/{prefix}/a/key")
    with pytest.raises(Unavailable, match="a/key has been deleted"):
        await read_or_create(vault, "a/key", lambda: "another")
    vault_server.call("POST", f"secret/undelete/{prefix}/a/key", versions=[1])
    await assert_works(vault)
    vault_server.call("POST", f"secret/data/{prefix}/a/key", data={"other": "x"})
    with pytest.raises(Unavailable, match="not written by fnplane"):
        await vault.read("a/key")


async def test_a_wrong_credential_is_named_but_not_shown(connect, approle, caplog):
    right = approle()
    for login, reason in [
        (TokenAuth("hunter2"), "refused the token"),
        (AppRoleAuth(right.role_id, "hunter2", right.mount), "refused the login"),
    ]:
        with pytest.raises(Unavailable, match=reason) as failure:
            await connect(login).read("a/key")
        assert "hunter2" not in str(failure.value) + caplog.text


async def test_a_revoked_token_is_replaced(connect, approle, vault_server, prefix):
    vault = connect(approle())
    await assert_works(vault)
    vault_server.call("PUT", f"sys/leases/revoke-prefix/auth/{prefix}")
    assert await asyncio.gather(*(vault.read("a/key") for _ in range(10))) == [VaultEntry("value", 1)] * 10


async def test_missing_permission_does_not_cause_a_login_for_each_call(connect, approle, logins):
    vault = connect(approle(), prefix="forbidden")
    for _ in range(20):
        with pytest.raises(Unavailable, match="permission denied"):
            await vault.read("a/key")
    assert len(logins()) < 10


async def test_an_idle_token_is_renewed_past_its_lifetime(connect, vault_server, policy):
    token = vault_server.call("POST", "auth/token/create", policies=[policy], period="14s")["auth"]["client_token"]
    vault = connect(TokenAuth(token))

    def outlived():
        found = vault_server.call("POST", "auth/token/lookup", token=token)["data"]
        return found.get("last_renewal_time") and found["ttl"] > 0 and time.time() > found["creation_time"] + 15

    await eventually(outlived)
    await assert_works(vault)


async def test_an_idle_client_logs_in_again_before_the_maximum_lifetime(connect, approle, logins):
    vault = connect(approle(token_ttl="14s", token_max_ttl="16s"))
    await assert_works(vault)
    first = logins()
    await eventually(lambda: logins() > first)
    await assert_works(vault)


async def test_a_pod_logs_in_with_its_current_token(connect, vault_server, prefix, policy, kubernetes, tmp_path):
    def project_token():
        account = {"namespace": "fnplane", "serviceaccount": {"name": "ess", "uid": "1"}}
        claims = {"sub": "system:serviceaccount:fnplane:ess", "aud": ["vault"], "kubernetes.io": account}
        token = jwt.encode({"alg": "ES256"}, claims, ECKey.generate_key("P-256"))
        kubernetes.accepted = {token}
        (tmp_path / "token").write_text(token)

    vault_server.call("POST", f"sys/auth/{prefix}", type="kubernetes")
    host = f"http://127.0.0.1:{kubernetes.server_port}"
    vault_server.call("POST", f"auth/{prefix}/config", kubernetes_host=host, disable_local_ca_jwt=True)
    vault_server.call(
        "POST",
        f"auth/{prefix}/role/ess",
        bound_service_account_names=["ess"],
        bound_service_account_namespaces=["fnplane"],
        audience="vault",
        token_policies=[policy],
    )
    vault = connect(KubernetesAuth("ess", tmp_path / "token", prefix))
    await assert_unavailable(vault, "token cannot be read")
    project_token()
    await assert_works(vault)
    project_token()
    vault_server.call("PUT", f"sys/leases/revoke-prefix/auth/{prefix}")
    await assert_works(vault)


async def test_tls_verifies_the_server(connect, tmp_path):
    certificates = make_certificates(tmp_path)
    with VaultServer(tls=certificates) as server:
        await assert_works(connect(server=server, ca_file=certificates.ca_file))
        with pytest.raises(Unavailable, match="certificate verify failed"):
            await connect(server=server).read("a/key")
