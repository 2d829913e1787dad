"""Tests of signing and verifying tokens."""

import base64
import json
import time

import pytest
from joserfc import jwt
from joserfc.jwk import KeySet, OctKey

from fnplane_contracts.errors import Unauthenticated
from fnplane_core.identity import tokens

KEY = tokens.new_signing_key()
CLAIMS = {"iss": "us", "aud": ["other", "api"], "sub": "someone"}


def verify(token):
    return tokens.verify(token, KeySet([KEY]), issuer="us", audience="api")


def test_a_good_token_gives_its_claims():
    assert verify(tokens.sign(KEY, CLAIMS, lifetime=60)).items() >= CLAIMS.items()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"exp": 1}, "expired"),
        ({"exp": None}, "exp"),
        ({"exp": "never"}, "exp"),
        ({"nbf": 2**33}, "nbf"),
        ({"iss": "them"}, "iss"),
        ({"aud": "other"}, "aud"),
        ({"sub": None}, "sub"),
    ],
)
def test_a_wrong_claim_is_named(changes, reason):
    with pytest.raises(Unauthenticated, match=reason):
        verify(tokens.sign(KEY, CLAIMS | changes, lifetime=60))


def test_a_token_from_a_clock_that_is_ahead_is_accepted():
    assert verify(tokens.sign(KEY, CLAIMS, lifetime=60, now=time.time() + 600))["sub"] == "someone"


def test_a_token_is_refused_from_the_second_that_it_expires():
    with pytest.raises(Unauthenticated, match="expired"):
        verify(tokens.sign(KEY, CLAIMS, lifetime=0))


def test_only_the_issuers_own_signature_counts():
    claims = CLAIMS | {"exp": time.time() + 60}
    parts = [json.dumps(part).encode() for part in ({"alg": "none", "kid": KEY.kid}, claims)]
    for token in [
        jwt.encode({"alg": "ES256", "kid": KEY.kid}, claims, tokens.new_signing_key()),
        jwt.encode({"alg": "HS256", "kid": KEY.kid}, claims, OctKey.generate_key(256)),
        b".".join(base64.urlsafe_b64encode(part).rstrip(b"=") for part in [*parts, b""]).decode(),
    ]:
        with pytest.raises(Unauthenticated):
            verify(token)
