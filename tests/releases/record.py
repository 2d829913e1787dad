"""Records this release's stored data, backup and OpenAPI documents, so that later releases can be tested against them.

Run it with `python -m tests.releases.record`.
"""

import json
import shutil
import tempfile
import time
from pathlib import Path

from fnplane_core.service.probes import VERSION
from tests.support.commands import Up, fnplane
from tests.support.fake_agent import FakeCluster
from tests.support.plane import CPU, Function, ok
from tests.support.registries import add_credential
from tests.support.seeded_account import HOSTS
from tests.support.tasks import Task
from tests.support.teams import Team
from tests.support.waiting import until

RELEASES = Path(__file__).parent
PASSPHRASE = "a fixture"
SECRETS = {"password": "open sesame"}

# These commands name no path, so they run on any machine. The function serves its own secrets.
_FUNCTION = """sh -c 'cd "$(dirname "$SECRETS_PATH")" && exec python3 -m http.server -b 127.0.0.1 $PORT'"""
_TASK = "sh -c 'echo finished'"


def openapi_document(plane, host):
    return ok(plane.anonymous.get("/v3/openapi", headers={"host": host}))


def populate(plane):
    """Create one of every kind of resource, and return what a later release needs to read them back."""

    def post(path, body):
        return ok(plane.http.post(path, json=body))

    secrets = [{"name": name, "value": value} for name, value in SECRETS.items()]
    program = {"containerImage": "process:///", "containerArgs": _FUNCTION}
    definition = {"name": "served", "inferenceUrl": "/", "healthUri": "/", "description": "Grüße", "secrets": secrets}
    function = plane.register(definition | program | {"rateLimit": {"rateLimit": "100-S"}})
    function.deploy(**CPU | {"minInstances": 0, "scaleToZeroAfter": "PT1S"})
    ok(plane.http.put(f"/v2/nvcf/traffic/functions/{function.id}", json={"weights": {function.version_id: 100}}))
    assert read_function_secrets(function) == SECRETS
    guest = Team(plane, "guest", maxGpusAllowed=3)
    post(f"/v2/nvcf/authorizations/{function.ids}", {"authorizedParties": [{"ncaId": guest.id}]})
    add_credential(plane, "registry.example")
    telemetry = {"endpoint": "https://otel.example", "protocol": "HTTP", "provider": "OTEL_COLLECTOR"}
    post("/v2/nvcf/telemetries", telemetry | {"types": ["LOGS"], "secret": secrets[0]})
    post("/v2/nvcf/assets", {"contentType": "text/plain", "description": "an asset"})
    Team(plane, "lab")
    cluster = FakeCluster(plane, gpu="H100")
    post(f"{cluster.path}/reservations", {"gpuType": "H100", "reservedGpuCount": 1})
    task = Task(plane, {"containerImage": "process:///", "containerArgs": _TASK})
    task.until("COMPLETED")
    until(lambda: not function.instances() and ok(plane.http.get("/v2/nvcf/usage"))["usage"])
    kinds = ("", "deployments/", "authorizations/", "events/")
    paths = [
        *(f"/v2/nvcf/{kind}{function.ids}" for kind in kinds),
        *(f"/v2/nvcf/{kind}" for kind in ("registry-credentials", "telemetries", "assets", "usage", "audit")),
        f"/v2/nvcf/traffic/functions/{function.id}",
        *(guest.path, cluster.path, f"{cluster.path}/reservations", task.path, f"{task.path}/events"),
    ]
    return {"function": function.registered, "key": guest.key["value"], "paths": paths}


def read_function_secrets(function: Function, **options):
    return json.loads(function.call("/secrets.json", "GET", **options).raise_for_status().content)


def record(directory, release_dir):
    with Up(directory) as up:
        expected = populate(up.plane)
        up.stop()
        up.start()  # The restart makes sure that everything which was only in memory has been stored.
        expected["views"] = {path: ok(up.plane.http.get(path)) for path in expected.pop("paths")}
        for host in HOSTS:
            (release_dir / f"{host}.openapi.json").write_text(json.dumps(openapi_document(up.plane, host)) + "\n")
        up.stop()
    (release_dir / "expected.json").write_text(json.dumps(expected | {"time": round(time.time())}, indent=1) + "\n")
    fnplane("backup", release_dir / "plane.backup", "--data-dir", up.data_dir, passphrase=PASSPHRASE).check_returncode()
    shutil.make_archive(str(release_dir / "data"), "xztar", up.data_dir)


if __name__ == "__main__":
    # This fails if the directory exists, because a release's record must never be replaced.
    (RELEASES / VERSION).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch), RELEASES / VERSION)
