"""Clients for a running control plane and its functions, and the assertions on responses that most tests use."""

import json
import shlex
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import uuid4

import httpx2 as httpx
import psutil

from fnplane_core.identity.keys import FUNCTIONS_SERVICE
from tests.support.waiting import DEADLINE, until

PROBE = Path(__file__).parent / "probes" / "probe.py"
CPU = {"gpu": "CPU", "instanceType": "NCP.CPU_1x", "minInstances": 1, "maxInstances": 1}
CONTAINER = {"name": "echo", "inferenceUrl": "/echo", "containerImage": "registry.example/acme/echo:1.0"}


def ok(response, status=200):
    """Assert that a response has this status, and return its parsed JSON, or its bytes if it is not JSON."""
    assert response.status_code == status, f"{response.status_code}: {response.text}"
    return response.json() if "json" in response.headers.get("content-type", "") else response.content


def refused(response, status, reason):
    """Assert that a response is an error with this status, and that its `detail` contains `reason`.

    Return the parsed body, which must be `application/problem+json`.
    """
    assert reason, "Name part of the reason. Without it, any refusal with this status would pass."
    assert response.status_code == status, f"{response.status_code}: {response.text}"
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert problem["status"] == status
    assert reason in problem["detail"], problem
    return problem


def probe_printing(text):
    """Return the registration fields for a test function that prints `text` before it starts serving.

    The function runs `probes/probe.py`.
    """
    program = f"import runpy; print({text!a}, flush=True); runpy.run_path({str(PROBE)!r}, run_name='__main__')"
    return {"containerArgs": shlex.join([sys.executable, "-S", "-X", "utf8", "-c", program])}


def bearer(credential):
    return {"authorization": f"Bearer {credential}"}


def in_days(days):
    return (datetime.now(UTC) + timedelta(days=days)).isoformat()


def policy(*scopes, resources=(("account-functions", "*"),)):
    """Return an API key's `authorizations` that grant `scopes` on `resources`, which are (type, id) pairs."""
    covered = [{"type": kind, "id": id} for kind, id in resources]
    return {"policies": [{"aud": FUNCTIONS_SERVICE, "resources": covered, "scopes": list(scopes)}]}


def processes_in(directory):
    """Return the live processes whose working directory is `directory` or is under it."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(directory) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def deploy_all(*functions, **specification):
    """Deploy the functions side by side, wait until all are active, and return them."""
    for function in functions:
        ok(function.try_deploy(**specification))
    return [function.until_status("ACTIVE") for function in functions]


class Plane:
    """A client of a running control plane. `http` sends an admin token, and `anonymous` sends no credential.

    The constructor requests that token, so the control plane must already be up. `close()` only closes the client.
    `clear()` deletes the functions and tasks that were created with `register()`, `probe()` or `Task`.
    """

    def __init__(self, url, directory, *, bootstrap_secret=None, verify=None):
        self.url = url
        self.directory = directory
        self.functions, self.tasks, self.teams = [], [], []
        options = {"base_url": url, "timeout": DEADLINE, "trust_env": False, "verify": verify or False}
        self.anonymous = httpx.Client(**options, limits=httpx.Limits(max_connections=None))
        self.threads = ThreadPoolExecutor(100)
        self.bootstrap = bearer(bootstrap_secret) if bootstrap_secret else {}
        issued = self.anonymous.post("/v1/admin/keys", headers=self.bootstrap)
        self.token = ok(issued)["value"]
        self.http = httpx.Client(**options, limits=httpx.Limits(max_connections=None), headers=bearer(self.token))

    def close(self):
        self.http.close()
        self.anonymous.close()
        self.threads.shutdown(cancel_futures=True)

    def clear(self):
        """Delete the functions and tasks created through this object with `register()`, `probe()` or `Task`.

        Also delete every function and task of the accounts that were created with `Team`. Anything else that a test
        created with a direct HTTP request remains.
        """
        while self.teams:
            self.teams.pop().clear()
        while self.tasks:
            self.http.delete(self.tasks.pop().path)
        while self.functions:
            function = self.functions.pop()
            if function.directory:
                for gate in ("go", "die"):
                    function.touch(gate)
            self.http.delete(function.path)

    def key(self, *scopes, owner=None, account=None, expires_at=None, **policy_options):
        """Create an API key, and return its JSON with an added `headers` entry.

        That entry holds the request headers that name the key's issuer and owner, which requests to manage the key
        need.
        """
        headers = {"Key-Issuer-Id": FUNCTIONS_SERVICE, "Key-Owner-Id": owner or str(uuid4())}
        headers |= {"Key-Owner-Account": account} if account else {}
        body = {"description": "a test", "expires_at": expires_at or in_days(1)}
        body["authorizations"] = policy(*scopes, **policy_options)
        return ok(self.http.post("/v1/keys", json=body, headers=headers)) | {"headers": headers}

    def register(self, definition, *, version_of=None, directory=None):
        path = f"/v2/nvcf/functions/{version_of.id}/versions" if version_of else "/v2/nvcf/functions"
        function = Function(self, ok(self.http.post(path, json=definition))["function"], directory)
        self.functions.append(function)
        return function

    def probe(self, *, version_of=None, environment=None, files=(), **fields):
        """Register a function that runs the test server `probes/probe.py` in a new directory.

        An empty file is created in that directory for each name in `files`.
        """
        directory = Path(tempfile.mkdtemp(dir=self.directory, prefix="function-"))
        for name in files:
            (directory / name).touch()
        definition = {
            "name": "probe",
            "inferenceUrl": "/inspect",
            "containerImage": f"process://{directory}",
            "containerArgs": shlex.join([sys.executable, "-S", str(PROBE)]),
            "containerEnvironment": [{"key": key, "value": value} for key, value in (environment or {}).items()],
        }
        return self.register(definition | fields, version_of=version_of, directory=directory)

    def connect(self):
        """Open a raw TCP connection to the control plane, for requests that an HTTP library would not send."""
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=DEADLINE)


class Function:
    """A registered function version, with methods to deploy, call and observe it."""

    def __init__(self, plane, registered, directory):
        self.plane = plane
        self.registered = registered
        self.directory = directory
        self.id, self.version_id = registered["id"], registered["versionId"]
        self.ids = f"functions/{self.id}/versions/{self.version_id}"
        self.path, self.deployment_path = f"/v2/nvcf/{self.ids}", f"/v2/nvcf/deployments/{self.ids}"
        self.pexec_path = f"/v2/nvcf/pexec/{self.ids}"

    def try_deploy(self, **specification):
        return self.plane.http.post(self.deployment_path, json={"deploymentSpecifications": [CPU | specification]})

    def deploy(self, becomes="ACTIVE", **specification):
        """Deploy the version, and wait until its status is `becomes`."""
        ok(self.try_deploy(**specification))
        return self.until_status(becomes)

    def until_status(self, status):
        until(lambda: self.deployment()["functionStatus"] == status, within=2 * DEADLINE)
        return self

    def undeploy(self, **params):
        return ok(self.plane.http.delete(self.deployment_path, params=params))["function"]

    def deployment(self):
        return ok(self.plane.http.get(self.deployment_path))["deployment"]

    def try_patch(self, **changes):
        deployment = self.deployment()
        spec_id = deployment["deploymentSpecifications"][0]["gpuSpecificationId"]
        path = f"/v2/nvcf/deployments/{deployment['deploymentId']}/gpu-specifications/{spec_id}"
        return self.plane.http.patch(path, json=changes)

    def patch(self, **changes):
        return ok(self.try_patch(**changes))["gpuSpecification"]

    def instances(self, status=None):
        instances = ok(self.plane.http.get(self.path))["function"]["activeInstances"]
        return [instance for instance in instances if status in (None, instance["instanceStatus"])]

    def events(self, reason=None):
        events = ok(self.plane.http.get(f"/v2/nvcf/events/{self.ids}"))["events"]
        return [event for event in events if reason in (None, event["reason"])]

    def health_error(self):
        """Return the error messages in the deployment's `healthInfo`, joined into one string."""
        return " ".join(entry["error"] for entry in self.deployment().get("healthInfo", ()))

    def request(self, path="/inspect", method="POST", headers=None, **options):
        extra_headers = headers.items() if isinstance(headers, dict) else headers or ()
        return self.plane.http.build_request(
            method, path, headers=[("function-id", self.id), *extra_headers], **options
        )

    def call(self, *args, stream=False, **options):
        return self.plane.http.send(self.request(*args, **options), stream=stream)

    def call_soon(self, *args, **options):
        """Make a call in another thread, and return a future of its response."""
        return self.plane.threads.submit(self.call, *args, **options)

    def raw_request(self, target, *lines):
        return self.raw_pexec(f"function-id: {self.id}", *lines, target=target)

    def raw_pexec(self, *lines, target=None):
        request_lines = [f"POST {target or self.pexec_path} HTTP/1.1", "host: localhost", *lines]
        return "\r\n".join([*request_lines, f"authorization: Bearer {self.plane.token}", "", ""]).encode()

    def pexec(self, seconds=60, **options):
        headers = {"nvcf-poll-seconds": str(seconds)} | options.pop("headers", {})
        return self.plane.http.post(self.pexec_path, headers=headers, **options)

    def poll(self, first_response, seconds=60, form="pexec", **headers):
        path = f"/v2/nvcf/{form}/status/{first_response.headers['nvcf-reqid']}"
        return self.plane.http.get(path, headers={"nvcf-poll-seconds": str(seconds)} | headers)

    def queue_depth(self):
        (queue,) = ok(self.plane.http.get(f"/v2/nvcf/queues/{self.ids}"))["queues"]
        return queue["queueDepth"]

    def until_queued(self, depth):
        until(lambda: self.queue_depth() == depth)

    def journal(self, event):
        """Return the entries for one kind of `event` from the `journal` file, where the test function logs calls."""
        path = self.directory / "journal"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def touch(self, name):
        """Create an empty file in the function's working directory, as a signal to the running test function."""
        (self.directory / name).touch()

    def pids(self):
        return {process.pid for process in processes_in(self.directory)}
