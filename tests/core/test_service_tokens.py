"""Tests of the scopes that a service's token grants."""

from joserfc.jwk import KeySet

from fnplane_core.identity import Scope, tokens
from fnplane_core.identity.authenticator import Authenticator
from fnplane_core.identity.issuers import Issuer
from fnplane_core.identity.scopes import SERVICE_SCOPES


async def test_a_services_token_from_an_older_release_has_the_services_present_scopes_and_no_others():
    key = tokens.new_signing_key()

    async def keys():
        return KeySet([key])

    issuer = Issuer(tokens.ISSUER, tokens.AUDIENCE, keys)
    authenticator = Authenticator(issuer, [], None, "nvcf", None)
    for subject, scopes in [("api", SERVICE_SCOPES["api"]), ("apikeys", {Scope.CHECK_KEYS})]:
        claims = {"iss": tokens.ISSUER, "aud": tokens.AUDIENCE, "sub": subject, "scopes": [Scope.CHECK_KEYS]}
        assert (await authenticator.authenticate(f"Bearer {tokens.sign(key, claims, lifetime=600)}")).scopes == scopes
    await authenticator.close()
    await issuer.close()
