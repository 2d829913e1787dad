"""Tests of downloading, caching and evicting models and other files, for functions that run as processes."""

import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.artifacts import FILES, READ_ARTIFACTS_PROGRAM, artifact_list, private_bucket_artifacts
from tests.support.commands import FAST_SCALING, Up
from tests.support.plane import CONTAINER, CPU, ok, refused
from tests.support.registries import CREDENTIALS, add_credential
from tests.support.servers.certificates import make_certificates
from tests.support.servers.file_server import FileServer
from tests.support.tasks import ON_CPU, TASKS, Task
from tests.support.teams import Team, ids_of
from tests.support.waiting import DEADLINE, throughout, until


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def up(tmp_path_factory, certificates):
    settings = {"allowed_hosts": "127.0.0.1", "model_idle_timeout": "PT2S", "SSL_CERT_FILE": str(certificates.ca_file)}
    with Up(tmp_path_factory.mktemp("models"), **settings, **FAST_SCALING) as up:
        yield up
        up.stop()
        assert "Traceback" not in up.output, up.output
        assert "s3cret" not in up.output


@pytest.fixture
def loopback_plane(up):
    """A control plane that is allowed to download models from servers on loopback.

    After each test, the fixture checks that the unused downloads are evicted from the cache.
    """
    yield up.plane
    up.plane.clear()
    until(lambda: not list(up.data_dir.glob("models/entries/*")))


def test_a_uri_is_checked_before_anything_starts(plane):
    bad = artifact_list("m", "ftp://models.example/m")
    refused(plane.register(CONTAINER | {"models": bad}).try_deploy(), 400, "models: the uri of m must begin with hf://")
    task = {"name": "job", "containerImage": "job", "gpuSpecification": ON_CPU}
    refused(plane.http.post(TASKS, json=task | {"resources": bad}), 400, "resources: the uri of m")
    refused(
        plane.http.post(TASKS, json=task | {"models": artifact_list("../m", "hf://a/b")}), 400, "plain relative path"
    )


@pytest.mark.slow
def test_processes_share_one_download_which_is_kept_while_they_run(up, loopback_plane, certificates):
    with FileServer(FILES, certificates) as origin:
        fields = private_bucket_artifacts(loopback_plane, origin)
        function = loopback_plane.probe(**fields).deploy()
        weights = Path(ok(function.call())["environment"]["NVCF_MODELS_DIR"], "meta/llama/weights.bin")
        assert (weights.read_text(), weights.stat().st_mode & 0o777) == ("weights", 0o444)
        assert weights.resolve().is_relative_to(up.data_dir / "models/entries")
        throughout(3, weights.exists)

        request_count = len(origin.asked)
        function.patch(minInstances=2, maxInstances=2)
        until(lambda: len(function.instances("RUNNING")) == 2)
        assert [len(function.events(it)) for it in ("Downloading", "Downloaded", "Cached")] == [2, 2, 2]
        assert (
            Task.process(loopback_plane, READ_ARTIFACTS_PROGRAM, **fields).until("COMPLETED")["models"]
            == fields["models"]
        )
        assert len(origin.asked) == request_count


@pytest.mark.slow
def test_an_account_that_takes_a_deleted_ones_id_gets_none_of_its_downloads(loopback_plane, certificates):
    clusters = "/v1/accounts/nvcf-default/clusters"
    (local,) = ok(loopback_plane.http.get(clusters))
    directory = Path(tempfile.mkdtemp(dir=loopback_plane.directory))
    note = (
        "import os; print(os.path.realpath(os.environ['NVCF_MODELS_DIR'] + '/m'), file=open('seen', 'a'), flush=True)"
    )
    with FileServer({"big.bin": b"weights"}, certificates) as origin:
        program = {"containerImage": f"process://{directory}", "models": artifact_list("m", f"{origin.url}/big.bin")}
        program["containerArgs"] = shlex.join([sys.executable, "-S", "-c", f"{note}; import time; time.sleep(600)"])
        (seen := directory / "seen").touch()
        for count in (2, 4):
            team = Team(loopback_plane, "reused")
            ok(loopback_plane.http.patch(f"{clusters}/{local['clusterId']}", json={"authorizedNCAIds": [team.id]}))
            function = ids_of(
                ok(loopback_plane.http.post(f"{team.path}/functions", json=CONTAINER | program))["function"]
            )
            ok(
                loopback_plane.http.post(
                    f"{team.path}/deployments/{function}", json={"deploymentSpecifications": [CPU]}
                )
            )
            tasks = f"/v1/nvct/accounts/{team.id}/tasks"
            task = ok(loopback_plane.http.post(tasks, json={"name": "job", "gpuSpecification": ON_CPU} | program))[
                "task"
            ]
            until(lambda count=count: len(seen.read_text().split()) == count)
            for path in (f"{team.path}/{function}", f"{tasks}/{task['id']}", team.path):
                ok(loopback_plane.http.delete(path), 204)
    first, also_first, second, also_second = seen.read_text().split()
    assert first == also_first != second == also_second


@pytest.mark.slow
def test_a_stop_cancels_a_download_and_the_startup_timeout_does_not(loopback_plane, certificates):
    with FileServer({"big.bin": bytes(100_000)}, certificates) as origin:
        origin.stall_after = 50_000
        function = loopback_plane.probe(models=artifact_list("m", f"{origin.url}/big.bin"))
        ok(function.try_deploy())
        until(lambda: origin.asked)
        function.undeploy()
        assert origin.hung_up.wait(DEADLINE)

        origin.stall_after = 10
        ok(function.try_deploy(startupTimeout="PT3S"))
        until(lambda: len(origin.asked) == 2)
        throughout(4, lambda: not function.pids() and not function.health_error())
        function.patch(startupTimeout="PT1M")  # A busy machine may need more than 3 s for the start itself.
        origin.released.set()
        function.until_status("ACTIVE")
        assert len(origin.asked) == 2


@pytest.mark.slow
def test_credential_is_used_only_for_its_artifact_type_and_cannot_be_deleted_while_needed(loopback_plane, certificates):
    with FileServer({"acme/tiny/config.json": b"{}"}, certificates) as origin:
        origin.admits = lambda headers: headers.get("authorization") == "Bearer s3cret-token"
        credential = add_credential(loopback_plane, origin.host, value="me:s3cret-token", kind="MODEL")
        repository = artifact_list("m", f"hf://acme/tiny#endpoint={origin.url}")
        loopback_plane.probe(models=repository).deploy()
        refused(loopback_plane.http.delete(f"{CREDENTIALS}/{credential}"), 400, "no other credential")
        error = Task.process(loopback_plane, "", resources=[repository[0] | {"version": "2"}]).error()
        assert f"answered 401, and the account has no credential for {origin.host}" in error
