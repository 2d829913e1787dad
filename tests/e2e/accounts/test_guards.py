"""Tests the authorization of every route of every service.

When a route is added, these tests fail until one of two things is done. Either the helper `SeededAccount` learns to
build a request for the route, or the route is listed here as public.
"""

import json
import re
from uuid import uuid4

import pytest
import yaml
from grpc import StatusCode
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from fnplane_contracts.scopes import ALL_SCOPES, Scope
from fnplane_contracts.services import SERVICE_SCOPES
from fnplane_core.files import write_atomically
from fnplane_core.identity import tokens
from fnplane_core.service import router
from fnplane_core.service.deferred_routes import build_now
from tests.support.commands import Up
from tests.support.fake_agent import FakeCluster
from tests.support.grpc_helpers import GrpcClient, grpc_url, rpc_error
from tests.support.identity_provider import IdentityProvider
from tests.support.llms import CHAT, HELLO, NAME
from tests.support.plane import bearer, ok
from tests.support.seeded_account import HOSTS, SeededAccount, routes_of
from tests.support.teams import Team
from tests.support.waiting import DEADLINE

PUBLIC = {"/info", "/health", "/ready", "/.well-known/jwks.json"}
PUBLIC_WITH_A_BODY = {"/v1/nvca/tokens/introspect", "/v1/si/oidc/tokens/introspect", "/v1/si/oidc/token/introspect"}
UNAUDITED = re.compile(r"/p?exec/|/assets|/tokens/functions|/tasks/bulk|/oauth/session|/chunks/|/runtime-choices")
"""Matches the routes that write no audit log entry, although their method is not GET.

They are the routes for function calls, assets, delegated tokens, console sessions, reading tasks in bulk,
uploading a bundle's chunks, and asking for a runtime.
"""
TENANT_SCOPES = {scope for scope in Scope if ":" not in scope}.difference(
    {Scope.ACCOUNT_SETUP, Scope.RUN_PROCESS}, *SERVICE_SCOPES.values()
)
VANITY = "ai.example.com"


class RouteWalker:
    """A test helper that checks that no API route gives access to a test account's resources without permission.

    It sends requests to every route, with credentials that should not grant that access.
    """

    def __init__(self, up, provider):
        self.up, self.plane, self._provider, self._tokens = up, up.plane, provider, {}
        self.seeded, self.rival = SeededAccount(self.plane), Team(self.plane, "rival")
        self.routes = list(routes_of(self.plane))
        self.rivals_cluster = FakeCluster(self.plane, authorizedNCAIds=[])

    def token(self, account, scopes):
        key = (account, frozenset(scopes))
        if key not in self._tokens:
            self._tokens[key] = self._provider.token(iss=f"urn:{account}", scopes=sorted(scopes))
        return self._tokens[key]

    def snapshot_account(self):
        """Return what an admin can read about the test account, so that a test can check that nothing changed.

        The snapshot leaves out what changes over time, such as timestamps, usage and the audit log. Every read must
        succeed, which also proves that the requests name resources that exist.
        """
        reads = [
            it for it in self.routes if it.method == "GET" and (it.is_admin_route or it.host in ("sis", "api-keys"))
        ]
        reads = [it for it in reads if it.is_guarded and not re.search("/(internal|agent|audit|position)", it.template)]
        reads = [it for it in reads if it.name != "check_session"]
        seen = {it: self.seeded.send(it, self.plane.token, naming_owner=True) for it in reads}
        assert not {it: response.text for it, response in seen.items() if response.status_code != 200}
        volatile_fields = r'"(\w*(At|Connected|Time)|presignedUrl)":"[^"]*"'
        stable = {it: response for it, response in seen.items() if it.name not in ("get_stats", "get_usage", "metrics")}
        return {
            it: re.sub(volatile_fields, "", response.text) for it, response in stable.items()
        } | self.seeded.team.details()

    def check_insufficient_credentials(self, route):
        """Assert that a route refuses three requests: with no credential, with an invalid one, and with too few scopes.

        The third request uses a token of the account that owns the resource. The token has every scope except those
        that the route accepts.
        """
        weak = self.token("lab", ALL_SCOPES - route.scopes if route.scopes else ())
        statuses = [self.seeded.send(route, credential).status_code for credential in (None, "nonsense", weak)]
        assert set(statuses) <= {401, 403}
        assert statuses[1:] == [401, 403] or not route.scopes

    def check_other_account(self, route):
        """Assert that another account can neither read nor change the test account's resources through a route.

        Return whether the other account's token passed the route's authorization, meaning that it got neither 401 nor
        403.
        """
        send, token = self.seeded.send, self.token("rival", TENANT_SCOPES)
        responses = [send(route, token), send(route, self.rival.key["value"])]
        if route.host == "api-keys" and route.name != "start_session":
            assert send(route, token, naming_owner=True).status_code in (401, 403) or "services" in route.template
        if route.host == "sis":
            responses.append(send(route, self.rivals_cluster.token()))
        if "nca_id" in route.parameters:
            assert responses[0].status_code == 403
            responses[0] = send(route, token, account="rival")
        request_text = route.template.format(**self.seeded.words | self.seeded.ids) + str(
            self.seeded.bodies.get(route.name)
        )
        ids_in_request = {id for id in self.seeded.ids.values() if id in request_text}
        admitted = responses[0].status_code not in (401, 403)
        assert not (admitted and route.has_body) or route.name in self.seeded.bodies, (
            "Add a request body for this route to SeededAccount.bodies."
        )
        for response in responses:
            assert not [
                id for id in {*self.seeded.ids.values(), '"lab"', "hunter2"} - ids_in_request if id in response.text
            ]
            # Any account may upload a bundle of its own with the same digest.
            names_resource = ids_in_request and route.name != "begin_upload"
            assert response.status_code in (401, 403, 404, 409) if names_resource else response.status_code < 500, (
                response.text
            )
        return admitted

    def frontend_statuses(self, credential):
        """Call the test account's functions in each supported way, and return the set of HTTP statuses.

        The ways include plain HTTP, the OpenAI API, WebSocket and gRPC. A gRPC status is converted to its HTTP
        equivalent. Pass a credential that should be refused, because this helper fails if the WebSocket or gRPC call
        succeeds.
        """
        function, http = self.seeded.function, self.plane.anonymous
        auth_headers = bearer(credential) if credential else {}
        headers = auth_headers | {"function-id": function.id}
        statuses = [
            http.post("/inspect", headers=headers).status_code,
            http.post("/inspect", headers=auth_headers | {"host": f"{function.id}.invocation.example"}).status_code,
            http.post("/inspect", headers=auth_headers | {"host": VANITY}).status_code,
            http.post("/f/echo@lab/inspect", headers=auth_headers).status_code,
            http.post(
                CHAT, json={"model": f"{self.seeded.llm.id}/{NAME}", "messages": HELLO}, headers=auth_headers
            ).status_code,
        ]
        assert self.seeded.llm.id not in http.get("/v1/models", headers=auth_headers).text
        frontend = grpc_url(self.up)
        with (
            pytest.raises(InvalidStatus) as caught,
            connect(f"ws://{frontend.netloc.decode()}", additional_headers=headers, proxy=None, open_timeout=DEADLINE),
        ):
            pass
        with GrpcClient(frontend, function) as caller:
            code = rpc_error(caller.unary("Inspect", authorization=auth_headers.get("authorization")).result).code()
        as_http = {StatusCode.UNAUTHENTICATED: 401, StatusCode.PERMISSION_DENIED: 403, StatusCode.NOT_FOUND: 404}
        return {*statuses, caught.value.response.status_code, as_http[code]}


@pytest.fixture
def walker(tmp_path):
    (vanity := tmp_path / "vanity.yaml").write_text("v2config: {}")
    with IdentityProvider() as provider:
        provider.keys = [tokens.new_signing_key()]
        issuer_settings = {"audience": "fnplane", "jwks_url": f"{provider.url}/keys", "scopes": sorted(ALL_SCOPES)}
        issuers = [issuer_settings | {"issuer": f"urn:{account}", "account": account} for account in ("lab", "rival")]
        settings = {"trusted_issuers": json.dumps(issuers), "vanity_file": vanity}
        # The seeded account's fake cluster sends no heartbeat, and its status must not change during the test.
        with Up(tmp_path, "--open-to", "lab", cluster_silence="PT1H", **settings) as up:
            walker = RouteWalker(up, provider)
            paths = {"inspect": {"path": "/inspect", "functionID": walker.seeded.function.id}}
            write_atomically(vanity, yaml.dump({"v2config": {"vanity": {"ai": {"host": VANITY, "paths": paths}}}}))
            yield walker
            assert "Traceback" not in up.output, up.output


def test_no_route_shows_or_changes_what_an_account_has_to_anyone_without_the_right(walker):
    before, writes = walker.snapshot_account(), set()
    for route in walker.routes:
        print(route)
        assert route.is_guarded == (route.template not in PUBLIC | PUBLIC_WITH_A_BODY)
        if route.is_guarded:
            walker.check_insufficient_credentials(route)
            if walker.check_other_account(route) and route.method != "GET" and not UNAUDITED.search(route.template):
                writes.add(route.name)
        else:
            assert walker.seeded.send(route, None).status_code == (200 if route.template in PUBLIC else 400)

    walker.up.until_output_matches("Reloaded")
    assert walker.frontend_statuses(None) == {401}
    assert walker.frontend_statuses(walker.token("lab", ALL_SCOPES - {Scope.INVOKE_FUNCTION})) == {403}
    assert walker.frontend_statuses(walker.token("rival", TENANT_SCOPES)) == {404}
    assert (len(walker.seeded.function.journal("began")), walker.seeded.llm.journal("began")) == (1, [])

    assert walker.snapshot_account() == before
    poll = f"/v2/nvcf/pexec/status/{walker.seeded.ids['requestId']}"
    # The pending call still exists.
    assert walker.seeded.team.ask("GET", poll, **{"nvcf-poll-seconds": "0"}).status_code in (202, 504)
    assert writes <= {entry["operation"] for entry in walker.rival.audit(limit=1000)["entries"]}
    assert "rival" not in str(walker.seeded.team.audit(limit=1000))


def oversized_bodies(schema, components):
    """Yield, for each list and map that a JSON schema allows, a document in which only that one has too many items."""
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]]
    for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from oversized_bodies(choice, components)
    if schema.get("type") == "array":
        yield [{}] * 2001
        yield from ([inner] for inner in oversized_bodies(schema.get("items", {}), components))
    elif schema.get("type") == "object":
        yield {str(n): {} for n in range(2001)}
        for name, field in schema.get("properties", {}).items():
            yield from ({name: inner} for inner in oversized_bodies(field, components))


@pytest.mark.slow
def test_every_list_and_map_of_every_route_is_bounded(walker):
    """Send each list and map of each route too many items. A route that reads its own body must be listed here."""
    plane, seeded, unchecked, checked = walker.plane, walker.seeded, set(), 0
    documents = {host: ok(plane.anonymous.get("/v3/openapi", headers={"host": host})) for host in HOSTS}
    for route in (it for it in walker.routes if it.has_body and not it.is_admin_route):
        document = documents[route.host]
        content = document["paths"][route.template][route.method.lower()]["requestBody"]["content"]
        schema = content.get("application/json", {}).get("schema", {})
        credential = seeded.cluster.token() if "/agent/" in route.template else plane.token
        for body in oversized_bodies(schema, document["components"]["schemas"]):
            response = seeded.send(route, credential, body=body)
            if response.status_code == 400 and "more than 2000 items" in response.text:
                checked += 1
            else:
                unchecked.add(route.name)
    assert checked > 150
    # The first counts a manifest's values itself. The second takes only a token that is issued to a running task.
    assert unchecked == {"begin_upload", "hear_from_worker"}


@pytest.mark.also_distributed
def test_every_route_not_listed_as_public_refuses_an_unauthenticated_caller(plane):
    for route in routes_of(plane):
        path, host = re.sub(r"\{\w+\}", str(uuid4()), route.template), {"host": f"{route.host}.example"}
        expected = (200,) if path in PUBLIC else (400,) if path in PUBLIC_WITH_A_BODY else (401, 403)
        assert plane.anonymous.request(route.method, path, headers=host, content=b"{").status_code in expected, route


def test_a_route_without_a_guard_cannot_be_built():
    (routes := router()).get("/open")(lambda: None)
    with pytest.raises(TypeError, match="must name one guard"):
        build_now(routes)
