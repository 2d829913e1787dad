"""Fuzzes every route in the services' OpenAPI documents with Schemathesis."""

import json
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fnplane_contracts.scopes import ALL_SCOPES, Scope
from fnplane_core.identity import tokens
from tests.support.commands import Up
from tests.support.identity_provider import IdentityProvider
from tests.support.network import NamespaceHost
from tests.support.plane import bearer, ok
from tests.support.seeded import examples, seeded
from tests.support.seeded_account import SeededAccount, routes_of
from tests.support.waiting import DEADLINE

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

# Routes run in this order of methods, and longer paths first, so that a resource is read and changed before it or its
# parent is deleted.
ORDER = ["GET", "HEAD", "POST", "PATCH", "PUT", "DELETE"]


@pytest.fixture
def seeded_account(tmp_path):
    """An account with one resource of every kind. Its token has every scope except `run_process`.

    The tests send randomly generated requests, which can contain any host name. The control plane therefore runs in a
    network namespace from which no other host can be reached.
    """
    with closing(NamespaceHost()) as host, host.entered(), IdentityProvider() as provider:
        provider.keys = [tokens.new_signing_key()]
        scopes = sorted(ALL_SCOPES - {Scope.RUN_PROCESS})
        issuer = {"issuer": "urn:lab", "audience": "fnplane", "jwks_url": f"{provider.url}/keys", "account": "lab"}
        with Up(tmp_path, "--open-to", "lab", trusted_issuers=json.dumps([issuer | {"scopes": scopes}])) as up:
            account = SeededAccount(up.plane)
            account.up, account.token = up, lambda: provider.token(iss="urn:lab", scopes=scopes)
            yield account


def blend(draw, valid, generated):
    """Return a copy of a valid value in which one part is replaced by generated data.

    The part is chosen at random, and is sometimes the whole value. Usually most of the valid value is kept, because
    fully generated input seldom gets past validation.
    """
    if isinstance(valid, dict) and isinstance(generated, dict) and generated and draw(st.integers(0, 4)) < 4:
        name = draw(st.sampled_from(sorted(generated)))
        return valid | {name: blend(draw, valid.get(name), generated[name])}
    if valid and isinstance(valid, list) and isinstance(generated, list) and generated:
        return [blend(draw, valid[0], generated[0]), *valid[1:]]
    return generated


def fuzz_route(account, route, operation):
    """Send generated requests to one route, check each response, and return the count of each status."""
    from schemathesis import GenerationMode, checks

    response_checks = [
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_schema_conformance,
    ]
    is_agent_route = route.template.startswith("/v1/agent/")
    headers = bearer(account.cluster.token() if is_agent_route else account.token())
    headers |= {"host": f"{route.host}.example", "nvcf-poll-seconds": "0"}
    headers |= {"api-keys": account.team.owner, "ess": {"x-ess-namespace": "nvcf"}}.get(route.host, {})
    path_values = {name: (account.words | account.ids)[name] for name in route.parameters}
    valid, statuses = account.bodies.get(route.name), Counter()
    if route.is_admin_route:  # An admin route shares its code with the plain route, and bodies are slow to generate.
        cases, count = operation.as_strategy(**{"body": valid} if valid else {}), 2
    else:
        cases, count = st.one_of([operation.as_strategy(it) for it in GenerationMode]), 6 if route.has_body else 2

    @seeded
    @settings(max_examples=examples(count), phases=[Phase.generate])
    @given(cases, st.data())
    def send(case, data):
        case.path_parameters = path_values if data.draw(st.integers(0, 4)) < 4 else case.path_parameters
        case.body = blend(data.draw, valid, case.body)
        # A `follow` response would never end.
        case.query = {name: it for name, it in (case.query or {}).items() if name != "follow"}
        response = case.call(account.plane.url, headers=headers, timeout=DEADLINE, allow_redirects=False)
        statuses[response.status_code] += 1
        assert response.status_code != 500, case.as_curl_command()
        case.validate_response(response, checks=response_checks)

    send()
    return statuses


def test_no_request_gets_a_500_or_a_reply_outside_its_schema(seeded_account, subtests):
    from schemathesis import Config, checks, openapi

    checks.load_all_checks()
    config = Config.from_dict({"generation": {"with-security-parameters": False}})
    routes = sorted(
        routes_of(seeded_account.plane), key=lambda it: (ORDER.index(it.method), -len(it.template), it.template)
    )
    documents = {
        host: openapi.from_dict(
            ok(seeded_account.plane.anonymous.get("/v3/openapi", headers={"host": host})), config=config
        )
        for host in {route.host for route in routes}
    }
    statuses = {}
    for route in routes:
        with subtests.test(f"{route.method} {route.template}"):
            statuses[route] = fuzz_route(seeded_account, route, documents[route.host][route.template][route.method])
    assert sum(min(it) < 300 for it in statuses.values()) > len(routes) / 2, "Most routes should also succeed."
    assert "Traceback" not in seeded_account.up.output, seeded_account.up.output
