"""An account seeded with one resource of every kind, for tests that send a request to every API route."""

import re
from dataclasses import dataclass

from fnplane_core.identity.keys import FUNCTIONS_SERVICE
from tests.support.bundles import Bundle
from tests.support.fake_agent import FakeCluster, registration
from tests.support.llms import CHAT, MODEL_SERVER, NAME
from tests.support.plane import CONTAINER, CPU, Function, in_days, ok, policy
from tests.support.polling import until_accepted
from tests.support.registries import encode_credentials
from tests.support.tasks import ON_CPU, Task
from tests.support.teams import Team
from tests.support.waiting import until

HOSTS = ("api", "api-keys", "sis", "ess", "invocation", "tasks", "reval")


@dataclass(frozen=True)
class ApiRoute:
    """One operation in a service's OpenAPI document."""

    host: str
    method: str
    template: str
    name: str
    is_guarded: bool
    has_body: bool
    scopes: frozenset

    @property
    def is_admin_route(self):
        """Whether this is a route through which an admin acts for an account, whose id is in the URL path.

        It is always false for a route with `/clients/` in its path.
        """
        return "{ncaId}/" in self.template and "/clients/" not in self.template

    @property
    def parameters(self):
        return set(re.findall(r"\{(\w+)\}", self.template))


def routes_of(plane):
    """Yield every route that the services list in their OpenAPI documents."""
    for host in HOSTS:
        for template, methods in ok(plane.anonymous.get("/v3/openapi", headers={"host": host}))["paths"].items():
            for method, it in methods.items():
                name, scopes = it["summary"].lower().replace(" ", "_"), frozenset(it.get("x-scopes", ()))
                yield ApiRoute(host, method.upper(), template, name, "security" in it, "requestBody" in it, scopes)


class SeededAccount:
    """An account named `lab` that owns one resource of every kind.

    The constructor creates the account and the resources. It waits until two functions are active and a task has a
    result, and it leaves them running.

    `ids` maps the name of each path parameter that identifies one of these resources to its id, and `words` has values
    for the other path parameters. `bodies` maps a route's name to a valid request body.
    """

    def __init__(self, plane):
        self.team = team = Team(plane, "lab", adminClientId="lab-ci")
        self.plane, self.friend = plane, Team(plane)

        def make(path, body, kind=None):
            created = ok(plane.http.post(path if path.startswith("/") else f"{team.path}/{path}", json=body))
            return created[kind] if kind else created

        def deploy(probe, **fields):
            program = {name: probe.registered[name] for name in ("containerImage", "containerArgs")}
            function = Function(plane, make("functions", CONTAINER | program | fields, "function"), probe.directory)
            deployed = make(f"deployments/{function.ids}", {"deploymentSpecifications": [CPU]}, "deployment")
            return function, deployed

        secret = {"name": "password", "value": "hunter2"}
        self.function, deployment = deploy(plane.probe(), inferenceUrl="/hold", secrets=[secret])
        models = [{"name": NAME, "llmConfig": {"uris": [CHAT]}}]
        self.llm, _ = deploy(plane.probe(containerArgs=MODEL_SERVER), functionType="LLM", models=models)
        self.cluster = FakeCluster(plane, authorizedNCAIds=[])
        task = Task.process(plane, "(results / 'out').mkdir(); report(1, name='out'); wait('never')")
        program = {name: task.created[name] for name in ("containerImage", "containerArgs")}
        ok(plane.http.delete(task.path), 204)
        launch = {"name": "job", "gpuSpecification": ON_CPU, "secrets": [secret], "resultHandlingStrategy": "UPLOAD"}
        task_id = make("/v1/nvct/accounts/lab/tasks", launch | program, "task")["id"]

        pull_secret = {"name": "ci", "value": encode_credentials("me:hunter2")}
        bundle = Bundle({"main.py": "print('hunter2')"}).upload(team)
        party = {"ncaId": self.friend.id}
        grant = {"authorizations": policy("list_functions")}
        self.bodies = {
            "register_function": CONTAINER,
            "add_version": CONTAINER,
            "update_version": {"tags": ["changed"]},
            "set_rate_limit": {"rateLimit": {"rateLimit": "1-S"}},
            **{f"exec_{target}": {"requestBody": {}} for target in ("function", "version")},
            "deploy": {"deploymentSpecifications": [CPU]},
            **{f"{verb}_rollout": {"action": "UNDEPLOY", "functionId": self.function.id} for verb in ("plan", "start")},
            "replace_bounds": {"deploymentSpecifications": [CPU | {"maxInstances": 2}]},
            "patch_specification": {"maxInstances": 2},
            "split_traffic": {"weights": {self.function.version_id: 100}},
            "add_credential": {
                "registryHostname": "example.com",
                "secret": pull_secret,
                "artifactTypes": ["CONTAINER"],
            },
            "resolve_image": {"image": "example.com/job"},
            "patch_credential": {"secret": pull_secret},
            "replace_parties": {"authorizedParties": [party]},
            "add_party": {"authorizedParty": {"ncaId": "nvcf-default"}},
            "remove_party": {"authorizedParty": party},
            "begin_upload": {"files": []},
            "upload_chunk": "print()",
            "hold_bundle": {"bundle": {"digest": bundle.digest}, "secretNames": []},
            "choose_runtime": {"placement": ON_CPU},
            "create_asset": {"contentType": "text/plain", "description": "an asset"},
            "delegate_function": {"clientId": "page"},
            "delegate_version": {"clientId": "page"},
            "delegate_functions": {"clientId": "page", "functions": [{"functionId": self.function.id}]},
            "create_account": {"name": "taken-over"},
            "patch_account": {"maxFunctionsAllowed": 0},
            "associate_client": {"adminClientId": "stranger"},
            "disassociate_client": {"adminClientId": "lab-ci"},
            "launch_task": {"name": "job", "gpuSpecification": ON_CPU, "containerImage": "example.com/job"},
            "summarize_tasks": {"taskIds": [task_id]},
            "update_task_secrets": {"secrets": [secret | {"name": "added"}]},
            "create_key": grant | {"description": "a key", "expires_at": in_days(1)},
            "authorize_key": grant,
            "register_cluster": registration(self.cluster.key),
            "update_cluster": self.cluster.registration | {"authorizedNCAIds": ["*"]},
            "open_cluster": {"authorizedNCAIds": ["*"]},
            "replace_cluster_keys": {"jwks": self.cluster.registration["jwks"], "oidcIssuer": "urn:another"},
            "reserve": {"gpuType": self.cluster.gpu, "reservedGpuCount": 1},
            "set_function_secrets": {"secrets": [secret | {"name": "added"}]},
            "update_secrets": {"secrets": [secret | {"name": "added"}]},
            "add_telemetry": {"endpoint": "https://otel.example", "protocol": "HTTP", "secret": secret}
            | {"provider": "OTEL_COLLECTOR", "types": ["LOGS"]},
            "update_telemetry_secret": {"secret": secret},
        }
        make(f"authorizations/{self.function.ids}", self.bodies["replace_parties"])
        for each in (self.function, self.llm):
            until(lambda it=each: team.ask("GET", it.deployment_path).text.count('"ACTIVE"'))
        pending_call = until_accepted(
            lambda: team.ask("POST", self.function.pexec_path, {}, **{"nvcf-poll-seconds": "0"})
        )
        (instance,) = ok(team.ask("GET", self.function.path))["function"]["activeInstances"]
        (result,) = until(lambda: ok(team.ask("GET", f"/v1/nvct/tasks/{task_id}/results"))["results"])
        credential = make("registry-credentials", self.bodies["add_credential"], "registryCredential")
        no_change = {"functionId": self.function.id, "versionId": self.function.version_id}
        self.ids = {
            **dict.fromkeys(("functionId", "function_id", "entity_id"), self.function.id),
            **dict.fromkeys(("versionId", "version_id"), self.function.version_id),
            **dict.fromkeys(("instanceId", "instance_id"), instance["instanceId"]),
            **dict.fromkeys(("taskId", "task_id"), task_id),
            **dict.fromkeys(("resultId", "archive"), result["resultId"]),
            **dict.fromkeys(
                ("gpuSpecificationId", "workload_id"), deployment["deploymentSpecifications"][0]["gpuSpecificationId"]
            ),
            "rolloutId": ok(
                plane.http.post(f"{team.path}/rollouts", json=no_change, headers={"idempotency-key": "a"}), 202
            )["rollout"]["id"],
            "deploymentId": deployment["deploymentId"],
            "requestId": pending_call.headers["nvcf-reqid"],
            "registryCredentialId": credential["registryCredentialId"],
            "telemetryId": make("telemetries", self.bodies["add_telemetry"], "telemetry")["telemetryId"],
            "assetId": make("assets", self.bodies["create_asset"])["assetId"],
            "digest": bundle.digest,
            "sha256": next(iter(bundle.chunks)),
            "cluster_id": self.cluster.id,
            "reservation_id": make(f"{self.cluster.path}/reservations", self.bodies["reserve"])["reservationId"],
            "key_id": team.key["id"],
            "clientId": "lab-ci",
        }
        self.words = {
            **dict.fromkeys(("ncaId", "nca_id", "account"), "lab"),
            "user": "ci",
            "entity_type": "functions",
            "path": f"versions/{self.function.version_id}",
            "purpose": "secrets",
            "secretName": "password",
            "namespace": "nvcf",
            "service_id": FUNCTIONS_SERVICE,
            "token": "guessed",
            "name": "result.zip",
            "functionName": "echo@lab",
        }

    def send(self, route, credential, *, account="lab", naming_owner=False, body=None):
        """Send a request to `route` that targets this account's resources, and return the response.

        `credential` is the bearer token to send, or None to send none. `body` replaces the route's valid body. Raise
        `KeyError` if the route has a path parameter for which this class has no value.
        """
        parameters = self.words | self.ids | dict.fromkeys(("ncaId", "nca_id", "account"), account)
        # The host name is not a local one, so open admin does not apply.
        headers = {"host": f"{route.host}.example", "nvcf-poll-seconds": "0", "x-ess-namespace": "nvcf"}
        headers = {name: value for name, value in headers.items() if "ess" not in name or route.host == "ess"}
        headers |= {name: value for name, value in self.team.owner.items() if naming_owner or "Account" not in name}
        headers |= {"authorization": f"Bearer {credential}"} if credential else {}
        body = body or self.bodies.get(route.name, {} if route.has_body else None)
        return self.plane.anonymous.request(
            route.method, route.template.format(**parameters), json=body, headers=headers
        )
