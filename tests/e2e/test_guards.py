"""Walks every route of every service. A new route fails here until it is covered, or is listed as public."""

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
"""Calls, what goes with them, one that only reads, and the console's sessions."""
OF_TENANTS = {scope for scope in Scope if ":" not in scope}.difference(
    {Scope.ACCOUNT_SETUP, Scope.RUN_PROCESS}, *SERVICE_SCOPES.values()
)
VANITY = "ai.example.com"


class Walk:
    def __init__(self, up, provider):
        self.up, self.plane, self._provider, self._tokens = up, up.plane, provider, {}
        self.estate, self.rival = Estate(self.plane), Team(self.plane, "rival")
        self.routes = list(routes_of(self.plane))
        self.rivals_cluster = PlayedCluster(self.plane, authorizedNCAIds=[])

    def token(self, account, scopes):
        key = (account, frozenset(scopes))
        if key not in self._tokens:
            self._tokens[key] = self._provider.token(iss=f"urn:{account}", scopes=sorted(scopes))
        return self._tokens[key]

    def seen_by_its_owner(self):
        """All that an admin can read of the estate, which also proves that the walk names things that exist."""
        reads = [it for it in self.routes if it.method == "GET" and (it.is_twin or it.host in ("sis", "api-keys"))]
        reads = [it for it in reads if it.is_guarded and not re.search("/(internal|agent|audit|position)", it.template)]
        reads = [it for it in reads if it.name != "check_session"]
        seen = {it: self.estate.send(it, self.plane.token, naming_owner=True) for it in reads}
        assert not {it: answer.text for it, answer in seen.items() if answer.status_code != 200}
        changing = r'"(\w*(At|Connected|Time)|presignedUrl)":"[^"]*"'
        lasting = {it: answer for it, answer in seen.items() if it.name not in ("get_stats", "get_usage", "metrics")}
        return {it: re.sub(changing, "", answer.text) for it, answer in lasting.items()} | self.estate.team.details()

    def without_enough(self, route):
        """No credential, a false one, and one of the owner's with every scope but those that the route asks for."""
        weak = self.token("lab", EVERY_SCOPE - route.scopes if route.scopes else ())
        statuses = [self.estate.send(route, credential).status_code for credential in (None, "nonsense", weak)]
        assert set(statuses) <= {401, 403}
        assert statuses[1:] == [401, 403] or not route.scopes

    def as_the_rival(self, route):
        """Returns whether it got past the route's guard, with some credential."""
        send, token = self.estate.send, self.token("rival", OF_TENANTS)
        answers = [send(route, token), send(route, self.rival.key["value"])]
        if route.host == "api-keys" and route.name != "start_session":
            assert send(route, token, naming_owner=True).status_code in (401, 403) or "services" in route.template
        if route.host == "sis":
            answers.append(send(route, self.rivals_cluster.token()))
        if "nca_id" in route.parameters:
            assert answers[0].status_code == 403
            answers[0] = send(route, token, account="rival")
        asked = route.template.format(**self.estate.words | self.estate.ids) + str(self.estate.bodies.get(route.name))
        named = {id for id in self.estate.ids.values() if id in asked}
        admitted = answers[0].status_code not in (401, 403)
        assert not (admitted and route.has_body) or route.name in self.estate.bodies, "Give it a body."
        for answer in answers:
            assert not [id for id in {*self.estate.ids.values(), '"lab"', "hunter2"} - named if id in answer.text]
            assert answer.status_code in (401, 403, 404, 409) if named else answer.status_code < 500, answer.text
        return admitted

    def knock_at_the_doors(self, credential):
        """The statuses with which they answer a call of the estate's functions."""
        function, http = self.estate.function, self.plane.anonymous
        proof = bearer(credential) if credential else {}
        naming = proof | {"function-id": function.id}
        statuses = [
            http.post("/inspect", headers=naming).status_code,
            http.post("/inspect", headers=proof | {"host": f"{function.id}.invocation.example"}).status_code,
            http.post("/inspect", headers=proof | {"host": VANITY}).status_code,
            http.post(
                CHAT, json={"model": f"{self.estate.llm.id}/{NAME}", "messages": HELLO}, headers=proof
            ).status_code,
        ]
        assert self.estate.llm.id not in http.get("/v1/models", headers=proof).text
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
        # The estate's played cluster sends no heartbeat, and must look the same after the walk.
        with Up(tmp_path, "--open-to", "lab", cluster_silence="PT1H", **settings) as up:
            walk = Walk(up, provider)
            paths = {"inspect": {"path": "/inspect", "functionID": walk.estate.function.id}}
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
            assert walk.estate.send(route, None).status_code == (200 if route.template in PUBLIC else 400)

    walk.up.until_it_says("Reloaded")
    assert walk.knock_at_the_doors(None) == {401}
    assert walk.knock_at_the_doors(walk.token("lab", EVERY_SCOPE - {Scope.INVOKE_FUNCTION})) == {403}
    assert walk.knock_at_the_doors(walk.token("rival", OF_TENANTS)) == {404}
    assert (len(walk.estate.function.journal("began")), walk.estate.llm.journal("began")) == (1, [])

    assert walk.seen_by_its_owner() == before
    poll = f"/v2/nvcf/pexec/status/{walk.estate.ids['requestId']}"
    assert walk.estate.team.ask("GET", poll, **{"nvcf-poll-seconds": "0"}).status_code in (202, 504)  # It is known.
    assert writes <= {entry["operation"] for entry in walk.rival.audit(limit=1000)["entries"]}
    assert "rival" not in str(walk.estate.team.audit(limit=1000))


def test_every_route_that_is_not_listed_as_public_refuses_a_stranger(plane):
    for route in routes_of(plane):
        path, host = re.sub(r"\{\w+\}", str(uuid4()), route.template), {"host": f"{route.host}.example"}
        expected = (200,) if path in PUBLIC else (400,) if path in PUBLIC_WITH_A_BODY else (401, 403)
        assert plane.anonymous.request(route.method, path, headers=host, content=b"{").status_code in expected, route


def test_a_route_without_a_guard_cannot_be_declared():
    with pytest.raises(TypeError, match="must name one guard"):
        router().get("/open")(lambda: None)
