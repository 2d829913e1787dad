"""A registered cluster with no real agent: the test makes the agent's API calls itself."""

import json
from uuid import uuid4

from joserfc.jwk import KeySet

from fnplane_core.identity import tokens
from fnplane_core.identity.clusters import AGENT_SUBJECT, HOST_ISSUER, WORKER_SUBJECT
from tests.support.plane import CONTAINER, bearer, ok
from tests.support.waiting import until

ACCOUNT = "nvcf-default"


def jwks_of(*keys):
    return json.dumps(KeySet(list(keys)).as_dict(private=False))


def registration(key, **fields):
    """Return the request body that registers a cluster with a random name and this signing key."""
    name = f"c{uuid4().hex[:8]}"
    defaults = {"ncaId": "lab", "cloudProvider": "ON-PREM", "region": "US-West-1", "nvcaVersion": "0.0.0"}
    return (
        defaults
        | {"clusterName": name, "clusterGroupName": name, "jwks": jwks_of(key), "oidcIssuer": HOST_ISSUER}
        | fields
    )


class FakeCluster:
    """A registered cluster whose agent is simulated by the test.

    The constructor registers the cluster and reports its capacity once. Nothing runs in the background, so the cluster
    sends no heartbeats, and an instance is reported as running only when the test calls `report()` or `run()`.

    By default it offers a GPU type with a random name, so no other test's instances are placed on it.
    """

    def __init__(self, plane, *, gpu=None, capacity=4, **fields):
        self.plane, self.key = plane, tokens.new_signing_key()
        self.gpu, self.capacity = gpu or f"G{uuid4().hex[:8].upper()}", capacity
        self.registration = registration(self.key, **{"ncaId": "lab", "authorizedNCAIds": [ACCOUNT]} | fields)
        self.name = self.registration["clusterName"]
        self.id = ok(plane.http.post("/v1/accounts/lab/clusters", json=self.registration))["clusterId"]
        self.path = f"/v1/accounts/lab/clusters/{self.id}"
        self.offer()

    def token(self, key=None, lifetime=600, **claims):
        defaults = {"iss": HOST_ISSUER, "sub": AGENT_SUBJECT, "aud": [f"nvcf-icms:{self.id}"]}
        return tokens.sign(key or self.key, defaults | claims, lifetime=lifetime)

    def worker_token(self, pod, **claims):
        defaults = {"sub": WORKER_SUBJECT, "aud": [f"nvcf-worker:{self.id}"], "kubernetes.io": {"pod": {"name": pod}}}
        return self.token(**defaults | claims)

    def ask(self, method, path, token=None, **options):
        """Send a request to one of the cluster's agent routes, by default with the agent's token."""
        url = f"/v1/agent/clusters/{self.id}{path}"
        return self.plane.anonymous.request(method, url, headers=bearer(token or self.token()), **options)

    def offer(self, **fields):
        """Report the cluster's capacity and instance types, as an agent does."""
        types = [{"name": f"T.{self.gpu}_{count}x", "gpuCount": count, "default": count == 1} for count in (1, 2)]
        gpus = [{"name": self.gpu, "capacity": self.capacity, "instanceTypes": types}]
        ok(self.ask("PUT", "/offer", json={"agentVersion": "1", "runtimes": ["docker"], "gpus": gpus} | fields), 204)

    def view(self):
        return ok(self.plane.http.get(self.path))

    def assignments(self, state=None):
        return [it for it in ok(self.ask("GET", "/assignments"))["assignments"] if state in (None, it["state"])]

    def report(self, assignment, state):
        ok(self.ask("PUT", f"/instances/{assignment['instanceId']}", json={"state": state}), 204)

    def deploy(self, definition=None, **specification):
        function = self.plane.register(CONTAINER | (definition or {}))
        ok(function.try_deploy(**{"gpu": self.gpu, "instanceType": f"T.{self.gpu}_1x"} | specification))
        return function

    def run(self, definition=None, **specification):
        """Deploy a function, and report its instance as running, as an agent would.

        Return the function and the assignment, which is the control plane's instruction to the agent to run that
        instance.
        """
        function = self.deploy(definition, **specification)
        assignment = until(lambda: self.assignments("PENDING"))[0]
        self.report(assignment, "RUNNING")
        return function, assignment

    def read(self, assignment, purpose, path, token=None):
        """Read `path` from the secret store as an instance would, and return the response.

        This first requests an assertion (a signed token) for the instance. `purpose` names the kind of access to
        request.
        """
        grant = ok(self.ask("POST", f"/instances/{assignment['instanceId']}/assertions/{purpose}", token))
        return self.plane.anonymous.get(
            f"/v1/{path}", headers={"x-ess-namespace": "nvcf", "x-ess-token": grant["token"]}
        )
