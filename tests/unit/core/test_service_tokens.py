"""Tests that a service's token grants the scopes that the service has now, even if the token lists others."""

from joserfc.jwk import KeySet

from fnplane_contracts.scopes import Scope
from fnplane_contracts.services import SERVICE_SCOPES
from fnplane_core.identity import tokens
from fnplane_core.identity.authenticator import Authenticator
from fnplane_core.identity.issuers import TokenIssuer


async def test_service_token_from_an_older_release_gets_exactly_the_current_scopes():
    key = tokens.new_signing_key()

    async def keys():
        return KeySet([key])

    issuer = TokenIssuer(tokens.ISSUER, tokens.AUDIENCE, keys)
    authenticator = Authenticator(issuer, [], None, "nvcf", None)
    for subject, scopes in [("api", SERVICE_SCOPES["api"]), ("apikeys", {Scope.CHECK_KEYS})]:
        claims = {"iss": tokens.ISSUER, "aud": tokens.AUDIENCE, "sub": subject, "scopes": [Scope.CHECK_KEYS]}
        assert (await authenticator.authenticate(f"Bearer {tokens.sign(key, claims, lifetime=600)}")).scopes == scopes
    await authenticator.close()
    await issuer.close()
