"""Signs and verifies JSON Web Tokens. Every token must pass `verify` before it is trusted."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from joserfc import jws, jwt
from joserfc.errors import BadSignatureError, ExpiredTokenError, InvalidKeyIdError, InvalidKeyTypeError, JoseError
from joserfc.jwk import ECKey, KeySet

from fnplane_contracts.errors import Unauthenticated

ISSUER = "http://api.nvcf.svc.cluster.local"
"""The `iss` claim of fnplane's access tokens. It looks like a URL but, as in NVCF, is never fetched."""
AUDIENCE = "s:api"
ASSERTION_ISSUER = "http://notary.nvcf.svc.cluster.local:8080"
"""The `iss` claim of assertions, which are signed tokens that each grant one narrow right.

Assertions are signed with the same keys as access tokens. The different issuer keeps them from being accepted as access
tokens for the API.
"""

_ALGORITHMS = ["ES256", "ES384", "ES512", "RS256", "RS384", "RS512"]
_CLOCK_SKEW_SECONDS = 30

Claims = dict[str, Any]


class UnknownSigner(Unauthenticated):
    """The token was not signed by any of the given keys."""


def new_signing_key() -> ECKey:
    return ECKey.generate_key("P-256", {"use": "sig", "alg": "ES256"}, auto_kid=True)


def sign(key: ECKey, claims: Mapping[str, Any], *, lifetime: int, now: float | None = None) -> str:
    """Sign a token with the given claims that is valid for `lifetime` seconds."""
    issued_at = int(time.time() if now is None else now)
    standard_claims = {"iat": issued_at, "nbf": issued_at, "exp": issued_at + lifetime, "jti": str(uuid4())}
    return jwt.encode({"alg": "ES256", "kid": key.kid}, standard_claims | dict(claims), key)


@dataclass(frozen=True)
class UnverifiedToken:
    """The issuer, key id and audiences read from a token that has not been verified.

    Use them only to choose the keys to verify the token with.
    """

    issuer: str
    key_id: str
    audiences: Sequence[str]

    @classmethod
    def of(cls, token: str) -> "UnverifiedToken":
        try:
            signed = jws.extract_compact(token.encode())
            claims = json.loads(signed.payload)
            audience = claims.get("aud", [])
            audiences = [str(each) for each in (audience if isinstance(audience, list) else [audience])]
            return cls(str(claims.get("iss")), str(signed.headers().get("kid", "")), audiences)
        except (JoseError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise Unauthenticated("The credential is neither an API key nor a well-formed token.") from error


def verify(token: str, keys: KeySet, *, issuer: str, audience: str) -> Claims:
    """Verify a token and return its claims, or raise `Unauthenticated`.

    A token whose issue time (`iat`) is in the future is accepted, because clocks can jump or disagree. For the same
    reason, the "not before" time (`nbf`) is usually ignored. It is enforced only if it is later than `iat`, because the
    issuer then meant to delay the token's start.
    """
    rules = jwt.JWTClaimsRegistry(
        leeway=_CLOCK_SKEW_SECONDS,
        iss={"essential": True, "value": issuer},
        aud={"essential": True, "value": audience},
        sub={"essential": True},
        exp={"essential": True},
    )
    try:
        claims = jwt.decode(token, keys, _ALGORITHMS).claims
        is_postdated = "nbf" in claims and claims["nbf"] > claims.get("iat", 0)
        ignored = ("iat",) if is_postdated else ("iat", "nbf")
        rules.validate({name: value for name, value in claims.items() if name not in ignored})
        if claims["exp"] <= time.time():  # The leeway applies only to `nbf`, not to the expiry.
            raise ExpiredTokenError("exp")
    except ExpiredTokenError as error:
        raise Unauthenticated("The token has expired.") from error
    except JoseError as error:
        claim = f" ({error.claim})" if hasattr(error, "claim") else ""
        is_unknown_signer = isinstance(error, InvalidKeyIdError | InvalidKeyTypeError | BadSignatureError)
        error_type = UnknownSigner if is_unknown_signer else Unauthenticated
        raise error_type(f"The token is not valid: {error.error.replace('_', ' ')}{claim}.") from error
    except (ValueError, TypeError) as error:
        raise Unauthenticated("The token is malformed.") from error
    return claims


def parse_key_set(document: str | bytes) -> KeySet:
    """Parse a JSON Web Key Set. Raise `ValueError` if it is malformed or has no key."""
    try:
        return KeySet.import_key_set(json.loads(document))
    except (JoseError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError("must be a JSON Web Key Set with at least one key") from error
