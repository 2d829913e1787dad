"""Tests the authorization of every route of every service.

A new route fails these tests until `SeededAccount` can build a request for it, or it is listed as public.
"""

import json
import re
from uuid import uuid4

import pytest
import yaml
from grpc import StatusCode
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from fnplane_core.files import write_atomically
from fnplane_core.identity import tokens
from fnplane_core.identity.scopes import EVERY_SCOPE, SERVICE_SCOPES, Scope
from fnplane_core.service import router
from tests.e2e.commands import Up
from tests.e2e.estate import Estate, routes_of
from tests.e2e.lasting import Caller, failure, grpc_url
from tests.e2e.llms import CHAT, HELLO, NAME
from tests.e2e.plane import bearer
from tests.e2e.played import PlayedCluster
from tests.e2e.provider import Provider
from tests.e2e.teams import Team
from tests.waiting import DEADLINE

PUBLIC = {"/info", "/health", "/ready", "/.well-known/jwks.json"}
PUBLIC_WITH_A_BODY = {"/v1/nvca/tokens/introspect", "/v1/si/oidc/tokens/introspect", "/v1/si/oidc/token/introspect"}
UNAUDITED = re.compile(r"/p?exec/|/assets|/tokens/functions|/tasks/bulk|/oauth/session")
"""The routes whose non-GET requests are not audited: calls, assets, delegated tokens, a bulk read and console sessions.
"""
OF_TENANTS = {scope for scope in Scope if ":" not in scope}.difference(
    {Scope.ACCOUNT_SETUP, Scope.RUN_PROCESS}, *SERVICE_SCOPES.values()
)
VANITY = "ai.example.com"


class Walk:
    """Sends a request to every route with credentials that must not give access to a seeded account."""

    def __init__(self, up, provider):
        self.up, self.plane, self._provider, self._tokens = up, up.plane, provider, {}
        self.seeded, self.rival = Estate(self.plane), Team(self.plane, "rival")
        self.routes = list(routes_of(self.plane))
        self.rivals_cluster = PlayedCluster(self.plane, authorizedNCAIds=[])

    def token(self, account, scopes):
        key = (account, frozenset(scopes))
        if key not in self._tokens:
            self._tokens[key] = self._provider.token(iss=f"urn:{account}", scopes=sorted(scopes))
        return self._tokens[key]

    def seen_by_its_owner(self):
        """Return everything that an admin can read about the seeded account, without the fields that change over time.

        Every read must succeed, which also proves that the requests name resources that exist.
        """
        reads = [it for it in self.routes if it.method == "GET" and (it.is_twin or it.host in ("sis", "api-keys"))]
        reads = [it for it in reads if it.is_guarded and not re.search("/(internal|agent|audit|position)", it.template)]
        reads = [it for it in reads if it.name != "check_session"]
        seen = {it: self.seeded.send(it, self.plane.token, naming_owner=True) for it in reads}
        assert not {it: answer.text for it, answer in seen.items() if answer.status_code != 200}
        changing = r'"(\w*(At|Connected|Time)|presignedUrl)":"[^"]*"'
        lasting = {it: answer for it, answer in seen.items() if it.name not in ("get_stats", "get_usage", "metrics")}
        return {it: re.sub(changing, "", answer.text) for it, answer in lasting.items()} | self.seeded.team.details()

    def without_enough(self, route):
        """Assert that a route refuses a missing credential, an invalid one, and one without the route's scopes.

        The last is a token of the owning account with every other scope.
        """
        weak = self.token("lab", EVERY_SCOPE - route.scopes if route.scopes else ())
        statuses = [self.seeded.send(route, credential).status_code for credential in (None, "nonsense", weak)]
        assert set(statuses) <= {401, 403}
        assert statuses[1:] == [401, 403] or not route.scopes

    def as_the_rival(self, route):
        """Assert that another account can neither read nor change the seeded account's resources through a route.

        Return whether the other account's token passed the route's guard.
        """
        send, token = self.seeded.send, self.token("rival", OF_TENANTS)
        answers = [send(route, token), send(route, self.rival.key["value"])]
        if route.host == "api-keys" and route.name != "start_session":
            assert send(route, token, naming_owner=True).status_code in (401, 403) or "services" in route.template
        if route.host == "sis":
            answers.append(send(route, self.rivals_cluster.token()))
        if "nca_id" in route.parameters:
            assert answers[0].status_code == 403
            answers[0] = send(route, token, account="rival")
        asked = route.template.format(**self.seeded.words | self.seeded.ids) + str(self.seeded.bodies.get(route.name))
        named = {id for id in self.seeded.ids.values() if id in asked}
        admitted = answers[0].status_code not in (401, 403)
        assert not (admitted and route.has_body) or route.name in self.seeded.bodies, (
            "Add a request body for this route to SeededAccount.bodies."
        )
        for answer in answers:
            assert not [id for id in {*self.seeded.ids.values(), '"lab"', "hunter2"} - named if id in answer.text]
            assert answer.status_code in (401, 403, 404, 409) if named else answer.status_code < 500, answer.text
        return admitted

    def knock_at_the_doors(self, credential):
        """Call the seeded account's functions through every frontend, and return the set of HTTP statuses."""
        function, http = self.seeded.function, self.plane.anonymous
        proof = bearer(credential) if credential else {}
        naming = proof | {"function-id": function.id}
        statuses = [
            http.post("/inspect", headers=naming).status_code,
            http.post("/inspect", headers=proof | {"host": f"{function.id}.invocation.example"}).status_code,
            http.post("/inspect", headers=proof | {"host": VANITY}).status_code,
            http.post(
                CHAT, json={"model": f"{self.seeded.llm.id}/{NAME}", "messages": HELLO}, headers=proof
            ).status_code,
        ]
        assert self.seeded.llm.id not in http.get("/v1/models", headers=proof).text
        door = grpc_url(self.up)
        with (
            pytest.raises(InvalidStatus) as caught,
            connect(f"ws://{door.netloc.decode()}", additional_headers=naming, proxy=None, open_timeout=DEADLINE),
        ):
            pass
        with Caller(door, function) as caller:
            code = failure(caller.unary("Inspect", authorization=proof.get("authorization")).result).code()
        as_http = {StatusCode.UNAUTHENTICATED: 401, StatusCode.PERMISSION_DENIED: 403, StatusCode.NOT_FOUND: 404}
        return {*statuses, caught.value.response.status_code, as_http[code]}


@pytest.fixture
def walk(tmp_path):
    (vanity := tmp_path / "vanity.yaml").write_text("v2config: {}")
    with Provider() as provider:
        provider.keys = [tokens.new_signing_key()]
        known = {"audience": "fnplane", "jwks_url": f"{provider.url}/keys", "scopes": sorted(EVERY_SCOPE)}
        issuers = [known | {"issuer": f"urn:{account}", "account": account} for account in ("lab", "rival")]
        settings = {"trusted_issuers": json.dumps(issuers), "vanity_file": vanity}
        # The seeded account's fake cluster sends no heartbeat, and its status must not change during the test.
        with Up(tmp_path, "--open-to", "lab", cluster_silence="PT1H", **settings) as up:
            walk = Walk(up, provider)
            paths = {"inspect": {"path": "/inspect", "functionID": walk.seeded.function.id}}
            write_atomically(vanity, yaml.dump({"v2config": {"vanity": {"ai": {"host": VANITY, "paths": paths}}}}))
            yield walk
            assert "Traceback" not in up.output, up.output


@pytest.mark.real
def test_no_route_shows_or_changes_what_an_account_has_to_anyone_without_the_right(walk):
    before, writes = walk.seen_by_its_owner(), set()
    for route in walk.routes:
        print(route)
        assert route.is_guarded == (route.template not in PUBLIC | PUBLIC_WITH_A_BODY)
        if route.is_guarded:
            walk.without_enough(route)
            if walk.as_the_rival(route) and route.method != "GET" and not UNAUDITED.search(route.template):
                writes.add(route.name)
        else:
            assert walk.seeded.send(route, None).status_code == (200 if route.template in PUBLIC else 400)

    walk.up.until_it_says("Reloaded")
    assert walk.knock_at_the_doors(None) == {401}
    assert walk.knock_at_the_doors(walk.token("lab", EVERY_SCOPE - {Scope.INVOKE_FUNCTION})) == {403}
    assert walk.knock_at_the_doors(walk.token("rival", OF_TENANTS)) == {404}
    assert (len(walk.seeded.function.journal("began")), walk.seeded.llm.journal("began")) == (1, [])

    assert walk.seen_by_its_owner() == before
    poll = f"/v2/nvcf/pexec/status/{walk.seeded.ids['requestId']}"
    # The pending call still exists.
    assert walk.seeded.team.ask("GET", poll, **{"nvcf-poll-seconds": "0"}).status_code in (202, 504)
    assert writes <= {entry["operation"] for entry in walk.rival.audit(limit=1000)["entries"]}
    assert "rival" not in str(walk.seeded.team.audit(limit=1000))


def test_every_route_that_is_not_listed_as_public_refuses_a_stranger(plane):
    for route in routes_of(plane):
        path, host = re.sub(r"\{\w+\}", str(uuid4()), route.template), {"host": f"{route.host}.example"}
        expected = (200,) if path in PUBLIC else (400,) if path in PUBLIC_WITH_A_BODY else (401, 403)
        assert plane.anonymous.request(route.method, path, headers=host, content=b"{").status_code in expected, route


def test_a_route_without_a_guard_cannot_be_declared():
    with pytest.raises(TypeError, match="must name one guard"):
        router().get("/open")(lambda: None)
