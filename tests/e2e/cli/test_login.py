"""Tests of `fnplane login`, and of how other `fnplane` commands find their control plane and credentials."""

import json
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from fnplane.client import Client, Forbidden, Unauthenticated, contexts
from tests.support.cli_runner import (
    home,  # noqa: F401 (A fixture.)
    run,
    run_failing,
    run_json,
)
from tests.support.commands import Up
from tests.support.device_flow_provider import DeviceFlowProvider
from tests.support.plane import Plane, ok, probe_printing
from tests.support.servers.certificates import make_certificates
from tests.support.waiting import until

pytestmark = pytest.mark.slow


class LockedDownUp(Up):
    """An `fnplane up` that serves TLS and requires a credential even from local users.

    The `fnplane` command under test cannot discover its port or its data directory, and so has to log in.
    """

    def __init__(self, directory, provider):
        self.tls = make_certificates(directory / "tls")
        issuers = [{"issuer": provider.url, "audience": "fnplane", "groups": {"team": {"account": "vision"}}}]
        settings = {"trusted_issuers": json.dumps(issuers), "open_admin": False, "XDG_STATE_HOME": directory / "state"}
        options = ["--tls-cert", self.tls.cert_file, "--tls-key", self.tls.key_file, "--keep-instances"]
        super().__init__(directory, *options, **settings)

    def connect(self):
        self.secret = (self.data_dir / "bootstrap-secret").read_text().strip()
        url = f"https://127.0.0.1:{self.settings['port']}"
        return Plane(url, self.directory, bootstrap_secret=self.secret, verify=self.tls.client_context())


@pytest.fixture(scope="module")
def provider():
    with DeviceFlowProvider(groups=["team"]) as provider:
        yield provider


@pytest.fixture(scope="module")
def up(provider, tmp_path_factory):
    with LockedDownUp(tmp_path_factory.mktemp("closed"), provider) as up:
        yield up


def log_in(up, *options, **run_options):
    return run("login", up.plane.url, "--ca-file", up.tls.ca_file, *options, **run_options)


def test_token_is_verified_and_then_saved_for_one_control_plane(up):
    (finding,) = run_json("doctor", "--server", up.plane.url, code=1)
    assert "--ca-file" in finding["mend"]
    server_options = ["--server", up.plane.url, "--ca-file", up.tls.ca_file]
    assert "fnplane login" in run_failing("list", *server_options, code=4)
    for wrong in ("nvapi-wrong", "wrong", "two\nlines"):
        assert wrong not in log_in(up, input=wrong, code=4).output.replace("or wrong", "")
    assert not contexts.path().exists()

    key = up.plane.key("invoke_function", owner="ada")["value"]
    assert "as ada, of the account nvcf-default" in log_in(up, "--name", "narrow", input=f"{key}\r\n").stdout
    log_in(up, "--name", "admin", "--bootstrap-secret", input=up.secret)
    assert stat.S_IMODE(contexts.path().stat().st_mode) == 0o600
    assert {it["subject"]: it["level"] for it in run_json("doctor")}["certificate"] == "ok"
    assert run("cluster", "register", "second").stdout.count(f"--server {up.plane.url} --ca-file") == 1
    assert "list_functions" in run_failing("list", "--plane", "narrow", code=4)

    run("context", "use", "narrow")
    assert run_json("token") == {"server": up.plane.url, "token": key}
    listed = run("context", "list", "--json").stdout
    assert ([it["name"] for it in json.loads(listed) if it["current"]], key in listed) == (["narrow"], False)
    assert "in use is local" in run("context", "remove", "narrow").stdout
    assert key not in contexts.path().read_text()


def test_the_device_flow_logs_in_and_its_token_is_renewed(up, provider):
    provider.refusals = ["authorization_pending", "access_denied"]
    assert "access_denied" in log_in(up, "--issuer", provider.url, code=4).stderr
    assert "as ada-by-id" in log_in(up, "--issuer", provider.url, "--id-token", "--audience", "fnplane").stdout
    assert provider.device_request == {"client_id": "fnplane", "scope": "openid offline_access", "audience": "fnplane"}

    provider.refusals, provider.grants, provider.expires_in = ["authorization_pending"] * 2, [], 0
    done = log_in(up, "--issuer", provider.url)
    assert ("WDJB-MJHT" in done.stderr, "as ada, of the account vision" in done.stdout) == (True, True)
    provider.expires_in = 600
    with Client() as client, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: client.functions(), range(4))) == [[]] * 4
    assert run_json("cluster", "gpus") == []
    assert provider.grants == ["device_code", "refresh_token"]

    provider.expires_in = 0
    log_in(up, "--issuer", provider.url)
    provider.refresh_token = "revoked"
    assert "Run `fnplane login` again" in run_failing("list", code=4)


def test_local_control_plane_needs_no_login_and_following_a_log_survives_its_restart(up, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(up.directory / "state"))
    function = up.plane.probe(name="steady", **probe_printing("once")).deploy()
    assert run_json("invoke", "steady")["status"] == 200
    with Client() as client, closing(client.logs(client.function("steady").latest, follow=True)) as lines:
        assert next(lines).line == "once"
        up.stop()
        assert "fnplane up" in run("doctor", "--data-dir", up.data_dir, code=1).stdout
        up.start()
        until(lambda: function.call().status_code == 200)
        function.call("/crash")
        assert [next(lines).line for _ in range(2)] == ["out of cheese", "once"]

        key = up.plane.key("list_functions_details")
        with Client(token=key["value"]) as reader:
            reader_lines = reader.logs(reader.function("steady").latest, follow=True, tail=1)
            assert next(reader_lines).line == "once"
            ok(up.plane.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]), 204)
            with pytest.raises((Forbidden, Unauthenticated)):
                list(reader_lines)
        run("delete", "steady", "--yes")
        assert list(lines) == []
