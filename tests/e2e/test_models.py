"""Tests of how models and resources are downloaded, cached and evicted on the process runtime."""

import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from tests.e2e.artifacts import FILES, READ_BOTH, in_bucket, listed
from tests.e2e.commands import Up
from tests.e2e.conftest import QUICK_STEPS
from tests.e2e.plane import CONTAINER, CPU, ok, refused
from tests.e2e.registries import CREDENTIALS, add
from tests.e2e.tasks import ON_CPU, TASKS, Task
from tests.e2e.teams import Team, ids_of
from tests.servers.certificates import make_certificates
from tests.servers.origins import Origin
from tests.waiting import DEADLINE, throughout, until


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def up(tmp_path_factory, certificates):
    settings = {"allowed_hosts": "127.0.0.1", "model_idle_timeout": "PT2S", "SSL_CERT_FILE": str(certificates.ca_file)}
    with Up(tmp_path_factory.mktemp("models"), **settings, **QUICK_STEPS) as up:
        yield up
        up.stop()
        assert "Traceback" not in up.output, up.output
        assert "s3cret" not in up.output


@pytest.fixture
def home(up):
    """A control plane that may download from loopback. After each test, checks that unused downloads are evicted."""
    yield up.plane
    up.plane.clear()
    until(lambda: not list(up.data_dir.glob("models/entries/*")))


def test_a_uri_is_checked_before_anything_starts(plane):
    bad = listed("m", "ftp://models.example/m")
    refused(plane.register(CONTAINER | {"models": bad}).try_deploy(), 400, "models: the uri of m must begin with hf://")
    task = {"name": "job", "containerImage": "job", "gpuSpecification": ON_CPU}
    refused(plane.http.post(TASKS, json=task | {"resources": bad}), 400, "resources: the uri of m")
    refused(plane.http.post(TASKS, json=task | {"models": listed("../m", "hf://a/b")}), 400, "plain relative path")


@pytest.mark.real
def test_processes_share_one_download_which_is_kept_while_they_run(up, home, certificates):
    with Origin(FILES, certificates) as origin:
        fields = in_bucket(home, origin)
        function = home.probe(**fields).deploy()
        weights = Path(ok(function.call())["environment"]["NVCF_MODELS_DIR"], "meta/llama/weights.bin")
        assert (weights.read_text(), weights.stat().st_mode & 0o777) == ("weights", 0o444)
        assert weights.resolve().is_relative_to(up.data_dir / "models/entries")
        throughout(3, weights.exists)

        asked = len(origin.asked)
        function.patch(minInstances=2, maxInstances=2)
        until(lambda: len(function.instances("RUNNING")) == 2)
        assert [len(function.events(it)) for it in ("Downloading", "Downloaded", "Cached")] == [2, 2, 2]
        assert Task.process(home, READ_BOTH, **fields).until("COMPLETED")["models"] == fields["models"]
        assert len(origin.asked) == asked


@pytest.mark.real
def test_an_account_that_takes_a_deleted_ones_id_gets_none_of_its_downloads(home, certificates):
    clusters = "/v1/accounts/nvcf-default/clusters"
    (local,) = ok(home.http.get(clusters))
    directory = Path(tempfile.mkdtemp(dir=home.directory))
    note = (
        "import os; print(os.path.realpath(os.environ['NVCF_MODELS_DIR'] + '/m'), file=open('seen', 'a'), flush=True)"
    )
    with Origin({"big.bin": b"weights"}, certificates) as origin:
        program = {"containerImage": f"process://{directory}", "models": listed("m", f"{origin.url}/big.bin")}
        program["containerArgs"] = shlex.join([sys.executable, "-S", "-c", f"{note}; import time; time.sleep(600)"])
        (seen := directory / "seen").touch()
        for count in (2, 4):
            team = Team(home, "reused")
            ok(home.http.patch(f"{clusters}/{local['clusterId']}", json={"authorizedNCAIds": [team.id]}))
            function = ids_of(ok(home.http.post(f"{team.path}/functions", json=CONTAINER | program))["function"])
            ok(home.http.post(f"{team.path}/deployments/{function}", json={"deploymentSpecifications": [CPU]}))
            tasks = f"/v1/nvct/accounts/{team.id}/tasks"
            task = ok(home.http.post(tasks, json={"name": "job", "gpuSpecification": ON_CPU} | program))["task"]
            until(lambda count=count: len(seen.read_text().split()) == count)
            for path in (f"{team.path}/{function}", f"{tasks}/{task['id']}", team.path):
                ok(home.http.delete(path), 204)
    first, also_first, second, also_second = seen.read_text().split()
    assert first == also_first != second == also_second


@pytest.mark.real
def test_a_stop_cancels_a_download_and_the_startup_timeout_does_not(home, certificates):
    with Origin({"big.bin": bytes(100_000)}, certificates) as origin:
        origin.stall_after = 50_000
        function = home.probe(models=listed("m", f"{origin.url}/big.bin"))
        ok(function.try_deploy())
        until(lambda: origin.asked)
        function.undeploy()
        assert origin.hung_up.wait(DEADLINE)

        origin.stall_after = 10
        ok(function.try_deploy(startupTimeout="PT3S"))
        until(lambda: len(origin.asked) == 2)
        throughout(4, lambda: not function.pids() and not function.trouble())
        function.patch(startupTimeout="PT1M")  # A busy machine may need more than 3 s for the start itself.
        origin.released.set()
        function.until_status("ACTIVE")
        assert len(origin.asked) == 2


@pytest.mark.real
def test_a_credential_serves_only_its_kind_and_stays_while_it_is_needed(home, certificates):
    with Origin({"acme/tiny/config.json": b"{}"}, certificates) as origin:
        origin.admits = lambda headers: headers.get("authorization") == "Bearer s3cret-token"
        credential = add(home, origin.host, value="me:s3cret-token", kind="MODEL")
        repository = listed("m", f"hf://acme/tiny#endpoint={origin.url}")
        home.probe(models=repository).deploy()
        refused(home.http.delete(f"{CREDENTIALS}/{credential}"), 400, "no other credential")
        error = Task.process(home, "", resources=[repository[0] | {"version": "2"}]).error()
        assert f"answered 401, and the account has no credential for {origin.host}" in error
